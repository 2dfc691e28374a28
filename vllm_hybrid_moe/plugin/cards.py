"""The memory of an engine's GPUs, read without making a CUDA context."""

from typing import Any, NamedTuple

from vllm.platforms import current_platform
from vllm.utils.import_utils import import_pynvml

from vllm_hybrid_moe.capacity.footprint import OTHERS_BYTES


class Card(NamedTuple):
    total: int
    free: int


def is_late(args: Any) -> bool:
    """In one of several API servers, which start while the engine is taking the cards."""
    return args._api_process_count > 1 and args._api_process_rank >= 0


def cards_for(parallel_config: Any) -> list[Card]:
    """Those on this machine. If there are fewer than workers, the rest lie on others."""
    count, nvml = min(current_platform.device_count(), parallel_config.world_size), import_pynvml()
    numbers = parallel_config.assigned_physical_gpu_ids or [
        current_platform.device_id_to_physical_device_id(index) for index in range(count)
    ]
    try:
        nvml.nvmlInit()
        try:
            handles = map(nvml.nvmlDeviceGetHandleByIndex, numbers[:count])
            found = [nvml.nvmlDeviceGetMemoryInfo(handle) for handle in handles]
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError:  # as on a GPU that shares the CPU's memory
        totals = map(current_platform.get_device_total_memory, range(count))
        return [Card(total, total) for total in totals]
    if parallel_config.nnodes > 1:
        # Each node makes its own configuration, and all must come to the same.
        return [Card(n.total, n.total - OTHERS_BYTES) for n in found]
    # Ray may choose other cards than these.
    return [Card(n.total, n.total if parallel_config.use_ray else n.free) for n in found]
