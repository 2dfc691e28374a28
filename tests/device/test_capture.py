"""What a CUDA graph needs of the decode path, checked with no GPU."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support.devices import (
    GPUS,
    ROUTER,
    RULE,
    expected,
    held,
    make_device,
    random_step,
    split_model,
)
from support.layers import ACTIVATION_ROUNDING, random_layer, random_trellis_layer, relative_error
from vllm_hybrid_moe.layout import LEVELS, TokenFlag
from vllm_hybrid_moe.moe.gpu.cuda import MemoryHandoff
from vllm_hybrid_moe.moe.gpu.interface import triton_kernels
from vllm_hybrid_moe.moe.gpu.layer import HybridMoELayer
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec, Workspace
from vllm_hybrid_moe.plugin.step import Levels, allocate_flags, fill_flags
from vllm_hybrid_moe.pool.base import FOR_CPU
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.triton_kernels.launch import Launch, recording

PACKED = random_layer(8, 128, 256, (2, 2))
CUDA = torch.device("cuda", 0)


def listed_hand_off(launches):
    def lister(name):
        return lambda *arguments: launches.append(Launch(name, (), arguments, {}))

    driver = SimpleNamespace(write_word=lister("post"), wait_for_word=lister("wait"))
    return MemoryHandoff(driver, [4096], lambda: 1)


def names(launches):
    return [getattr(launch.kernel, "__name__", launch.kernel) for launch in launches]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append((operation, result := operation(*args, **(kwargs or {}))))
        return result


@contextmanager
def on_fake_gpu():
    """A device that can neither copy nor record an event, so any attempt to wait fails."""
    with (
        LocalPool({0: PACKED}, 2, 1, waiting=FOR_CPU) as pool,
        FakeTensorMode(allow_non_fake_inputs=True),
        recording() as launches,
    ):
        device = SimpleNamespace(
            place=CUDA,
            kernels=triton_kernels(),
            is_capturing=lambda: True,
            register=lambda _: None,
            connect=lambda _: listed_hand_off(launches),
            host_buffer=lambda shape, dtype: torch.zeros(shape, dtype=dtype),
        )
        work = Workspace(DeviceSpec(device, 64, torch.bfloat16), pool, {0: RULE}, "never")
        layer = HybridMoELayer(work, 0, ROUTER)
        warm_up = launches.copy()
        launches.clear()
        yield layer, warm_up, launches


@pytest.mark.parametrize("tokens", [1, 4, 64])
def test_decode_queues_the_five_steps_and_never_waits(tokens):
    with on_fake_gpu() as (layer, warm_up, launches):
        x = torch.empty(tokens, 128, dtype=torch.bfloat16, device=CUDA)
        inputs = x, torch.empty(tokens, 8, device=CUDA), allocate_flags(tokens, CUDA)
        with Operations() as operations:
            y = layer(*inputs)
        with pytest.raises(DataDependentOutputException):
            y.sum().item()
    assert (y.shape, y.dtype, y.device) == (x.shape, x.dtype, CUDA)
    # torch only allocates the result: all the work is in the launches.
    work = [op for op, result in operations.seen if not op.is_view and torch.is_tensor(result)]
    assert work == [torch.ops.aten.empty_like.default]
    form, grouping = ("grouped", ["group_pairs"]) if tokens == 64 else ("decode", [])
    assert names(launches) == [
        *("route", "rotate", *grouping, f"{form}_gate_up", "post"),
        *(f"{form}_gate_up", "rotate", f"{form}_down"),
        *(() if grouping else ("rotate", "group_pairs")),
        *("grouped_gate_up", "rotate", "grouped_down", "wait", "combine"),
    ]
    compiled = [(launch.kernel, launch.constants) for launch in warm_up]
    for launch, name in zip(launches, names(launches), strict=True):
        assert name in ("route", "post", "wait") or (launch.kernel, launch.constants) in compiled
        if name.endswith("down"):
            tensors = filter(torch.is_tensor, tree_leaves(launch.arguments))
            assert {tensor.device for tensor in tensors} == {CUDA}


@pytest.mark.parametrize("has_prefill", [False, True])
@pytest.mark.parametrize("level", ["balanced", "fast"])
def test_flags_are_filled_without_waiting(has_prefill, level):
    with FakeTensorMode():
        flags, integers = allocate_flags(16, CUDA), torch.empty(16, dtype=torch.int32, device=CUDA)
        sizes = {"num_tokens": 10, "num_tokens_after_padding": 12, "num_reqs": 3}
        tensors = dict.fromkeys(("query_start_loc", "idx_mapping", "positions"), integers)
        batch = SimpleNamespace(has_prefill=has_prefill, **sizes, **tensors)
        batch.idx_mapping_np, levels = np.arange(3), Levels(4, CUDA)
        with Operations() as operations:
            levels.set(1, level)
            fill_flags(flags, batch, integers, levels)
    results = [result for _, result in operations.seen if torch.is_tensor(result)]
    assert {result.device for result in results} == {CUDA}


def test_launches_do_not_depend_on_routing_or_on_the_cache():
    def describe(tensor):
        return "y" if tensor.data_ptr() == y.data_ptr() else (tensor.data_ptr(), tensor.shape)

    with split_model(make_device("interpreted"), [PACKED], 0.3) as (layer,):
        work, records, contents = layer.workspace, [], set()
        inputs = random_step(layer, 2)
        for seed, favoured in enumerate([(0, 1), (2, 3), (4, 7)]):
            for _ in range(40):
                work.cache.uses(0)[list(favoured)] += 100
                work.before_step()
            assert held(layer)[0, list(favoured)].all()
            contents.add(work.cache.table(0).numpy().tobytes())
            for given, values in zip(inputs, random_step(layer, 2, seed, favoured), strict=True):
                given.copy_(values)
            with recording() as launches:
                work.handoff = listed_hand_off(launches)
                y = layer(*inputs)
            records.append(tree_map_only(torch.Tensor, describe, launches))
    assert len(contents) == 3 and len(records[0]) == 14
    assert records[0] == records[1] == records[2]


@pytest.mark.parametrize("device", GPUS)
def test_a_graph_replays_with_other_levels(device):
    packed, rule = random_trellis_layer(8, 512, 256), Rule(ROUTER.top_k, price=0.01)
    with split_model(device := make_device(device), [packed], 0.5, rule=rule) as (layer,):
        x, logits, flags = random_step(layer, 3)
        y = layer(x, logits, flags.fill_(TokenFlag.DECODE.value))
        replay, answers = device.capture(lambda: y.copy_(layer(x, logits, flags))), []
        for turn in range(3):
            levels = torch.tensor(list(LEVELS.values())).roll(turn)
            flags.copy_(levels | TokenFlag.DECODE.value)
            layer.workspace.before_step()
            replay()
            answers.append(expected(layer, x, logits, flags))
            assert relative_error(y, answers[-1]) < ACTIVATION_ROUNDING
        assert relative_error(*answers[:2]) > 2 * ACTIVATION_ROUNDING


@pytest.mark.parametrize("device", GPUS)
def test_a_graph_follows_its_inputs_and_the_cache(device):
    with split_model(device := make_device(device), [random_layer(8, 512, 256, (2, 2))], 0.25) as (
        layer,
    ):
        work, inputs = layer.workspace, random_step(layer, 3)
        y = layer(*inputs)
        replay = device.capture(lambda: y.copy_(layer(*inputs)))
        for seed in range(90):
            step = random_step(layer, 3, seed, favoured=(seed // 30, 7 - seed // 30))
            for given, values in zip(inputs, step, strict=True):
                given.copy_(values)
            torch.cuda.set_sync_debug_mode("error")
            try:
                work.before_step()
                replay()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert relative_error(y, expected(layer, *step)) < ACTIVATION_ROUNDING
        assert work.cache.copies >= 4
