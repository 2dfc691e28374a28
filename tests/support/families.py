"""A tiny model of each family, in which every clamp, bias and scale matters."""

import copy

import torch
from safetensors.torch import load_file, save_file

from support.models import COMMON, FAMILIES
from support.text import byte_tokenizer
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.pack.store import open_pack

PRECISE = {"dense": "source", "recipe": "3+2", "critical": "all", "pool": "local"}
IN_ROWS = PRECISE | {"recipe": "6bit"}

_HEADS = {"head_dim": 64}
_DEEPSEEK = {**FAMILIES["deepseek_v3"], "routed_scaling_factor": 2.5, "norm_topk_prob": True}
_SPARSE = {"index_topk": 16, "index_head_dim": 32, "index_n_heads": 2}
_QWEN = {"num_experts": 8, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 192}
_GATED_DELTA = {
    **_QWEN,
    **_HEADS,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_NEMOTRON = {
    **_HEADS,
    "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
    "num_hidden_layers": 4,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "n_groups": 1,
    "ssm_state_size": 16,
    "chunk_size": 16,
    "moe_intermediate_size": 128,
    "moe_shared_expert_intermediate_size": 192,
    "routed_scaling_factor": 2.5,
    "rescale_prenorm_residual": False,
}
# By name, and `model_type` where that differs.
CONFIGS = {
    "granitemoe": FAMILIES["granitemoe"],
    "mixtral": FAMILIES["mixtral"],
    "olmoe": {"num_experts": 8, "num_key_value_heads": 2},
    "qwen2_moe": {**_QWEN, "mlp_only_layers": [0]},
    "qwen3_moe": {**FAMILIES["qwen3_moe"], "norm_topk_prob": True},
    "qwen3_next": _GATED_DELTA,
    "qwen3_5_moe_text": _GATED_DELTA,
    "deepseek_v2": {
        **_DEEPSEEK,
        "moe_intermediate_size": 176,
        "topk_method": "group_limited_greedy",
        "scoring_func": "softmax",
        "norm_topk_prob": False,
    },
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": {**_DEEPSEEK, **_SPARSE},
    "deepseek_v4": {
        **_HEADS,
        **_SPARSE,
        "n_routed_experts": 8,
        "moe_intermediate_size": 256,
        "mlp_layer_types": ["hash_moe", "moe"],
        "topk_method": "noaux_tc",
        "swiglu_limit": 1.0,
        "q_lora_rank": 64,
        "o_groups": 2,
        "o_lora_rank": 32,
    },
    "glm4_moe": {
        **_HEADS,
        "n_routed_experts": 8,
        "moe_intermediate_size": 128,
        "routed_scaling_factor": 2.5,
    },
    "glm4_moe_lite": _DEEPSEEK,
    "glm_moe_dsa": {**_DEEPSEEK, **_SPARSE},
    # As in the real one, the down projection is square and no multiple of 128 wide.
    "gpt_oss": {
        **_HEADS,
        "num_local_experts": 8,
        "hidden_size": 192,
        "intermediate_size": 192,
        "sliding_window": 24,
    },
    "llama4_text": {
        **_HEADS,
        "num_local_experts": 8,
        "num_experts_per_tok": 1,
        "intermediate_size_mlp": 192,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 32,
    },
    "minimax_m2": {
        **_HEADS,
        "num_local_experts": 8,
        "scoring_func": "sigmoid",
        "rotary_dim": 64,
        "use_routing_bias": True,
    },
    "minimax_m3_vl_text": {
        **_HEADS,
        "num_local_experts": 8,
        "dense_intermediate_size": 192,
        "shared_intermediate_size": 256,
        "n_shared_experts": 1,
        "mlp_layer_types": ["dense", "sparse"],
        "swiglu_limit": 1.0,
    },
    "gemma4_text": {
        **_HEADS,
        "global_head_dim": 64,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 128,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 24,
        "tie_word_embeddings": False,
    },
    "nemotron_h": _NEMOTRON,
    "nemotron_h_latent": {**_NEMOTRON, "model_type": "nemotron_h", "moe_latent_size": 64},
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
MULTIMODAL = {
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {**_VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 128},
    ),
    "llama4": (
        "llama4_text",
        {**_VISION, "projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32},
    ),
    "gemma4": ("gemma4_text", _VISION),
    "kimi_k25": ("deepseek_v3", _VISION),
    "minimax_m3_vl": ("minimax_m3_vl_text", _VISION),
}


def build(name, **overrides):
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    options = copy.deepcopy({"model_type": name, **COMMON, **tokens, **CONFIGS[name], **overrides})
    torch.manual_seed(0)
    config = AutoConfig.for_model(**options)
    return liven(AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def save_multimodal(kind, folder):
    """Returns the model."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, vision = MULTIMODAL[kind]
    parts = {"text_config": build(text).config.to_dict(), "vision_config": dict(vision)}
    # Gemma embeds these, so they must lie within the vocabulary.
    marks = {f"{medium}_token_id": 0 for medium in ("image", "video", "audio") if kind == "gemma4"}
    config = AutoConfig.for_model(kind, **parts, **marks, tie_word_embeddings=False)
    model = liven(AutoModelForImageTextToText.from_config(config, dtype=torch.float32))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    # Transformers writes Kimi's layers as "blocks", which neither its publisher nor vLLM does.
    tensors = load_file(file := folder / "model.safetensors")
    save_file(
        {k.replace("model.blocks.", "model.layers."): v.clone() for k, v in tensors.items()}, file
    )
    return model


def liven(model):
    """Transformers starts biases at 0 and scales at 1, where dropping them changes nothing."""
    model.requires_grad_(False).eval()
    for name, values in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            # DeepSeek-V4's scores are not bounded by 1.
            values.normal_(0, 0.6 if model.config.model_type == "deepseek_v4" else 0.2)
        elif name.endswith("per_expert_scale"):
            values.uniform_(0.3, 2)
        elif name.endswith("tid2eid"):
            experts = model.config.n_routed_experts
            values.copy_(torch.rand(len(values), experts).argsort()[:, : values.shape[1]])
        elif name.endswith("gate_up_proj_bias"):
            # Large enough to reach the clamp, which vLLM fixes at 7 for gpt-oss.
            values.normal_(0, 5)
        elif name.endswith("down_proj_bias"):
            values.normal_(0, 3)
    return model


def expert_modules(model):
    """By layer."""
    return {
        int(name.partition("layers.")[2].split(".")[0]): module
        for name, module in model.named_modules()
        if name.endswith(".experts")
    }


def weights_of(module, expert):
    """Views of gate, up and down as [out, in], laid out as the module's forward reads them."""
    kind = type(module).__name__
    if kind == "NemotronHExperts":
        return {"up": module.up_proj[expert], "down": module.down_proj[expert]}
    gate_up, down = module.gate_up_proj[expert], module.down_proj[expert]
    if kind in ("GptOssExperts", "Llama4TextExperts"):
        gate_up, down = gate_up.T, down.T
    gate, up = (gate_up[::2], gate_up[1::2]) if kind == "GptOssExperts" else gate_up.chunk(2)
    return {"gate": gate, "up": up, "down": down}


def sqrt_softplus_top_k(
    router_logits,
    top_k,
    renormalize,
    e_score_correction_bias,
    routed_scaling_factor,
    input_ids,
    hash_indices_table,
):
    """DeepSeek-V4's routing, which vLLM has only as a compiled op."""
    scores = torch.nn.functional.softplus(router_logits.float()).sqrt()
    if hash_indices_table is None:
        experts = (scores + e_score_correction_bias).topk(top_k).indices
    else:
        experts = hash_indices_table[input_ids].long()
    gates = scores.gather(1, experts)
    if renormalize:
        gates = gates / gates.sum(-1, keepdim=True)
    return gates * routed_scaling_factor, experts.int()


def as_packed(folder, source, settings=PRECISE):
    """The model with the matrices of the folder's pack for its experts. Biases stay its own."""
    pack = open_pack(Checkpoint(folder), Settings.parse(settings))
    model = copy.deepcopy(source)
    for layer, module in expert_modules(model).items():
        for expert in range(len(module.down_proj)):
            stored = pack.layers[layer].dequantise(expert, precise=True)
            for part, weight in weights_of(module, expert).items():
                weight.copy_(getattr(stored, part))
    return model


def _set(attribute, value):
    def drop(model):
        for name, module in model.named_modules():
            if attribute in vars(module) and "shared" not in name:
                setattr(module, attribute, value)

    return drop


def _fill(suffix, value):
    def drop(model):
        for name, values in model.state_dict().items():
            if name.endswith(suffix):
                values.fill_(value)

    return drop


def _drop_clamp(model):
    for module in expert_modules(model).values():
        module.limit = module.swiglu_limit = 1e9


def _use_silu(model):
    for module in expert_modules(model).values():
        module.act_fn = torch.nn.SiLU()


def _gate_the_output(model):
    def forward(block, x):
        x = x.flatten(0, -2)
        gates, logits = block.router(x)
        y = block.experts(x.repeat(gates.shape[1], 1)).unflatten(0, gates.T.shape)
        return block.shared_expert(x) + (y * gates.T[..., None]).sum(0), logits

    for module in model.modules():
        if hasattr(module, "router"):
            module.forward = forward.__get__(module)


_DROPS = {
    "clamp": _drop_clamp,
    "gate and up biases": _fill("gate_up_proj_bias", 0),
    "down bias": _fill("down_proj_bias", 0),
    "router bias": _fill("e_score_correction_bias", 0),
    "routing scale": _set("routed_scaling_factor", 1),
    "expert scales": _fill("per_expert_scale", 1),
    "shared experts": _fill(("shared_experts.down_proj.weight", "expert.down_proj.weight"), 0),
    "activation": _use_silu,
    "gate on input": _gate_the_output,
}
_SCALED = "shared experts", "routing scale", "router bias"
_FEATURES = {
    ("qwen2", "qwen3_next", "qwen3_5"): _SCALED[:1],
    "deepseek_v2": _SCALED[:2],
    "deepseek_v4": (*_SCALED, "clamp"),
    ("deepseek", "glm"): _SCALED,
    "gpt_oss": ("clamp", "gate and up biases", "down bias"),
    "llama4": ("shared experts", "gate on input"),
    "minimax_m2": ("router bias",),
    "minimax_m3": (*_SCALED, "clamp"),
    "gemma4": ("expert scales", "activation"),
    "nemotron": (*_SCALED, "activation"),
}


def lacking_one_feature(name, model):
    """Each feature of the family, with a copy of the model that goes without it."""
    for feature in next((found for key, found in _FEATURES.items() if name.startswith(key)), ()):
        lacking = copy.deepcopy(model)
        _DROPS[feature](lacking)
        yield feature, lacking
