"""Real Ray actors behind the channel."""

import time
from pathlib import Path

import psutil
import pytest
import torch

from support.layers import random_input, random_layer, random_plan, relative_error
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.writer import write_pack
from vllm_hybrid_moe.pool.cluster import start_ray
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.pool.ray_pool import RayPool


@pytest.fixture(scope="module", autouse=True)
def cluster():
    yield (ray := start_ray())
    ray.shutdown()


@pytest.fixture
def pack(tmp_path):
    layers = {index: random_layer(4, 300, 512, seed=index) for index in (0, 2)}
    write_pack(tmp_path / "pack.gguf", Origin("", "", ""), layers)
    return Pack(tmp_path / "pack.gguf")


def actors_of(pack):
    def maps_it(process):
        try:
            return str(pack.path) in Path(f"/proc/{process.pid}/maps").read_text()
        except OSError:
            return False

    return list(filter(maps_it, psutil.Process().children(recursive=True)))


def run(pool, pack, layer=2, tokens=9):
    return pool.run(layer, random_input(tokens, 300), random_plan(pack.layers[layer], tokens))


@pytest.mark.parametrize("units", [1, 2])
def test_actors_give_the_local_pools_answer_from_one_copy(pack, units):
    local = LocalPool(pack.layers, 2, 2)
    with RayPool(pack, pack.layers, 2, 2, units=units, round_tokens=16) as pool:
        for layer, tokens in ((0, 1), (2, 50)):
            ours, theirs = (run(either, pack, layer, tokens) for either in (pool, local))
            assert torch.equal(ours, theirs) if units == 1 else relative_error(ours, theirs) < 1e-5
        actors = actors_of(pack)
        assert len(actors) == units
        for actor in actors:
            (mapping,) = (m for m in actor.memory_maps() if m.path == str(pack.path))
            assert mapping.rss > 0 == mapping.anonymous
    assert psutil.wait_procs(actors, timeout=30)[1] == []


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_dead_or_stopped_unit_is_replaced_and_the_round_repeated(pack, fault):
    with RayPool(pack, pack.layers, 2, 2, units=2, hang_seconds=1) as pool:
        right, victim = run(pool, pack), pool.members[1].process
        run(pool, pack, layer=0)
        getattr(victim, fault)()
        while fault == "suspend" and victim.status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        assert torch.equal(run(pool, pack), right)
        assert victim not in actors_of(pack)
        assert [(unit.rounds, unit.restarts) for unit in pool.channel.totals()] == [(3, 0), (3, 1)]
        rounds = pool.channel.recent_rounds(1, since=1)
        assert rounds[["number", "layer", "tokens"]].tolist() == [(1, 0, 9), (2, 2, 9)]
        for *_, posted, started, ended, collected in rounds.tolist():
            assert 0 < posted < started < ended < collected < time.monotonic_ns()


def test_the_embedded_ray_has_no_dashboard_and_reports_nothing(cluster):
    from ray._common.usage.usage_lib import usage_stats_enabled

    assert not usage_stats_enabled()
    assert not cluster._private.worker.get_dashboard_url()
