"""What start-up measures, on a clock that the work itself moves."""

from types import SimpleNamespace

import pytest

from support.devices import make_device, split_model
from vllm_hybrid_moe.bench.synthetic import Model, synthetic_layer
from vllm_hybrid_moe.runtime.device import costs
from vllm_hybrid_moe.runtime.device.host_kernels import HostStep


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
    pool, sizes = layer.workspace.pool, layer.layout.base_bytes + layer.layout.residual_bytes

    def run(index, x, plan, run=pool.run):
        used = plan.experts[plan.blocks > 0].numpy()
        size = sizes[list(set(used))].sum()
        clock.now += 500 + 7 * len(x) + max(100 * len(used) + 0.002 * size, 0.01 * size)
        return run(index, x, plan)

    monkeypatch.setattr(pool, "run", run)
    found = costs.measure_pool(pool, 0, layer.layout, link_byte=3)
    assert found == pytest.approx((3, 0.01, 100, 0.002, 7, 507, 0, 1))


def test_the_device_runs_every_pair_that_it_is_timed_for(layer, clock, monkeypatch):
    def run(step, table, pairs, run=HostStep._run):
        clock.now += 5 * int((pairs[2] * (pairs[3] > 0)).sum())
        run(step, table, pairs)

    monkeypatch.setattr(HostStep, "_run", run)
    assert layer.pair_seconds() == 5 * layer.layout.blocks
