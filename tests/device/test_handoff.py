"""The channel under stress, the driver's bindings, and what becomes of a failed worker."""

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

from support.devices import GPUS, make_device, mixed_layer, random_step, split_model
from support.layers import random_input, random_plan, with_prices
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.cuda import Driver

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "cpu_ext"
ROUNDS = 100_000
LAYERS = [mixed_layer(4, 128, 256, seed=seed) for seed in range(2)]


def build(target, *arguments):
    subprocess.run(
        [os.environ.get("CXX", "c++"), "-std=c++20", *arguments, "-o", target], check=True
    )
    return str(target)


def test_a_missing_driver(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(HybridMoEError, match="Install one"):
        Driver()


FAILING_WORKER = """
from vllm_hybrid_moe.native.channel import Channel, ChannelShape, Status
from vllm_hybrid_moe.native.handoff import FunctionHandoff

channel = Channel(ChannelShape(2, 1, 1, 1, 1))
watchdog = channel.start_watchdog(patience_ms=200)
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
    names = "channel", "unit", "expert_pass", "team", "rows/pass", "rows/block", "rows/math"
    sources = [SOURCES / f"{name}.cpp" for name in names]
    # A function's clones would be chosen at load time, before the sanitizer has started.
    flags = "-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{SOURCES}", "-Dtarget_clones(...)="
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
        inputs = channel.inputs(3)
        for seed in range(32):
            layer, tokens = seed % 2, seed % 3 + 1
            plan = with_prices(random_plan(pool.layers[layer], tokens, seed=seed), seed)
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
