"""A synthetic layer split between a device and the pool, and the self-test that runs on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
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


def find_device() -> Device:
    return CudaDevice() if torch.cuda.is_available() else EmulatedDevice()


@contextmanager
def split_layer(
    device_spec: DeviceSpec, packed: PackedLayer, top_k: int, rule: Rule, share: float, threads: int
) -> Iterator[HybridMoELayer]:
    """With `share` of the pack on the device. Only the largest step is streamed."""
    # A guess so uneven that the device holds some experts whole, some bases, and some not at all.
    shares = np.geomspace(1, 0.02, packed.shape.experts)[None]
    with LocalPool({0: packed}, top_k, threads, waiting=device_spec.waiting) as pool:
        work = Workspace(
            device_spec,
            pool,
            {0: rule},
            device_spec.max_num_tokens,
            outlook=Outlook(shares, shares < 0),
        )
        work.reserve(round(share * work.cache.pack_bytes))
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
