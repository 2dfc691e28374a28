"""Every patch of vLLM that the no-GPU engine makes. Most supply an op that the CUDA wheel lacks."""

from vllm_hybrid_moe.cpu_engine import bookkeeping, memory, sampling
from vllm_hybrid_moe.cpu_engine.layers import NativeLayers
from vllm_hybrid_moe.plugin.patching import Patches

_OPS = "vllm._cpu_ops"
_LAYERS = "vllm.model_executor.layers"
_EMBEDDING = f"{_LAYERS}.vocab_parallel_embedding"

# By when they hold: for good in a worker, or while it loads a model, with its NativeLayers.
PATCHES: dict[str, Patches] = {
    "worker": {
        f"{_OPS}:gather_block_table_cpu": bookkeeping.gather_block_table,
        f"{_OPS}:compute_slot_mapping_cpu": bookkeeping.compute_slot_mapping,
        f"{_OPS}:prepare_prefill_inputs_cpu": bookkeeping.prepare_prefill_inputs,
        f"{_OPS}:prepare_pos_seq_lens_cpu": bookkeeping.prepare_pos_seq_lens,
        f"{_OPS}:prepare_mrope_positions_cpu": bookkeeping.prepare_mrope_positions,
        f"{_OPS}:combine_sampled_and_draft_tokens_cpu": bookkeeping.rows_with_logits,
        f"{_OPS}:get_prompt_logprobs_token_ids_cpu": bookkeeping.get_prompt_logprobs_token_ids,
        f"{_OPS}:post_update_cpu": bookkeeping.post_update,
        f"{_OPS}:apply_logit_bias_cpu": sampling.apply_logit_bias,
        f"{_OPS}:gumbel_sample_cpu": sampling.sample,
        "vllm.v1.worker.cpu.sampler:apply_top_k_top_p": sampling.apply_top_k_top_p,
        "vllm.v1.worker.utils:_allocate_kv_cache_buffer": memory.allocate_kv_cache,
    },
    "loading": {
        f"{_LAYERS}.utils:dispatch_cpu_unquantized_gemm": NativeLayers.prepare_linear,
        f"{_EMBEDDING}:dispatch_cpu_unquantized_gemm": NativeLayers.prepare_linear,
        f"{_LAYERS}.linear:UnquantizedLinearMethod.create_weights": NativeLayers.create_weights,
        f"{_EMBEDDING}:UnquantizedEmbeddingMethod.create_weights": NativeLayers.create_weights,
    },
}
