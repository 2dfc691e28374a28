"""Defaults for vLLM's batch and graph sizes on a GPU. What the user has set stays."""

from typing import Any

from vllm.platforms import current_platform

from vllm_hybrid_moe.capacity.footprint import largest_batch
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.routing.placement import MIN_STREAMED_TOKENS

_CAPTURE_LIMITS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
)


def make_room_for_streaming(args: Any, model_config: Any, is_size_free: bool) -> None:
    """`args` is vLLM's EngineArgs, with its own defaults filled in."""
    stream_from = Settings.from_additional_config(args.additional_config).stream_from
    if stream_from == "never" or not current_platform.is_cuda():
        return
    checkpoint = Checkpoint(model_config.model, model_config.revision, args.download_dir)
    if is_size_free and checkpoint.family.experts:
        most = args.max_num_seqs * model_config.max_model_len
        memory = current_platform.get_device_total_memory()
        wanted = min(largest_batch(checkpoint.family, memory, model_config.dtype), most)
        args.max_num_batched_tokens = max(args.max_num_batched_tokens, wanted)

    # A graph cannot stream, and a step that the pool takes this long over gains nothing from one.
    owners = args, args.compilation_config
    if all(getattr(owner, name, None) is None for owner in owners for name in _CAPTURE_LIMITS):
        least = MIN_STREAMED_TOKENS if stream_from == "auto" else stream_from
        limit = min(least, MIN_STREAMED_TOKENS) - 1
        args.compilation_config.max_prefill_cudagraph_capture_tokens = limit
