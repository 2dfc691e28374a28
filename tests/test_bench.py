import json
import runpy
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from support.layers import ACTIVATION_ROUNDING, random_input, relative_error
from vllm_hybrid_moe.bench import device, layers
from vllm_hybrid_moe.bench.synthetic import (
    Model,
    bytes_read,
    critical_share,
    plan_for,
    random_routing,
    synthetic_layer,
)
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.moe.gpu.emulated import EmulatedDevice
from vllm_hybrid_moe.moe.gpu.emulated_kernels import NATIVE_KERNELS, EmulatedStep
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.pool.local import LocalPool

MODEL = Model(hidden=256, intermediate=256, experts=16, top_k=4)


def test_a_synthetic_layer_is_a_real_one():
    layer, x = synthetic_layer(MODEL), random_input(5, 256)
    plan = plan_for(layer.shape, random_routing(MODEL, 5, np.random.default_rng(0)), 0.5)
    y = LocalPool({0: layer}, MODEL.top_k, 2).run(0, x, plan)
    assert relative_error(y, reference(x, plan, layer)) < ACTIVATION_ROUNDING


@pytest.mark.parametrize("bits", layers.PROFILES.values())
def test_synthetic_plans_read_the_bits_that_they_claim(bits):
    shape, random = synthetic_layer(MODEL).shape, np.random.default_rng(0)
    share = critical_share(shape, bits)
    plans = (plan_for(shape, random_routing(MODEL, 1, random), share, n) for n in range(2000))
    read = np.mean([bytes_read(shape, plan) for plan in plans])
    assert 8 * read / (MODEL.top_k * MODEL.expert_weights) == pytest.approx(bits, rel=0.01)


def test_layers_as_json_and_a_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(layers, "COLD_BYTES", 2**24)
    plot = tmp_path / "speed.png"
    options = "--shapes granite --tokens 1 8 --turns 1 --json --plot"
    main(["bench", *options.split(), str(plot)])
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert {(row["tokens"], row["contender"]) for row in rows} >= {(1, "matched"), (8, "fast")}
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def device_model(monkeypatch, capsys):
    """On a device that, like a GPU, refuses pages that are registered already."""
    registered = weakref.WeakValueDictionary()

    class Device(EmulatedDevice):
        def register(self, memory):
            assert not any(np.shares_memory(memory, other) for other in registered.values())
            registered[memory.ctypes.data] = memory

    def run():
        runpy.run_path(Path(__file__).parents[1] / "benchmarks/device_model.py", None, "__main__")
        lines = map(json.loads, capsys.readouterr().out.splitlines())
        return {name: value for line in lines for name, value in line.items()}

    flags = "--shape 128,128,16,4 --layers 2 --tokens 32 --steps 6 --threads 1"
    monkeypatch.setattr("sys.argv", ["", *flags.split()])
    monkeypatch.setattr(device, "find_device", lambda: Device(NATIVE_KERNELS))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    return run


def test_the_more_the_device_holds_the_less_the_pool_reads(device_model):
    figures = device_model()
    none, tenth, quarter, everything, half = (
        figures[name]["decode"]["pool_share"]
        for name in ("cache_0", "cache_10", "cache_25", "cache_100", "static_1_of_2")
    )
    assert none == pytest.approx(1, abs=0.01) and none > tenth > quarter > everything == 0
    assert half == pytest.approx(0.5, abs=0.05)


def test_a_placement_with_wrong_answers_fails(device_model, monkeypatch):
    monkeypatch.setattr(EmulatedStep, "run_full", lambda *_: None)
    with pytest.raises(SystemExit, match="cache_25, cache_100, static_1_of_2"):
        device_model()


def test_a_peer_with_no_vector_code_is_refused(tmp_path):
    source = 'extern "C" int ggml_cpu_has_avx2() { return 0; }'
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libggml-cpu.so"]
    subprocess.run(command, input=source, text=True, check=True)
    with pytest.raises(SystemExit, match="built without vector instructions"):
        main(["bench", "--llama-cpp", str(tmp_path)])
