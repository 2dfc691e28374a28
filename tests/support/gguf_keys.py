"""The keys that llama.cpp's converter gives a model, through the `gguf` package's writer."""

import json

import gguf

# The writer's `add_` method for each setting of config.json or of its rope_parameters.
_METHODS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), "expert_count"),
    "num_experts_per_tok": "expert_used_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "sliding_window": "sliding_window",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "v_head_dim": "value_length_mla",
    "index_n_heads": "indexer_head_count",
    "index_head_dim": "indexer_key_length",
    "index_topk": "indexer_top_k",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
    "rope_theta": "rope_freq_base",
    "factor": "rope_scaling_factor",
    "original_max_position_embeddings": "rope_scaling_orig_ctx_len",
    "beta_fast": "rope_scaling_yarn_beta_fast",
    "beta_slow": "rope_scaling_yarn_beta_slow",
}


def add_settings(writer, config):
    given = config | config["rope_parameters"]
    stated = {method: given[key] for key, method in _METHODS.items() if given.get(key)}
    if given["rope_type"] != "default":
        stated["rope_scaling_type"] = gguf.RopeScalingType(given["rope_type"])
    if "mscale_all_dim" in given:
        stated["rope_scaling_yarn_log_mul"] = given["mscale_all_dim"] / 10
    if "n_routed_experts" in given:
        stated["expert_weights_norm"] = given["norm_topk_prob"]
    if "partial_rotary_factor" in given:
        stated["rope_dimension_count"] = int(given["head_dim"] * given["partial_rotary_factor"])
    if rotated := given.get("qk_rope_head_dim"):
        stated["rope_dimension_count"] = rotated
        stated["key_length_mla"] = given["qk_nope_head_dim"] + rotated
    if heads := given.get("linear_num_value_heads"):
        stated["ssm_inner_size"] = heads * given["linear_value_head_dim"]
    for method, value in stated.items():
        getattr(writer, f"add_{method}")(value)


def add_tokenizer(writer, folder, size):
    """The one in `folder`, if any, padded to the model's size."""
    ids, uses, kinds = {}, {}, gguf.TokenType
    if (file := folder / "tokenizer.json").exists():
        saved = json.loads(file.read_text(encoding="utf-8"))
        ids = saved["model"]["vocab"] | {t["content"]: t["id"] for t in saved["added_tokens"]}
        uses = dict.fromkeys(ids, kinds.NORMAL) | {
            token["content"]: kinds.CONTROL if token["special"] else kinds.USER_DEFINED
            for token in saved["added_tokens"]
        }
        gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    tokens = [*sorted(ids, key=ids.get), *(f"[PAD{n}]" for n in range(len(ids), size))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(tokens)
    writer.add_token_types([uses.get(token, kinds.UNUSED) for token in tokens])
