"""`device_budget="auto"`: the bases get what vLLM and one full-length request leave."""

import logging
from typing import Any

import torch

from vllm_hybrid_moe.capacity.footprint import GPU_MARGIN, KV_SLACK
from vllm_hybrid_moe.moe.gpu.workspace import Workspace
from vllm_hybrid_moe.plugin.configuration import settings_for

logger = logging.getLogger(__name__)


def reserve_spare_memory(worker: Any, available: int, workspaces: list[Workspace]) -> int:
    """`available` is what vLLM would give the KV cache. Returns what it may give it now."""
    config = worker.vllm_config
    if not workspaces or settings_for(config).device_budget != "auto":
        return available
    if is_fixed := bool(config.cache_config.kv_cache_memory_bytes):
        # torch still holds the profile run's activations. The graphs are yet to come.
        spare = torch.cuda.mem_get_info(worker.device)[0] - available - 2 * GPU_MARGIN
    else:
        layers = worker.get_kv_cache_layer_configs().values()
        needed = KV_SLACK * sum(layer.max_memory_usage_bytes(config) for layer in layers)
        spare = available - round(needed) - GPU_MARGIN - worker.peak_activation_memory

    whole = sum(workspace.cache.pack_bytes for workspace in workspaces)
    for workspace in workspaces:
        workspace.reserve(max(spare, 0) * workspace.cache.pack_bytes // whole)
    if not (taken := sum(workspace.cache.nbytes for workspace in workspaces)):
        logger.warning(
            "The KV cache leaves no room on the GPU for expert bases, so the CPU will decode every "
            "expert. Lower --max-model-len, or set `device_budget`."
        )
    return available if is_fixed else available - taken
