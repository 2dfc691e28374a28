"""The Triton launchers' methods on the CPU's kernels, which are fast enough for a real model.

They read the same slots and write the same buffers as the kernels of a GPU.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.layout import GROUP, TokenFlag, Work, groups_in
from vllm_hybrid_moe.moe.gpu.interface import Kernels
from vllm_hybrid_moe.native.device_pass import DevicePass
from vllm_hybrid_moe.native.tables import EXPERT_PLANES, LayerTable
from vllm_hybrid_moe.native.unit import WHOLE, Shard
from vllm_hybrid_moe.pack.layer import Plane, padded, row_fields
from vllm_hybrid_moe.routing.counts import add_plan
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.routing.router import Router, select_experts
from vllm_hybrid_moe.triton_kernels.operands import DeviceLayer, Routes, Store


@dataclass(frozen=True)
class EmulatedRouter:
    router: Router  # None, if only `plan` is called
    rule: Rule
    experts: int
    top_k: int
    blocks: int
    device: torch.device
    shard: Shard = WHOLE
    counts: Tensor | None = None
    with_base: tuple[Work, Work] = (Work.BASE, Work.FINISH)

    def route(self, logits: Tensor, *others: Any) -> None:
        self.plan(*select_experts(logits, self.router), *others)

    def plan(
        self,
        experts: Tensor,
        gates: Tensor,
        flags: Tensor,
        offsets: Tensor,
        out: Routes,
        uses: Tensor | None,
        sent: Routes | None,
    ) -> None:
        known = (experts >= 0) & (experts < self.experts)
        plan = make_plan(experts.where(known, -1), gates, flags, self.rule, self.blocks)
        asked, (has_base, has_residual) = plan.pool_work(), offsets[:, plan.experts] >= 0
        with_base = torch.tensor((Work.SKIP, *self.with_base), dtype=torch.uint8)[asked.long()]
        device_work = torch.where(has_residual, asked, with_base) * has_base
        pool_work = torch.where(device_work > 0, device_work * (device_work == Work.FINISH), asked)
        own_blocks = self.shard.blocks_below(plan.experts, plan.blocks)
        device_work *= own_blocks > 0
        whole = Routes(plan.experts, plan.gates, plan.blocks, plan.prices, pool_work, device_work)
        own = whole._replace(blocks=own_blocks)
        for field, values in zip((*out, *(sent or ())[:-1]), (*own, *whole), strict=False):
            field.copy_(values)
        if uses is not None:
            live = known & (flags & TokenFlag.PADDING.value == 0)[:, None]
            uses += torch.bincount(plan.experts[live], minlength=self.experts).int()
            if self.counts is not None:
                add_plan(self.counts, plan, flags)


def _biases_of_shard(layer: DeviceLayer) -> np.ndarray | None:
    """For blocks numbered as in a slot. Down's goes with the expert's true first block."""
    if layer.biases is None:
        return None
    gate_up, down = np.split(layer.biases.numpy(), [-layer.groups * GROUP], axis=1)
    blocks = gate_up.reshape(len(gate_up), -1, layer.shape.activation_spec.input_matrices * GROUP)
    shard, experts = Shard(*layer.shard), np.arange(len(blocks))[:, None]
    first = shard.first_block(experts)
    own = np.minimum(first + shard.shards * np.arange(layer.blocks), blocks.shape[1] - 1)
    return np.hstack([blocks[experts, own].reshape(len(blocks), -1), down * (first == 0)])


def _bytes_at(address: int, *shape: int) -> np.ndarray:
    return np.ctypeslib.as_array(ctypes.cast(int(address), ctypes.POINTER(ctypes.c_uint8)), shape)


class EmulatedPass:
    def __init__(
        self,
        max_num_tokens: int,
        top_k: int,
        experts: int,
        hidden: int,
        max_blocks: int,
        *_: object,
        **__: object,
    ) -> None:
        self._native = DevicePass(max_num_tokens, top_k, groups_in(hidden), max_blocks)
        self.totals = torch.zeros(2, dtype=torch.int64)
        self._biases: dict[DeviceLayer, np.ndarray | None] = {}

    def begin(
        self,
        x: Tensor,
        layer: DeviceLayer,
        routes: Routes,
        pool_x: Tensor | None = None,
        grouped: bool | None = None,
        priced: range | None = None,
    ) -> "EmulatedStep":
        rows = pad(x.float(), (0, layer.groups * GROUP - layer.hidden))
        if pool_x is not None:
            pool_x[: len(x)] = rows
        if layer not in self._biases:
            self._biases[layer] = _biases_of_shard(layer)
        total = torch.zeros_like(rows)
        return EmulatedStep(
            self._native, layer, self._biases[layer], routes, rows, total, self.totals
        )


@dataclass(frozen=True)
class EmulatedStep:
    native: DevicePass
    layer: DeviceLayer
    biases: np.ndarray | None
    routes: Routes
    x: Tensor
    total: Tensor
    totals: Tensor

    def write_partials(self, bases: Store, partial: Tensor) -> None:
        if not self.layer.shape.format.splits:
            return
        experts, _, blocks, _, work = pairs = self._pairs(Work.FINISH, bases)
        own = torch.empty(*work.shape, self.layer.blocks, 2, GROUP, dtype=torch.float32)
        with self._table(pairs, bases, None) as table:
            self.native.write_partials(table, self.x, pairs, own)
        written = torch.arange(self.layer.blocks) < (blocks * (work != Work.SKIP))[..., None]
        token, rank, block = written.nonzero().T
        shard = Shard(*self.layer.shard)
        place = block * shard.shards + shard.first_block(experts[token, rank])
        partial[token, rank, place] = own[token, rank, block]

    def run_base(self, bases: Store, residuals: Store) -> None:
        stores = (bases, residuals) if self.layer.shape.format.by_neuron else (bases,)
        self._run(self._pairs(Work.BASE, *stores), bases, residuals)

    def run_full(self, bases: Store, residuals: Store) -> None:
        self._run(self._pairs(Work.FULL, bases, residuals), bases, residuals)

    def finish(self, pool_y: Tensor | None, out: Tensor, pool_rows: Tensor | None = None) -> None:
        total, (experts, _, blocks, *_, work) = self.total, self.routes
        if pool_y is not None:
            rows = torch.arange(len(out)) if pool_rows is None else pool_rows.long()
            total = total + pool_y[:, rows].sum(0).where(rows[:, None] >= 0, 0)
        out.copy_(total[:, : self.layer.hidden])
        self.totals[0] += (self.layer.read_bytes[experts * (work > 0), work.long()] * blocks).sum()

    def _run(self, pairs: tuple[Tensor, ...], bases: Store, residuals: Store) -> None:
        if pairs[-1].any():
            with self._table(pairs, bases, residuals) as table:
                self.totals[1] += self.native.run(
                    table, self.x, pairs, y := torch.empty_like(self.x)
                )
            self.total.add_(y)

    def _pairs(self, work: Work, *stores: Store) -> tuple[Tensor, ...]:
        wanted = self.routes.device_work == work
        for store in stores:
            wanted &= store.offsets[self.routes.experts] >= 0
        return *self.routes[:4], wanted.to(torch.uint8) * work.value

    @contextmanager
    def _table(
        self, pairs: tuple[Tensor, ...], bases: Store, residuals: Store | None
    ) -> Iterator[LayerTable]:
        layer = self.layer
        experts = np.zeros(len(layer.bits), EXPERT_PLANES)
        planes, scale_bytes = experts["planes"], layer.constants.scales_in_slot
        planes[:, Plane.SCALES] = bases.offsets.numpy() + bases.arena.data_ptr()
        planes[:, Plane.BASE] = planes[:, Plane.SCALES] + scale_bytes
        if residuals:
            planes[:, Plane.RESIDUAL] = residuals.offsets.numpy() + residuals.arena.data_ptr()
        if layer.shape.format.by_neuron:
            # The CPU's kernels want each block's base in one piece.
            gate_up, down = layer.shape.part_bytes[Plane.BASE, 0].tolist()
            used = pairs[0][pairs[-1] > 0].unique().tolist()
            joined = np.empty((len(used), layer.blocks, gate_up + down), np.uint8)
            for base, own in zip(joined, (planes[expert] for expert in used), strict=True):
                base[:, :gate_up] = _bytes_at(own[Plane.BASE], layer.blocks, gate_up)
                if residuals:
                    base[:, gate_up:] = _bytes_at(own[Plane.RESIDUAL], layer.blocks, down)
                own[Plane.BASE] = base.ctypes.data
                own[Plane.RESIDUAL] += layer.blocks * down
        experts["bits"] = layer.bits.numpy()
        codebook = None if layer.codebook is None else layer.codebook.numpy()
        yield LayerTable(
            experts,
            padded(layer.input_scale),
            layer.blocks,
            activation_spec=layer.shape.activation_spec,
            format=layer.shape.format.cpu,
            biases=self.biases,
            codebook=codebook,
            **row_fields(layer.row_tables),
        )


NATIVE_KERNELS = Kernels("native", EmulatedRouter, EmulatedPass)
