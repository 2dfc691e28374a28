"""Transformers' names for llama.cpp's tensors."""

import re
from typing import NamedTuple


class Architecture(NamedTuple):
    # llama.cpp's name for it.
    name: str
    # The text model's class.
    model_class: str
    # Transformers' name for the MoE block, and for the parts that differ from the usual.
    block: str = "mlp"
    modules: dict[str, str] = {}  # noqa: RUF012
    # llama.cpp interleaves the two halves of each head of q and k.
    interleaves_heads: bool = False
    # Qwen's gated linear attention, and norms whose weights Transformers stores less one.
    has_delta_net: bool = False


_QWEN = {
    "ffn_gate_inp_shexp": "{block}.shared_expert_gate",
    **{f"ffn_{p}_shexp": f"mlp.shared_expert.{p}_proj" for p in ("gate", "up", "down")},
}
_DELTA_NET = _QWEN | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_INDEXER = {
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}
_SPARSE = "block_sparse_moe"
# By the text model's model_type.
ARCHITECTURES = {
    "granitemoe": Architecture(
        "granitemoe",
        "GraniteMoeForCausalLM",
        _SPARSE,
        {"ffn_gate_inp": "{block}.router.layer"},
        interleaves_heads=True,
    ),
    "mixtral": Architecture("llama", "MixtralForCausalLM", _SPARSE, interleaves_heads=True),
    "qwen2_moe": Architecture("qwen2moe", "Qwen2MoeForCausalLM", modules=_QWEN),
    "qwen3_moe": Architecture("qwen3moe", "Qwen3MoeForCausalLM"),
    "qwen3_next": Architecture(
        "qwen3next", "Qwen3NextForCausalLM", modules=_DELTA_NET, has_delta_net=True
    ),
    "qwen3_5_moe_text": Architecture(
        "qwen35moe", "Qwen3_5MoeForCausalLM", modules=_DELTA_NET, has_delta_net=True
    ),
    "olmoe": Architecture("olmoe", "OlmoeForCausalLM"),
    "deepseek_v2": Architecture("deepseek2", "DeepseekV2ForCausalLM"),
    "deepseek_v3": Architecture("deepseek2", "DeepseekV3ForCausalLM"),
    "kimi_k2": Architecture("deepseek2", "DeepseekV3ForCausalLM"),
    "glm4_moe": Architecture("glm4moe", "Glm4MoeForCausalLM"),
    "glm4_moe_lite": Architecture("deepseek2", "Glm4MoeLiteForCausalLM"),
    "glm_moe_dsa": Architecture("glm-dsa", "GlmMoeDsaForCausalLM", modules=_INDEXER),
    "gpt_oss": Architecture(
        "gpt-oss", "GptOssForCausalLM", modules={"ffn_gate_inp": "{block}.router"}
    ),
    "minimax_m2": Architecture(
        "minimax-m2",
        "MiniMaxM2ForCausalLM",
        _SPARSE,
        {"exp_probs_b.bias": "{block}.e_score_correction_bias"},
    ),
}

# Worked out from the configuration, by vLLM as by llama.cpp's converter.
ROPE_TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{p}": f"self_attn.{p}_proj" for p in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    # The halves of kv_b_proj, which the model's reader joins.
    **{f"attn_{p}": f"self_attn.{p}_proj" for p in ("k_b", "v_b")},
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "{block}.gate",
    "exp_probs_b.bias": "{block}.gate.e_score_correction_bias",
    **{f"ffn_{p}": f"mlp.{p}_proj" for p in ("gate", "up", "down")},
    **{f"ffn_{p}_shexp": f"mlp.shared_experts.{p}_proj" for p in ("gate", "up", "down")},
    **{f"ffn_{p}_exps": f"{{block}}.experts.{p}_proj" for p in ("gate", "up", "down", "gate_up")},
}
_TENSOR = re.compile(
    r"(?:blk\.(?P<layer>\d{1,9})\.)?(?P<module>(?:indexer\.)?\w+)(?:\.(?P<expert>\d{1,9}))?"
    r"(?P<field>\.weight|\.bias|(?<=\.ssm_a))"
)


def layer_of(name: str) -> int | None:
    match = re.match(r"blk\.(\d{1,9})\.", name)
    return int(match[1]) if match else None


def transformers_name(name: str, architecture: Architecture) -> str | None:
    """None for a tensor that is not known."""
    if not (match := _TENSOR.fullmatch(name)):
        return None
    layer, module, expert, field = match.groups()
    if layer is None:
        return f"{_OUTER[module]}{field}" if module in _OUTER else None
    modules = _MODULES | architecture.modules
    if expert is not None:
        # The first Mixtral files have a tensor for each expert.
        path = f"{{block}}.experts.{expert}.{module.removeprefix('ffn_')}_proj{field}"
    elif module + field in modules:
        path = modules[module + field]
    elif module in modules:
        path = modules[module] + field
    else:
        return None
    return f"model.layers.{layer}.{path.format(block=architecture.block)}"
