"""One MoE layer, with the device and the pool working at once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.layout import TokenFlag, Work
from vllm_hybrid_moe.moe.gpu.costs import measure_device
from vllm_hybrid_moe.moe.gpu.division import divide
from vllm_hybrid_moe.moe.gpu.streaming import GpuStreamer
from vllm_hybrid_moe.moe.gpu.workspace import Workspace
from vllm_hybrid_moe.routing.counts import counts_size
from vllm_hybrid_moe.routing.router import Router
from vllm_hybrid_moe.triton_kernels.operands import DeviceLayer, Routes, Store

# The router's `route` or `plan`: either takes tensors with a row for each token, then the rest.
Route = Callable[..., None]


class HybridMoELayer:
    """Calls only queue work, so a failure shows later: see `Workspace.check`.

    `flags` holds each token's TokenFlag as uint8. y has the type of x.
    """

    def __init__(self, workspace: Workspace, index: int, router: Router | None) -> None:
        self.workspace, self.index, self.router = workspace, index, router
        self.rule = rule = workspace.rules[index]
        self.layout = layout = workspace.layouts[index]
        shape, device, shard = layout.layer.shape, workspace.device, workspace.shard
        self.device_layer = DeviceLayer.of(device.place, layout.layer, shard)
        top_k = workspace.pool.channel.shape.top_k
        # It never moves and is never zeroed, so a replayed graph counts too.
        self._counts = torch.zeros(
            counts_size(shape.experts), dtype=torch.int64, device=device.place
        )
        sizes = shape.experts, top_k, shape.blocks
        if not rule.prefill_threshold and not rule.decode_threshold:
            rule = replace(rule, count=top_k)  # The same, and also for gates that are NaN.
        self._router = device.kernels.router(
            router, rule, *sizes, device.place, shard, self._counts, shape.format.with_base
        )
        # A step's tokens from this one on are known not to be decoding, which saves launches.
        self.decoding_end = workspace.device_spec.max_num_tokens
        self._table = workspace.cache.table(index)
        self._stores = workspace.stores(self._table)
        # Kernels that could find no work are not launched.
        self._has_plain_pairs = rule.count < top_k
        self._has_partials = workspace.cache.has_lone_bases(index)
        self._has_residuals = shape.format.can_be_held_whole
        if not workspace.device_spec.is_emulated:
            self._warm_up()
            if workspace.streamer and not workspace.costs.device_pair:
                workspace.costs = workspace.costs._replace(device_pair=self.pair_seconds())

    @property
    def counts(self) -> np.ndarray:
        """As in routing/counts.py. Any thread may ask, and no step waits for it."""
        return self.workspace.device.read(self._counts).numpy()

    def __call__(self, x: Tensor, logits: Tensor, flags: Tensor) -> Tensor:
        return self._forward(x, self._router.route, logits, flags)

    def routed(self, x: Tensor, experts: Tensor, gates: Tensor, flags: Tensor) -> Tensor:
        """For a model that has chosen its top-k itself."""
        return self._forward(x, self._router.plan, experts, gates, flags)

    def _forward(self, x: Tensor, route: Route, *inputs: Tensor) -> Tensor:
        work, tokens = self.workspace, len(x)
        x, inputs = x.contiguous(), tuple(given.contiguous() for given in inputs)
        y, uses = torch.empty_like(x), work.cache.uses(self.index)
        is_capturing = work.device.is_capturing()
        may_stream = tokens >= work.stream_from and not is_capturing
        if may_stream and work.streamer and self._stream(work.streamer, x, route, inputs, y):
            return y
        priced_end = tokens if is_capturing else min(tokens, self.decoding_end)
        for first in range(0, tokens, work.round_tokens):
            rows = slice(first, first + work.round_tokens)
            routes, routing = work.routes.first(len(x[rows])), (given[rows] for given in inputs)
            sent = work.sent.first(len(x[rows])) if work.hands_off else None
            route(*routing, self._table, routes, None if may_stream else uses, sent)
            priced = range(min(priced_end - first, work.round_tokens) if self.rule.price else 0)
            self._round(x[rows], routes, priced, y[rows])
        return y

    def _round(self, x: Tensor, routes: Routes, priced: range, y: Tensor) -> None:
        """In a graph, what is queued depends on nothing but the number of tokens."""
        work = self.workspace
        pool_x, pool_y = (work.pool_x, work.pool_y) if work.hands_off else (None, None)
        step = work.scratch.begin(x, self.device_layer, routes, pool_x, priced=priced)
        if work.hands_off:
            if self._has_partials:
                step.write_partials(self._stores[0], work.partial)
            work.post(self.index, len(x))
        self._run(step, self._stores, self._has_residuals)
        if work.hands_off:
            work.handoff.wait()
        step.finish(pool_y, y)

    def _run(self, step: Any, stores: tuple[Store, Store], has_residuals: bool = True) -> None:
        if self._has_plain_pairs:
            step.run_base(*stores)
        if has_residuals:
            step.run_full(*stores)

    def _stream(
        self, streamer: GpuStreamer, x: Tensor, route: Route, inputs: tuple[Tensor, ...], y: Tensor
    ) -> bool:
        """False if no expert is worth moving. The CPU waits here, once, to see the plan."""
        work, device, tokens = self.workspace, self.workspace.device, len(x)
        routes, sent = work.routes.first(tokens), streamer.sent.first(tokens)
        no_slots, read_uses, uses = streamer.for_routing(self.layout.layer.shape.experts)
        route(*inputs, no_slots, routes, uses, sent)
        device.copy(read_uses, uses)
        device.record_event().synchronize()
        work.check()
        work.cache.note(self.index, read_uses.numpy())
        division = divide(
            sent, self.layout, streamer.held(self.index), work.costs, work.round_tokens
        )
        if not len(division.order) and not streamer.early_waves(self.index):
            return False
        sent.device_work.numpy()[:] = division.device_work
        device.copy(routes.device_work, sent.device_work)
        step = work.scratch.begin(x, self.device_layer, routes, priced=division.priced)
        streamer.run(self.index, division, x, lambda table: self._run(step, work.stores(table)))
        step.finish(streamer.y, y, streamer.pool_rows[:tokens])
        return True

    def pair_seconds(self) -> float:
        """What the device takes for a pair of the longest step. Only while no step is running."""
        work, routes = self.workspace, self.workspace.routes
        size = len(routes.experts), self.device_layer.hidden
        x = torch.zeros(size, dtype=work.device_spec.dtype, device=work.device.place)

        # With a row for each neuron, a prompt reads every plane.
        kind = Work.FULL if self.layout.layer.shape.format.by_neuron else Work.BASE

        def run(store: Store) -> None:
            step = work.scratch.begin(x, self.device_layer, routes, grouped=True, priced=range(0))
            (step.run_full if kind == Work.FULL else step.run_base)(store, store)

        return measure_device(work.device, self.layout, routes, kind, run)

    def _warm_up(self) -> None:
        """Compile and load both forms of the kernels, so that no graph or request has to."""
        work, place = self.workspace, self.workspace.device.place
        x = torch.zeros(1, self.device_layer.hidden, dtype=work.device_spec.dtype, device=place)
        flags = torch.full((1,), TokenFlag.PADDING.value, dtype=torch.uint8, device=place)
        routes, y = work.routes.first(1), torch.empty_like(x)
        chosen = torch.zeros_like(routes.experts), torch.ones_like(routes.gates)
        self._router.plan(*chosen, flags, self._table, routes, None, work.sent.first(1))
        for grouped in (False, True):
            step = work.scratch.begin(x, self.device_layer, routes, work.pool_x, grouped)
            if self._has_partials:
                step.write_partials(self._stores[0], work.partial)
            self._run(step, self._stores, self._has_residuals or bool(grouped and work.streamer))
            step.finish(work.pool_y, y)
