"""Defaults for vLLM's flags on a GPU, from the memory that is free. What the user has set stays."""

import logging
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from vllm.config import EngramConfig
from vllm.config.quantization import QuantizationConfigArgs
from vllm.platforms import current_platform

from vllm_hybrid_moe.capacity.footprint import Footprint, largest_batch, most_requests
from vllm_hybrid_moe.capacity.model import Model
from vllm_hybrid_moe.capacity.ram import TABLES_ON_DISK, tables_crowd_experts
from vllm_hybrid_moe.capacity.sharing import USUAL_CONTEXT, Choices, share_gpu
from vllm_hybrid_moe.capacity.sizes import shown
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.machine import total_memory
from vllm_hybrid_moe.plugin.cards import cards_for, is_late
from vllm_hybrid_moe.plugin.configuration import log_through_vllm
from vllm_hybrid_moe.plugin.description.reading import LEFT_AT_16_BITS
from vllm_hybrid_moe.plugin.fitting import described, footprint_of
from vllm_hybrid_moe.plugin.neighbours import workers_here
from vllm_hybrid_moe.plugin.preflight import refuse_unsupported_flags
from vllm_hybrid_moe.routing.placement import MIN_STREAMED_TOKENS

logger = logging.getLogger(__name__)

_CAPTURE_LIMITS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
)


def create_config(args: Any, create: Callable[[Any], Any]) -> Any:
    """`create` is vLLM's, from EngineArgs. A first pass shows what vLLM itself would choose."""
    if not current_platform.is_cuda() or is_late(args):
        return create(args)
    # vLLM writes its choices into the arguments.
    trial, ours = copy(args), copy(args)
    trial.speculative_config = copy(args.speculative_config)
    theirs = create(trial)
    log_through_vllm()
    settings = Settings.from_additional_config(args.additional_config)
    _limit_graphs(ours, settings)
    refuse_unsupported_flags(theirs)
    model = _place_tables(ours, theirs, settings, _share_memory(ours, theirs, settings))
    config = create(ours)
    config.device_config.hybrid_moe_model = model
    if args.max_model_len in (None, -1):
        # So that vLLM shortens it further, and does not fail, if the estimate was too hopeful.
        config.model_config.original_max_model_len = -1
    return config


def pace_prompts(config: Any) -> None:
    """Not with a GPU, where only a long step streams experts."""
    scheduler = config.scheduler_config
    if current_platform.is_cpu() and scheduler.enable_chunked_prefill:
        paced = "vllm_hybrid_moe.cpu_engine.scheduler.PacedScheduler"
        scheduler.scheduler_cls = scheduler.scheduler_cls or paced


def _limit_graphs(args: Any, settings: Settings) -> None:
    """A graph cannot stream, and a step that the pool takes so long over gains nothing from one."""
    owners, stream_from = (args, args.compilation_config), settings.stream_from
    is_free = all(getattr(owner, n, None) is None for owner in owners for n in _CAPTURE_LIMITS)
    if is_free and stream_from != "never":
        least = MIN_STREAMED_TOKENS if stream_from == "auto" else stream_from
        limit = min(least, MIN_STREAMED_TOKENS) - 1
        args.compilation_config = copy(args.compilation_config)
        args.compilation_config.max_prefill_cudagraph_capture_tokens = limit


def _open_choices(args: Any, config: Any, settings: Settings) -> Choices:
    served, cache = config.model_config, config.cache_config
    is_kv_stated = cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override
    # Some inputs cannot be cut into steps, and vLLM has made room for them.
    is_chunked = config.scheduler_config.enable_chunked_prefill and not served.is_mm_prefix_lm
    is_quantised = args.quantization or args.quantization_config
    return Choices(
        context=args.max_model_len in (None, -1) and not is_kv_stated,
        batch=args.max_num_batched_tokens is None and is_chunked,
        dense=settings.dense == "auto" and not is_quantised and served.dtype != torch.float32,
    )


def _share_memory(args: Any, config: Any, settings: Settings) -> Model:
    """Gives the model as it will be loaded. `config` is the first pass's, and is thrown away."""
    served, scheduler, model = config.model_config, config.scheduler_config, described(config)
    cards, free = cards_for(config.parallel_config), _open_choices(args, config, settings)
    if not cards:
        return model
    card, batch = min(cards, key=lambda card: card.free), scheduler.max_num_batched_tokens
    least_batch = batch if args.performance_mode == "throughput" else 0
    most = most_requests(model)
    if args.max_num_seqs is None and not least_batch and scheduler.max_num_seqs > most:
        args.max_num_seqs = scheduler.max_num_seqs = most
        logger.info("A step has at most %d requests. --max-num-seqs sets another number.", most)
    if free.batch and settings.stream_from != "never":
        longest = largest_batch(model.family, card.total, served.dtype)
        batch = max(min(longest, scheduler.max_num_seqs * served.max_model_len), least_batch)

    context = min(served.max_model_len, USUAL_CONTEXT)
    if asked := footprint_of(config, model, card):
        if (
            free.context
            and not scheduler.enable_chunked_prefill
            and not args.max_num_batched_tokens
        ):
            asked, batch = replace(asked, context=context), context  # A step is a whole prompt.
        chosen = share_gpu(replace(asked, batch=batch), settings, free)
        context, batch = chosen.context, chosen.batch
        if chosen.model != asked.model:
            _round_dense(args, chosen, replace(chosen, model=asked.model))
            model = model.at_8_bits()
    if free.batch:
        args.max_num_batched_tokens = batch
    if free.context and context < served.max_model_len:
        args.max_model_len = context
        logger.warning(
            "Requests may have %d tokens of the model's %d, to leave room on the GPU for experts. "
            "--max-model-len sets another length.",
            *(context, served.max_model_len),
        )
    return model


def _place_tables(args: Any, config: Any, settings: Settings, model: Model) -> Model:
    workers = config.parallel_config.world_size
    # The RAM of other machines is not known here.
    is_spread = settings.remote_units or workers_here(config.parallel_config) < workers
    if args.engram_config or is_spread or not tables_crowd_experts(model, workers, total_memory()):
        return model
    args.engram_config = EngramConfig(**TABLES_ON_DISK)
    logger.warning(
        "RAM cannot hold both the experts and %s of n-gram tables, so the tables are read from "
        "disk. --engram-config chooses otherwise.",
        shown(model.dense.tables_in_ram.nbytes),
    )
    return model.with_tables_on_disk()


def _round_dense(args: Any, rounded: Footprint, exact: Footprint) -> None:
    args.quantization_config = QuantizationConfigArgs(
        linear="fp8_per_tensor", ignore=LEFT_AT_16_BITS
    )
    logger.warning(
        "The GPU is short of memory, with %s free, so dense layers are rounded to 8 bits (FP8), "
        'which is less accurate and frees %s. dense="source" keeps them as they are.',
        *(shown(exact.memory), shown(rounded.spare - exact.spare)),
    )
