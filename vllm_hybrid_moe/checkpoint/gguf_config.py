"""The config.json that a GGUF file's keys imply. Transformers' own conversion knows few of these
architectures, and drops their rotary scaling."""

from collections.abc import Callable, Mapping
from math import isfinite
from typing import Any

import numpy as np

from vllm_hybrid_moe.checkpoint.config import text_config, without_quantisation
from vllm_hybrid_moe.checkpoint.gguf_file import GgufFile
from vllm_hybrid_moe.checkpoint.gguf_names import ARCHITECTURES, ROPE_TABLES, layer_of
from vllm_hybrid_moe.errors import HybridMoEError

Config = dict[str, Any]

_SOFTMAX, _SIGMOID = 1, 2
# Other keys or the tensors' shapes imply these, or they change no answer.
_REDUNDANT = {
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "attention.key_length",
    "attention.value_length",
    "attention.recurrent_layers",
    "full_attention_interval",
    "rope.scaling.finetuned",
    # The axes of an image's positions, which are all the same for text.
    "rope.dimension_sections",
}


def as_written(value: Any) -> Any:
    """0.22, which a file holds as 0.2199999988."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


class _Keys:
    """An architecture's keys. One that nothing has read might change the answer unseen."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self._prefix = file, f"{file.architecture}."
        own = (key for key in file.header.fields if key.startswith(self._prefix))
        self.unread = {key.removeprefix(self._prefix) for key in own} - _REDUNDANT
        self.depth = self("block_count") - self.get("nextn_predict_layers", 0)
        if not 0 < self.depth <= 1 + max((layer_of(name) or 0 for name in file.tensors), default=0):
            raise self.refusal(f"claims {self.depth} layers")

    def refusal(self, cause: str) -> HybridMoEError:
        return self.file.underivable("configuration", cause)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        header, key = self.file.header, self._prefix + key
        if (value := header.fields.get(key)) is None:
            return default
        is_number = not isinstance(value, str) and key not in header.arrays and isfinite(value)
        if not is_number and not key.endswith(".type"):
            raise self.refusal(f"has no single number as {key}")
        return as_written(value)

    def __call__(self, key: str) -> Any:
        if not (value := self.get(key)):
            raise self.refusal(f"does not state {self._prefix}{key}")
        return value

    def array(self, key: str) -> list[Any]:
        self.unread.discard(key)
        return self.file.header.array(self._prefix + key)

    def expect(self, key: str, value: Any) -> None:
        """For what the model's code has no setting for."""
        if (found := self.get(key, value)) != value:
            raise self.refusal(f"has {self._prefix}{key} {found}, where {value} is usual")

    def layers_with(self, tensor: str) -> list[int]:
        return [n for n in range(self.depth) if f"blk.{n}.{tensor}" in self.file.tensors]

    def rows(self, tensor: str) -> int:
        """Of that tensor's matrix in the first layer that has it, or 0."""
        layers = self.layers_with(tensor)
        return self.file.tensors[f"blk.{layers[0]}.{tensor}"].shape[-2:][0] if layers else 0

    @property
    def head(self) -> int:
        usual = self("embedding_length") // self("attention.head_count")
        return self.get("attention.key_length") or usual

    @property
    def neurons(self) -> int:
        """Of an expert."""
        rows = self.rows("ffn_up_exps.weight") or self.rows("ffn_up.0.weight")
        return rows or self.rows("ffn_gate_up_exps.weight") // 2


def _rope(keys: _Keys) -> Config:
    if any(name in keys.file.tensors for name in ROPE_TABLES):
        raise keys.refusal("holds its rotary scaling only as a table")
    kind = keys.get("rope.scaling.type", "none")
    rope = {"rope_type": "default", "rope_theta": keys("rope.freq_base")}
    if kind == "none":
        return rope
    if kind not in ("linear", "yarn"):
        raise keys.refusal(f"has the rotary scaling {kind!r}")
    rope |= {"rope_type": kind, "factor": keys("rope.scaling.factor")}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = keys("rope.scaling.original_context_length")
        for name in ("beta_fast", "beta_slow", "truncate"):
            if (value := keys.get(f"rope.scaling.yarn_{name}")) is not None:
                rope[name] = value
    return rope


def _common(keys: _Keys) -> Config:
    tensors, fields = keys.file.tensors, keys.file.header.fields
    if not keys.get("expert_count"):
        raise HybridMoEError(
            f"{keys.file.shards[0].name} has no experts. Serve its original without "
            "`--moe-backend hybrid`."
        )
    if "token_embd.weight" not in tensors:
        raise keys.refusal("has no token_embd.weight")
    is_single = all(stored.type == "F32" for stored in tensors.values())
    return {
        "dtype": "float32" if is_single else "bfloat16",
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "hidden_size": keys("embedding_length"),
        "hidden_act": "silu",
        "num_hidden_layers": keys.depth,
        "num_attention_heads": keys("attention.head_count"),
        "num_key_value_heads": keys.get("attention.head_count_kv") or keys("attention.head_count"),
        "max_position_embeddings": keys("context_length"),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys),
        "num_experts_per_tok": keys("expert_used_count"),
        "bos_token_id": fields.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": fields.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }


def _whole_heads(keys: _Keys) -> Config:
    keys.expect("rope.dimension_count", keys.head)
    return {"head_dim": keys.head, "attention_bias": bool(keys.layers_with("attn_q.bias"))}


def _partly_rotated(keys: _Keys) -> Config:
    share = {"partial_rotary_factor": keys("rope.dimension_count") / keys.head}
    return share | {
        "rope_parameters": _rope(keys) | share,
        "head_dim": keys.head,
        "attention_bias": bool(keys.layers_with("attn_q.bias")),
    }


def _all_sparse(keys: _Keys) -> Config:
    return {"num_local_experts": keys("expert_count"), "intermediate_size": keys.neurons}


def _mixtral(keys: _Keys) -> Config:
    return _whole_heads(keys) | _all_sparse(keys) | {"model_type": "mixtral"}


def _granite(keys: _Keys) -> Config:
    return _mixtral(keys) | {
        "model_type": "granitemoe",
        "attention_multiplier": keys.get("attention.scale") or keys.head**-0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys("logit_scale"),
    }


def _olmoe(keys: _Keys) -> Config:
    return _whole_heads(keys) | {
        "model_type": "olmoe",
        "num_experts": keys("expert_count"),
        "intermediate_size": keys.neurons,
        "norm_topk_prob": False,
    }


def _gpt_oss(keys: _Keys) -> Config:
    rope, kinds = _rope(keys), ("sliding_attention", "full_attention")
    own = {
        "model_type": "gpt_oss",
        "rope_parameters": {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False} | rope,
        "sliding_window": keys("attention.sliding_window"),
        "layer_types": [kinds[layer % 2] for layer in range(keys.depth)],
        "swiglu_limit": 7.0,
    }
    return _whole_heads(keys) | _all_sparse(keys) | own


def _minimax(keys: _Keys) -> Config:
    keys.expect("expert_gating_func", _SIGMOID)
    own = {
        "model_type": "minimax_m2",
        "rotary_dim": keys("rope.dimension_count"),
        "scoring_func": "sigmoid",
        "use_routing_bias": bool(keys.layers_with("exp_probs_b.bias")),
    }
    return _partly_rotated(keys) | _all_sparse(keys) | own


def _qwen(keys: _Keys, model_type: str) -> Config:
    keys.get("expert_shared_feed_forward_length")
    return {
        "model_type": model_type,
        "num_experts": keys("expert_count"),
        "moe_intermediate_size": keys.neurons,
        "shared_expert_intermediate_size": keys.rows("ffn_up_shexp.weight"),
        "intermediate_size": keys.rows("ffn_up.weight") or keys.neurons,
        "mlp_only_layers": keys.layers_with("ffn_up.weight"),
        # No key says so. This is how llama.cpp runs them, and how all were published.
        "norm_topk_prob": model_type != "qwen2_moe",
    }


def _delta_net(keys: _Keys, model_type: str) -> Config:
    linear, heads = keys.layers_with("ssm_a"), keys("ssm.time_step_rank")
    if heads % keys("ssm.group_count"):
        raise keys.refusal(f"cannot share {heads} value heads among its key heads")
    kinds = ["linear_attention" if n in linear else "full_attention" for n in range(keys.depth)]
    own = {
        "layer_types": kinds,
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys("ssm.inner_size") // heads,
    }
    return _partly_rotated(keys) | _qwen(keys, model_type) | own


def _shared_experts(keys: _Keys) -> Config:
    return {
        "n_routed_experts": keys("expert_count"),
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "moe_intermediate_size": keys.neurons,
        "intermediate_size": keys("feed_forward_length"),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
        "num_nextn_predict_layers": 0,
    }


def _glm(keys: _Keys) -> Config:
    keys.expect("expert_gating_func", _SIGMOID)
    own = {"model_type": "glm4_moe", "use_qk_norm": bool(keys.layers_with("attn_q_norm.weight"))}
    return _partly_rotated(keys) | _shared_experts(keys) | own


def _latent(keys: _Keys) -> Config:
    """DeepSeek-V2 and V3, Kimi-K2 and GLM-4.7-Flash."""
    rope, rotated = _rope(keys), keys("rope.dimension_count")
    # The converter once left these out, and they differ between models of the same shape.
    groups = keys("expert_group_count")
    if rope["rope_type"] == "yarn":
        rope["beta_fast"] = keys("rope.scaling.yarn_beta_fast")
        scale = round(10 * keys("rope.scaling.yarn_log_multiplier"), 6)
        rope |= {"mscale": scale, "mscale_all_dim": scale}
    is_biased = bool(keys.layers_with("exp_probs_b.bias"))
    keys.expect("expert_gating_func", _SIGMOID if is_biased else _SOFTMAX)
    vocabulary = keys.file.header.fields.get("tokenizer.ggml.pre", "")
    kind = {"kimi-k2": "kimi_k2", "glm4": "glm4_moe_lite"}.get(vocabulary, "deepseek_v3")
    unbiased = "group_limited_greedy" if groups > 1 else "greedy"
    return _shared_experts(keys) | {
        "model_type": kind if is_biased else "deepseek_v2",
        "scoring_func": "sigmoid" if is_biased else "softmax",
        "topk_method": "noaux_tc" if is_biased else unbiased,
        "rope_parameters": rope,
        "num_key_value_heads": keys("attention.head_count"),
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": keys("attention.key_length_mla") - rotated,
        "v_head_dim": keys("attention.value_length_mla"),
    }


def _indexed(keys: _Keys) -> Config:
    """GLM-5."""
    has_own = keys.array("attention.indexer.types")
    if not all(has_own) or len(keys.layers_with("indexer.proj.weight")) < keys.depth:
        raise keys.refusal("has layers that share an indexer")
    return _latent(keys) | {
        "model_type": "glm_moe_dsa",
        "index_n_heads": keys("attention.indexer.head_count"),
        "index_head_dim": keys("attention.indexer.key_length"),
        "index_topk": keys("attention.indexer.top_k"),
        "rope_interleave": True,
        "indexer_rope_interleave": True,
    }


_READERS: dict[str, Callable[[_Keys], Config]] = {
    "llama": _mixtral,
    "granitemoe": _granite,
    "olmoe": _olmoe,
    "gpt-oss": _gpt_oss,
    "minimax-m2": _minimax,
    "qwen2moe": lambda keys: _whole_heads(keys) | _qwen(keys, "qwen2_moe"),
    "qwen3moe": lambda keys: _whole_heads(keys) | _qwen(keys, "qwen3_moe"),
    "qwen3next": lambda keys: _delta_net(keys, "qwen3_next"),
    "qwen35moe": lambda keys: _delta_net(keys, "qwen3_5_moe_text") | {"mamba_ssm_dtype": "float32"},
    "glm4moe": _glm,
    "deepseek2": _latent,
    "glm-dsa": _indexed,
}


def config_of(file: GgufFile) -> Config:
    keys = _Keys(file)
    config = _common(keys) | _READERS[file.architecture](keys)
    if keys.unread:
        raise keys.refusal(f"has the unknown setting {file.architecture}.{min(keys.unread)}")
    return config | {"architectures": [ARCHITECTURES[config["model_type"]].model_class]}


def text_model(original: Mapping[str, Any], file: GgufFile) -> Config:
    """What a GGUF file holds of a model: no vision tower, and not its quantisation."""
    config = without_quantisation(text_config(original))
    if "n_routed_experts" in config:
        # vLLM needs this key, which Transformers leaves out when it saves GLM-4.7-Flash.
        routed = (layer_of(name) or 0 for name in file.tensors if ".ffn_gate_inp." in name)
        config = {"first_k_dense_replace": min(routed, default=0)} | config
    if text_config(original) is original or config.get("model_type") not in ARCHITECTURES:
        return config
    if original.get("model_type") == "kimi_k25":  # vLLM numbers its tool calls by this.
        config["model_type"] = "kimi_k2"
    shared = original.keys() & {"dtype", "torch_dtype", "tie_word_embeddings"}
    outer = {key: original[key] for key in sorted(shared)}
    return outer | config | {"architectures": [ARCHITECTURES[config["model_type"]].model_class]}
