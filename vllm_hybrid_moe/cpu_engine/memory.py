"""How much of the RAM goes to the KV cache."""

import torch
from torch import Tensor

from vllm_hybrid_moe.native.memory import allocate

GIB = 2**30
# Of the machine's RAM: the most that the KV cache takes unasked, and the least that it is given.
MAX_CACHE_SHARE = 0.3
MIN_CACHE_SHARE = 0.02
# Left for the API server, the scheduler and the system.
RESERVE = 3 * GIB
# A cache far larger than a CPU can fill only slows the start.
AMPLE_TOKENS = 2**17


def cache_budget(memory: int, weights: int, workers: int) -> int:
    """Each worker's KV bytes, on a machine where each holds `weights` bytes."""
    spare = memory - RESERVE - weights * workers
    return int(min(max(spare, memory * MIN_CACHE_SHARE), memory * MAX_CACHE_SHARE)) // workers


def allocate_kv_cache(raw_size: int, device: torch.device) -> Tensor:
    from vllm.config import get_current_vllm_config

    untouched = torch.from_numpy(allocate(raw_size)).view(torch.int8)
    # A size that the user chose is taken at once, so that memory stays flat afterwards.
    is_chosen = get_current_vllm_config().cache_config.kv_cache_memory_bytes
    return untouched.zero_() if is_chosen else untouched
