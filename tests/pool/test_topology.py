"""Dealing out the cores of machines that are larger than this one."""

import random

import pytest

from vllm_hybrid_moe.machine import Core
from vllm_hybrid_moe.pool.topology import Tenant, choose_sites, share_of


def machine(*sizes):
    """Cores on each node, with two hardware threads each."""
    nodes = [node for node, size in enumerate(sizes) for _ in range(size)]
    return [Core(node, (n, n + len(nodes))) for n, node in enumerate(nodes)]


def shares(cores, gpu_nodes):
    tenants = [Tenant(cores, node) for node in gpu_nodes]
    return [share_of(tenants, n) for n in range(len(tenants))]


@pytest.mark.parametrize(
    ("gpu_nodes", "expected"),
    [
        ([1], [[0, 0, 0, 0, 1, 1, 1, 1]]),
        ([1, 0], [[1, 1, 1, 1], [0, 0, 0, 0]]),
        ([0, 0], [[0, 0, 1, 1], [0, 0, 1, 1]]),
        ([0, 1, 0], [[0, 0], [1, 1, 1, 1], [0, 0]]),
        ([None, None], [[0, 0, 0, 0], [1, 1, 1, 1]]),
    ],
)
def test_workers_get_the_cores_near_their_gpus(gpu_nodes, expected):
    dealt = shares(machine(4, 4), gpu_nodes)
    assert [[core.node for core in share] for share in dealt] == expected


def test_workers_keep_to_their_own_masks():
    cores = machine(8)
    tenants = [Tenant(cores[:6]), Tenant(cores[4:])]
    assert (share_of(tenants, 0), share_of(tenants, 1)) == (cores[:5], cores[5:])


def test_more_workers_than_cores_each_get_one():
    assert [len(share) for share in shares(machine(2), [None] * 5)] == [1] * 5


@pytest.mark.parametrize(
    ("sizes", "threads", "units", "expected"),
    [
        ((4, 4), 8, None, [(0, 4), (1, 4)]),
        ((4, 4), 3, None, [(0, 2), (1, 1)]),
        ((4, 4), 1, None, [(0, 1)]),
        ((1, 8), 9, None, [(1, 8)]),
        ((4, 4), 8, 1, [(None, 8)]),
        ((4, 4), 8, 4, [(0, 2), (0, 2), (1, 2), (1, 2)]),
        ((1,), 2, 2, [(0, 1), (0, 1)]),
    ],
)
def test_units_and_their_threads(sizes, threads, units, expected):
    sites = choose_sites(machine(*sizes), threads, units)
    assert [(site.node, site.threads) for site in sites] == expected


def test_no_two_threads_of_a_machine_share_a_core():
    chance = random.Random(0)
    for _ in range(300):
        nodes = chance.randint(1, 4)
        cores = machine(*(chance.randint(4, 12) for _ in range(nodes)))
        dealt = shares(cores, chance.choices([None, *range(nodes)], k=chance.randint(1, 4)))
        assert sorted(core for share in dealt for core in share) == cores
        cpus = []
        for share in dealt:
            threads = chance.randint(1, len(share))
            for site in choose_sites(
                share, threads, chance.choice([None, chance.randint(1, threads)])
            ):
                own = [site.cpus_of(thread) for thread in range(site.threads)]
                assert own and all(own)
                cpus += [cpu for thread in own for cpu in thread]
        assert len(cpus) == len(set(cpus))
