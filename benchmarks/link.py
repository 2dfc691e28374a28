"""How busy the link is in a streamed prefill. Simulated: no GPU is used, and no weight is read.

The server's own code divides each layer, and queues its copies and kernels on two streams that only
keep time, at `hybrid-moe plan`'s rates. The time that this code takes here counts too.
"""

import argparse
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from vllm_hybrid_moe.bench.report import table
from vllm_hybrid_moe.capacity.forecast import Forecast
from vllm_hybrid_moe.capacity.hardware import (
    CORE_MACS,
    GPU_PEAK,
    Accelerators,
    Hardware,
    Rates,
    Split,
)
from vllm_hybrid_moe.capacity.trace import Trace
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.moe.gpu import workspace
from vllm_hybrid_moe.moe.gpu.emulated import EmulatedDevice
from vllm_hybrid_moe.moe.gpu.emulated_kernels import EmulatedRouter
from vllm_hybrid_moe.moe.gpu.interface import Kernels
from vllm_hybrid_moe.moe.gpu.layer import HybridMoELayer
from vllm_hybrid_moe.moe.rules import fixed_rule
from vllm_hybrid_moe.native.memory import allocate
from vllm_hybrid_moe.pack.layer import PackedLayer
from vllm_hybrid_moe.plugin.description import describe
from vllm_hybrid_moe.pool.base import ROUND_TOKENS, Pool
from vllm_hybrid_moe.routing.placement import Demand
from vllm_hybrid_moe.routing.router import Router

# Assumed: the CPU's time for a call to the driver and for a Triton launch, and the link's between
# two copies.
CALL_SECONDS, LAUNCH_SECONDS, COPY_SECONDS = 5e-6, 30e-6, 2e-6
LAUNCHES_IN_A_PASS = 3
MAIN, COPY = 0, 1


class TimedDevice(EmulatedDevice):
    """Keeps the time of the CPU, and at which each stream will have done what it was given."""

    def __init__(self, costs):
        super().__init__(Kernels("timed", self._router, lambda *_, **__: self))
        self.costs, self.stream, self.ends, self.busy = costs, MAIN, [0.0, 0.0], [0.0, 0.0]
        self.now, self.mark = 0.0, time.thread_time()

    @contextmanager
    def call(self, seconds=CALL_SECONDS):
        """What runs inside stands for a call of so many seconds."""
        self.now += time.thread_time() - self.mark + seconds
        yield
        self.mark = time.thread_time()

    def queue(self, seconds, gap=0.0):
        self.ends[self.stream] = max(self.ends[self.stream], self.now) + seconds + gap
        self.busy[self.stream] += seconds

    def wait_until(self, moment):
        with self.call():
            self.now = max(self.now, moment)

    def copy(self, target, source):
        """Weights go on the copy stream, so none of these is counted as the link's."""
        with self.call():
            if source.dtype == torch.bfloat16:
                self.queue(source.nbytes * self.costs.link_byte)
            else:
                target.copy_(source)

    def copy_rows(self, target, source):
        with self.call():
            self.queue(source.nbytes * self.costs.link_byte, COPY_SECONDS)

    def record_event(self):
        with self.call():
            moment = max(self.ends[self.stream], self.now)
        return SimpleNamespace(moment=moment, synchronize=partial(self.wait_until, moment))

    def wait_event(self, event):
        with self.call():
            self.ends[self.stream] = max(self.ends[self.stream], event.moment)

    @contextmanager
    def copy_stream(self):
        self.stream = COPY
        yield
        self.stream = MAIN

    def _router(self, *arguments):
        return SimpleNamespace(route=self.call(LAUNCH_SECONDS)(EmulatedRouter(*arguments).route))

    def begin(self, x, layer, routes, *_, **__):
        with self.call(2 * LAUNCH_SECONDS):
            work, experts = routes.device_work.numpy(), routes.experts.numpy()
            pairs = [
                np.bincount(experts[work == kind], minlength=len(layer.bits)) for kind in (1, 2)
            ]

        def run(counts, bases, residuals):
            with self.call(LAUNCHES_IN_A_PASS * LAUNCH_SECONDS):
                self.queue(counts[bases.offsets.numpy() >= 0].sum() * self.costs.device_pair)

        def finish(pool_y, out, pool_rows):
            with self.call(LAUNCH_SECONDS):
                self.queue(int((pool_rows >= 0).sum()) * pool_y[0, 0].nbytes * self.costs.link_byte)

        base, full = (partial(run, counts) for counts in pairs)
        return SimpleNamespace(run_base=base, run_full=full, finish=finish)

    def run_pool(self, shape, _, index, division, has_x):
        """In place of the thread that calls the pool."""
        with self.call():
            experts, _, critical, blocks, _ = (field.numpy() for field in division.pool_plan)
            demand, rounds = (
                Demand(shape, experts, critical, blocks),
                -(-len(experts) // ROUND_TOKENS),
            )
            near = demand.near_seconds(np.zeros((2, shape.experts), bool), self.costs, rounds)
            end = has_x.moment + near.sum(1).max() + self.costs.to_reach_pool(len(experts), rounds)
        return SimpleNamespace(result=partial(self.wait_until, end))


def prefill(forecast, layer_count, tokens, sends_ahead):
    family, shape = forecast.model.family, forecast.shapes[0]
    rules = dict.fromkeys(range(layer_count), fixed_rule(family.top_k, Settings(), shape))
    simulator = forecast.simulator(Trace.drawn(forecast.model), list(rules.values()))
    attention = simulator.dense_seconds(tokens, 1, tokens // 2) / family.depth
    device = TimedDevice(costs := forecast.hardware.costs(shape, Split()))
    planes = tuple(torch.from_numpy(allocate(int(size))) for size in shape.offsets[:, -1])
    packed = PackedLayer(
        shape, torch.ones(shape.hidden), planes, None, None, shape.format.row_tables(shape.hidden)
    )
    pool = Pool(dict.fromkeys(rules, packed), family.top_k, 1, 1, ROUND_TOKENS)
    with (
        patch.object(workspace, "measure_link"),
        patch.object(workspace, "measure_pool", return_value=costs),
    ):
        work = workspace.Workspace(
            workspace.DeviceSpec(device, tokens, torch.bfloat16), pool, rules, 1
        )
    work.streamer._pool_caller = SimpleNamespace(submit=partial(device.run_pool, shape))
    if not sends_ahead:
        work.streamer._next_layer = {}
    layers = [HybridMoELayer(work, index, Router(family.top_k)) for index in rules]
    x = torch.empty(tokens, shape.hidden, dtype=torch.bfloat16)
    x.index_select = lambda _, rows: x[: len(rows)]
    inputs = [torch.randn(tokens, shape.experts) for _ in layers]
    flags, marks = torch.zeros(tokens, dtype=torch.uint8), []
    for layer, logits in zip(layers, inputs, strict=True):
        with device.call(0):
            device.queue(attention)
        layer(x, logits, flags)
        marks.append([device.ends[MAIN], *device.busy])
    # The first layer has none before it, and the last sends none ahead.
    seconds, gpu, link = np.subtract(marks[-2], marks[0]) / (layer_count - 2)
    figures = {"layer_ms": seconds * 1e3, "link_busy": link / seconds, "gpu_busy": gpu / seconds}
    return {key: float(value) for key, value in figures.items()} | {
        "staged_bytes": work.link.staged_bytes
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="hub names, or folders with a config.json")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192])
    parser.add_argument("--layers", type=int, default=10)
    args, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    machine = Hardware(
        2**42, 16, Rates(80e9, 16 * CORE_MACS), gpus=Accelerators(1, 2**36, GPU_PEAK)
    )
    for name in args.models:
        forecast = Forecast(describe(name), machine, Settings(), Split())
        for tokens in args.tokens:
            row = {"model": name.rpartition("/")[2], "tokens": tokens}
            alone = prefill(forecast, args.layers, tokens, sends_ahead=False)["link_busy"]
            rows.append(
                row | prefill(forecast, args.layers, tokens, True) | {"if_not_ahead": alone}
            )
    print(table(rows))
