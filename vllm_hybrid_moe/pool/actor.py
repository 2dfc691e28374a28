"""A unit as a Ray actor. It imports no torch, so it starts in a moment and stays small."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

from vllm_hybrid_moe.machine import node_room, numa_nodes
from vllm_hybrid_moe.native.channel import Channel, ChannelShape
from vllm_hybrid_moe.native.disk import Disk
from vllm_hybrid_moe.native.tables import LayerTable
from vllm_hybrid_moe.native.team import Team, bind_memory
from vllm_hybrid_moe.native.unit import Shard, Unit, Waiting
from vllm_hybrid_moe.native.weights import map_weights, stream_weights
from vllm_hybrid_moe.pool.topology import Site

logger = logging.getLogger(__name__)


class Assignment(NamedTuple):
    weights: str | Disk  # a path is of the pack, or of a copy with its offsets
    tables: dict[int, LayerTable]  # counted from the start of that
    channel_path: str
    channel_shape: ChannelShape
    mailbox: int
    shard: Shard
    site: Site
    memory_node: int | None
    instruction_set: str
    has_holes: bool = False  # as in Pack


def node_for(site: Site, needed: int) -> int | None:
    """The node to bind to, if any. A bound process is killed when its node is full."""
    if site.node is None or numa_nodes() == 1:
        return None
    if needed > node_room(site.node):
        _warn_of_full(site.node)
        return None
    return site.node


@cache
def _warn_of_full(node: int) -> None:
    logger.warning("NUMA node %d is full. Some of its unit's weights will lie further away.", node)


def settle(site: Site, memory_node: int | None) -> tuple[Team, list[str]]:
    """A pinned team with the caller as its first thread, and a warning for whatever was refused."""
    warnings = []
    try:
        if memory_node is not None:
            bind_memory(memory_node)
    except OSError as error:
        warnings.append(
            f"Its memory could not be bound to NUMA node {memory_node} ({error.strerror}), and may "
            "lie further away. In a container, pass `--cap-add SYS_NICE`."
        )
    team = Team(site.threads)
    try:
        for thread in range(site.threads):
            team.pin(thread, site.cpus_of(thread))
    except OSError as error:
        warnings.append(f"Its threads could not be pinned to their cores ({error.strerror}).")
    return team, warnings


@contextmanager
def _anywhere_in(site: Site) -> Iterator[None]:
    """Threads that read the disk inherit the caller's CPUs, and must not all take its one core."""
    pinned = os.sched_getaffinity(0)
    with suppress(OSError):  # `settle` has warned of it
        os.sched_setaffinity(0, site.cpus)
    yield
    with suppress(OSError):
        os.sched_setaffinity(0, pinned)


class UnitActor:
    def attach(self, job: Assignment) -> list[str]:
        team, warnings = settle(job.site, job.memory_node)
        if isinstance(job.weights, Disk):
            weights = stream_weights(job.weights, job.tables, job.shard)
        else:
            weights = map_weights(job.weights, job.has_holes)
        channel = Channel(job.channel_shape, job.channel_path)
        with _anywhere_in(job.site):
            self._unit = Unit(
                channel, job.mailbox, job.tables, weights, team, job.shard, job.instruction_set
            )
        return warnings

    def serve(self, waiting: Waiting) -> None:
        self._unit.serve(waiting)
