"""One copy of the weights, with each unit's blocks on its own NUMA node.

The page cache would keep a block wherever it was first read. This copy is a sparse file in memory
with the pack's offsets. The worker owns it, so a restarted unit has nothing to load.
"""

import mmap
import os
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from vllm_hybrid_moe.native.team import bind_memory
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.native.weights import shard_runs
from vllm_hybrid_moe.pack.layer import PackedLayer
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pool.actor import node_for
from vllm_hybrid_moe.pool.topology import Site

COPIERS_FOR_EACH_UNIT = 8


class NearMemory:
    def __init__(
        self, pack: Pack, layers: Mapping[int, PackedLayer], holders: Mapping[Shard, Site]
    ) -> None:
        file = os.memfd_create("hybrid-moe-weights")
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, pack.data.nbytes)
        self.path = f"/proc/{os.getpid()}/fd/{file}"
        self._pack, self._data = pack, np.frombuffer(mmap.mmap(file, pack.data.nbytes), np.uint8)
        # The same layers, for the worker's own use. They have the holders' blocks only.
        self.layers = {index: self._fill(layer, holders) for index, layer in layers.items()}

    def _fill(self, layer: PackedLayer, holders: Mapping[Shard, Site]) -> PackedLayer:
        origin = self._pack.data.ctypes.data
        table, starts = layer.table(origin), [plane.data_ptr() - origin for plane in layer.planes]

        def copy(shard: Shard, copier: int) -> None:
            _move_to(holders[shard], layer.shape.nbytes)
            runs = np.array_split(shard_runs({0: table}, shard), copiers)[copier]
            for first, size in runs.tolist():
                self._data[first : first + size] = self._pack.data[first : first + size]

        copiers = min(COPIERS_FOR_EACH_UNIT, *(site.threads for site in holders.values()))
        with ExitStack() as stack:
            # A thread that has served one holder is bound to its node.
            pools = [stack.enter_context(ThreadPoolExecutor(copiers)) for _ in holders]
            tasks = product(zip(pools, holders, strict=True), range(copiers))
            for task in [pool.submit(copy, shard, n) for (pool, shard), n in tasks]:
                task.result()
        spans = [slice(s, s + plane.numel()) for s, plane in zip(starts, layer.planes, strict=True)]
        self._pack.forget(layer.spans(np.ones(layer.shape.experts, bool)))
        return replace(layer, planes=tuple(torch.from_numpy(self._data[span]) for span in spans))


def _move_to(site: Site, needed: int) -> None:
    """A page lies where it is first touched. If this is refused, so is the unit, which warns."""
    with suppress(OSError):
        os.sched_setaffinity(0, site.cpus)
    with suppress(OSError):
        if (node := node_for(site, needed)) is not None:
            bind_memory(node)
