"""A unit on a second Ray node, which has a network of its own and cannot see the pack."""

import os
import signal
import time
from pathlib import Path
from threading import Timer

import psutil
import pytest
import ray

from support.cluster import two_nodes
from support.layers import random_input, random_plan, relative_error
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.pool.ray_pool import RayPool
from vllm_hybrid_moe.pool.remote import member
from vllm_hybrid_moe.pool.remote.member import RemoteUnit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes(pack, tmp_path_factory):
    with two_nodes(pack.path.parent, tmp_path_factory.mktemp("logs")) as nodes:
        nodes.start_head()
        nodes.start_far_node()
        ray.shutdown()
        ray.init(nodes.address, _node_ip_address=nodes.near, log_to_driver=False)
        yield nodes
        ray.shutdown()


@pytest.fixture
def pool(nodes, pack):
    with RayPool(pack, pack.layers, 2, 1, others=[RemoteUnit(0, 1)], round_tokens=16) as pool:
        yield pool


def check(pool, pack, tokens=40):
    began = time.monotonic()
    x, plan = random_input(tokens, 600), random_plan(pack.layers[2], tokens)
    try:
        assert (
            relative_error(pool.run(2, x, plan), LocalPool(pack.layers, 2, 1).run(2, x, plan))
            < 1e-5
        )
    finally:
        print(f"The round ended after {time.monotonic() - began:.1f} s")


def far_pid(pool):
    return ray.get(pool.members[1].unit.__ray_call__.remote(lambda _: os.getpid()))


def test_the_answer_is_that_of_one_unit(nodes, pool, pack):
    for tokens in (1, 40):
        check(pool, pack, tokens)
    assert (pid := far_pid(pool)) in nodes.far_processes()
    assert not Path(f"/proc/{pid}/root{pack.path}").exists()
    assert [totals.restarts for totals in pool.channel.totals()] == [0, 0]


def test_a_new_relay_finds_the_shard_in_place(pool, pack):
    pid = far_pid(pool)
    pool.members[1].process.kill()
    check(pool, pack)
    assert far_pid(pool) == pid


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_unit_is_replaced(pool, pack, fault):
    os.kill(pid := far_pid(pool), fault)
    check(pool, pack)
    assert far_pid(pool) != pid
    assert not psutil.pid_exists(pid) or not psutil.wait_procs([psutil.Process(pid)], 60)[1]


def test_a_unit_that_dies_while_it_is_sent_its_shard_is_replaced(nodes, pack, monkeypatch):
    remote, send, victims = RemoteUnit(0, 1), member.shard_pieces, []

    def pieces(*given):
        if not victims:
            victims.append(ray.get(remote.unit.__ray_call__.remote(lambda _: os.getpid())))
            os.kill(victims[0], signal.SIGKILL)
        return send(*given)

    monkeypatch.setattr(member, "shard_pieces", pieces)
    with RayPool(pack, pack.layers, 2, 1, others=[remote]) as pool:
        check(pool, pack)
        assert far_pid(pool) not in victims and pool.channel.totals()[1].restarts == 1


def test_a_link_that_comes_back_loses_nothing(nodes, pool, pack):
    nodes.set_link("down")
    Timer(3, nodes.set_link, ["up"]).start()
    check(pool, pack)


@pytest.mark.parametrize("fault", ["cut link", "lost node"])
def test_a_unit_that_cannot_come_back_fails_the_round(nodes, pool, pack, fault):
    nodes.set_link("down") if fault == "cut link" else nodes.lose_far_node()
    with pytest.raises(HybridMoEError, match=r"stopped answering|could not be restarted"):
        check(pool, pack)
    nodes.lose_far_node()
    nodes.set_link("up")
    while sum(node["Alive"] for node in ray.nodes()) > 1:
        time.sleep(0.5)
    with pytest.raises(HybridMoEError, match="needs another Ray node"):
        RayPool(pack, pack.layers, 2, 1, others=[RemoteUnit(0, 1)])
    nodes.start_far_node()
