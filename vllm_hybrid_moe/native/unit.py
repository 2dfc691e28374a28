"""The native loop that answers one mailbox: cpu_ext/unit.h."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.channel import Channel
from vllm_hybrid_moe.native.library import cpu_ext, instruction_sets
from vllm_hybrid_moe.native.tables import LayerTable, native_layer
from vllm_hybrid_moe.native.team import Team


class Shard(NamedTuple):
    """Block b of expert e belongs to the shard numbered (e + b) % shards."""

    number: int = 0
    shards: int = 1

    def part(self, number: int, parts: int) -> "Shard":
        return Shard(self.number + number * self.shards, self.shards * parts)

    def first_block(self, expert: Any) -> Any:
        return (self.number - expert) % self.shards

    def blocks_below(self, expert: Any, width: Any) -> Any:
        """How many of an expert's first `width` blocks are this shard's. Takes arrays too."""
        return (width - self.first_block(expert) + self.shards - 1) // self.shards


WHOLE = Shard()


class Waiting(NamedTuple):
    """In microseconds: how long an idle unit spins, and how often it looks once asleep."""

    spin: int
    nap: int


class Weights(NamedTuple):
    """Where a unit finds the blocks of its tables. native/weights.py makes these."""

    nbytes: int = 0
    # They lie as in the pack, which starts here;
    origin: int = 0
    # or for each layer at these addresses, int64 [expert, block, plane];
    places: Mapping[int, np.ndarray] = {}
    # or on disk, as this cpu_ext.Stream says.
    stream: Any = None
    kept: object = None


class Unit:
    def __init__(
        self,
        channel: Channel,
        mailbox: int,
        tables: Mapping[int, LayerTable],
        weights: Weights,
        team: Team,
        shard: Shard,
        instruction_set: str,
    ) -> None:
        layers = [cpu_ext.Layer()] * (max(tables) + 1)
        for index, table in tables.items():
            layers[index] = native_layer(table, weights.origin, weights.places.get(index))
        guard = None
        if not weights.stream and not weights.places:
            guard = cpu_ext.Guard.of(weights.origin + int(table.experts["planes"][0, 0]))
        shape = cpu_ext.PassShape(
            channel.shape, max_blocks=channel.shape.blocks, shard=shard.number, shards=shard.shards
        )
        try:
            self.handle = cpu_ext.make_unit(
                kernels=instruction_sets()[instruction_set],
                team=team.handle,
                shape=shape,
                layers=layers,
                channel=channel,
                index=mailbox,
                guard=guard,
                stream=weights.stream,
                keeping=(channel, team, weights, layers),
            )
        except (RuntimeError, MemoryError):
            raise HybridMoEError(
                "There is no memory left for the CPU pool's scratch, cache or threads. Free some."
            ) from None

    def serve(self, waiting: Waiting) -> None:
        """Returns when the channel ends."""
        self.handle.serve(spin_us=waiting.spin, nap_us=waiting.nap)
