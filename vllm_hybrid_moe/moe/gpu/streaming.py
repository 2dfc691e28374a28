"""Long batches: moving experts to the device in waves, while the pool works on the others."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.layout import GROUP
from vllm_hybrid_moe.moe.gpu.cache import ExpertCache
from vllm_hybrid_moe.moe.gpu.division import Division
from vllm_hybrid_moe.moe.gpu.interface import Device, Event
from vllm_hybrid_moe.moe.gpu.link import STAGING_BYTES, Link
from vllm_hybrid_moe.moe.gpu.slots import ABSENT, SlotLayout
from vllm_hybrid_moe.pack.layer import by_layer
from vllm_hybrid_moe.pool.base import Pool
from vllm_hybrid_moe.triton_kernels.operands import ROUTES_DTYPES, Routes

MIN_BUFFERS, STAGING_BUFFERS = 4, 2


def ring_bytes(layer_bytes: int, hidden: int, tokens: int) -> int:
    """Of all the waves' buffers: enough to keep the link busy through a layer's attention.

    By its arithmetic on an RTX 4090, that lasts as long as hidden² / 128 bytes a token on PCIe 4.
    The CPU's look at the plan takes some milliseconds too.
    """
    return min(layer_bytes * 3 // 4, max(tokens * hidden**2 // 128, 2 * STAGING_BYTES))


class _Buffer:
    def __init__(self, device: Device, size: int) -> None:
        self.room = torch.zeros(size, dtype=torch.uint8, device=device.place)
        self.arrived = self.used = device.record_event()


class Wave(NamedTuple):
    buffer: _Buffer
    experts: np.ndarray
    starts: np.ndarray  # int64 [slot, all experts]: in the buffer, or ABSENT


class GpuStreamer:
    def __init__(
        self,
        device: Device,
        link: Link,
        pool: Pool,
        cache: ExpertCache,
        layouts: Mapping[int, SlotLayout],
        max_num_tokens: int,
        dtype: torch.dtype,
    ) -> None:
        self._device, self._link, self._pool, self._cache = device, link, pool, cache
        self._layouts, self._next_layer = layouts, dict(pairwise(layouts))
        shape, top_k = next(iter(layouts.values())).layer.shape, pool.channel.shape.top_k
        sizes = by_layer([layout.sizes.sum(0) for layout in layouts.values()])
        ahead = max_num_tokens if link.is_direct else 0
        ring = ring_bytes(int(sizes.sum(1).max()), shape.hidden, ahead)
        share = ring // max(MIN_BUFFERS, ring // STAGING_BYTES) // GROUP * GROUP
        self.wave_bytes = max(share, int(sizes.max()))
        count = max(ring // self.wave_bytes, 2)
        self._ring = deque(_Buffer(device, self.wave_bytes) for _ in range(count))
        # Pinned buffers, if the link needs them, each with the end of its last copy.
        self._staging: deque[tuple[Tensor, Event]] = deque()
        # The layer that was sent ahead of its plan, and those waves.
        self._early: tuple[int | None, list[Wave]] = None, []
        self._pool_caller = ThreadPoolExecutor(1, "hybrid-moe-pool")
        self.sent_bytes = 0

        def both(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
            on_device = torch.zeros(shape, dtype=dtype, device=device.place)
            return device.host_buffer(shape, dtype), on_device

        self.sent = Routes(*(device.host_buffer((max_num_tokens, top_k), t) for t in ROUTES_DTYPES))
        most = sizes.shape[1]
        self._no_slots = torch.full((2 * most,), ABSENT, device=device.place)
        self._uses = both((most,), torch.int32)
        # For the cache's experts, and for each wave.
        self._tables = both(((most + 1) * 2 * most,), torch.int64)
        self._pool_tokens = device.host_buffer((max_num_tokens,), torch.int32)
        # Each token's row in `y`, or -1.
        self._rows, self.pool_rows = both((max_num_tokens,), torch.int32)
        self._x = device.host_buffer((max_num_tokens, shape.hidden), dtype)
        self.y = device.host_buffer((1, max_num_tokens, shape.padded_hidden), torch.float32)

    def for_routing(self, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        """A table that holds no expert, and room for their uses on the host and on the device."""
        on_host, on_device = (uses[:experts] for uses in self._uses)
        return self._no_slots[: 2 * experts].view(2, -1), on_host, on_device.zero_()

    def held(self, index: int) -> np.ndarray:
        """bool [slot, experts]: in the cache, or sent ahead."""
        early = (wave.starts != ABSENT for wave in self.early_waves(index))
        return np.any([self._cache.addresses(index) != ABSENT, *early], 0)

    def early_waves(self, index: int) -> list[Wave]:
        return self._early[1] if self._early[0] == index else []

    def forget(self) -> None:
        """What was sent ahead counts on the cache's staying as it is."""
        self._early = None, []

    def run(
        self, index: int, division: Division, x: Tensor, compute: Callable[[Tensor], None]
    ) -> None:
        """Leaves the pool's share in `y`. The device must have run all earlier work.

        `compute` queues the pairs of the experts in a table of addresses [slot, experts].
        """
        device, layout, early = self._device, self._layouts[index], self.early_waves(index)
        waves = [*early, *self.plan_waves(layout, division.order, division.lacking)]
        pool_share = self._pool_caller.submit(
            self._run_pool, index, division, self._send_rows(x, division.pool_rows)
        )
        try:
            tables = self._send_tables(self._cache.addresses(index), waves)
            compute(tables[0])
            for number, wave in enumerate(waves):
                if number >= len(early):
                    self.send(layout, wave, division.widths)
                device.wait_event(wave.buffer.arrived)
                compute(tables[1 + number])
                if not number:  # Only now, so that the device and the link have work meanwhile.
                    adopted = self._cache.adopt(index, self._whole_slots(layout, waves, division))
                for slot, expert, target in adopted:
                    if (start := wave.starts[slot, expert]) != ABSENT:
                        device.copy(target, wave.buffer.room[start : start + len(target)])
                wave.buffer.used = device.record_event()
            self._send_ahead(self._next_layer.get(index), len(waves))
        finally:
            pool_share.result()

    def plan_waves(
        self, layout: SlotLayout, experts: np.ndarray, lacking: np.ndarray
    ) -> Iterator[Wave]:
        """Each takes the next buffer in turn, for the slots `lacking` of as many as fit."""
        while len(experts):
            sizes = (layout.sizes * lacking)[:, experts].T
            ends = sizes.cumsum().reshape(sizes.shape)
            count = int((ends[:, 1] <= self.wave_bytes).sum())
            own, experts, starts = experts[:count], experts[count:], np.full(lacking.shape, ABSENT)
            # An empty slot counts as present.
            is_there = lacking[:, own] | (layout.sizes[:, own] == 0)
            starts[:, own] = np.where(is_there, (ends - sizes)[:count].T, ABSENT)
            self._ring.rotate()
            yield Wave(self._ring[0], own, starts)

    def send(self, layout: SlotLayout, wave: Wave, widths: np.ndarray | None = None) -> None:
        """Queues the copies, for when the buffer's last wave has been run."""
        device, link, buffer = self._device, self._link, wave.buffer
        copies = [
            copy
            for expert, starts in zip(wave.experts, wave.starts.T[wave.experts], strict=True)
            for slot, start in enumerate(starts.tolist())
            if start != ABSENT
            for copy in layout.copies(
                expert, slot, buffer.room, start, None if widths is None else widths[:, expert]
            )
        ]
        if len(self._staging) < STAGING_BUFFERS:
            staging = link.staging(self.wave_bytes)
        else:
            staging, emptied = self._staging.popleft()
            emptied.synchronize()
        jobs = link.gather(copies, staging)
        with device.copy_stream():
            device.wait_event(buffer.used)
            link.send(copies, staging, jobs)
            buffer.arrived = device.record_event()
        if staging is not None:
            self._staging.append((staging, buffer.arrived))
        self.sent_bytes += sum(len(copy.target) for copy in copies)

    def _send_ahead(self, index: int | None, most_waves: int) -> None:
        """The experts that the next layer is likeliest to want, while its attention runs."""
        self.forget()
        # Staging would hold up the CPU, which has that attention to queue.
        if index is None or not self._link.is_direct:
            return
        lacking, layout = self._cache.addresses(index) == ABSENT, self._layouts[index]
        likeliest = np.argsort(-self._cache.chances(index), kind="stable")
        waves = self.plan_waves(layout, likeliest[lacking.any(0)[likeliest]], lacking)
        self._early = index, list(islice(waves, min(most_waves, len(self._ring))))
        for wave in self._early[1]:
            self.send(layout, wave)

    def _whole_slots(self, layout: SlotLayout, waves: list[Wave], division: Division) -> np.ndarray:
        """bool [slot, experts]: those that the waves bring with no block left out."""
        is_cut = division.widths < layout.layer.shape.blocks
        is_cut[1] &= layout.sizes[1] > 0
        present = np.any([wave.starts != ABSENT for wave in waves], 0)
        return present & ~(is_cut & np.isin(np.arange(is_cut.shape[1]), division.order))

    def _send_tables(self, cached: np.ndarray, waves: list[Wave]) -> Tensor:
        """An expert is in one of them, so that each pair is run once."""
        size = (1 + len(waves)) * cached.size
        on_host, on_device = (tables[:size].view(-1, *cached.shape) for tables in self._tables)
        first, *others = on_host.fill_(ABSENT).numpy()
        first[:] = cached
        for table, (buffer, experts, starts) in zip(others, waves, strict=True):
            own = np.where(starts != ABSENT, starts + buffer.room.data_ptr(), cached)
            table[:, experts], first[:, experts] = own[:, experts], ABSENT
        self._device.copy(on_device, on_host)
        return on_device

    def _send_rows(self, x: Tensor, rows: np.ndarray) -> Event:
        """Only the pool's tokens cross the link, either way."""
        device, tokens, places = self._device, self._pool_tokens[: len(rows)], self._rows.numpy()
        tokens.numpy()[:], places[:] = rows, -1
        places[rows] = np.arange(len(rows))
        device.copy(self.pool_rows, self._rows)
        chosen = x.index_select(0, tokens.to(device.place, non_blocking=True))
        device.copy(self._x[: len(rows)], chosen)
        return self._device.record_event()

    def _run_pool(self, index: int, division: Division, has_x: Event) -> None:
        x = self._x[: len(division.pool_rows)]
        has_x.synchronize()
        self._pool.run(index, x, division.pool_plan, out=self.y[0, : len(x), : x.shape[1]])
