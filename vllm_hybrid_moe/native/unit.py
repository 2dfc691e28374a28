"""The native loop that answers one mailbox: cpu_ext/unit.h."""

import ctypes
from collections.abc import Mapping
from ctypes import c_int, c_int32, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.channel import Channel
from vllm_hybrid_moe.native.disk import NativeStream
from vllm_hybrid_moe.native.library import destroy_with, function, instruction_sets
from vllm_hybrid_moe.native.memory import guard_of
from vllm_hybrid_moe.native.tables import LayerTable, NativeLayer, native_layer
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
    # or on disk.
    stream: NativeStream | None = None
    kept: object = None


class Unit:
    """For `weights`, a number is an origin."""

    def __init__(
        self,
        channel: Channel,
        mailbox: int,
        tables: Mapping[int, LayerTable],
        weights: Weights | int,
        team: Team,
        shard: Shard,
        instruction_set: str,
    ) -> None:
        weights = weights if isinstance(weights, Weights) else Weights(origin=weights)
        layers = (NativeLayer * (max(tables) + 1))()
        kept: list[object] = [channel, team, weights, layers]
        for index, table in tables.items():
            kept.append(layer := native_layer(table, weights.origin))
            if weights.places:
                layer.places = weights.places[index].ctypes.data
            layers[index] = layer
        source: int | None = None
        if weights.stream:
            source = ctypes.addressof(weights.stream)
        elif not weights.places:
            source = guard_of(weights.origin + int(table.experts["planes"][0, 0]))
        name = "hm_streaming_unit_create" if weights.stream else "hm_unit_create"
        create = function(name, c_void_p, *[c_void_p] * 4, c_int, c_void_p, c_int, c_void_p)
        pass_shape = (c_int32 * 6)(*channel.shape[1:], *shard)
        kernels = instruction_sets()[instruction_set]
        self.handle: int = create(
            kernels, team.handle, pass_shape, layers, len(layers), channel.address, mailbox, source
        )
        if not self.handle:
            raise HybridMoEError(
                "There is no memory left for the CPU pool's scratch, cache or threads. Free some."
            )
        destroy_with(self, "hm_unit_destroy", self.handle, keeping=kept)

    def serve(self, waiting: Waiting) -> None:
        """Returns when the channel ends."""
        function("hm_unit_serve", None, c_void_p, c_int, c_int)(self.handle, *waiting)

    @property
    def scratch_bytes(self) -> int:
        return function("hm_unit_scratch_bytes", c_size_t, c_void_p)(self.handle)
