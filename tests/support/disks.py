"""Packs on the real disk, pools that stream them, and what the system says that they take."""

import ctypes
import mmap
from pathlib import Path

import numpy as np

from vllm_hybrid_moe.native.disk import DiskCounts, Policy
from vllm_hybrid_moe.native.unit import WHOLE
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.scan import scan
from vllm_hybrid_moe.pack.writer import write_pack
from vllm_hybrid_moe.pool.local import LocalPool


def stored(folder, layers):
    write_pack(folder / "pack.gguf", Origin("", "", ""), layers)
    return Pack(folder / "pack.gguf")


def streaming_pool(pack, share, top_k=2, threads=1, policy=None, shard=WHOLE, **options):
    disk = scan(pack, pack.layers, round(share * pack.nbytes), shard)
    disk = disk._replace(policy=policy or Policy())
    return LocalPool(pack.layers, top_k, threads, disk=disk, shard=shard, **options)


def counts(pool):
    return DiskCounts.of(pool.channel.counters)


def page_cache_bytes(path):
    with path.open("rb") as file:
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    pages = np.zeros(-(-len(data) // mmap.PAGESIZE), np.uint8)
    mincore = ctypes.CDLL(None).mincore
    assert mincore(data.ctypes, ctypes.c_size_t(len(data)), pages.ctypes) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


def cache_resident_bytes(pid="self"):
    """The kernel's count, for mappings with the flags that the cache gives its shelves."""
    total = 0
    with Path(f"/proc/{pid}/smaps").open() as lines:
        for name, *values in map(str.split, lines):
            if name == "Rss:":
                size = int(values[0]) * 1024
            elif name == "VmFlags:" and {"dc", "nh"} <= set(values):
                total += size
    return total
