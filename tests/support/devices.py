"""Devices for the schedule's tests, and small models on them."""

import random
from collections import deque
from contextlib import contextmanager
from threading import RLock
from weakref import WeakValueDictionary

import numpy as np
import pytest
import torch
from numpy.lib.array_utils import byte_bounds

from support.layers import (
    ACTIVATION_ROUNDING,
    exact_input,
    generator,
    quantise_layer,
    random_experts,
    random_input,
    relative_error,
    rounding_of,
)
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.moe.gpu.cuda import CudaDevice
from vllm_hybrid_moe.moe.gpu.emulated import EmulatedDevice
from vllm_hybrid_moe.moe.gpu.emulated_kernels import NATIVE_KERNELS, EmulatedPass, EmulatedRouter
from vllm_hybrid_moe.moe.gpu.interface import Kernels, triton_kernels
from vllm_hybrid_moe.moe.gpu.layer import HybridMoELayer
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec, Outlook, Workspace
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.native.handoff import FunctionHandoff
from vllm_hybrid_moe.native.unit import WHOLE
from vllm_hybrid_moe.pack.layer import LayerShape, by_layer
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.placement import Costs
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.routing.router import Router, select_experts

ROUTER = Router(top_k=2)
# In place of measured costs, by which nothing may be worth sending on a busy machine.
FREE_LINK = Costs(link_byte=0, pool_byte=1, pool_pair=1)
RULE = Rule(prefill_threshold=0.55, decode_threshold=0.7)

_MAKERS = {
    "native": lambda: EmulatedDevice(NATIVE_KERNELS),
    "interpreted": lambda: EmulatedDevice(triton_kernels()),
    "late": lambda: LateDevice((1, 1), seed=0),
    "cuda": CudaDevice,
    "cuda-host-function": lambda: CudaDevice("function"),
}
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in _MAKERS if "cuda" in name]
FAST_DEVICES = ["native", *GPUS]
_COMPILING = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is compiling")
DEVICES = [*FAST_DEVICES, pytest.param("interpreted", marks=_COMPILING)]


def mixed_layer(experts, hidden, intermediate, seed=0):
    """Two sizes of slot and an empty residual. Each further mix is more kernels to compile."""
    bits = np.resize(np.array([[(2, 2), (3, 1)], [(3, 0), (3, 1)]], np.uint8), (experts, 2, 2))
    weights = random_experts(experts, hidden, intermediate, seed)
    scale = torch.rand(hidden, generator=generator(seed)) + 0.5
    return quantise_layer(weights, LayerShape(hidden, intermediate, bits), scale)


def make_device(name):
    return _MAKERS[name]()


@contextmanager
def split_model(
    device, packed, share, stream_from="never", shard=WHOLE, rule=RULE, shares=None, **pool_options
):
    """A HybridMoELayer for each of the `packed` layers, with `share` of the pack on the device.

    Unless `shares` say otherwise, it starts with whole experts, then bases, in their order.
    """
    counts = [layer.shape.experts for layer in packed]
    shares = np.geomspace(1, 0.1, max(counts)) if shares is None else shares
    shares = shares * by_layer([np.ones(count) for count in counts])
    device_spec = DeviceSpec(device, 256, torch.float32)
    layers = dict(enumerate(packed))
    with LocalPool(
        layers, ROUTER.top_k, 1, shard=shard, waiting=device_spec.waiting, **pool_options
    ) as pool:
        rules, outlook = dict.fromkeys(layers, rule), Outlook(shares, np.zeros(shares.shape, bool))
        work = Workspace(device_spec, pool, rules, stream_from, shard, outlook=outlook)
        work.reserve(round(share * work.cache.pack_bytes))
        try:
            yield [HybridMoELayer(work, index, ROUTER) for index in layers]
        finally:
            work.link.unregister()  # or the next test with these layers would stage them


def held(layer):
    """bool [base or residual slot, experts]"""
    return layer.workspace.cache.addresses(layer.index) >= 0


def random_step(layer, tokens, seed=0, favoured=()):
    """x, logits and flags of every kind, on the layer's device."""
    shape = layer.layout.layer.shape
    logits = torch.randn(tokens, shape.experts, generator=generator(seed))
    logits[:, list(favoured)] += 10
    kinds = torch.tensor([TokenFlag.DECODE, 0, TokenFlag.FIRST, TokenFlag.PADDING, 0])
    flags = kinds[torch.arange(tokens) % len(kinds)].to(torch.uint8)
    inputs = random_input(tokens, shape.hidden, seed), logits, flags
    return [given.to(layer.workspace.device.place) for given in inputs]


def plan_of(layer, logits, flags):
    chosen = select_experts(logits.cpu(), ROUTER)
    return make_plan(*chosen, flags.cpu(), layer.rule, layer.layout.layer.shape.blocks)


def expected(layer, x, logits, flags):
    return reference(x.cpu(), plan_of(layer, logits, flags), layer.layout.layer)


def assert_right(layer, step):
    """With an x that int8 holds exactly."""
    packed = layer.layout.layer
    step[0].copy_(exact_input(packed, len(step[0])))
    assert relative_error(layer(*step), expected(layer, *step)) < rounding_of(packed)


def assert_as_the_pool_alone(results):
    """(layer, inputs, y) from the native kernels, which round as the pool does: a sharper test."""
    for layer, (x, logits, flags), y in results:
        alone = layer.workspace.pool.run(layer.index, x, plan_of(layer, logits, flags))
        assert relative_error(y, alone) < ACTIVATION_ROUNDING / 5


class _Event:
    def __init__(self, device):
        self.device, self.stream, self.passed = device, device.stream, False
        device.enqueue(setattr, self, "passed", True)

    def query(self):
        self.device.drift()
        return self.passed

    def synchronize(self):
        with self.device.lock:
            while not self.passed:
                self.device.advance(self.stream)


class _Queued:
    """Stands for an object whose methods run when the stream reaches them."""

    def __init__(self, device, real=None):
        self.device, self.real = device, real

    def __getattr__(self, name):
        def call(*args, **kwargs):
            result = _Queued(self.device)

            def run():
                result.real = getattr(self.real, name)(*args, **kwargs)

            self.device.enqueue(run)
            return result

        return call


class LateDevice(EmulatedDevice):
    """Simulates a GPU's streams: work runs in order, but only when it is waited for, or
    by chance. `eagerness` is that chance, for the main stream and the copy stream."""

    def __init__(self, eagerness, seed, registers=True):
        def queued(kind):
            return lambda *args, **options: _Queued(self, kind(*args, **options))

        super().__init__(Kernels("late", queued(EmulatedRouter), queued(EmulatedPass)))
        self.streams, self.eagerness, self.random = (
            (deque(), deque()),
            eagerness,
            random.Random(seed),
        )
        self.stream, self.registers, self.locked = self.streams[0], registers, WeakValueDictionary()
        self.lock = RLock()  # The thread that calls the pool waits for events too.

    def enqueue(self, function, *args):
        self.stream.append((function, args))
        self.drift()

    def advance(self, stream):
        function, args = stream.popleft()
        function(*args)

    def drift(self):
        with self.lock:
            for stream, chance in zip(self.streams, self.eagerness, strict=True):
                while stream and self.random.random() < chance and not self._is_held(stream):
                    self.advance(stream)

    def _is_held(self, stream):
        function, args = stream[0]
        return function is _Event.synchronize and not args[0].passed

    def connect(self, channel):
        return FunctionHandoff(channel, self.enqueue)

    def copy(self, target, source):
        self.enqueue(target.copy_, source)

    def register(self, memory):
        if not self.registers:
            raise HybridMoEError("The driver has refused.")
        self.locked[memory.ctypes.data] = memory

    def copy_rows(self, target, source):
        low, high = byte_bounds(source)
        assert any(at <= low and high <= at + len(pages) for at, pages in self.locked.items())
        self.enqueue(super().copy_rows, target, source)

    def record_event(self):
        return _Event(self)

    def wait_event(self, event):
        self.enqueue(_Event.synchronize, event)

    @contextmanager
    def copy_stream(self):
        self.stream = self.streams[1]
        yield
        self.stream = self.streams[0]


LATENESS = [(0.0, 1.0), (1.0, 0.0), (0.3, 0.9), (0.9, 0.2), (0.5, 0.5)]
