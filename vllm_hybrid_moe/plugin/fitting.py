"""The checks of `hybrid-moe plan`, made before a conversion that may take hours."""

import logging
from typing import Any

from vllm_hybrid_moe.capacity.attention import UnknownAttentionError
from vllm_hybrid_moe.capacity.footprint import KV_SLACK, Footprint, dense_ram, require_ram
from vllm_hybrid_moe.capacity.hardware import Split
from vllm_hybrid_moe.capacity.model import HALF, Model
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError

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


def _changes_dense_size(config: Any, model: Model) -> bool:
    offload = config.offload_config
    is_offloaded = offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    return bool(
        is_offloaded or (config.model_config.quantization and not model.quantisation.method)
    )


def check_gpu_fit(config: Any, checkpoint: Checkpoint, gpus: list[int]) -> None:
    """`gpus` has the memory of each card here. Refuses what cannot fit, and warns of what may not.

    All count as the largest. If some lie on other machines, vLLM's own check is the first.
    """
    parallel, cache, served = config.parallel_config, config.cache_config, config.model_config
    split = Split(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
    model = _model(config, checkpoint)
    if not model or len(gpus) < split.workers or _changes_dense_size(config, model):
        return
    # With -1, vLLM takes as long a context as fits.
    context = 1 if served.original_max_model_len == -1 else served.max_model_len
    is_half = cache.cache_dtype in ("auto", "float16", "bfloat16")
    footprint = Footprint(
        model,
        round(max(gpus) * (cache.gpu_memory_utilization or 1)),
        split,
        context,
        config.scheduler_config.max_num_batched_tokens,
        HALF if is_half else 1,
    )
    if footprint.spare >= 0:
        return
    needs = footprint.needs
    is_known = model.attention.is_plain and is_half and parallel.decode_context_parallel_size == 1
    if needs.dense + (needs.kv / KV_SLACK if is_known else 0) > footprint.memory:
        raise HybridMoEError(footprint.shortfall())
    logger.warning("By estimate, %s", footprint.shortfall())
