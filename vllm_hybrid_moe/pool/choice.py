"""From the settings to a running pool."""

from collections.abc import Iterable

from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.machine import physical_cores
from vllm_hybrid_moe.native.unit import WHOLE, Shard, Waiting
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pool.base import Pool
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.pool.ray_pool import RayPool
from vllm_hybrid_moe.pool.topology import choose_sites


def count_units(settings: Settings) -> int:
    threads = settings.thread_count()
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


def start_pool(
    pack: Pack,
    layers: Iterable[int],
    top_k: int,
    settings: Settings,
    shard: Shard = WHOLE,
    waiting: Waiting | None = None,
) -> Pool:
    """`waiting` is for a device that goes on working while the pool does."""
    units, threads = count_units(settings), settings.thread_count()
    if settings.pool == "ray" or units > 1:
        asked = None if settings.units == "auto" else units
        return RayPool(pack, layers, top_k, threads, units=asked, shard=shard, waiting=waiting)
    chosen = {index: pack.layers[index] for index in layers}
    return LocalPool(chosen, top_k, threads, shard=shard, waiting=waiting)
