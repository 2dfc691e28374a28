"""Tiny random models, built with Transformers."""

import torch

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

COMMON = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "num_experts_per_tok": 2,
    # Large enough for the experts to matter to the logits.
    "initializer_range": 0.1,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 8, "attention_multiplier": 0.125},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 256, "head_dim": 64},
    "llama": {},
    "gemma2": {"head_dim": 64, "sliding_window": 24, "attn_logit_softcapping": 1.0},
    "deepseek_v3": {
        "num_key_value_heads": 2,
        "n_routed_experts": 8,
        "moe_intermediate_size": 128,
        "first_k_dense_replace": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "n_group": 2,
        "topk_group": 1,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 512,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
}


def tiny_model(folder, family="mixtral", seed=0, **overrides):
    """Saves a checkpoint with no tokenizer in `folder`, and returns the model."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **{**COMMON, **FAMILIES[family], **overrides})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.save_pretrained(folder)
    return model


def transformers_shapes(config):
    """Of the weights of the text model that a config.json describes."""
    from transformers import AutoConfig, AutoModelForCausalLM

    text = {k: v for k, v in config.get("text_config", config).items() if "quantization" not in k}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text))
    return {name: tuple(weight.shape) for name, weight in model.named_parameters()}
