"""The pool as Ray actors. Ray starts them; tokens take the channel."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from vllm_hybrid_moe.native.unit import WHOLE, Shard, Waiting
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pool.base import FOR_HOST, ROUND_TOKENS, Pool
from vllm_hybrid_moe.pool.local_actor import LocalActor
from vllm_hybrid_moe.pool.member import Duty, Member
from vllm_hybrid_moe.pool.supervisor import HANG_SECONDS, Supervisor


class RayPool(Pool):
    """`units` actors on this machine share the `threads`. `others` take the last mailboxes."""

    kind = "ray"

    def __init__(
        self,
        pack: Pack,
        layers: Iterable[int],
        top_k: int,
        threads: int,
        *,
        units: int = 1,
        others: Sequence[Member] = (),
        shard: Shard = WHOLE,
        waiting: Waiting | None = None,
        round_tokens: int = ROUND_TOKENS,
        hang_seconds: float = HANG_SECONDS,
    ) -> None:
        count = units + len(others)
        super().__init__({n: pack.layers[n] for n in layers}, top_k, count, threads, round_tokens)
        self.members: list[Member] = [
            *(LocalActor(f"unit {n}", (threads + n) // units) for n in range(units)),
            *others,
        ]
        duties = [
            Duty(pack, self.layers, self.channel, n, shard.part(n, count), waiting or FOR_HOST)
            for n in range(count)
        ]
        try:
            with ThreadPoolExecutor(count) as starters:
                list(starters.map(lambda member, duty: member.start(duty), self.members, duties))
        except BaseException:
            self.close()
            for member in self.members:
                member.fence()
            raise
        self.watch()
        for member, duty in zip(self.members, duties, strict=True):
            Supervisor(member, duty, hang_seconds).start()
