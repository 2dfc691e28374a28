"""Persistent native threads, and where they run."""

import os
from collections.abc import Collection
from functools import cache

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.library import cpu_ext


class Team:
    def __init__(self, threads: int) -> None:
        try:
            self.handle = cpu_ext.start_team(threads)
        except (RuntimeError, MemoryError):
            raise HybridMoEError(
                f"Could not start {threads} threads. Lower `threads`, or raise `ulimit -u`."
            ) from None

    def pin(self, thread: int, cpus: Collection[int]) -> None:
        """Thread 0 is the caller. Raises OSError if the system refuses."""
        mask = _mask(cpus)
        _raise_if(self.handle.pin(thread, mask, len(mask)))


def bind_memory(node: int) -> None:
    """Whatever this thread and its later children first touch goes on that NUMA node."""
    mask = _mask([node])
    _raise_if(cpu_ext.bind_memory(mask, len(mask)))


def _mask(members: Collection[int]) -> bytes:
    return sum(1 << n for n in set(members)).to_bytes((max(members) // 64 + 1) * 8, "little")


def _raise_if(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))


@cache
def shared_team(threads: int) -> Team:
    """One team for all in-process work, so that two never fight for the cores."""
    return Team(threads)


# A child has none of its parent's threads.
os.register_at_fork(after_in_child=shared_team.cache_clear)
