"""One layer split between the device and the pool, beside the pool alone and torch. Prints JSON.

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

from vllm_hybrid_moe.bench.device import find_device, split_layer
from vllm_hybrid_moe.bench.synthetic import (
    MODELS,
    synthetic_layer,
    synthetic_mxfp4_layer,
    synthetic_trellis_layer,
)
from vllm_hybrid_moe.layout import GATE_UP, TokenFlag, Work
from vllm_hybrid_moe.machine import cpu_name, usable_cores
from vllm_hybrid_moe.moe.gpu.emulated import EmulatedDevice
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec
from vllm_hybrid_moe.pack.layer import Plane
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.routing.router import select_experts
from vllm_hybrid_moe.triton_kernels.operands import Routes, Store

LAYERS = {
    "trellis": synthetic_trellis_layer,
    "nested": partial(synthetic_layer, recipes=((2, 2),)),
    "mxfp4": synthetic_mxfp4_layer,
    "mxfp4-rows": partial(synthetic_mxfp4_layer, by_neuron=True),
}
PRICE, CRITICAL_EXPERTS = 0.012, 2
PROBE_BYTES = 2**29


def seconds(device, steps, captured=True, turns=5):
    """For each of the steps. Several, with their own experts, keep weights out of the caches."""

    def run_all():
        for step in steps:
            step()

    run_all()
    replay = device.capture(run_all) if captured else run_all
    clock = gpu_seconds if device.place.type == "cuda" else wall_seconds
    return median(clock(replay) for _ in range(turns)) / len(steps)


def wall_seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def gpu_seconds(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # so that the GPU is busy while Python queues the timed run
    torch.cuda.current_stream().record_event(start)
    work()
    torch.cuda.current_stream().record_event(end)
    end.synchronize()
    return start.elapsed_time(end) / 1000


def kernel_microseconds(device, steps):
    """Each launch of a step, in order."""
    if device.place.type != "cuda":
        return []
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
    """Step n has one token, which favours the n-th run of top_k experts. Longer is a prompt."""

    def __init__(self, layer, tokens, number=0):
        self.layer, self.work, shape = layer, layer.workspace, layer.layout.layer.shape
        top_k, place = layer.router.top_k, self.work.device.place
        logits = torch.randn(tokens, shape.experts)
        logits[:, number * top_k : (number + 1) * top_k] += 9 * (tokens == 1)
        flags = torch.full((tokens,), TokenFlag.DECODE.value * (tokens == 1), dtype=torch.uint8)
        self.x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16)
        self.inputs = [given.to(place) for given in (self.x, logits, flags)]
        chosen = select_experts(logits, layer.router)
        self.plan = make_plan(*chosen, flags, Rule(top_k, price=layer.rule.price), shape.blocks)
        self.routes = {}
        for work in Work:
            same = torch.full_like(self.plan.pool_work(), work.value)
            fields = (*chosen, self.plan.blocks, self.plan.prices, same, same)
            self.routes[work] = Routes(*(field.to(place) for field in fields))
        self.y = torch.empty_like(self.inputs[0])

        by_expert = self.plan.experts.flatten().argsort()
        counts = self.plan.experts.flatten().bincount(minlength=shape.experts)
        self.rows, self.ends = (by_expert // top_k).to(place), counts.cumsum(0).int().to(place)

    def split(self):
        self.layer(*self.inputs)

    def all_cpu(self):
        self.work.pool.run(0, self.x, self.plan)

    def begin(self, scratch, work):
        return scratch.begin(self.inputs[0], self.layer.device_layer, self.routes[work])

    def base_kernels(self):
        step = self.begin(self.work.scratch, Work.BASE)
        step.run_base(self.work.cache.store(0))
        step.finish(None, self.y)

    def partial_kernels(self):
        """Into the channel, as in a round."""
        step = self.begin(self.work.scratch, Work.FINISH)
        step.write_partials(self.work.cache.store(0), self.work.partial)

    def whole_kernels(self, scratch, residuals):
        step = self.begin(scratch, Work.FULL)
        step.run_full(self.work.cache.store(0), residuals)
        step.finish(None, self.y)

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
        self.note("partials sent; non-critical experts start")
        self.answer = self.watcher.submit(lambda: (self.observer.wait(), self.note("pool is done")))

    def wait(self):
        self.device.record_event().synchronize()
        self.note("non-critical experts are done")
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
        batch.split()
        traced.device.record_event().synchronize()
        traced.note("summed")
    batch.work.handoff = traced.real
    return traced.events


def hand_off_seconds(work):
    work.device.record_event().synchronize()
    work.pool.channel.work[:] = Work.SKIP
    return seconds(work.device, [lambda: (work.handoff.post(0, 1), work.handoff.wait())] * 200)


def compare(batches, weights):
    work, device = batches[0].work, batches[0].work.device
    times = {
        "split": seconds(device, [batch.split for batch in batches]),
        "base_kernels": seconds(device, [batch.base_kernels for batch in batches]),
        "all_cpu_4_bit": seconds(EmulatedDevice(), [batch.all_cpu for batch in batches], turns=3),
    }
    # On some GPUs torch's grouped product reads its offsets on the CPU, so it has no graph.
    times["torch_bf16"] = seconds(
        device, [lambda batch=batch: batch.torch_bf16(*weights) for batch in batches], False
    )
    work.check()
    return {f"{name}_us": value * 1e6 for name, value in times.items()} | {
        "split_over_all_cpu": times["all_cpu_4_bit"] / times["split"],
        "base_kernels_over_torch": times["torch_bf16"] / times["base_kernels"],
    }


def row_figures(steps, long, bandwidth):
    """What a decode step asks of the device, and both phases with whole experts held there."""
    work, packed, top_k = long.work, long.layer.layout.layer, long.layer.router.top_k
    device, shape = work.device, packed.shape
    offsets = torch.from_numpy(shape.offsets[Plane.RESIDUAL, :-1])
    residuals = Store(packed.planes[Plane.RESIDUAL].to(device.place), offsets.to(device.place))
    sizes = (1, top_k, shape.experts, shape.hidden, shape.blocks)
    scratch = device.kernels.expert_pass(*sizes, torch.bfloat16, device.place, selects=True)
    partials = seconds(device, [step.partial_kernels for step in steps])
    selected = seconds(device, [partial(step.whole_kernels, scratch, residuals) for step in steps])
    full = seconds(device, [partial(long.whole_kernels, work.scratch, residuals)])
    read = top_k * shape.blocks * int(shape.part_bytes[Plane.BASE, 0, GATE_UP])
    return {
        "partial_kernels_us": partials * 1e6,
        "partials_of_bandwidth": read / partials / bandwidth,
        "selecting_kernels_us": selected * 1e6,
        "full_prefill_kernels_us": full * 1e6,
    }


def measure(model, format, long_tokens, threads):
    """Yields figures as they come, so that a later fault does not lose them."""
    device = find_device()
    packed = LAYERS[format](model)
    by_neuron = packed.shape.format.by_neuron
    rule = Rule(model.top_k, price=PRICE) if by_neuron else Rule(CRITICAL_EXPERTS)
    device_spec, place = DeviceSpec(device, long_tokens, torch.bfloat16), device.place
    yield {"device": device.name, "cpu": cpu_name(), "threads": threads, **model._asdict()}
    sizes = (2 * model.intermediate, model.hidden), (model.hidden, model.intermediate)
    weights = [torch.randn(model.experts, *s, dtype=torch.bfloat16, device=place) for s in sizes]
    probe = torch.ones(PROBE_BYTES // 4, device=place)
    bandwidth = PROBE_BYTES / seconds(device, [probe.sum] * 4)

    with split_layer(device_spec, packed, model.top_k, rule, 0, threads) as layer:
        streamed = seconds(device, [Batch(layer, long_tokens).split], False)
        yield {"streamed_prefill_us": streamed * 1e6, "costs": layer.workspace.costs._asdict()}
    with split_layer(device_spec, packed, model.top_k, rule, 1, threads) as layer:
        work = layer.workspace
        yield {"hand_off": work.handoff.kind, "hand_off_round_us": hand_off_seconds(work) * 1e6}
        steps = [Batch(layer, 1, number) for number in range(model.experts // model.top_k)]
        yield {"trace": trace(steps[0])}
        decode = compare(steps, weights)
        speed = model.top_k * int(layer.layout.base_bytes[0]) / decode["base_kernels_us"] * 1e6
        yield {"decode": decode, "read_gb_s": bandwidth / 1e9, "of_bandwidth": speed / bandwidth}
        long = Batch(layer, long_tokens)
        yield {"prefill_tokens": long_tokens, "prefill": compare([long], weights)}
        if by_neuron:
            yield row_figures(steps, long, bandwidth)
        # Last, since the profiler slows every later launch.
        yield {"decode_kernels_us": kernel_microseconds(device, [step.split for step in steps])}
        yield {"prefill_kernels_us": kernel_microseconds(device, [long.split])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=MODELS, default="deepseek-v3")
    parser.add_argument("--format", choices=LAYERS, default="trellis")
    parser.add_argument("--mxfp4", dest="format", action="store_const", const="mxfp4")
    parser.add_argument("--experts", type=int, default=64, help="at most; torch needs them in bf16")
    parser.add_argument("--tokens", type=int, default=1024, help="in the long step")
    parser.add_argument("--threads", type=int, default=max(1, usable_cores() - 1))
    args, figures = parser.parse_args(), {}
    shape = MODELS[args.shape]
    try:
        shape = shape._replace(experts=min(shape.experts, args.experts))
        for part in measure(shape, args.format, args.tokens, args.threads):
            figures |= part
    finally:
        print(json.dumps(figures, indent=2))
