"""Real Ray actors behind the channel."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import psutil
import pytest
import torch

from support.layers import random_input, random_layer, random_plan, relative_error
from support.processes import family_of, is_running, listeners, wait_until
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.machine import Core, physical_cores
from vllm_hybrid_moe.native.channel import Status
from vllm_hybrid_moe.native.handoff import FunctionHandoff
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.writer import write_pack
from vllm_hybrid_moe.pool import actor, local_actor, ray_pool
from vllm_hybrid_moe.pool.cluster import start_ray
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.pool.ray_pool import RayPool
from vllm_hybrid_moe.pool.supervisor import MAX_RESTARTS
from vllm_hybrid_moe.pool.topology import Site

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    import ray  # as vLLM has, before the pool can set Ray's variables

    with chdir(CHECKOUT):
        start_ray()
    yield ray
    ray.shutdown()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("vllm_hybrid_moe.pool.supervisor.HANG_SECONDS", 1)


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
        for process in actors:
            (mapping,) = (m for m in process.memory_maps() if m.path == str(pack.path))
            assert mapping.rss > 0 == mapping.anonymous
    assert psutil.wait_procs(actors, timeout=30)[1] == []


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_dead_or_stopped_unit_is_replaced_and_the_round_repeated(pack, fault, impatient):
    with RayPool(pack, pack.layers, 2, 2, units=2) as pool:
        right, victim = run(pool, pack), pool.members[1].process
        run(pool, pack, layer=0)
        getattr(victim, fault)()
        wait_until(lambda: fault == "kill" or victim.status() == psutil.STATUS_STOPPED)
        assert torch.equal(run(pool, pack), right)
        assert victim not in actors_of(pack)
        assert [(unit.rounds, unit.restarts) for unit in pool.channel.totals()] == [(3, 0), (3, 1)]
        rounds = pool.channel.recent_rounds(1, since=1)
        assert rounds[["number", "layer", "tokens"]].tolist() == [(1, 0, 9), (2, 2, 9)]
        for *_, posted, started, ended, collected in rounds.tolist():
            assert 0 < posted < started < ended < collected < time.monotonic_ns()


@pytest.mark.parametrize("deaths", [1, MAX_RESTARTS + 1])
def test_a_unit_killed_while_it_starts_is_started_again(pack, monkeypatch, tmp_path, deaths):
    class Doomed(actor.UnitActor):
        def attach(self, job):
            if len(list(tmp_path.glob("died *"))) < deaths:
                (tmp_path / f"died {os.getpid()}").touch()
                os.kill(os.getpid(), 9)
            return super().attach(job)

    monkeypatch.setattr(local_actor, "UnitActor", Doomed)
    if deaths > MAX_RESTARTS:
        with pytest.raises(HybridMoEError, match="need free memory"):
            RayPool(pack, pack.layers, 2, 1)
    else:
        with RayPool(pack, pack.layers, 2, 1) as pool:
            assert torch.equal(run(pool, pack), run(LocalPool(pack.layers, 2, 1), pack))
            assert pool.channel.totals()[0].restarts == deaths
    assert len(list(tmp_path.glob("died *"))) == deaths


def test_a_device_stays_parked_while_its_unit_restarts(pack):
    with RayPool(pack, pack.layers, 2, 1) as pool:
        right = run(pool, pack)
        pool.channel.y[:] = 0
        pool.members[0].process.kill()
        handoff = FunctionHandoff(pool.channel, lambda function, argument: function(argument))
        wait_until(lambda: pool.channel.totals()[0].restarts)
        handoff.post(2, len(right))
        handoff.wait()
        assert torch.equal(torch.from_numpy(pool.channel.y[0, : len(right), :300]), right)


@pytest.mark.parametrize("change", ["replace", "overwrite"])
def test_a_unit_that_cannot_come_back_fails_the_round_with_the_cause(pack, caplog, change):
    with RayPool(pack, pack.layers, 2, 1) as pool:
        if change == "replace":
            write_pack(pack.path.with_name("other"), Origin("", "", ""), {0: random_layer()})
            pack.path.with_name("other").replace(pack.path)
        else:
            with pack.path.open("r+b") as file:
                file.write(bytes(len(pack.data)))
        (victim := pool.members[0].process).kill()
        wait_until(lambda: not victim.is_running())
        with pytest.raises(HybridMoEError, match="could not be restarted"):
            run(pool, pack)
        assert pool.channel.totals()[0].restarts == MAX_RESTARTS
        assert re.search("lost unit 0 for good.*deleted or replaced", caplog.text)


class Deaf:
    """It starts, and answers nothing."""

    name = "a deaf unit"

    def start(self, spec):
        self.is_fenced = False

    def is_alive(self):
        return True

    def fence(self):
        self.is_fenced = True


def test_restarts_do_not_put_off_the_watchdogs_deadline(pack, impatient):
    with RayPool(pack, pack.layers, 2, 1, others=[deaf := Deaf()]) as pool:
        pool.watch(patience=1.9)
        with pytest.raises(HybridMoEError, match="stopped answering"):
            run(pool, pack)
        wait_until(lambda: deaf.is_fenced)
        assert pool.channel.status() == Status.STALLED
        assert [unit.restarts for unit in pool.channel.totals()] == [0, 1]


@pytest.mark.parametrize("shard", [Shard(), Shard(1, 2)])
def test_on_several_nodes_each_unit_has_its_shard_of_one_bound_copy(tmp_path, monkeypatch, shard):
    for module in (ray_pool, actor):
        monkeypatch.setattr(module, "numa_nodes", lambda: 2)
    node = physical_cores()[0].node
    cores = [core for core in physical_cores() if core.node == node][:2]
    monkeypatch.setattr(ray_pool, "physical_cores", lambda: cores)
    write_pack(tmp_path / "pack.gguf", Origin("", "", ""), {2: random_layer(2, 4096, 512, (4, 3))})
    (pack := Pack(tmp_path / "pack.gguf")).verify()
    with RayPool(pack, pack.layers, 2, 2, units=2, shard=shard) as pool:
        own = pack.nbytes / shard.shards
        assert Path(pool.weights_path).stat().st_blocks * 512 == pytest.approx(own, rel=0.02)
        assert not any(
            m.rss > 2**21 for m in psutil.Process().memory_maps() if m.path == str(pack.path)
        )
        x, plan = random_input(9, 4096), random_plan(pack.layers[2], 9, widths=False)
        y = pool.run(2, x, plan)
        for layers in (pack.layers, pool.layers):
            assert relative_error(y, LocalPool(layers, 2, 1, shard=shard).run(2, x, plan)) < 1e-5
        for member, core in zip(pool.members, cycle(cores)):
            (mapping,) = (m for m in member.process.memory_maps() if "hybrid-moe-weights" in m.path)
            # The kernel maps up to 64 KB around each page that is read.
            assert 0.5 * own <= mapping.rss < 0.65 * own
            assert member.process.cpu_affinity() == list(core.cpus)
            policies = Path(f"/proc/{member.process.pid}/numa_maps").read_text()
            assert f" bind:{node} " in policies


def test_a_refused_pin_or_binding_is_a_warning(pack, monkeypatch, caplog):
    monkeypatch.setattr(ray_pool, "choose_sites", lambda *_: [Site([Core(0, (1023,))], 2)])
    monkeypatch.setattr(local_actor, "node_for", lambda *_: 63)
    with RayPool(pack, pack.layers, 2, 2) as pool:
        assert torch.equal(run(pool, pack), run(LocalPool(pack.layers, 2, 1), pack))
    assert "could not be pinned" in caplog.text
    assert "could not be bound to NUMA node 63" in caplog.text


def test_nothing_listens_beyond_loopback(pack):
    with RayPool(pack, pack.layers, 2, 1) as pool:
        family = filter(is_running, family_of(os.getpid()))
        rays = [p for p in family if "session_" in " ".join(p.cmdline())]
        found = listeners(
            {*(own for p in rays for own in family_of(p.pid)), pool.members[0].process}
        )
    assert {"gcs_server", "raylet"} < {name for name, *_ in found}
    assert [listener for *listener, is_loopback in found if not is_loopback] == []


def test_rays_workers_do_not_see_the_checkouts_kernels(cluster):
    assert (CHECKOUT / "triton_kernels").is_dir()
    ask = cluster.remote(num_cpus=0)(lambda: getattr(find_spec("triton_kernels"), "origin", ""))
    assert not cluster.get(ask.remote()).startswith(str(CHECKOUT / "triton_kernels"))


def test_the_embedded_ray_has_no_dashboard_and_reports_nothing(cluster):
    from ray._common.usage.usage_lib import usage_stats_enabled

    assert not usage_stats_enabled()
    assert not cluster._private.worker.get_dashboard_url()


@pytest.mark.slow
def test_it_starts_under_uv_beside_a_model_and_with_a_long_tmpdir(tmp_path):
    if not shutil.which("uv"):
        pytest.skip("needs uv")
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(600 * 2**20)
    (scratch := tmp_path / ("x" * 60)).mkdir()
    (tmp_path / "start.py").write_text(f"from {start_ray.__module__} import start_ray; start_ray()")
    plain = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    plain |= {"TMPDIR": str(scratch), "VIRTUAL_ENV": sys.prefix, "UV_OFFLINE": "1"}
    command = ["uv", "run", "--no-project", "python", "start.py"]
    subprocess.run(command, cwd=tmp_path, env=plain, check=True)
