"""The channel under stress, the driver's bindings, and what becomes of a failed worker."""

import gc
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import triton

from support.devices import GPUS, expected, make_device, mixed_layer, random_step, split_model
from support.layers import (
    ACTIVATION_ROUNDING,
    random_input,
    random_plan,
    relative_error,
)
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.gpu.cuda import connect
from vllm_hybrid_moe.native.cuda import Driver

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "cpu_ext"
ROUNDS = 100_000
# The stand-in driver has stream memory operations on this stream, and none on stream 0.
STREAM = 0x7ABC00000010
LAYERS = [mixed_layer(4, 128, 256, seed=seed) for seed in range(2)]


def build(target, *arguments):
    subprocess.run(
        [os.environ.get("CXX", "c++"), "-std=c++20", *arguments, "-o", target], check=True
    )
    return str(target)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    target = tmp_path_factory.mktemp("driver") / "driver.so"
    return Driver(build(target, "-shared", "-fPIC", f"-I{headers}", HERE / "stand_in_driver.cpp"))


@pytest.mark.parametrize(
    ("stream", "wanted", "kind"),
    [(STREAM, "auto", "memory"), (0, "auto", "function"), (STREAM, "function", "function")],
)
def test_hand_offs_through_the_drivers_interface(driver, stream, wanted, kind, caplog):
    gc.collect()  # the stand-in takes one registration at a time, so each must have been undone
    device = make_device("native")
    device.connect = lambda channel: connect(channel, driver, lambda: stream, wanted)
    with split_model(device, LAYERS, 0.5) as layers:
        assert kind in layers[0].workspace.handoff.kind
        for tokens, layer in enumerate(layers * 2, 1):
            step = random_step(layer, tokens, tokens)
            layer.workspace.before_step()
            assert relative_error(layer(*step), expected(layer, *step)) < ACTIVATION_ROUNDING
    assert ("no stream memory operations" in caplog.text) == (stream == 0)


@pytest.mark.parametrize(
    ("wanted", "message"), [("memory", "CUDA_ERROR_NOT_SUPPORTED"), ("fast", "Use auto, memory")]
)
def test_a_hand_off_that_cannot_be_had(driver, wanted, message):
    gc.collect()
    device = make_device("native")
    device.connect = lambda channel: connect(channel, driver, lambda: 0, wanted)
    with pytest.raises(HybridMoEError, match=message), split_model(device, LAYERS, 0):
        pass


def test_a_missing_driver():
    with pytest.raises(HybridMoEError, match="Install one"):
        Driver("libcuda-that-is-not-there.so")


FAILING_WORKER = """
from vllm_hybrid_moe.native.channel import Channel, ChannelShape, Status, Watchdog
from vllm_hybrid_moe.native.handoff import FunctionHandoff

channel = Channel(ChannelShape(2, 1, 1, 1, 1))
watchdog = Watchdog(channel, 0.2)
channel.make_vital()
handoff = FunctionHandoff(channel, lambda function, argument: function(argument))
handoff.post(0, 1)
{event}
handoff.wait()
print("released")
"""


@pytest.mark.parametrize("event", ["", "channel.end(Status.LOST)", "channel.end(Status.CLOSED)"])
def test_one_of_several_workers_stops_rather_than_pass_on_a_failed_round(event):
    command = [sys.executable, "-P", "-c", FAILING_WORKER.format(event=event)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if "CLOSED" in event:
        assert (result.returncode, result.stdout) == (0, "released\n")
    else:
        assert (result.returncode, result.stdout) == (os.EX_SOFTWARE, "")
        assert "This worker stops" in result.stderr


@pytest.mark.slow
def test_thread_sanitizer_finds_no_race_in_many_rounds(tmp_path):
    sources = [SOURCES / f"{name}.cpp" for name in ("channel", "unit", "expert_pass", "team")]
    flags = "-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{SOURCES}"
    command = [
        build(tmp_path / "stress", *flags, HERE / "channel_stress.cpp", *sources),
        str(ROUNDS),
    ]
    # The sanitizer cannot cope with the address randomisation of recent kernels.
    if shutil.which("setarch") and subprocess.run(["setarch", "-R", "true"]).returncode == 0:
        command = ["setarch", "-R", *command]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"{ROUNDS} rounds, 0 wrong, status 0\n"


@pytest.mark.slow
def test_many_rounds_between_processes(tmp_path):
    from support.models import tiny_model
    from vllm_hybrid_moe.config import Settings
    from vllm_hybrid_moe.moe.experts import open_experts

    tiny_model(tmp_path)
    experts = open_experts(tmp_path, Settings.parse({"pool": "ray", "units": 2, "threads": 2}))
    with experts.pool as pool:
        channel, chance, cases = pool.channel, random.Random(0), []
        handoff = make_device("native").connect(channel)
        inputs = channel.x, channel.experts, channel.gates, channel.blocks, channel.work
        for seed in range(32):
            layer, tokens = seed % 2, seed % 3 + 1
            plan = random_plan(pool.layers[layer], tokens, seed=seed)
            pool.load(random_input(tokens, 128, seed), plan, plan.pool_work())
            handoff.post(layer, tokens)
            handoff.wait()
            given = [buffer[:tokens].copy() for buffer in inputs]
            cases.append((layer, tokens, given, channel.y[:, :tokens].copy()))

        def dawdle():
            if chance.random() < 0.05:
                time.sleep(chance.uniform(0, 3e-4))

        for layer, tokens, given, right in chance.choices(cases, k=ROUNDS):
            for buffer, values in zip(inputs, given, strict=True):
                buffer[:tokens] = values
            dawdle()
            handoff.post(layer, tokens)
            dawdle()
            handoff.wait()
            assert np.array_equal(channel.y[:, :tokens], right)
        assert not channel.status()


@pytest.mark.parametrize("device", GPUS)
def test_many_replays_on_a_gpu_are_never_stale(device):
    with split_model(device := make_device(device), LAYERS, 0.5) as layers:
        steps = [random_step(layers[0], 2, seed) for seed in range(50)]
        right = [[layer(*step) for layer in layers] for step in steps]
        wrong = torch.zeros((), dtype=torch.int64, device=device.place)

        def run_all():
            for step, outputs in zip(steps, right, strict=True):
                for layer, output in zip(layers, outputs, strict=True):
                    wrong.add_((layer(*step) != output).sum())

        replay = device.capture(run_all)
        for _ in range(ROUNDS // (len(steps) * len(layers))):
            replay()
        assert wrong.item() == 0
        layers[0].workspace.check()
