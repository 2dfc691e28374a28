"""Sharing a machine's cores among workers, and a worker's among units. Pure functions."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from vllm_hybrid_moe.machine import Core


class Tenant(NamedTuple):
    """A worker: the cores that it may use, and the NUMA node of its GPU."""

    cores: Sequence[Core]
    gpu_node: int | None = None


class Site(NamedTuple):
    """Where a unit runs."""

    cores: Sequence[Core]
    threads: int

    @property
    def node(self) -> int | None:
        """None if it spans several."""
        nodes = {core.node for core in self.cores}
        return nodes.pop() if len(nodes) == 1 else None

    @property
    def cpus(self) -> list[int]:
        return [cpu for core in self.cores for cpu in core.cpus]

    def cpus_of(self, thread: int) -> list[int]:
        """No two threads share a core while there are enough.

        Spare cores are dealt out too, since another server may be using any given one.
        """
        own = self.cores[thread % len(self.cores) :: self.threads]
        return [cpu for core in own for cpu in core.cpus]


def _part(cores: Sequence[Core], number: int, parts: int) -> Sequence[Core]:
    return cores[len(cores) * number // parts : len(cores) * (number + 1) // parts]


def share_of(tenants: Sequence[Tenant], number: int) -> list[Core]:
    """A node's cores go to the workers whose GPUs are on it. Other cores are dealt out evenly."""
    own, allowed = tenants[number].cores, [set(tenant.cores) for tenant in tenants]
    by_claimants: dict[tuple[bool, tuple[int, ...]], list[Core]] = {}
    for core in own:
        able = [n for n, cores in enumerate(allowed) if core in cores]
        near = [n for n in able if tenants[n].gpu_node in (core.node, None)]
        by_claimants.setdefault((bool(near), tuple(near or able)), []).append(core)
    share = [
        core
        for (_, claimants), cores in by_claimants.items()
        if number in claimants
        for core in _part(cores, claimants.index(number), len(claimants))
    ]
    return sorted(share) or [own[number % len(own)]]


def _nodes_worth_a_unit(cores: Sequence[Core], most: int) -> list[Sequence[Core]]:
    """Units have equal shards, so a node with few cores would hold the others back."""
    nodes = sorted(
        (list(own) for _, own in groupby(cores, lambda c: c.node)), key=len, reverse=True
    )
    count = max(range(1, min(len(nodes), most) + 1), key=lambda n: (n * len(nodes[n - 1]), n))
    return [*sorted(nodes[:count])]


def choose_sites(cores: Sequence[Core], threads: int, units: int | None = None) -> list[Site]:
    """By default a unit for each NUMA node. `cores` are sorted, and `units` at most `threads`."""
    if units is None:
        groups = _nodes_worth_a_unit(cores, threads)
        if threads <= len(cores):
            threads = min(threads, sum(map(len, groups)))
    else:
        groups = [_part(cores, n, units) or [cores[n % len(cores)]] for n in range(units)]
    dealt = [0] * len(groups)
    for _ in range(threads):
        emptiest = min(range(len(groups)), key=lambda n: (dealt[n] >= len(groups[n]), dealt[n]))
        dealt[emptiest] += 1
    return list(map(Site, groups, dealt))
