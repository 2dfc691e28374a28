"""The checks of `hybrid-moe plan`, made before a conversion that may take hours."""

import logging
from dataclasses import replace
from typing import Any

import torch
from vllm.platforms import current_platform

from vllm_hybrid_moe.capacity.attention import UnknownAttentionError
from vllm_hybrid_moe.capacity.footprint import (
    CONTEXT_STEP,
    CUDA_BYTES,
    KV_SLACK,
    MARGIN_BYTES,
    OTHERS_BYTES,
    Footprint,
    dense_ram,
    require_ram,
)
from vllm_hybrid_moe.capacity.hardware import Split
from vllm_hybrid_moe.capacity.model import HALF, Model
from vllm_hybrid_moe.capacity.sharing import stated_bytes
from vllm_hybrid_moe.capacity.sizes import shown
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Budget, Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pack.store import Devices
from vllm_hybrid_moe.plugin.cards import Card, cards_for
from vllm_hybrid_moe.plugin.configuration import settings_for

logger = logging.getLogger(__name__)


def _model(config: Any, checkpoint: Checkpoint) -> Model | None:
    # vLLM may be told to leave a vision tower out.
    shapes = {name: shape for name, shape in checkpoint.shapes.items() if "vis" not in name}
    text = config.model_config.hf_text_config.to_dict()
    try:
        return Model.of(checkpoint.name, checkpoint.config, text, shapes)
    except UnknownAttentionError as error:
        logger.info("%s", error)
        return None


def check_ram_fit(config: Any, checkpoint: Checkpoint, settings: Settings, ram: int) -> None:
    """With no GPU. Several workers may lie on several machines, so only one's share is sure."""
    if model := _model(config, checkpoint):
        require_ram(model, dense_ram(model, settings) // config.parallel_config.world_size, ram)


def _as_loaded(config: Any, model: Model) -> Model | None:
    """None if a flag changes the size of the dense weights by an amount that is not known here."""
    served, offload = config.model_config, config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return None
    online = served.quantization_config
    if not (online or (served.quantization and not model.quantisation.method)):
        return model
    weight = online and online.linear and online.linear.weight
    is_fp8 = weight.dtype == torch.float8_e4m3fn if weight else served.quantization == "fp8"
    return model.at_8_bits() if is_fp8 and model.can_round_dense else None


def footprint_of(config: Any, checkpoint: Checkpoint, card: Card) -> Footprint | None:
    parallel, cache = config.parallel_config, config.cache_config
    stored = _model(config, checkpoint) if checkpoint.family.experts else None
    if not (model := stored and _as_loaded(config, stored)):
        return None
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
        HALF if cache.cache_dtype in ("auto", "float16", "bfloat16") else 1,
        cache.kv_cache_memory_bytes or 0,
    )


def check_gpu_fit(config: Any, checkpoint: Checkpoint, cards: list[Card]) -> None:
    """Refuses what cannot fit, and warns of what may not.

    If some cards lie on other machines, vLLM's own check is the first.
    """
    parallel = config.parallel_config
    if len(cards) < parallel.world_size:
        return
    # Stages may be given unequal parts.
    card = (max if parallel.pipeline_parallel_size > 1 else min)(cards, key=lambda card: card.free)
    if not (gpu := footprint_of(config, checkpoint, card)):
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
    is_plain = gpu.model.attention.is_plain and parallel.decode_context_parallel_size == 1
    is_kv_known = gpu.stated_kv or (is_plain and gpu.kv_value_bytes == HALF)
    doubt = gpu.doubt + gpu.needs.kv * (1 - 1 / KV_SLACK if is_kv_known else 1)
    if gpu.spare + doubt < budget:
        raise HybridMoEError(message)
    logger.warning("By estimate, %s", message)


def _expected_device_bytes(config: Any, checkpoint: Checkpoint) -> int:
    if not (cards := cards_for(config.parallel_config) if current_platform.is_cuda() else []):
        return 0
    total, speculation = min(card.total for card in cards), config.speculative_config
    free = min(total - OTHERS_BYTES, *(card.free for card in cards))
    draft = speculation and speculation.draft_model_config
    has_other_model = draft and draft.model != config.model_config.model
    gpu = footprint_of(config, checkpoint, Card(total, free))
    if not gpu or has_other_model or config.cache_config.num_gpu_blocks_override:
        return 0
    uncounted = 0
    if speculation or config.model_config.is_multimodal_model:
        stored = _model(config, checkpoint)
        assert stored
        uncounted = max(checkpoint.dense_bytes - stored.dense.nbytes, 0)
    return max(gpu.spare - gpu.doubt - uncounted, 0)


def expect_devices(config: Any, checkpoint: Checkpoint) -> None:
    """Notes what each worker's GPU will at least have for experts, while no worker has started.

    It goes to the workers in the one part of the configuration that no cache key covers.
    """
    config.device_config.hybrid_moe_bytes = _expected_device_bytes(config, checkpoint)


def devices_for(config: Any) -> Devices:
    own, parallel = settings_for(config).device_budget, config.parallel_config
    if own == "auto":
        # A program may build its configuration by hand, and so pass by the checks at the start.
        own = Budget(getattr(config.device_config, "hybrid_moe_bytes", 0))
    return Devices(own, parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
