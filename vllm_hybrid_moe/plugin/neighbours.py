"""Sharing a machine among an engine's workers. Under Ray, vLLM does not say which are on it."""

import logging
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from vllm.platforms import current_platform

from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.machine import cpu_quota, numa_nodes, physical_cores, usable_cores
from vllm_hybrid_moe.pool.topology import Tenant, share_of

logger = logging.getLogger(__name__)

# With this many cores, one is left for the thread that feeds the GPU. It would otherwise take
# turns with a pinned thread, which all the others wait for.
SPARE_A_CORE_FROM = 4


class _Worker(NamedTuple):
    rank: int
    machine: str
    container: str
    tenant: Tenant


class _Share(NamedTuple):
    workers: int
    threads: int


_share: _Share | None = None


def workers_here(parallel_config: Any) -> int:
    """On this machine, this one included. Outside a worker it is vLLM's guess."""
    return _share.workers if _share else parallel_config.local_world_size


def own_threads(parallel_config: Any) -> int:
    threads = _share.threads if _share else usable_cores() // workers_here(parallel_config)
    spares_a_core = threads >= SPARE_A_CORE_FROM and not current_platform.is_cpu()
    return threads - 1 if spares_a_core else max(1, threads)


def gpu_node(local_rank: int) -> int | None:
    return current_platform.get_device_numa_node(local_rank) if numa_nodes() > 1 else None


def take_own_cores(config: Any, near_node: int | None = None) -> None:
    """Every worker calls this, once they are connected. Its pool then keeps to its affinity."""
    global _share
    if config.parallel_config.world_size == 1:
        return
    from vllm.distributed import get_world_group

    world, boot = get_world_group(), Path("/proc/sys/kernel/random/boot_id").read_text()
    own = _Worker(world.rank, boot, socket.gethostname(), Tenant(physical_cores(), near_node))
    everyone = [own] * world.world_size
    torch.distributed.all_gather_object(everyone, own, world.cpu_group)
    here = [worker for worker in everyone if worker.machine == own.machine]
    cores = share_of([worker.tenant for worker in here], here.index(own))
    quota = cpu_quota() / [worker.container for worker in here].count(own.container)
    _share = _Share(len(here), int(min(len(cores), quota)))
    asked = Settings.from_additional_config(config.additional_config).threads
    # Stages take turns on a lone request, so a user may want each to have more than its share.
    if asked == "auto" or asked <= len(cores):
        _confine([cpu for core in cores for cpu in core.cpus])


def _confine(cpus: list[int]) -> None:
    try:
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cpus)
    except OSError as error:
        logger.warning("This worker could not be kept to its own cores (%s).", error.strerror)
