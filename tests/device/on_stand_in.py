"""What only the stand-in can show. test_stand_in.py runs this file under its plugin."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from support.devices import FREE_LINK, ROUTER, RULE, expected, random_step
from support.layers import (
    WEIGHT_FORMATS,
    exact_input,
    random_coded_layer,
    random_layer,
    relative_error,
    rounding_of,
)
from support.stand_in.memory import Fault
from vllm_hybrid_moe.bench.device import SELF_TEST_PRICE, split_layer
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.moe.gpu.cuda import CudaDevice
from vllm_hybrid_moe.moe.gpu.self_test import TOLERANCE, try_paths
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.native.channel import Channel, ChannelShape
from vllm_hybrid_moe.native.memory import map_file
from vllm_hybrid_moe.pool.base import FOR_GPU
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing import admission

EXPERTS, STREAMED_TOKENS = 8, 16
# By what is late: the paces of the main stream and the copy stream.
PACES = {"copies": (1, 0), "kernels": (0, 1)}


@pytest.fixture(params=["trellis", "mxfp4-rows", "mxfp4"], ids=["trellis", "rows", "tiles"])
def packed(request):
    return random_coded_layer(WEIGHT_FORMATS[request.param], EXPERTS, 128, 128)


@contextmanager
def layer_of(packed, handoff="memory"):
    spec = DeviceSpec(CudaDevice(handoff), STREAMED_TOKENS, torch.float32)
    rule = replace(RULE, price=SELF_TEST_PRICE * packed.shape.format.by_neuron)
    with split_layer(spec, packed, ROUTER.top_k, rule, 0.4, 1) as layer:
        yield layer


def is_right(layer, step, y):
    return relative_error(y, expected(layer, *step)) < rounding_of(layer.layout.layer)


def exact_step(layer, tokens, seed=0, favoured=()):
    """So that rounding x tips no row over its price."""
    step = random_step(layer, tokens, seed, favoured)
    step[0].copy_(exact_input(layer.layout.layer, tokens))
    return step


def streams_rightly(layer):
    layer.workspace.costs, before = FREE_LINK, layer.workspace.streamer.sent_bytes
    y = layer(*(step := exact_step(layer, STREAMED_TOKENS)))
    assert layer.workspace.streamer.sent_bytes > before
    return is_right(layer, step, y)


def swaps_rightly(layer):
    """Under a graph, with the host a step ahead, as in vLLM."""
    work, device = layer.workspace, layer.workspace.device
    steps = [exact_step(layer, EXPERTS, seed, [EXPERTS - 1 - seed // 3]) for seed in range(9)]
    for _, logits, flags in steps:  # Every expert is in use, and so whichever is replaced.
        logits += 10 * torch.eye(EXPERTS).to(logits.device)
        flags.fill_(TokenFlag.DECODE.value)
    inputs = [given.clone() for given in steps[0]]
    y, before = layer(*inputs), work.cache.copies
    replay, results, ends = device.capture(lambda: y.copy_(layer(*inputs))), [], []
    for step in steps:
        for given, values in zip(inputs, step, strict=True):
            given.copy_(values)
        work.before_step()
        replay()
        results.append(y.clone())
        ends.append(device.record_event())
        ends[-2:][0].synchronize()
    assert work.cache.copies > before
    return all(map(partial(is_right, layer), steps, results))


@pytest.fixture(autouse=True)
def restless_cache(monkeypatch):
    monkeypatch.setattr(admission, "MEMORY", 2.0)


@pytest.mark.parametrize("handoff", ["memory", "function"])
def test_every_path_matches_the_reference(packed, handoff):
    with layer_of(packed, handoff) as layer:
        assert handoff in layer.workspace.handoff.kind
        errors = dict(try_paths(layer, partial(reference, layer=packed)))
    assert {"graph replay", "streamed batch"} < errors.keys()
    assert max(errors.values()) < TOLERANCE


@pytest.mark.parametrize("is_direct", [True, False], ids=["direct", "staged"])
@pytest.mark.parametrize("late", PACES)
def test_swaps_and_waves_on_streams_out_of_step(gpu, packed, late, is_direct):
    gpu.restart(0, PACES[late])
    gpu.lacks = set() if is_direct else {"read-only memory"}
    with layer_of(packed) as layer:
        assert layer.workspace.link.is_direct == is_direct
        assert swaps_rightly(layer)
        assert streams_rightly(layer)


@pytest.mark.parametrize(
    ("late", "is_sound"),
    [("copies", streams_rightly), ("kernels", streams_rightly), ("kernels", swaps_rightly)],
)
def test_a_missing_event_shows(gpu, packed, late, is_sound):
    gpu.restart(0, PACES[late])
    with layer_of(packed) as layer:
        layer.workspace.device.wait_event = lambda event: None
        assert not is_sound(layer)


@pytest.mark.parametrize("handoff", ["memory", "function"])
def test_a_model_may_be_dropped_with_a_step_still_queued(gpu, handoff):
    gpu.restart(0, (0, 0))
    with LocalPool({0: random_layer(2, 128, 128)}, 1, 1, waiting=FOR_GPU) as pool:
        queued = CudaDevice(handoff).connect(pool.channel)
        queued.post(0, 1)
        queued.wait()
    del pool
    assert gpu.scheduler.default.queue
    del queued
    assert not gpu.scheduler.default.queue


@contextmanager
def faulting(gpu, message):
    with pytest.raises(Fault, match=message):
        yield
        torch.cuda.synchronize()
    gpu.restart(0)


def test_an_address_that_moves_under_a_graph_shows(gpu, packed):
    with layer_of(packed) as layer:
        step, work = random_step(layer, 2), layer.workspace
        replay = work.device.capture(lambda: layer(*step))
        work.routes = work.routes._replace(gates=work.routes.gates.clone())
        with faulting(gpu, "no live allocation"):
            replay()


@pytest.mark.parametrize(
    ("kept", "message"), [(-1, "ld.global.*out of bounds"), (1, "not aligned")]
)
def test_a_bad_read_shows(gpu, packed, kept, message):
    with layer_of(packed) as layer:
        step, scale = random_step(layer, 2), layer.device_layer.input_scale
        if kept < 0:
            vars(layer.device_layer)["input_scale"] = scale[:kept].clone()
        else:
            scale.address += kept
        gpu.restart(0, (0, 0))
        with faulting(gpu, message):
            layer(*step)


def test_a_tensor_freed_under_another_stream_shows(gpu):
    gpu.restart(0, (1, 0))
    device, target = CudaDevice(), torch.zeros(4, device="cuda")
    with device.copy_stream():
        device.copy(target, device.host_buffer((4,), torch.float32))
    with faulting(gpu, "no live allocation"):
        del target
        device.record_event().synchronize()


def test_a_wait_in_a_capture_is_refused():
    device, x = CudaDevice(), torch.zeros(4, device="cuda")
    with pytest.raises(RuntimeError, match="STREAM_CAPTURE"):
        device.capture(lambda: x.sum().item())


@pytest.mark.parametrize("lacking", [None, "memory operations", "captured memory operations"])
def test_the_hand_off_is_the_best_that_the_driver_has(gpu, lacking, caplog):
    gpu.lacks = {lacking}
    channel = partial(Channel, ChannelShape(2, 1, 1, 1, 1))
    assert ("function" if lacking else "memory") in CudaDevice("auto").connect(channel()).kind
    assert ("host functions" in caplog.text) == bool(lacking)
    if lacking:
        with pytest.raises(HybridMoEError, match="NVIDIA's driver answered"):
            CudaDevice("memory").connect(channel())
    with pytest.raises(HybridMoEError, match="Use auto, memory"):
        CudaDevice("fast").connect(channel())


@pytest.fixture
def pages(tmp_path):
    np.random.default_rng(0).integers(256, size=4 * mmap.PAGESIZE, dtype="u1").tofile(
        tmp_path / "f"
    )
    return partial(map_file, tmp_path / "f")


@pytest.mark.parametrize("rows", [np.s_[3:9], np.s_[1::2, 5:40], np.s_[7:8, 5:40]], ids=str)
def test_bytes_are_copied_from_a_file_until_its_array_is_dropped(gpu, pages, rows):
    gpu.restart(0, (0, 0))
    device, mapped = CudaDevice(), [pages()]
    device.register(mapped[0])
    start, right = mapped[0].ctypes.data, mapped[0].reshape(-1, 64)[rows].flatten()
    target = torch.zeros(len(right), dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    with device.copy_stream():
        device.copy_rows(target, mapped[0].reshape(-1, 64)[rows])
    assert not target.any()
    with ThreadPoolExecutor(1) as without_context:
        without_context.submit(mapped.clear).result()
    assert start not in gpu.memory.locked
    assert target.tolist() == right.tolist()


def test_a_refused_registration_leaves_the_device_usable(gpu, pages):
    gpu.lacks = {"read-only memory"}
    device, writable = CudaDevice(), np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
    with pytest.raises(HybridMoEError, match="CUDA_ERROR_NOT_SUPPORTED"):
        device.register(pages())
    device.register(writable)
    assert writable.ctypes.data in gpu.memory.locked


def test_another_thread_reads_without_waiting_or_using_the_first_gpu(gpu):
    device, counts = CudaDevice(), torch.tensor([1, 2], device="cuda")
    gpu.restart(0, (0, 0))
    counts += 1
    with ThreadPoolExecutor(1) as monitor:
        assert monitor.submit(device.read, counts).result().tolist() == [1, 2]
    assert counts.tolist() == [2, 3]
