"""An expert's planes as they lie on the device, and gathering them from the pack."""

import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.channel import Channel, Status
from vllm_hybrid_moe.native.disk import DirectFile, Disk
from vllm_hybrid_moe.native.library import cpu_ext
from vllm_hybrid_moe.native.memory import guarded
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.pack.layer import PackedLayer, Plane

logger = logging.getLogger(__name__)

BASE_SLOT = (Plane.SCALES, Plane.BASE)
RESIDUAL_SLOT = (Plane.RESIDUAL,)
# The most that is sent in one go, unless one expert is larger.
STAGING_BYTES = 128 * 2**20
# One core copies at about half the speed of a PCIe 4 link.
GATHERING_THREADS = 4
PIECE_BYTES = 4 * 2**20

# Copies some blocks into a slot.
Piece = Callable[[], None]


class SlotLayout:
    """One layer's slots. They hold the blocks of `shard` alone, in the room of `blocks`.

    Given a file and the layer's pieces in it, they are filled from there and not from `layer`.
    """

    def __init__(
        self, layer: PackedLayer, shard: Shard, on_disk: tuple[DirectFile, np.ndarray] | None = None
    ) -> None:
        self.layer, self.shard, self._on_disk = layer, shard, on_disk
        self._guard = cpu_ext.Guard.of(layer.planes[Plane.BASE].data_ptr())
        self.blocks = -(-layer.shape.blocks // shard.shards)
        self._plane_bytes = layer.shape.block_bytes * self.blocks
        # int64 [experts]
        self.base_bytes = self._plane_bytes[list(BASE_SLOT)].sum(0)
        self.residual_bytes = self._plane_bytes[Plane.RESIDUAL]

    def narrow_bytes(self, widths: np.ndarray) -> np.ndarray:
        """Of slots that end after so many of an expert's blocks. Both: [base or residual, experts].

        The scales keep their full room, since the kernels find the base behind it.
        """
        own = self.shard.blocks_below(np.arange(widths.shape[1]), widths)
        sizes = own * self.layer.shape.block_bytes[[Plane.BASE, Plane.RESIDUAL]]
        sizes[0] += self._plane_bytes[Plane.SCALES] * (own[0] > 0)
        return sizes

    def pieces(self, expert: int, planes: tuple[Plane, ...], slot: np.ndarray) -> list[Piece]:
        """The copies that fill a slot at the start of the bytes `slot`, as far as those go."""
        shape, pieces = self.layer.shape, list[Piece]()
        own = range(self.shard.first_block(expert), shape.blocks, self.shard.shards)
        for plane in planes:
            if not (size := int(shape.block_bytes[plane, expert])):
                continue
            count, step = min(len(own), len(slot) // size), PIECE_BYTES // size + 1
            target = slot[: count * size].reshape(count, size)
            for first in range(0, count, step):
                some = own[:count][first : first + step]
                blocks = slice(some.start, some.stop, some.step)
                pieces.append(
                    partial(self._copy, target[first : first + step], expert, plane, blocks)
                )
            slot = slot[self._plane_bytes[plane, expert] :]
        return pieces

    def _copy(self, target: np.ndarray, expert: int, plane: Plane, blocks: slice) -> None:
        if self._on_disk:
            file, pieces = self._on_disk
            file.copy(target, pieces[expert, plane], blocks)
            return
        stored = self.layer.expert_bytes(plane, expert).numpy()
        with guarded(self._guard):
            np.copyto(target, stored.reshape(-1, target.shape[1])[blocks])


def slot_layouts(
    layers: Mapping[int, PackedLayer], shard: Shard, disk: Disk | None
) -> dict[int, SlotLayout]:
    if disk is None:
        return {index: SlotLayout(layer, shard) for index, layer in layers.items()}
    file = DirectFile(disk.path)
    return {n: SlotLayout(layer, shard, (file, disk.pieces[n])) for n, layer in layers.items()}


class Gatherer:
    """Threads that copy without the GIL. They never call the device, which may be capturing."""

    def __init__(self, threads: int, channel: Channel) -> None:
        self._count, self._channel = min(threads, GATHERING_THREADS), channel
        self._threads = ThreadPoolExecutor(self._count, "hybrid-moe-gather")

    def _copy_all(self, pieces: Iterable[Piece]) -> None:
        try:
            for piece in pieces:
                piece()
        except HybridMoEError as error:
            # Other ranks hear of it only through the channel, and would wait for this one.
            logger.error("%s", error)
            self._channel.end(Status.READ_FAILED)
            raise

    def start(self, pieces: list[Piece]) -> list[Future[None]]:
        # One iterator for all, so that a thread takes a piece when it is free.
        waiting = iter(pieces)
        return [self._threads.submit(self._copy_all, waiting) for _ in range(self._count)]

    def run(self, pieces: list[Piece]) -> None:
        for job in self.start(pieces):
            job.result()
