"""Long batches: moving experts to the device in waves, while the pool works on the others."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.layout import GROUP, Work, groups_in
from vllm_hybrid_moe.moe.gpu.cache import ABSENT
from vllm_hybrid_moe.moe.gpu.interface import Device
from vllm_hybrid_moe.moe.gpu.slots import (
    BASE_SLOT,
    RESIDUAL_SLOT,
    STAGING_BYTES,
    Gatherer,
    SlotLayout,
)
from vllm_hybrid_moe.pool.base import Pool
from vllm_hybrid_moe.routing.placement import Costs, Demand, place
from vllm_hybrid_moe.routing.plan import Plan
from vllm_hybrid_moe.triton_kernels.operands import ROUTES_DTYPES, Routes, Store

# A small layer is cut this often too, so that its copies overlap its kernels.
MIN_WAVES = 4


class Division(NamedTuple):
    """One layer's work, between the device and the pool."""

    # int64 [base or residual, experts]: the bytes to send, of the prefix that any pair needs.
    sizes: np.ndarray
    moved: np.ndarray  # bool [experts]
    order: np.ndarray  # those experts, as they are to be sent
    device_work: np.ndarray  # uint8 [tokens, top_k]
    pool_plan: Plan


def divide(
    sent: Routes, layout: SlotLayout, resident: np.ndarray, costs: Costs, round_tokens: int
) -> Division:
    """From the router's plan. With many tokens the pool gains nothing from a partial.

    A pair with a price stays on the pool, since the grouped kernels would read all its planes.
    """
    experts, gates, blocks, prices, work = (field.numpy() for field in sent[:-1])
    critical, priced = work >= Work.FULL, prices > 0
    asked = (work != Work.SKIP) & ~priced
    demand = Demand(layout.layer.shape, experts, critical, blocks * asked, layout.shard)
    moved = place(demand, resident, costs, round_tokens)
    sizes = layout.narrow_bytes(demand.widths)
    sizes[0] *= ~resident
    # Widest first, as in CRISP: each wave's kernels hide the next copy, and the last are the least.
    order = np.argsort(-(demand.plain * ~resident[:, None] + demand.critical).sum(1), kind="stable")

    # A padding token may name any expert, or none.
    named = experts * asked
    on_pool = priced | asked & ~moved[named] & (critical | ~resident[named])
    on_device = ~on_pool & (layout.shard.blocks_below(experts, blocks) > 0)
    device_work = (on_device * (critical + Work.BASE)).astype(np.uint8)
    pool_plan = Plan(*map(torch.from_numpy, (experts, gates, critical, blocks * on_pool, prices)))
    return Division(sizes, moved, order[moved[order]], device_work, pool_plan)


class _Buffer:
    """Half of the double buffer. A wave is its two tables of offsets, and then its slots."""

    def __init__(self, device: Device, size: int) -> None:
        self.on_host = device.host_buffer((size,), torch.uint8)
        self.on_device = torch.zeros(size, dtype=torch.uint8, device=device.place)
        self.arrived = self.used = device.record_event()


class GpuStreamer:
    def __init__(
        self,
        device: Device,
        pool: Pool,
        layouts: Sequence[SlotLayout],
        gatherer: Gatherer,
        max_num_tokens: int,
        dtype: torch.dtype,
    ) -> None:
        self._device, self._pool, self._gatherer = device, pool, gatherer
        shape, top_k = layouts[0].layer.shape, pool.channel.shape.top_k
        self._table_bytes = 2 * shape.experts * torch.int64.itemsize
        self._first_slot = groups_in(self._table_bytes) * GROUP
        sizes = np.stack([layout.base_bytes + layout.residual_bytes for layout in layouts])
        room = max(min(STAGING_BYTES, sizes.sum(1).max() // MIN_WAVES), sizes.max())
        self.wave_bytes = self._first_slot + int(room)
        self._buffers = [_Buffer(device, self.wave_bytes) for _ in range(2)]
        self.sent = Routes(*(device.host_buffer((max_num_tokens, top_k), t) for t in ROUTES_DTYPES))
        self.x = device.host_buffer((max_num_tokens, shape.hidden), dtype)
        self._y = device.host_buffer((1, max_num_tokens, shape.padded_hidden), torch.float32)
        self._pool_caller = ThreadPoolExecutor(1, "hybrid-moe-pool")
        self.sent_bytes = 0

    def run(
        self,
        step: Any,
        index: int,
        layout: SlotLayout,
        cached: Store,
        division: Division,
        out: Tensor,
    ) -> None:
        """The device must have filled `x`, and be done with every earlier round."""
        pool_share = self._pool_caller.submit(self._run_pool, index, division.pool_plan)
        try:
            step.run_base(cached)
            for wave in self._waves(division):
                buffer = self.send(layout, wave, division.sizes)
                bases, residuals = self._stores(buffer)
                self._device.wait_event(buffer.arrived)
                if is_absent := division.sizes[0, wave[0]] > 0:
                    step.run_base(bases)
                step.run_full(bases if is_absent else cached, residuals)
                buffer.used = self._device.record_event()
        finally:
            pool_share.result()
        step.finish(self._y, out)

    def warm_up(self, step: Any) -> None:
        """Compile what only a wave launches. The step must have no work."""
        step.run_full(*self._stores(self._buffers[0]))

    def _run_pool(self, index: int, plan: Plan) -> None:
        y = self._y.numpy()[0, : len(plan.blocks)]
        y.fill(0)
        rows = plan.blocks.any(1).nonzero()[:, 0]
        share = self._pool.run(index, self.x[rows], Plan(*(field[rows] for field in plan)))
        y[rows.numpy(), : share.shape[1]] = share.numpy()

    def _waves(self, division: Division) -> Iterator[np.ndarray]:
        """A launch reads bases from one place, so cached experts have waves of their own."""
        pending = division.order
        while len(pending):
            is_absent = division.sizes[0, pending] > 0
            alike = np.flatnonzero(is_absent == is_absent[0])
            taken = alike[: self.fitting(division.sizes[:, pending[alike]])]
            yield pending[taken]
            pending = np.delete(pending, taken)

    def fitting(self, sizes: np.ndarray) -> int:
        """How many of these experts, from the first, make one wave."""
        return int((self._first_slot + sizes.sum(0).cumsum() <= self.wave_bytes).sum())

    def send(self, layout: SlotLayout, wave: np.ndarray, sizes: np.ndarray) -> _Buffer:
        """Returns once the copy is queued on the copy stream."""
        device = self._device
        self._buffers.reverse()
        buffer = self._buffers[0]
        buffer.arrived.synchronize()
        room, end, pieces = buffer.on_host.numpy(), self._first_slot, []
        tables = room[: self._table_bytes].view(np.int64).reshape(2, -1)
        tables.fill(ABSENT)
        for expert in wave.tolist():
            for part, planes in enumerate((BASE_SLOT, RESIDUAL_SLOT)):
                # An empty residual counts as present. No pair reads one that was not needed.
                tables[part, expert] = end
                if size := int(sizes[part, expert]):
                    pieces += layout.pieces(expert, planes, room[end : end + size])
                    end += size
        self._gatherer.run(pieces)
        with device.copy_stream():
            device.wait_event(buffer.used)
            device.copy(buffer.on_device[:end], buffer.on_host[:end])
            buffer.arrived = device.record_event()
        self.sent_bytes += end - self._first_slot
        return buffer

    def _stores(self, buffer: _Buffer) -> tuple[Store, Store]:
        bases, residuals = buffer.on_device[: self._table_bytes].view(torch.int64).view(2, -1)
        return Store(buffer.on_device, bases), Store(buffer.on_device, residuals)
