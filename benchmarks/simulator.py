"""The simulator's layer times beside measured ones. Of this machine it is told two peaks only.

With a device, the CPU emulates it: one thread is the device and the others are the pool.
"""

import argparse
import math
import time
from statistics import fmean, median

import numpy as np
import torch

from vllm_hybrid_moe.bench.device import split_layer
from vllm_hybrid_moe.bench.layers import COLD_BYTES, Sample, copies_of, take_turns
from vllm_hybrid_moe.bench.limits import Limits
from vllm_hybrid_moe.bench.report import table
from vllm_hybrid_moe.bench.synthetic import SHAPE_HELP, model_named, random_routing, synthetic_layer
from vllm_hybrid_moe.capacity.hardware import Hardware, Rates, Split
from vllm_hybrid_moe.capacity.layer_time import Device, layer_seconds
from vllm_hybrid_moe.machine import usable_cores
from vllm_hybrid_moe.moe.cpu_layer import CpuMoELayer
from vllm_hybrid_moe.moe.gpu.emulated import EmulatedDevice
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.placement import Demand
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.routing.router import Router

RECIPE, BATCHES, STEPS = ((3, 2),), (1, 8, 64, 512), 32


def steps_of(model, tokens):
    random = np.random.default_rng(tokens)
    x, flags = torch.randn(tokens, model.hidden), torch.zeros(tokens, dtype=torch.uint8)
    gates = torch.rand(tokens, model.top_k)
    routings = (torch.from_numpy(random_routing(model, tokens, random)) for _ in range(STEPS))
    return [(x, experts, gates, flags) for experts in routings]


def compare(layers, model, rule, turns, limits, simulate):
    """Each turn times every batch and reads the peaks, since they drift together."""
    steps = {tokens: steps_of(model, tokens) for tokens in BATCHES}

    def contender(tokens):
        def run(step):
            start = time.perf_counter()
            layers[step % len(layers)].routed(*steps[tokens][step // len(layers) % STEPS])
            return Sample(time.perf_counter() - start, 0)

        return run

    peaks = []
    contenders = {tokens: contender(tokens) for tokens in BATCHES}
    measured = take_turns(
        contenders, turns, lambda: peaks.append((limits.bandwidth(), limits.int8_peak()))
    )
    peak = Rates(*map(median, zip(*peaks, strict=True)))
    for tokens, (seconds, _) in measured.items():
        blocks = -(-model.intermediate // 128)
        plans = (make_plan(*step[1:], rule, blocks) for step in steps[tokens])
        simulated = fmean(
            simulate([plan.experts.numpy(), plan.critical.numpy(), plan.blocks.numpy()], peak)
            for plan in plans
        )
        yield {
            "tokens": tokens,
            "measured ms": seconds * 1e3,
            "simulated ms": simulated * 1e3,
            "error": f"{simulated / seconds - 1:+.0%}",
            "GB/s": peak.bytes / 1e9,
            "GMAC/s": peak.macs / 1e9,
        }


def without_device(model, rule, turns, limits):
    packed = {n: synthetic_layer(model, RECIPE, n) for n in range(copies_of(model))}
    shape, cores = packed[0].shape, usable_cores()

    def simulate(plan, peak):
        costs = Hardware(0, cores, peak).costs(shape, Split())
        return layer_seconds(Demand(shape, *plan), np.zeros((2, shape.experts), bool), costs, None)

    with LocalPool(packed, model.top_k, cores) as pool:
        layers = [CpuMoELayer(pool, index, rule, Router(model.top_k)) for index in packed]
        yield from compare(layers, model, rule, turns, limits, simulate)


def with_device(model, rule, turns, limits):
    packed, cores = synthetic_layer(model, RECIPE), usable_cores()
    device_spec = DeviceSpec(EmulatedDevice(), max(BATCHES) + 1, torch.float32)

    def simulate(plan, peak):
        def share(threads):
            return Hardware(0, threads, peak.scaled(1, threads / cores))

        costs = share(cores - 1).costs(packed.shape, Split())
        device = Device(share(1).cpu_rates(Split()), peak.bytes, math.inf)
        held = layer.workspace.cache.held[:, 0]
        return layer_seconds(Demand(packed.shape, *plan), held, costs, device)

    with split_layer(device_spec, packed, model.top_k, rule, 0.5, cores - 1) as layer:
        yield from compare([layer], model, rule, turns, limits, simulate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["granite", "qwen3-30b"], help=SHAPE_HELP)
    parser.add_argument("--device", action="store_true", help="with half of the pack on one")
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(1)
    limits, run = Limits(usable_cores(), COLD_BYTES), with_device if args.device else without_device
    rows = []
    for name in args.shapes:
        model = model_named(name)
        found = run(model, Rule(model.top_k // 2), args.turns, limits)
        rows += [{"shape": name, **row} for row in found]
    print(table(rows))
