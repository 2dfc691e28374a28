"""The simulator, on machines where one part sets the pace and the answer is plain arithmetic.

benchmarks/simulator.py compares it with measured times.
"""

import json
from dataclasses import replace

import numpy as np
import pytest

from support.models import GRANITE
from vllm_hybrid_moe.capacity import hardware, simulator
from vllm_hybrid_moe.capacity.hardware import Accelerators, Hardware, Rates, Split
from vllm_hybrid_moe.capacity.trace import Trace
from vllm_hybrid_moe.config import Recipe
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pack.convert import uniform_shape
from vllm_hybrid_moe.plugin.description import describe
from vllm_hybrid_moe.routing import cache_policy
from vllm_hybrid_moe.routing.plan import Rule

LAYERS, EXPERTS, TOP_K, WEIGHTS = 2, 16, 4, 3 * 256 * 512
CONFIG = {
    "model_type": "mixtral",
    "num_hidden_layers": LAYERS,
    "hidden_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 512,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
}
# Bytes of one expert at 3+2.
BASE, RESIDUAL = WEIGHTS * (3 / 8 + 1 / 128), WEIGHTS * 2 / 8
FAST = 1e18
GPU = Accelerators(1, 2**40, Rates(FAST, FAST))
SLOW_MEMORY = Hardware(2**40, 8, Rates(1e3 / hardware.CPU_READING_SHARE, FAST), gpus=GPU)
SLOW_CORES = Hardware(2**40, 8, Rates(FAST, 1e6 / hardware.CPU_MULTIPLYING_SHARE), gpus=GPU)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("model")).joinpath("config.json").write_text(
        json.dumps(CONFIG)
    )
    return describe(str(folder))


@pytest.fixture
def simulate(model, monkeypatch):
    monkeypatch.setattr(simulator, "DECODE_STEPS", 4 * simulator.TIMED_EVERY)
    shapes, rules = [uniform_shape(model, Recipe(3, 2))] * LAYERS, [Rule(count=1)] * LAYERS
    usual = simulator.Simulator(
        *(model, SLOW_MEMORY, Split(), Trace.drawn(model), shapes, rules, 0, 1, 4096)
    )
    return lambda **changes: replace(usual, **changes)


def seconds_a_layer(speed, tokens=1):
    return pytest.approx(tokens / speed.tokens_per_second / LAYERS, rel=0.01)


def test_decoding_reads_what_the_device_does_not_hold(simulate, monkeypatch):
    monkeypatch.setattr(cache_policy, "PAYBACK_TOKENS", 0)
    assert seconds_a_layer(simulate().decode(1)) == (TOP_K * BASE + RESIDUAL) / 1e3
    # With nothing known of the routing, bases come first.
    finishing, bases = RESIDUAL + WEIGHTS * (1 / 8 + 1 / 128), BASE / (BASE + RESIDUAL)
    assert seconds_a_layer(simulate(cached_share=bases).decode(1)) == finishing / 1e3
    assert simulate(cached_share=1).decode(1).tokens_per_second > 1000


def test_ranks_work_at_once_and_stages_in_turn(simulate):
    two_nodes, whole = replace(SLOW_MEMORY, nodes=2), (TOP_K * BASE + RESIDUAL) / 1e3
    assert seconds_a_layer(simulate(hardware=two_nodes).decode(1)) == whole
    assert seconds_a_layer(simulate(hardware=two_nodes, split=Split(2, 1)).decode(1)) == whole
    assert seconds_a_layer(simulate(hardware=two_nodes, split=Split(1, 2)).decode(1)) == 2 * whole


def test_near_memory_devices_take_the_cpus_place(simulate):
    near = Accelerators(2, 2**40, Rates(1e4 / hardware.DEVICE_READING_SHARE, FAST))
    speed = simulate(hardware=replace(SLOW_MEMORY, near=near)).decode(1)
    assert seconds_a_layer(speed) == (TOP_K * BASE + RESIDUAL) / 2e4


def test_what_ram_lacks_comes_from_disk(simulate):
    speed = simulate(hardware=replace(SLOW_MEMORY, disk=10), held_share=0.75).decode(1)
    assert seconds_a_layer(speed) == (TOP_K * BASE + RESIDUAL) / 4 / 10


def test_what_lives_on_the_device_takes_no_ram(simulate):
    halves = simulate(hardware=replace(SLOW_MEMORY, disk=10), held_share=0.5, cached_share=0.5)
    assert halves.decode(1) == replace(halves, hardware=SLOW_MEMORY).decode(1)
    assert halves.decode(1).hit_rate == pytest.approx(0.5, abs=0.05)


def test_a_long_prompt_is_shared_between_link_and_pool(simulate, monkeypatch):
    monkeypatch.setattr(hardware, "UNPACKING_MACS", 0)

    def prefill(link, **changes):
        return simulate(hardware=replace(SLOW_CORES, link=link), **changes).prefill(4096)

    alone = 4096 * TOP_K * WEIGHTS / 1e6
    assert seconds_a_layer(prefill(FAST, stream_from="never"), 4096) == alone
    # A link that would take as long as the pool takes half. Activations cross it too.
    link, activations = EXPERTS * (BASE + RESIDUAL) / alone, 4096 * 256 * 2 * 4
    assert seconds_a_layer(prefill(link), 4096) == alone / 2 + activations / link


def test_a_few_steps_stand_for_all_of_a_long_prompt(simulate, monkeypatch):
    slow_gpu = replace(SLOW_CORES, gpus=Accelerators(1, 2**40, Rates(FAST, 1e6)))
    sampled = simulate(hardware=slow_gpu, batch=256).prefill(10_000)
    monkeypatch.setattr(simulator, "TIMED_STEPS", 40)
    every = simulate(hardware=slow_gpu, batch=256).prefill(10_000)
    assert sampled != every and sampled == pytest.approx(every, rel=0.02)


def test_more_of_the_pack_on_the_device_never_slows_a_prompt(simulate):
    machine = replace(SLOW_CORES, link=1e11)
    shares = np.linspace(0, 1, 9)
    rates = [simulate(hardware=machine, cached_share=s).prefill(4096)[0] for s in shares]
    assert (np.diff(rates) > -0.01 * rates[0]).all()


def test_the_cache_follows_skewed_routing(simulate):
    even = simulate(cached_share=0.25 * BASE / (BASE + RESIDUAL))
    skewed = even.trace._replace(experts=np.broadcast_to(np.arange(12, 16), even.trace.gates.shape))
    assert even.decode(1).hit_rate == pytest.approx(0.25, abs=0.08)
    assert replace(even, trace=skewed).decode(1).hit_rate > 0.9


def test_routing_is_recorded_saved_and_replayed(plan, tmp_path, model):
    (text := tmp_path / "text").write_text("The capital of France is Paris, and of Spain Madrid.")
    file, cached = tmp_path / "routing", ("--set", "device_budget=25%")
    recorded = plan(GRANITE, *cached, "--record", text, "--routing", file)
    assert recorded == plan(GRANITE, *cached, "--routing", file)
    assert recorded["simulated"]["hit_rate"] > 1.3 * plan(GRANITE, *cached)["simulated"]["hit_rate"]
    with pytest.raises(SystemExit, match="exists"):
        plan(GRANITE, "--record", text, "--routing", file)
    with pytest.raises(HybridMoEError, match="not that of"):
        Trace.load(file, model)
