"""From the settings to a running pool."""

from collections.abc import Iterable, Sequence

from torch import distributed

from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.machine import physical_cores
from vllm_hybrid_moe.native.disk import Disk
from vllm_hybrid_moe.native.unit import WHOLE, Shard, Waiting
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pool.base import Pool
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.pool.member import Member
from vllm_hybrid_moe.pool.ray_pool import RayPool
from vllm_hybrid_moe.pool.topology import choose_sites


def count_units(settings: Settings) -> int:
    """On this machine."""
    threads = settings.thread_count()
    if settings.remote_units and settings.pool == "local":
        raise HybridMoEError(
            'pool="local" has no remote units. Leave `pool` or `remote_units` out.'
        )
    if settings.units == "auto":
        return 1 if settings.pool == "local" else len(choose_sites(physical_cores(), threads))
    if settings.units > 1 and settings.pool == "local":
        raise HybridMoEError('pool="local" has one unit. Leave `units` out, or use pool="ray".')
    if settings.units > threads:
        raise HybridMoEError(
            f"{settings.units} units cannot share {threads} threads. Lower `units`, or raise "
            "`threads`."
        )
    return settings.units


def _remote_members(count: int) -> Sequence[Member]:
    """Each worker has `count`."""
    if not count:
        return ()
    from vllm_hybrid_moe.pool.remote.member import RemoteUnit

    rank, workers = 0, 1
    if distributed.is_initialized():
        rank, workers = distributed.get_rank(), distributed.get_world_size()
    return [RemoteUnit(rank * count + number, workers * count) for number in range(count)]


def start_pool(
    pack: Pack,
    layers: Iterable[int],
    top_k: int,
    settings: Settings,
    shard: Shard = WHOLE,
    waiting: Waiting | None = None,
    disk: Disk | None = None,
) -> Pool:
    """`waiting` is for a device that goes on working while the pool does."""
    units, threads = count_units(settings), settings.thread_count()
    if settings.pool != "ray" and units + settings.remote_units == 1:
        chosen = {index: pack.layers[index] for index in layers}
        return LocalPool(chosen, top_k, threads, shard=shard, waiting=waiting, disk=disk)
    return RayPool(
        pack,
        layers,
        top_k,
        threads,
        units=None if settings.units == "auto" else units,
        others=_remote_members(settings.remote_units),
        shard=shard,
        waiting=waiting,
        disk=disk,
    )
