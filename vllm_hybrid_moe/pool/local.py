"""The pool as threads of this process."""

from collections.abc import Mapping
from threading import Thread

from vllm_hybrid_moe.native.disk import Disk
from vllm_hybrid_moe.native.team import Team, shared_team
from vllm_hybrid_moe.native.unit import WHOLE, Shard, Unit, Waiting, Weights
from vllm_hybrid_moe.native.weights import stream_weights
from vllm_hybrid_moe.pack.layer import PackedLayer
from vllm_hybrid_moe.pool.base import ROUND_TOKENS, Pool


class LocalPool(Pool):
    """With `waiting`, the unit has threads of its own, and works while the device does.

    Without, the caller is one of its threads, which suits a machine with no GPU.
    With a `disk`, it streams from there, and never touches the planes of `layers`.
    """

    kind = "local"

    def __init__(
        self,
        layers: Mapping[int, PackedLayer],
        top_k: int,
        threads: int,
        *,
        shard: Shard = WHOLE,
        waiting: Waiting | None = None,
        round_tokens: int = ROUND_TOKENS,
        disk: Disk | None = None,
    ) -> None:
        super().__init__(layers, top_k, 1, threads, round_tokens)
        tables = {index: layer.table() for index, layer in layers.items()}
        team = Team(threads) if waiting else shared_team(threads)
        weights = stream_weights(disk, tables, shard) if disk else Weights()
        self.unit = Unit(self.channel, 0, tables, weights, team, shard, self.instruction_set)
        if waiting:
            Thread(target=self.unit.serve, args=(waiting,), daemon=True).start()
            self.watch()
        else:
            self.channel.inline_unit = self.unit.handle
