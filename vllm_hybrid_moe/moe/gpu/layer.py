"""One MoE layer, with the device and the pool working at once."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.layout import TokenFlag, Work
from vllm_hybrid_moe.moe.gpu.costs import measure_device
from vllm_hybrid_moe.moe.gpu.streaming import GpuStreamer, divide
from vllm_hybrid_moe.moe.gpu.workspace import Workspace
from vllm_hybrid_moe.routing.counts import counts_size
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.router import Router
from vllm_hybrid_moe.triton_kernels.operands import DeviceLayer, Store

# The router's `route` or `plan`: either takes tensors with a row for each token, then the rest.
Route = Callable[..., None]


class HybridMoELayer:
    """Calls only queue work, so a failure shows later: see `Workspace.check`.

    `flags` holds each token's TokenFlag as uint8. y has the type of x.
    """

    def __init__(self, workspace: Workspace, index: int, rule: Rule, router: Router | None) -> None:
        self.workspace, self.index, self.rule, self.router = workspace, index, rule, router
        self.layout = layout = workspace.layouts[index]
        shape, device, shard = layout.layer.shape, workspace.device, workspace.shard
        self.device_layer = DeviceLayer.of(device.place, layout.layer, shard)
        top_k = workspace.pool.channel.shape.top_k
        # It never moves and is never zeroed, so a replayed graph counts too.
        self._counts = torch.zeros(
            counts_size(shape.experts), dtype=torch.int64, device=device.place
        )
        self._router = device.kernels.router(
            router, rule, shape.experts, top_k, shape.blocks, device.place, shard, self._counts
        )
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
        may_stream = tokens >= work.stream_from and not work.device.is_capturing()
        if may_stream and work.streamer and self._stream(work.streamer, x, route, inputs, y):
            return y
        for first in range(0, tokens, work.round_tokens):
            rows = slice(first, first + work.round_tokens)
            routing = tuple(given[rows] for given in inputs)
            self._round(x[rows], route, routing, None if may_stream else uses, y[rows])
        return y

    def _round(
        self, x: Tensor, route: Route, inputs: tuple[Tensor, ...], uses: Tensor | None, y: Tensor
    ) -> None:
        """The five steps. What is queued depends on nothing but the number of tokens."""
        work, tokens = self.workspace, len(x)
        bases, routes = work.cache.store(self.index), work.routes.first(tokens)
        route(*inputs, bases.offsets, routes, uses, work.sent.first(tokens))
        step = work.scratch.begin(x, self.device_layer, routes, work.pool_x)
        step.write_partials(bases, work.partial)
        work.handoff.post(self.index, tokens)
        step.run_base(bases)
        work.handoff.wait()
        step.finish(work.pool_y, y)

    def _stream(
        self, streamer: GpuStreamer, x: Tensor, route: Route, inputs: tuple[Tensor, ...], y: Tensor
    ) -> bool:
        """False if no expert is worth moving. The CPU waits here, once, to see the plan."""
        work, device, tokens = self.workspace, self.workspace.device, len(x)
        cache, routes, sent = work.cache, work.routes.first(tokens), streamer.sent.first(tokens)
        bases = cache.store(self.index)
        route(*inputs, bases.offsets, routes, cache.uses(self.index), sent)
        device.copy(streamer.x[:tokens], x)
        device.record_event().synchronize()
        work.check()
        resident = cache.resident(self.index)
        division = divide(sent, self.layout, resident, work.costs, work.round_tokens)
        if not division.moved.any():
            return False
        sent.device_work.numpy()[:] = division.device_work
        device.copy(routes.device_work, sent.device_work)
        step = work.scratch.begin(x, self.device_layer, routes, grouped=True)
        streamer.run(step, self.index, self.layout, bases, division, y)
        return True

    def pair_seconds(self) -> float:
        """What the device takes for a pair of the longest step. Only while no step is running."""
        work, routes = self.workspace, self.workspace.routes
        size = len(routes.experts), self.device_layer.hidden
        x = torch.zeros(size, dtype=work.device_spec.dtype, device=work.device.place)

        # With a row for each neuron, a prompt reads every plane.
        kind = Work.FULL if self.layout.layer.shape.format.by_neuron else Work.BASE

        def run(store: Store) -> None:
            step = work.scratch.begin(x, self.device_layer, routes, grouped=True)
            if kind == Work.FULL:
                step.run_full(store, store)
            else:
                step.run_base(store)

        return measure_device(work.device, self.layout, routes, kind, run)

    def _warm_up(self) -> None:
        """Compile and load both forms of the kernels, so that no graph or request has to."""
        work, place = self.workspace, self.workspace.device.place
        x = torch.zeros(1, self.device_layer.hidden, dtype=work.device_spec.dtype, device=place)
        flags = torch.full((1,), TokenFlag.PADDING.value, dtype=torch.uint8, device=place)
        bases, routes = work.cache.store(self.index), work.routes.first(1)
        chosen = torch.zeros_like(routes.experts), torch.ones_like(routes.gates)
        self._router.plan(*chosen, flags, bases.offsets, routes, None, work.sent.first(1))
        for grouped in (False, True):
            step = work.scratch.begin(x, self.device_layer, routes, work.pool_x, grouped)
            step.write_partials(bases, work.partial)
            step.run_base(bases)
            step.finish(work.pool_y, torch.empty_like(x))
        if work.streamer:
            work.streamer.warm_up(work.scratch.begin(x, self.device_layer, routes, grouped=True))
