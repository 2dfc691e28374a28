"""A unit as a Ray actor. It imports no torch, so it starts in a moment and stays small."""

import os
from typing import NamedTuple

from vllm_hybrid_moe.native.channel import Channel, ChannelShape
from vllm_hybrid_moe.native.memory import map_file
from vllm_hybrid_moe.native.tables import LayerTable
from vllm_hybrid_moe.native.team import Team
from vllm_hybrid_moe.native.unit import Shard, Unit, Waiting


class Assignment(NamedTuple):
    pack_path: str
    tables: dict[int, LayerTable]  # counted from the start of the pack
    channel_path: str
    channel_shape: ChannelShape
    mailbox: int
    shard: Shard
    threads: int
    instruction_set: str


class UnitActor:
    def attach(self, job: Assignment) -> int:
        """Returns the process's id."""
        self._weights = map_file(job.pack_path)
        channel = Channel(job.channel_shape, job.channel_path)
        origin, team = self._weights.ctypes.data, Team(job.threads)
        self._unit = Unit(
            channel, job.mailbox, job.tables, origin, team, job.shard, job.instruction_set
        )
        return os.getpid()

    def serve(self, waiting: Waiting) -> None:
        self._unit.serve(waiting)
