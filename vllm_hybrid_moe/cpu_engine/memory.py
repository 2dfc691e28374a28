"""How much of the RAM goes to the KV cache."""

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
