"""Synthetic layers split between a device and the pool: their timing, and a self-test."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from vllm_hybrid_moe.bench.synthetic import (
    Model,
    synthetic_layer,
    synthetic_mxfp4_layer,
    synthetic_trellis_layer,
)
from vllm_hybrid_moe.moe.gpu.cuda import CudaDevice
from vllm_hybrid_moe.moe.gpu.emulated import EmulatedDevice
from vllm_hybrid_moe.moe.gpu.interface import Device
from vllm_hybrid_moe.moe.gpu.layer import HybridMoELayer
from vllm_hybrid_moe.moe.gpu.self_test import TOLERANCE, try_paths
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec, Outlook, Workspace
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.pack.layer import PackedLayer
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.router import Router

SELF_TEST_MODEL = Model(hidden=512, intermediate=256, experts=8, top_k=4)
SELF_TEST_RECIPES = ((2, 2), (3, 2))
SELF_TEST_TOKENS = 64
SELF_TEST_PRICE = 0.012
# Far more than a GPU's own caches hold.
PROBE_BYTES = 2**29
TURNS = 5


def find_device() -> Device:
    return CudaDevice() if torch.cuda.is_available() else EmulatedDevice()


def elapsed(device: Device, work: Callable[[], object]) -> float:
    """Seconds until the device has done it. A GPU times itself, since a waiter wakes late."""
    if device.place.type != "cuda":
        before = time.perf_counter()
        work()
        return time.perf_counter() - before
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def seconds(device: Device, steps: Sequence[Callable[[], object]], captured: bool = True) -> float:
    """For each of the steps. Several, with their own experts, keep weights out of the caches."""

    def run_all() -> None:
        for step in steps:
            step()

    def turn() -> float:
        replay()  # so that the GPU is busy while Python queues the timed run
        return elapsed(device, replay)

    run_all()
    replay = device.capture(run_all) if captured else run_all
    return median(turn() for _ in range(TURNS)) / len(steps)


def link_speed(device: Device, size: int) -> float:
    """Bytes a second, in one plain copy from pinned memory."""
    source = device.host_buffer((min(size, PROBE_BYTES),), torch.uint8)
    target = torch.empty(len(source), dtype=torch.uint8, device=device.place)
    return len(source) / seconds(device, [partial(device.copy, target, source)], captured=False)


@contextmanager
def split_workspace(
    device_spec: DeviceSpec,
    layers: Mapping[int, PackedLayer],
    top_k: int,
    rule: Rule,
    share: float,
    threads: int,
    outlook: Outlook | None = None,
) -> Iterator[Workspace]:
    """With `share` of the layers' bytes on the device. Only the largest step is streamed."""
    with LocalPool(layers, top_k, threads, waiting=device_spec.waiting) as pool:
        rules = dict.fromkeys(layers, rule)
        work = Workspace(device_spec, pool, rules, device_spec.max_num_tokens, outlook=outlook)
        work.reserve(round(share * work.cache.pack_bytes))
        yield work
        work.link.unregister()  # Pages can be registered only once at a time.


@contextmanager
def split_layer(
    device_spec: DeviceSpec, packed: PackedLayer, top_k: int, rule: Rule, share: float, threads: int
) -> Iterator[HybridMoELayer]:
    # A guess so uneven that the device holds some experts whole, some bases, and some not at all.
    shares = np.geomspace(1, 0.02, packed.shape.experts)[None]
    outlook = Outlook(shares, shares < 0)
    with split_workspace(device_spec, {0: packed}, top_k, rule, share, threads, outlook) as work:
        yield HybridMoELayer(work, 0, Router(top_k))


def self_test(device: Device, threads: int) -> dict[str, Any]:
    """The kernels, the hand-offs, a captured graph and streaming, against the reference."""
    device_spec, model = DeviceSpec(device, SELF_TEST_TOKENS, torch.bfloat16), SELF_TEST_MODEL
    tiers = np.random.default_rng(0).integers(3, size=2 * model.experts**2, dtype=np.uint8)
    rule = Rule(model.top_k // 2, tiers=tiers.tobytes())
    priced = replace(rule, price=SELF_TEST_PRICE)
    errors: dict[str, float] = {}
    layers = {
        "": (synthetic_layer(model, SELF_TEST_RECIPES), rule),
        "mxfp4 ": (synthetic_mxfp4_layer(model), rule),
        "mxfp4 rows ": (synthetic_mxfp4_layer(model, by_neuron=True), priced),
        "trellis ": (synthetic_trellis_layer(model), priced),
    }
    for name, (packed, rule) in layers.items():
        with split_layer(device_spec, packed, model.top_k, rule, 0.4, threads) as layer:
            paths = try_paths(layer, partial(reference, layer=packed))
            errors |= {name + path: error for path, error in paths}
    return {
        "device": device.name,
        "kernels": device.kernels.name,
        "hand_off": layer.workspace.handoff.kind,
        **{f"{path.replace(' ', '_')}_error": error for path, error in errors.items()},
        "passed": max(errors.values()) <= TOLERANCE,
    }
