"""Published configurations, shrunk. They keep their keys, kinds of layer and routing."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from vllm_hybrid_moe.plugin.description.sketch import completed

CONFIGS = os.environ.get("HYBRID_MOE_CONFIGS")
VOCABULARY = 512
_SIZES = {
    size: keys.split()
    for size, keys in {
        1: "depth vt_num_hidden_layers",
        2: "num_key_value_heads num_attention_groups swa_num_key_value_heads "
        "sparse_num_index_heads linear_num_key_heads n_groups o_groups",
        4: "num_experts_per_tok num_experts_per_token experts_per_token top_k_experts moe_top_k "
        "moe_k num_heads vt_num_attention_heads linear_num_value_heads split_ngram_parts",
        8: "num_attention_heads swa_num_attention_heads mamba_num_heads",
        32: "num_experts num_local_experts n_routed_experts moe_num_experts",
        128: "moe_intermediate_size moe_latent_size routed_expert_hidden_size q_lora_rank "
        "o_lora_rank shared_expert_intermediate_size moe_shared_expert_intermediate_size "
        "shared_intermediate_size share_expert_dim intermediate_size intermediate_size_mlp "
        "dense_intermediate_size vt_intermediate_size",
        256: "hidden_size out_hidden_size text_hidden_size vt_hidden_size mm_hidden_size "
        "qkv_hidden_size ple_embed_dim",
        VOCABULARY: "vocab_size vocab_size_per_layer_input position_embedding_size",
        2**17: "max_position_embeddings",
        1000: "ngram_vocab_size_base engram_vocab_size",
    }.items()
}
_MOST = {key: size for size, keys in _SIZES.items() for key in keys}


class Published(NamedTuple):
    # In CONFIGS. With none, Transformers' defaults are those of a published model.
    folder: str | None = None
    changes: dict = {}  # noqa: RUF012
    capability: tuple[int, int] = 8, 9
    layers: int = 4


def _shrunk(part, layers, depth=0):
    depth = part.get("num_hidden_layers", depth)

    def smaller(key, value):
        if isinstance(value, dict):
            return _shrunk(value, 1 if "vision" in key else layers, depth)
        if "token_i" in key and value is not None:
            return [n % VOCABULARY for n in value] if type(value) is list else value % VOCABULARY
        if isinstance(value, list) and len(value) >= depth > layers and "factor" not in key[-6:]:
            return value[:layers]
        most = layers if key == "num_hidden_layers" else _MOST.get(key)
        return min(value, most) if most and type(value) is int else value

    dropped = "quantization_config", "auto_map"
    return {key: smaller(key, value) for key, value in part.items() if key not in dropped}


def _changed(part, changes):
    return part | {
        key: _changed(part.get(key) or {}, value) if isinstance(value, dict) else value
        for key, value in changes.items()
    }


def published_config(name):
    from transformers import AutoConfig

    if folder := FAMILIES[name].folder:
        return json.loads(Path(CONFIGS, folder, "config.json").read_text())
    return json.loads(AutoConfig.for_model(name).to_json_string())


def shrunk_config(name):
    """Unquantised."""
    _, changes, _, layers = FAMILIES[name]
    config = _shrunk(completed(published_config(name)), layers)
    if "text_config" in changes and "text_config" not in config:  # It is a copy of that part alone.
        config = {"text_config": config}
    return _changed(config, changes)


def _text(**changes):
    return {"text_config": changes}


_HOPPER = 9, 0
_TOWER = {"num_hidden_layers": 1, "hidden_size": 256, "num_attention_heads": 4}
_LATENT = {"num_key_value_heads": 8}
_K3_LAYERS = {"full_attn_layers": [4], "kda_layers": [1, 2, 3]}
FAMILIES = {
    "granitemoe": Published(),
    "mixtral": Published("mistralai--Mixtral-8x7B-v0.1"),
    "olmoe": Published(None, {"num_key_value_heads": 8}),
    "qwen2_moe": Published(),
    "qwen3_moe": Published("Qwen--Qwen3-30B-A3B"),
    "qwen3_vl_moe": Published(
        "Qwen--Qwen3-VL-30B-A3B-Instruct", {"vision_config": {"deepstack_visual_indexes": [0]}}
    ),
    "qwen3_next": Published("Qwen3-Next-80B-A3B"),
    "qwen3_5_moe": Published("Qwen--Qwen3.5-122B-A10B"),
    "qwen4_exp": Published("Qwen--Qwen3.8-Flash-Next"),
    "deepseek_v2": Published("DeepSeek-V2-Lite", _LATENT),
    "deepseek_v3": Published("deepseek-ai--DeepSeek-V3", _LATENT),
    "deepseek_v32": Published("deepseek-ai--DeepSeek-V3.2", _LATENT, _HOPPER),
    "deepseek_v4": Published("deepseek-ai--DeepSeek-V4-Flash", {}, _HOPPER),
    "deepseek_v41": Published(
        "deepseek-ai--DeepSeek-V4.1-Flash",
        _text(
            engram_layer_ids=[1],
            engram_num_embeddings=[30000],
            compress_ratios=[0, 2, 1, 1],
            kv_source_layer_ids=[1, 2],
            index_source_layer_ids=[1, 2],
            candidate_source_layer_id=2,
        ),
        (12, 0),
    ),
    "kimi_k25": Published(
        "nvidia--Kimi-K2.5-NVFP4",
        _text(**_LATENT) | {"vision_config": _TOWER, "projection_hidden_size": 256},
    ),
    "kimi_k3": Published("moonshotai--Kimi-K3", _text(**_LATENT, linear_attn_config=_K3_LAYERS)),
    "glm4_moe": Published("zai-org--GLM-4.5-Air"),
    "glm4_moe_lite": Published("GLM-4.7-Flash", _LATENT),
    "glm_moe_dsa": Published("zai-org--GLM-5.2", _LATENT, _HOPPER),
    "gpt_oss": Published("openai--gpt-oss-20b"),
    "llama4": Published("Llama-4-Scout-FP8-dynamic"),
    "minimax_m2": Published("MiniMaxAI--MiniMax-M2.5"),
    "minimax_m3": Published(
        "MiniMaxAI--MiniMax-M3",
        _text(model_type="minimax_m3_vl_text", architectures=None)
        | {"model_type": "minimax_m3_vl", "vision_config": _TOWER}
        | {"architectures": ["MiniMaxM3SparseForConditionalGeneration"]},
    ),
    "gemma4": Published("google--gemma-4-26B-A4B", layers=6),
    "nemotron_h": Published(
        "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8", {"hybrid_override_pattern": "ME*E"}
    ),
    # Only its last layers have a limit.
    "step3p5": Published(
        "stepfun-ai--Step-3.5-Flash", {"moe_layers_enum": "2,3", "swiglu_limits": [0, 0, 0, 7]}
    ),
    "ernie4_5_moe": Published(None, {"moe_layer_end_index": 3}),
    "hunyuan_v1_moe": Published(None, {"num_experts": 16, "moe_topk": 4, "head_dim": 64}),
    "lfm2_moe": Published("LiquidAI--LFM2.5-8B-A1B"),
    "phimoe": Published("Phi-3.5-MoE", {"num_attention_heads": 2}),
    "bailing_moe": Published("Ling-bailing-moe", layers=5),
    "cohere2_moe": Published(),
    "exaone_moe": Published(),
    "mimo_v2_flash": Published("XiaomiMiMo--MiMo-V2-Flash"),
}
