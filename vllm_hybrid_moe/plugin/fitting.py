"""The checks of `hybrid-moe plan`, made before a download and a conversion of hours."""

import logging
from dataclasses import replace
from functools import lru_cache
from typing import Any

from vllm.platforms import current_platform

from vllm_hybrid_moe.capacity.footprint import (
    CONTEXT_STEP,
    CUDA_BYTES,
    KV_SLACK,
    MARGIN_BYTES,
    OTHERS_BYTES,
    Footprint,
)
from vllm_hybrid_moe.capacity.hardware import Split
from vllm_hybrid_moe.capacity.model import Model
from vllm_hybrid_moe.capacity.ram import dense_ram, engine_ram, ram_beside_experts, require_ram
from vllm_hybrid_moe.capacity.sharing import stated_bytes
from vllm_hybrid_moe.capacity.sizes import shown
from vllm_hybrid_moe.checkpoint.config import Quantisation, read_config
from vllm_hybrid_moe.checkpoint.fetching import has_weights
from vllm_hybrid_moe.checkpoint.gguf_hub import headers_of
from vllm_hybrid_moe.checkpoint.gguf_paths import is_gguf
from vllm_hybrid_moe.checkpoint.hub_requests import uses_modelscope
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Budget, Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pack.store import Devices
from vllm_hybrid_moe.plugin.cards import Card, cards_for
from vllm_hybrid_moe.plugin.configuration import description_for, settings_for, source_name
from vllm_hybrid_moe.plugin.description import describe_engine
from vllm_hybrid_moe.plugin.neighbours import workers_here

logger = logging.getLogger(__name__)
# The folder that vLLM has for a GGUF file is named after its header.
_headers_of = lru_cache(1)(headers_of)


def described(config: Any) -> Model:
    """It goes to the workers in the one part of the configuration that no cache key covers."""
    if not (model := description_for(config)):
        served, name = config.model_config, source_name(config.model_config)
        quantisation = Quantisation.of(read_config(served.model, served.revision), name)
        model = replace(describe_engine(name, config).servable(), quantisation=quantisation)
        config.device_config.hybrid_moe_model = model
    return model


def check_ram_fit(config: Any, model: Model, settings: Settings, ram: int) -> None:
    parallel, has_gpu = config.parallel_config, current_platform.is_cuda()
    # Ray may put the workers on other machines, so only one's share is sure.
    here = 1 if parallel.use_ray else parallel.local_world_size
    needed = dense_ram(model, settings, has_gpu) * here // parallel.world_size
    require_ram(model, needed + (engine_ram(here, True) if has_gpu and needed else 0), ram)


def footprint_of(config: Any, model: Model, card: Card) -> Footprint | None:
    """None if a flag moves dense weights by an amount that is not known here."""
    parallel, cache, offload = config.parallel_config, config.cache_config, config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return None
    if is_gguf(name := model.family.name):
        served, cache_dir = config.model_config, config.load_config.download_dir
        model = replace(model, file=_headers_of(name, served.revision, served.model, cache_dir))
    share = None if cache.kv_cache_memory_bytes else cache.gpu_memory_utilization
    # vLLM's share of the card does not count the context, nor need to hold its margin.
    allowed = round(card.total * (share or 1)) + CUDA_BYTES + MARGIN_BYTES
    return Footprint(
        model,
        min(card.free, allowed),
        Split(parallel.tensor_parallel_size, parallel.pipeline_parallel_size),
        config.model_config.max_model_len,
        config.scheduler_config.max_num_batched_tokens,
        config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens),
        stated_kv=cache.kv_cache_memory_bytes or 0,
    )


def check_gpu_fit(config: Any, model: Model, cards: list[Card]) -> None:
    """Refuses what cannot fit, and warns of what may not.

    If some cards lie on other machines, vLLM's own check is the first.
    """
    parallel = config.parallel_config
    if len(cards) < parallel.world_size:
        return
    # Stages may be given unequal parts.
    card = (max if parallel.pipeline_parallel_size > 1 else min)(cards, key=lambda card: card.free)
    if not (gpu := footprint_of(config, model, card)):
        return
    if config.model_config.original_max_model_len == -1:  # vLLM takes as long a context as fits
        gpu = replace(gpu, context=min(gpu.context, CONTEXT_STEP))
    budget = stated_bytes(gpu, settings_for(config))
    if gpu.spare >= budget:
        return
    message = gpu.shortfall(budget)
    if replace(gpu, memory=card.total).spare >= budget:
        message += (
            f" This one has {shown(card.total)}: stop the programs that `nvidia-smi` lists, or "
            "leave out --gpu-memory-utilization."
        )
    is_kv_known = gpu.stated_kv or parallel.decode_context_parallel_size == 1
    doubt = gpu.doubt + gpu.needs.kv * (1 - 1 / KV_SLACK if is_kv_known else 1)
    if gpu.spare + doubt < budget:
        raise HybridMoEError(message)
    # A near miss is worth a try, but not a download.
    name, is_elsewhere = model.family.name, config.load_config.download_dir or uses_modelscope()
    if is_kv_known and not (is_elsewhere or has_weights(name, config.model_config.revision)):
        raise HybridMoEError(f"{message} It is close: to try anyway, `hf download` it first.")
    logger.warning("By estimate, %s", message)


def _expected_device_bytes(config: Any, model: Model, checkpoint: Checkpoint) -> int:
    if not (cards := cards_for(config.parallel_config) if current_platform.is_cuda() else []):
        return 0
    total, speculation = min(card.total for card in cards), config.speculative_config
    free = min(total - OTHERS_BYTES, *(card.free for card in cards))
    draft = speculation and speculation.draft_model_config
    has_other_model = draft and draft.model != config.model_config.model
    gpu = footprint_of(config, model, Card(total, free))
    if not gpu or has_other_model or config.cache_config.num_gpu_blocks_override:
        return 0
    # Prediction layers are not described.
    uncounted = max(checkpoint.dense_bytes - model.dense.stored_bytes, 0) if speculation else 0
    return max(gpu.spare - gpu.doubt - uncounted, 0)


def expect_devices(config: Any, model: Model, checkpoint: Checkpoint) -> None:
    """Notes what each worker's GPU will at least have for experts, while no worker has started."""
    config.device_config.hybrid_moe_bytes = _expected_device_bytes(config, model, checkpoint)


def devices_for(config: Any) -> Devices:
    own, parallel = settings_for(config).device_budget, config.parallel_config
    if own == "auto":
        # A program may build its configuration by hand, and so pass by the checks at the start.
        own = Budget(getattr(config.device_config, "hybrid_moe_bytes", 0))
    model, workers = description_for(config), workers_here(parallel)
    beside = ram_beside_experts(model, workers) if model and current_platform.is_cuda() else 0
    return Devices(own, parallel.tensor_parallel_size, parallel.pipeline_parallel_size, beside)
