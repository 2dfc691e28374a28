"""What a pool asks of a unit outside its own process, wherever that runs."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.channel import Channel
from vllm_hybrid_moe.native.unit import Shard, Waiting
from vllm_hybrid_moe.pack.layer import PackedLayer
from vllm_hybrid_moe.pack.reader import Pack


class DiedStarting(HybridMoEError):
    """The one failure to start that another try may not meet."""


class UnitSpec(NamedTuple):
    """To answer one mailbox, with one shard of some layers."""

    pack: Pack
    layers: Mapping[int, PackedLayer]
    channel: Channel
    mailbox: int
    shard: Shard
    waiting: Waiting


class Member(Protocol):
    """One thread at a time calls it."""

    name: str

    def start(self, spec: UnitSpec) -> None:
        """Returns once it is serving, a pending request included. Or raises HybridMoEError.

        After `fence` it may be called again.
        """

    def is_alive(self) -> bool:
        """Asked ten times a second."""

    def fence(self) -> None:
        """Returns once nothing of it can write to the channel. It need not have started."""
