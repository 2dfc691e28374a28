"""The bases that the device holds, and their replacement between steps."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.gpu.interface import Device
from vllm_hybrid_moe.moe.gpu.slots import BASE_SLOT, STAGING_BYTES, Gatherer, SlotLayout
from vllm_hybrid_moe.routing.admission import RecentUse, first_residents
from vllm_hybrid_moe.triton_kernels.operands import Store

ABSENT = -1
# Kernels take the arena's address even when nothing is in it.
MIN_ARENA_BYTES = 128


class ExpertCache:
    """An entry is `row * experts + expert`, with a row for each layer.

    Kernels find a base through a table on the device, which changes only in the main stream's
    order, so a step sees one state throughout. `offsets` is the table as last queued.
    """

    def __init__(
        self, device: Device, layouts: Mapping[int, SlotLayout], top_k: int, gatherer: Gatherer
    ) -> None:
        self._device, self._gatherer = device, gatherer
        self._layouts = list(layouts.values())
        self._rows = {index: row for row, index in enumerate(layouts)}
        self._sizes = np.stack([layout.base_bytes for layout in self._layouts])
        self._recent = RecentUse(self._sizes, top_k)
        shape = self._sizes.shape
        self.offsets = np.full(shape, ABSENT)
        self.nbytes = self.copies = self.hits = self.lookups = 0
        self._arena = torch.zeros(MIN_ARENA_BYTES, dtype=torch.uint8, device=device.place)
        self._table = torch.full(shape, ABSENT, dtype=torch.int64, device=device.place)
        # Never zeroed: the difference of two readings is right even after an overflow.
        self._uses = torch.zeros(shape, dtype=torch.int32, device=device.place)
        self._reading = device.host_buffer(shape, torch.int32)
        self._chores: list[Iterator[None]] = []

    @property
    def whole_bytes(self) -> int:
        return int(self._sizes.sum())

    def store(self, layer: int) -> Store:
        return Store(self._arena, self._table[self._rows[layer]])

    def uses(self, layer: int) -> Tensor:
        return self._uses[self._rows[layer]]

    def resident(self, layer: int) -> np.ndarray:
        return self.offsets[self._rows[layer]] != ABSENT

    def reserve(self, budget: int) -> None:
        """Take at most `budget` bytes, and fill them. Only once, with the device idle."""
        if self.nbytes:
            raise HybridMoEError("The expert cache cannot be resized: graphs hold its address.")
        entries = first_residents(self._sizes, budget)
        if not len(entries):
            return
        device, sizes = self._device, self._sizes.flat[entries]
        try:
            arena = torch.zeros(int(sizes.sum()), dtype=torch.uint8, device=device.place)
        except torch.OutOfMemoryError:
            raise HybridMoEError(
                f"{device.name} has no room for {sizes.sum() / 2**30:.1f} GiB of expert bases. "
                'Lower `device_budget`, or leave it at "auto".'
            ) from None
        # A graph captured before now keeps the old table, where it will never find anything.
        self._superseded = self._arena, self._table
        self._arena, self._table, self.nbytes = arena, self._table.clone(), len(arena)
        room = min(self.nbytes, max(STAGING_BYTES, int(sizes.max())))
        self._staging = device.host_buffer((room,), torch.uint8)
        self._uploads = device.host_buffer((2, *self._sizes.shape), torch.int64)

        places = sizes.cumsum() - sizes
        while len(entries):
            count = self._fitting(entries)
            for job in self._gather(entries[:count]):
                job.result()
            self._send(entries[:count], places[:count])
            device.record_event().synchronize()
            self.offsets.flat[entries[:count]] = places[:count]
            entries, places = entries[count:], places[count:]
        self._publish(self._uploads[1])
        device.record_event().synchronize()
        self._chores = [self._count_uses(), self._replace()]

    def between_steps(self) -> None:
        """Move counting and replacement on as far as they can go without waiting."""
        for chore in self._chores:
            next(chore, None)  # one that has raised is over

    def _count_uses(self) -> Iterator[None]:
        before = None
        while True:
            self._device.copy(self._reading, self._uses)
            read, resident = self._device.record_event(), self.offsets != ABSENT
            yield
            while not read.query():
                yield
            now = self._reading.numpy().copy()
            # The first reading holds the warm-up, which says nothing of real use.
            if before is not None:
                self._recent.note(uses := now - before)
                self.lookups += int(uses.sum())
                self.hits += int(uses[resident].sum())
            before = now

    def _replace(self) -> Iterator[None]:
        device = self._device
        while True:
            incoming, outgoing = self._recent.swaps(self.offsets != ABSENT)
            if not (count := self._fitting(incoming)):
                yield
                continue
            incoming, outgoing = incoming[:count], outgoing[:count]
            jobs = self._gather(incoming)
            while not all(job.done() for job in jobs):
                yield
            for job in jobs:
                job.result()

            places = self.offsets.flat[outgoing]
            self.offsets.flat[outgoing] = ABSENT
            self._publish(self._uploads[0])
            last_read = device.record_event()
            with device.copy_stream():
                device.wait_event(last_read)
                self._send(incoming, places)
                arrived = device.record_event()
            while not arrived.query():
                yield

            device.wait_event(arrived)
            self.offsets.flat[incoming] = places
            self._publish(self._uploads[1])
            self.copies += count

    def _publish(self, upload: Tensor) -> None:
        """Two buffers take turns: the wait for a copy proves that the other has been read."""
        upload.numpy()[:] = self.offsets
        self._device.copy(self._table, upload)

    def _fitting(self, entries: np.ndarray) -> int:
        return int((self._sizes.flat[entries].cumsum() <= len(self._staging)).sum())

    def _gather(self, entries: np.ndarray) -> list[Future[None]]:
        room, pieces = self._staging.numpy(), []
        for entry in entries.tolist():
            row, expert = divmod(entry, self._sizes.shape[1])
            pieces += self._layouts[row].pieces(expert, BASE_SLOT, room)
            room = room[self._sizes.flat[entry] :]
        return self._gatherer.start(pieces)

    def _send(self, entries: np.ndarray, places: np.ndarray) -> None:
        start = 0
        for size, place in zip(self._sizes.flat[entries].tolist(), places.tolist(), strict=True):
            self._device.copy(
                self._arena[place : place + size], self._staging[start : start + size]
            )
            start += size
