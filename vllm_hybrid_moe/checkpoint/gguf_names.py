"""Transformers' names for llama.cpp's tensors."""

import re
from typing import NamedTuple


class Architecture(NamedTuple):
    # llama.cpp's name for it.
    name: str
    # Transformers' name for the MoE block, and for the parts that differ from the usual.
    block: str = "mlp"
    modules: dict[str, str] = {}  # noqa: RUF012
    # llama.cpp interleaves the two halves of each head of q and k.
    interleaves_heads: bool = False


_DEEPSEEK = Architecture("deepseek2")
# By config.json's model_type.
ARCHITECTURES = {
    "granitemoe": Architecture(
        "granitemoe", "block_sparse_moe", {"ffn_gate_inp": "{block}.router.layer"}, True
    ),
    "mixtral": Architecture("llama", "block_sparse_moe", interleaves_heads=True),
    "qwen2_moe": Architecture(
        "qwen2moe",
        modules={
            "ffn_gate_inp_shexp": "{block}.shared_expert_gate",
            **{f"ffn_{p}_shexp": f"mlp.shared_expert.{p}_proj" for p in ("gate", "up", "down")},
        },
    ),
    "qwen3_moe": Architecture("qwen3moe"),
    "olmoe": Architecture("olmoe"),
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "glm4_moe": Architecture("glm4moe"),
    "gpt_oss": Architecture("gpt-oss", modules={"ffn_gate_inp": "{block}.router"}),
    "minimax_m2": Architecture(
        "minimax-m2", "block_sparse_moe", {"exp_probs_b.bias": "{block}.e_score_correction_bias"}
    ),
}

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
    r"(?:blk\.(?P<layer>\d{1,9})\.)?(?P<module>\w+)(?:\.(?P<expert>\d{1,9}))?\.(?P<field>weight|bias)"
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
        return f"{_OUTER[module]}.{field}" if module in _OUTER else None
    modules = _MODULES | architecture.modules
    if expert is not None:
        # The first Mixtral files have a tensor for each expert.
        path = f"{{block}}.experts.{expert}.{module.removeprefix('ffn_')}_proj.{field}"
    elif f"{module}.{field}" in modules:
        path = modules[f"{module}.{field}"]
    elif module in modules:
        path = f"{modules[module]}.{field}"
    else:
        return None
    return f"model.layers.{layer}.{path.format(block=architecture.block)}"
