"""The pool as Ray actors. Ray starts them; tokens take the channel."""

import atexit
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from vllm_hybrid_moe.machine import numa_nodes, physical_cores
from vllm_hybrid_moe.native.disk import Disk
from vllm_hybrid_moe.native.unit import WHOLE, Shard, Waiting
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pool.base import FOR_CPU, ROUND_TOKENS, Pool
from vllm_hybrid_moe.pool.local_actor import LocalUnit
from vllm_hybrid_moe.pool.member import Member, UnitSpec
from vllm_hybrid_moe.pool.near_memory import NearMemory
from vllm_hybrid_moe.pool.supervisor import Supervisor, start
from vllm_hybrid_moe.pool.topology import choose_sites


class RayPool(Pool):
    """`units` actors on this machine share the `threads`: with None, one for each NUMA node.

    They also share the budget of any `disk`. `others` take the last mailboxes.
    """

    kind = "ray"

    def __init__(
        self,
        pack: Pack,
        layers: Iterable[int],
        top_k: int,
        threads: int,
        *,
        units: int | None = 1,
        others: Sequence[Member] = (),
        shard: Shard = WHOLE,
        waiting: Waiting | None = None,
        round_tokens: int = ROUND_TOKENS,
        disk: Disk | None = None,
    ) -> None:
        sites = choose_sites(physical_cores(), threads, units)
        count, threads = len(sites) + len(others), sum(site.threads for site in sites)
        chosen = {index: pack.layers[index] for index in layers}
        super().__init__(chosen, top_k, count, threads, round_tokens)
        specs = [
            UnitSpec(pack, chosen, self.channel, n, shard.part(n, count), waiting or FOR_CPU)
            for n in range(count)
        ]
        self.weights_path = str(pack.path.resolve())
        # A device also reads the blocks of units elsewhere, and RAM need not have room for those.
        self.is_all_in_ram = not others
        needs_file = disk or pack.has_holes or (others and waiting)
        if not needs_file and numa_nodes() > 1 and all(site.node is not None for site in sites):
            holders = {specs[n].shard: site for n, site in enumerate(sites)}
            self._memory = NearMemory(pack, chosen, holders)
            self.layers, self.weights_path = self._memory.layers, self._memory.path
            self.is_all_in_ram &= shard == WHOLE
        weights = disk.divided(len(sites)) if disk else self.weights_path
        self.members: list[Member] = [
            *(LocalUnit(f"unit {n}", site, weights) for n, site in enumerate(sites)),
            *others,
        ]
        try:
            with ThreadPoolExecutor(count) as starters:
                list(starters.map(start, self.members, specs))
        except BaseException:
            self.close()
            for member in self.members:
                member.fence()
            raise
        # Before Ray's own exit handler, whose work would look like a fault.
        atexit.register(self.close)
        self.watch()
        for member, spec in zip(self.members, specs, strict=True):
            Supervisor(member, spec).start()
