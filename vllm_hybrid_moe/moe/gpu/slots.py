"""An expert's planes as they lie on the device, and the copies that put them there."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_hybrid_moe.native.disk import DirectFile, Disk
from vllm_hybrid_moe.native.library import cpu_ext
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.pack.layer import PackedLayer, Plane

# In a table of slots' addresses.
ABSENT = -1


class Copy(NamedTuple):
    """Some columns of some blocks of one expert's plane, which lie together in the slot."""

    layout: "SlotLayout"
    expert: int
    plane: Plane
    blocks: range
    columns: slice
    target: Tensor


class SlotLayout:
    """One layer's slots. They hold the blocks of `shard` alone, in the room of `blocks`.

    Given a file and the layer's pieces in it, they are filled from there and not from `layer`.
    """

    def __init__(
        self, layer: PackedLayer, shard: Shard, on_disk: tuple[DirectFile, np.ndarray] | None = None
    ) -> None:
        self.layer, self.shard, self._on_disk = layer, shard, on_disk
        self.guard = cpu_ext.Guard.of(layer.planes[Plane.BASE].data_ptr())
        self.blocks = -(-layer.shape.blocks // shard.shards)
        # int64 [base or residual slot, experts]
        self.sizes = layer.shape.slot_bytes * self.blocks
        self._planes = [plane.numpy() for plane in layer.planes]

    def copies(
        self, expert: int, slot: int, room: Tensor, start: int, widths: np.ndarray | None = None
    ) -> list[Copy]:
        """Those that fill a slot at `start` in `room`, as far as the expert's Demand.widths."""
        shape, copies = self.layer.shape, []
        for plane, firsts, sizes in shape.slot_parts[slot]:
            width = shape.blocks if widths is None else int(widths[int(plane == Plane.RESIDUAL)])
            own = range(self.shard.first_block(expert), width, self.shard.shards)
            first, size = int(firsts[expert]), int(sizes[expert])
            if size and own:
                target = room[start : start + len(own) * size]
                copies.append(Copy(self, expert, plane, own, slice(first, first + size), target))
            start += self.blocks * size
        return copies

    def source(self, copy: Copy) -> np.ndarray:
        """[blocks, columns], where it lies in RAM."""
        shape, blocks = self.layer.shape, copy.blocks
        start, end = shape.offsets[copy.plane, copy.expert : copy.expert + 2]
        stored = self._planes[copy.plane][start:end].reshape(shape.blocks, -1)
        return stored[blocks.start : blocks.stop : blocks.step, copy.columns]

    def gather(self, copy: Copy, target: np.ndarray) -> None:
        """Into [blocks, columns]."""
        if not self._on_disk:
            return np.copyto(target, self.source(copy))
        file, pieces = self._on_disk
        blocks = slice(copy.blocks.start, copy.blocks.stop, copy.blocks.step)
        file.copy(target, pieces[copy.expert, copy.plane], blocks, copy.columns)


def slot_layouts(
    layers: Mapping[int, PackedLayer], shard: Shard, disk: Disk | None
) -> dict[int, SlotLayout]:
    if disk is None:
        return {index: SlotLayout(layer, shard) for index, layer in layers.items()}
    file = DirectFile(disk.path)
    return {n: SlotLayout(layer, shard, (file, disk.pieces[n])) for n, layer in layers.items()}
