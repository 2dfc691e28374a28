"""How fast this machine can read memory and multiply bytes."""

import time

from vllm_hybrid_moe.native.library import cpu_ext, kernels
from vllm_hybrid_moe.native.memory import allocate
from vllm_hybrid_moe.native.team import shared_team

_STREAMS = (1, 2, 4)
_DOT_ROUNDS = 2_000_000


class Limits:
    def __init__(self, threads: int, cold_bytes: int) -> None:
        self._team = shared_team(threads)
        self._memory = allocate(cold_bytes)
        self._memory.fill(1)

    def bandwidth(self) -> float:
        """Bytes a second, by the best of several ways to read."""

        def speed(streams: int) -> float:
            start = time.perf_counter()
            size = cpu_ext.probe_memory(self._team.handle, self._memory, len(self._memory), streams)
            return size / (time.perf_counter() - start)

        return max(map(speed, _STREAMS))

    def int8_peak(self) -> float:
        """Multiply-adds a second."""
        start = time.perf_counter()
        done = cpu_ext.probe_dots(self._team.handle, kernels(), _DOT_ROUNDS)
        return done / (time.perf_counter() - start)
