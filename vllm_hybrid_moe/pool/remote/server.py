"""The far end: a Ray actor that holds one shard in its own RAM. It imports no torch."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from threading import Lock, Thread
from typing import NamedTuple

import numpy as np

from vllm_hybrid_moe import __version__
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.machine import physical_cores, total_memory, usable_cores
from vllm_hybrid_moe.native.channel import Channel, ChannelShape
from vllm_hybrid_moe.native.library import instruction_set
from vllm_hybrid_moe.native.tables import LayerTable
from vllm_hybrid_moe.native.team import Team
from vllm_hybrid_moe.native.unit import Shard, Unit
from vllm_hybrid_moe.native.weights import hold_shard, shard_runs
from vllm_hybrid_moe.pool.actor import node_for, settle
from vllm_hybrid_moe.pool.remote import wire
from vllm_hybrid_moe.pool.remote.link import Address, Listener
from vllm_hybrid_moe.pool.remote.wire import Kind, MalformedError, Message
from vllm_hybrid_moe.pool.topology import Site, choose_sites

BEAT_SECONDS = 1.0


class RemoteJob(NamedTuple):
    version: str
    host: str
    tables: dict[int, LayerTable]
    channel_shape: ChannelShape
    shard: Shard
    # This is unit number `slot` of the `slots` that share its machine.
    slot: int
    slots: int


def _site(job: RemoteJob) -> Site:
    return choose_sites(physical_cores(), max(usable_cores(), job.slots), job.slots)[job.slot]


class UnitServer:
    def open(self, job: RemoteJob) -> tuple[Address, list[str]]:
        """Returns where it listens, and any warnings. It takes its shard first, and then rounds."""
        if job.version != __version__:
            raise HybridMoEError(
                f"{job.host} has vllm-hybrid-moe {__version__}, and the server {job.version}. "
                "Install the same release on every node."
            )
        self._size = int(shard_runs(job.tables, job.shard)[:, 1].sum())
        if self._size * job.slots > total_memory():
            raise HybridMoEError(
                f"{job.host} has {total_memory() / 1e9:.1f} GB of RAM, and its units need "
                f"{self._size * job.slots / 1e9:.1f} GB. Add nodes, and raise `remote_units`."
            )
        self._job, self._channel = job, Channel(job.channel_shape._replace(units=1))
        self._listener = Listener(job.host, wire.largest_message(job.channel_shape))
        self._sending, self._is_loaded = Lock(), False
        # Who asked for the round in progress, and under which serial number.
        self._asker: tuple[bytes, int] | None = None
        settled: Future[list[str]] = Future()
        Thread(target=self._run, args=(settled,), daemon=True).start()
        Thread(target=self._beat, daemon=True).start()
        return self._listener.address, settled.result()

    def admit(self, key: bytes) -> bool:
        """From now on only the holder of `key` may connect. True if the unit has its shard."""
        self._listener.admit(key)
        return self._is_loaded

    def _run(self, settled: Future[list[str]]) -> None:
        try:
            site = _site(self._job)
            team, warnings = settle(site, node_for(site, self._size))
            isa = instruction_set()
        except HybridMoEError as error:
            return settled.set_exception(error)
        settled.set_result(warnings)
        try:
            self._load(team, isa)
            self._serve()
        except HybridMoEError as error:
            if self._asker:
                self._refuse(*self._asker, error)
            for peer, message in self._messages():
                self._refuse(peer, message.serial, error)

    def _messages(self) -> Iterator[tuple[bytes, Message]]:
        while True:
            peer, frame = self._listener.receive()
            try:
                yield peer, wire.decode(frame)
            except MalformedError as error:
                self._refuse(peer, 0, error)

    def _reply(self, peer: bytes, message: Message, *arrays: np.ndarray) -> None:
        with self._sending:
            self._asker = None
            self._listener.send(peer, wire.encode(message, *arrays))

    def _refuse(self, peer: bytes, serial: int, why: object) -> None:
        self._reply(peer, Message(Kind.REFUSED, serial, body=memoryview(str(why).encode())))

    def _pieces(self) -> Iterator[memoryview]:
        received = 0
        for peer, message in self._messages():
            fits = message.place == received and len(message.body) <= self._size - received
            if message.kind != Kind.WEIGHTS or not fits:
                self._refuse(peer, message.serial, f"it awaits its weights from byte {received}")
                continue
            received += len(message.body)
            self._reply(peer, Message(Kind.DONE, message.serial))
            yield message.body

    def _load(self, team: Team, isa: str) -> None:
        job, pieces, left = self._job, self._pieces(), memoryview(b"")

        def read(_: int, target: np.ndarray) -> None:
            nonlocal left
            while len(target):
                left = left or next(pieces)
                size = min(len(left), len(target))
                target.data[:size], target, left = left[:size], target[size:], left[size:]

        weights = hold_shard(job.tables, job.shard, read)
        self._unit = Unit(self._channel, 0, job.tables, weights, team, job.shard, isa)
        self._channel.inline_unit = self._unit.handle
        self._is_loaded = True

    def _serve(self) -> None:
        channel = self._channel
        for peer, message in self._messages():
            if message.kind == Kind.PING:
                self._reply(peer, Message(Kind.DONE, message.serial))
                continue
            try:
                wire.load_round(channel, message, self._job.tables)
            except MalformedError as error:
                self._refuse(peer, message.serial, error)
                continue
            self._asker, before = (peer, message.serial), channel.unread_bytes()
            channel.post(message.place, message.tokens)
            y = channel.collect(message.tokens)
            self._reply(
                peer, Message(Kind.DONE, message.serial, channel.unread_bytes() - before), y
            )

    def _beat(self) -> None:
        """Tells a long round from a hung one. The other thread is off the socket meanwhile."""
        seen = 0
        while True:
            time.sleep(BEAT_SECONDS)
            before, seen = seen, self._channel.progress(0)
            with self._sending:
                if self._asker and seen != before:
                    peer, serial = self._asker
                    self._listener.send(peer, wire.encode(Message(Kind.WORKING, serial)))
