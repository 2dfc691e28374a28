"""One layer's kernels and its hand-off, each timed alone. Prints JSON, an object a line.

With no GPU the CPU emulates the device, which checks the script and the overlap, but no speed.
"""

import argparse
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from statistics import median

import torch
from torch.autograd import DeviceType
from torch.nn.functional import grouped_mm, silu
from torch.profiler import ProfilerActivity, profile

from vllm_hybrid_moe.bench.device import PROBE_BYTES, find_device, link_speed, seconds, split_layer
from vllm_hybrid_moe.bench.synthetic import LAYER_MAKERS, SHAPE_HELP, model_named
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.layout import TokenFlag, Work
from vllm_hybrid_moe.machine import cpu_name, usable_cores
from vllm_hybrid_moe.moe.gpu.emulated import EmulatedDevice
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec
from vllm_hybrid_moe.moe.rules import fixed_rule
from vllm_hybrid_moe.routing.plan import make_plan
from vllm_hybrid_moe.routing.router import select_experts
from vllm_hybrid_moe.triton_kernels.operands import Routes

# The work of every pair, and whether it keeps its price.
KINDS = {
    "base": (Work.BASE, False),
    "partials": (Work.FINISH, False),
    "full": (Work.FULL, False),
    "selected": (Work.FULL, True),
}
HAND_OFFS = 200


def kernel_microseconds(device, steps):
    """Each launch of a step, in order."""
    if device.place.type != "cuda":
        return []
    steps[0]()  # No kernel may be loaded during a capture.
    replay = device.capture(lambda: [step() for step in steps])
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        replay()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    count = len(events) // len(steps)
    return [
        (events[n].name, round(median(event.device_time for event in events[n::count]), 1))
        for n in range(count)
    ]


class Batch:
    """Lone tokens decode, and those of different numbers share no expert. Longer is a prompt."""

    def __init__(self, layer, tokens, number=0):
        self.layer, self.work, shape = layer, layer.workspace, layer.layout.layer.shape
        top_k, place = layer.router.top_k, self.work.device.place
        logits = torch.randn(tokens, shape.experts)
        logits[:, number :: shape.experts // top_k] += 9 * (tokens == 1)
        flags = torch.full((tokens,), TokenFlag.DECODE.value * (tokens == 1), dtype=torch.uint8)
        x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16)
        self.inputs = [given.to(place) for given in (x, logits, flags)]
        plan = make_plan(*select_experts(logits, layer.router), flags, layer.rule, shape.blocks)
        self.routes, self.asked_bytes = {}, {}
        for kind, (work, is_priced) in KINDS.items():
            same = torch.full_like(plan.pool_work(), work.value)
            fields = plan.experts, plan.gates, plan.blocks, plan.prices * is_priced, same, same
            self.routes[kind] = Routes(*(field.to(place) for field in fields))
            sizes = layer.device_layer.read_bytes.cpu()[plan.experts, work.value]
            self.asked_bytes[kind] = int((sizes * plan.blocks).sum())
        self.y = torch.empty_like(self.inputs[0])

        by_expert = plan.experts.flatten().argsort()
        counts = plan.experts.flatten().bincount(minlength=shape.experts)
        self.rows, self.ends = (by_expert // top_k).to(place), counts.cumsum(0).int().to(place)

    def whole_layer(self):
        self.layer(*self.inputs)

    def kernels(self, kind):
        """All but the router's. Partials go into the channel, as in a round."""
        work, x, routes = self.work, self.inputs[0], self.routes[kind]
        stores = work.stores(work.cache.table(0))
        step = work.scratch.begin(x, self.layer.device_layer, routes, priced=range(0))
        if kind == "partials":
            step.write_partials(stores[0], work.partial)
        else:
            (step.run_base if kind == "base" else step.run_full)(*stores)
            step.finish(None, self.y)

    def read_bytes(self, kind):
        """Without the rows that a price spares."""
        before = self.work.scratch.totals.tolist()[1]
        self.kernels(kind)
        return self.asked_bytes[kind] - (self.work.scratch.totals.tolist()[1] - before)

    def torch_bf16(self, gate_up, down):
        """With its sorting done beforehand, and no weighted sum."""
        gate, up = grouped_mm(self.inputs[0][self.rows], gate_up.mT, offs=self.ends).chunk(2, -1)
        grouped_mm(silu(gate) * up, down.mT, offs=self.ends)


class TracedHandoff:
    """The CPU waits at each point, so on a GPU the times include that wait."""

    def __init__(self, work):
        self.real, self.device, self.channel = work.handoff, work.device, work.pool.channel
        self.observer, self.watcher = EmulatedDevice().connect(self.channel), ThreadPoolExecutor(1)
        self.start, self.events = time.perf_counter(), []

    def note(self, event):
        channel, now = self.channel, time.perf_counter()
        facts = {"request_pending": channel.is_asked(0), "pool_progress": channel.progress(0)}
        self.events.append({"event": event, "us": round((now - self.start) * 1e6), **facts})

    def post(self, layer, tokens):
        self.real.post(layer, tokens)
        self.device.record_event().synchronize()
        self.note("posted; the device's own pairs start")
        self.answer = self.watcher.submit(lambda: (self.observer.wait(), self.note("pool is done")))

    def wait(self):
        self.device.record_event().synchronize()
        self.note("the device's own pairs are done")
        self.real.wait()
        self.answer.result()


@contextmanager
def on_a_core_of_its_own():
    """Linux tends to wake a thread on its waker's core, where the two would take turns."""
    first, *others = cpus = sorted(os.sched_getaffinity(0))

    def confine(own, rest):
        for thread in threading.enumerate():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.native_id, rest)
        os.sched_setaffinity(0, own)

    confine([first], others or cpus)
    yield
    confine(cpus, cpus)


@on_a_core_of_its_own()
def trace(batch):
    batch.work.handoff = traced = TracedHandoff(batch.work)
    for _ in range(3):
        traced.start, traced.events = time.perf_counter(), []
        batch.whole_layer()
        traced.device.record_event().synchronize()
        traced.note("summed")
    batch.work.handoff = traced.real
    return traced.events


def with_the_pool(layer):
    work, device = layer.workspace, layer.workspace.device
    pinned = link_speed(device, layer.layout.layer.shape.nbytes)
    yield {"registered": work.link.is_direct, "waves_of_link": 1 / work.costs.link_byte / pinned}
    device.record_event().synchronize()
    work.pool.channel.work[:] = Work.SKIP
    rounds = [lambda: (work.handoff.post(0, 1), work.handoff.wait())] * HAND_OFFS
    yield {"hand_off": work.handoff.kind, "hand_off_round_us": seconds(device, rounds) * 1e6}
    yield {"trace": trace(Batch(layer, 1))}
    work.check()


def on_the_device(layer, model, long_tokens, is_brief):
    device, shape = layer.workspace.device, layer.layout.layer.shape
    probe = torch.ones(min(shape.nbytes, PROBE_BYTES) // 4, device=device.place)
    bandwidth = probe.nbytes / seconds(device, [probe.sum] * 4)
    yield {"read_gb_s": bandwidth / 1e9}
    steps = [Batch(layer, 1, number) for number in range(model.experts // model.top_k)]
    absent = {"partials": not shape.format.splits, "selected": not layer.rule.price}
    for kind in (kind for kind in KINDS if not absent.get(kind)):
        taken = seconds(device, [partial(step.kernels, kind) for step in steps])
        speed = sum(step.read_bytes(kind) for step in steps) / len(steps) / taken
        yield {f"decode_{kind}": {"us": taken * 1e6, "of_bandwidth": speed / bandwidth}}
    long = Batch(layer, long_tokens)
    for kind in ("base", "full"):
        yield {f"prefill_{kind}_us": seconds(device, [partial(long.kernels, kind)]) * 1e6}
    if is_brief:
        return

    sizes = (2 * model.intermediate, model.hidden), (model.hidden, model.intermediate)
    like = {"dtype": torch.bfloat16, "device": device.place}
    weights = [torch.randn(model.experts, *size, **like) for size in sizes]
    for phase, batches in (("decode", steps), ("prefill", [long])):
        # On some GPUs torch's grouped product reads its offsets on the CPU, so it has no graph.
        products = [partial(batch.torch_bf16, *weights) for batch in batches]
        yield {f"{phase}_torch_bf16_us": seconds(device, products, captured=False) * 1e6}
    # Last, since the profiler slows every later launch.
    yield {"decode_kernels_us": kernel_microseconds(device, [step.whole_layer for step in steps])}
    yield {"prefill_kernels_us": kernel_microseconds(device, [partial(long.kernels, "full")])}


def measure(model, format, tokens, threads, is_brief):
    device, packed = find_device(), LAYER_MAKERS[format](model)
    rule = fixed_rule(model.top_k, Settings(), packed.shape)
    device_spec = DeviceSpec(device, tokens, torch.bfloat16)
    machine = {"device": device.name, "cpu": cpu_name(), "threads": threads}
    yield {**machine, **model._asdict(), "format": format, "prefill_tokens": tokens}
    with split_layer(device_spec, packed, model.top_k, rule, 0.4, threads) as layer:
        yield from with_the_pool(layer)
    with split_layer(device_spec, packed, model.top_k, rule, 1, threads) as layer:
        yield from on_the_device(layer, model, tokens, is_brief)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=model_named, default="deepseek-v3", help=SHAPE_HELP)
    parser.add_argument("--format", choices=LAYER_MAKERS, default="trellis")
    parser.add_argument("--experts", type=int, default=64, help="at most; torch needs them in bf16")
    parser.add_argument("--tokens", type=int, default=1024, help="in the long step")
    parser.add_argument("--threads", type=int, default=max(1, usable_cores() - 1))
    parser.add_argument("--brief", action="store_true", help="without torch and the profiler")
    args = parser.parse_args()
    model = args.shape._replace(experts=min(args.shape.experts, args.experts))
    for figures in measure(model, args.format, args.tokens, args.threads, args.brief):
        print(json.dumps(figures), flush=True)
