"""What start-up measures. Where a figure is checked, the work itself moves the clock."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from support.devices import (
    DEVICES,
    ROUTER,
    RULE,
    assert_as_the_pool_alone,
    expected,
    make_device,
    mixed_layer,
    random_step,
    split_model,
)
from support.layers import random_trellis_layer, relative_error, rounding_of
from vllm_hybrid_moe.bench.device import split_layer
from vllm_hybrid_moe.bench.synthetic import Model, synthetic_layer
from vllm_hybrid_moe.moe.gpu import costs
from vllm_hybrid_moe.moe.gpu.emulated_kernels import EmulatedStep
from vllm_hybrid_moe.moe.gpu.layer import HybridMoELayer
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec, Workspace
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.writer import write_pack
from vllm_hybrid_moe.pool.ray_pool import RayPool
from vllm_hybrid_moe.routing.placement import Costs


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(costs, "time", clock)
    return clock


@pytest.fixture(scope="module")
def layer():
    with split_model(
        make_device("native"), [synthetic_layer(Model(128, 256, 8, 2), ((3, 2),))], 0, 8
    ) as (layer,):
        yield layer


def test_the_pools_costs_are_told_apart(layer, clock, monkeypatch):
    pool, sizes = layer.workspace.pool, layer.layout.sizes.sum(0)

    def run(index, x, plan, run=pool.run):
        used = plan.experts[plan.blocks > 0].numpy()
        size = sizes[list(set(used))].sum()
        clock.now += 500 + 7 * len(x) + max(100 * len(used) + 0.002 * size, 0.01 * size)
        return run(index, x, plan)

    monkeypatch.setattr(pool, "run", run)
    found = costs.measure_pool(pool, 0, layer.layout, np.arange(8), link_byte=3)
    assert found == pytest.approx((3, 0.01, 100, 0.002, 7, 507, 0, 1))


def test_the_device_runs_every_pair_that_it_is_timed_for(layer, clock, monkeypatch):
    def run(step, pairs, *stores, run=EmulatedStep._run):
        clock.now += 5 * int((pairs[2] * (pairs[-1] > 0)).sum())
        run(step, pairs, *stores)

    monkeypatch.setattr(EmulatedStep, "_run", run)
    assert layer.pair_seconds() == 5 * layer.layout.blocks


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", [mixed_layer, random_trellis_layer])
def test_the_real_kernels_can_be_timed(device, make):
    engine = DeviceSpec(make_device(device), 2, torch.float32)
    with split_layer(engine, packed := make(2, 128, 128), 2, RULE, 0, 1) as layer:
        assert layer.pair_seconds() > 0
        step = random_step(layer, 2)
        assert relative_error(layer(*step), expected(layer, *step)) < rounding_of(packed)


@pytest.mark.slow
def test_two_units_are_measured_and_share_a_streamed_step(tmp_path):
    import ray

    write_pack(tmp_path / "pack.gguf", Origin("", "", ""), {0: mixed_layer(16, 128, 384)})
    pack, engine = (
        Pack(tmp_path / "pack.gguf"),
        DeviceSpec(make_device("native"), 128, torch.float32),
    )
    with RayPool(pack, [0], ROUTER.top_k, 2, units=2, waiting=engine.waiting) as pool:
        work = Workspace(engine, pool, {0: RULE}, stream_from=8)
        assert work.costs.units == 2 and min(work.costs[:3]) > 0
        # So that link and pool each take a part, whatever this machine's speed.
        work.costs = Costs(1e-4, 0, 1, units=2)
        layer, before = HybridMoELayer(work, 0, ROUTER), work.streamer.sent_bytes
        step = random_step(layer, 100)
        assert_as_the_pool_alone([(layer, step, layer(*step))])
        assert 0 < work.streamer.sent_bytes - before < 0.8 * pack.nbytes
    ray.shutdown()
