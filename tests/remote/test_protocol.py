"""A unit's server on the loopback address, and peers that do not keep to the protocol."""

import os
import random
import shutil
import socket
from contextlib import closing

import numpy as np
import pytest
import torch
import zmq

from support.layers import random_input, random_plan, relative_error
from vllm_hybrid_moe import __version__
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import Work
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.native.unit import WHOLE
from vllm_hybrid_moe.native.weights import shard_runs
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pool.base import Pool
from vllm_hybrid_moe.pool.remote import link, wire
from vllm_hybrid_moe.pool.remote.client import Client
from vllm_hybrid_moe.pool.remote.member import pack_reader, shard_pieces
from vllm_hybrid_moe.pool.remote.server import RemoteJob, UnitServer
from vllm_hybrid_moe.pool.remote.wire import Kind, Message

TOKENS = 3


class Served:
    def __init__(self, pack):
        self.pack, self.pool = pack, Pool(pack.layers, 2, 1, 1, 16)
        self.shape, self.keys, self.server = self.pool.channel.shape, link.new_keys(), UnitServer()
        tables = {n: layer.table(pack.data.ctypes.data) for n, layer in pack.layers.items()}
        self.job = RemoteJob(__version__, "127.0.0.1", tables, self.shape, WHOLE, 0, 1)
        self.address, _ = self.server.open(self.job)
        assert not self.server.admit(self.keys.public)
        self.client = self.connect(self.keys)

    def connect(self, keys):
        return Client(self.address, keys, self.shape, lambda: None)

    def load(self):
        sent = 0
        for piece in shard_pieces(shard_runs(self.job.tables, WHOLE), pack_reader(self.pack)):
            self.client.ask(Message(Kind.WEIGHTS, place=sent), piece)
            sent += len(piece)

    def round(self, work=None):
        """A round's message, and its right answer."""
        x, plan = random_input(TOKENS, 600), random_plan(self.pack.layers[2], TOKENS)
        self.pool.load(x, plan, plan.pool_work() if work is None else work(plan.pool_work()))
        body = memoryview(b"".join(map(bytes, wire.round_body(self.pool.channel, TOKENS))))
        return Message(Kind.ROUND, 0, 2, TOKENS, body), reference(x, plan, self.pack.layers[2])

    def check(self, work=None):
        (message, expected), y = self.round(work), self.pool.channel.y[0, :TOKENS]
        y[:] = 0
        self.client.ask(message, answer=y)
        assert relative_error(torch.from_numpy(y[:, :600]), expected) < 0.02


@pytest.fixture(scope="module")
def served(pack):
    (served := Served(pack)).load()
    return served


def test_a_round_gives_the_references_answer(served):
    served.check()


def test_a_pair_that_a_device_began_is_computed_whole(served):
    served.check(lambda work: work.where(work != Work.FULL, Work.FINISH))


def test_weights_out_of_order_and_early_rounds_are_refused(pack):
    fresh = Served(pack)
    for message in (Message(Kind.WEIGHTS, place=5, body=memoryview(b"x")), fresh.round()[0]):
        with pytest.raises(HybridMoEError, match="awaits its weights from byte 0"):
            fresh.client.ask(message)
    fresh.load()
    fresh.check()
    with pytest.raises(HybridMoEError, match="WEIGHTS came in place of a round"):
        fresh.load()


def test_another_release_is_refused(served):
    with pytest.raises(HybridMoEError, match="Install the same release"):
        UnitServer().open(served.job._replace(version="0.0.1"))


def test_a_peer_with_another_key_is_refused(served, monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 1)
    with (
        closing(served.connect(link.new_keys())) as stranger,
        pytest.raises(HybridMoEError, match="has not answered"),
    ):
        stranger.ask(Message(Kind.PING))
    served.check()


def test_a_peer_with_no_key_is_refused(served):
    with zmq.Context.instance().socket(zmq.DEALER) as plain:
        plain.linger = 0
        plain.connect(served.address.endpoint)
        plain.send(wire.encode(Message(Kind.PING)))
        assert not plain.poll(1000)
    host, port = served.address.endpoint.removeprefix("tcp://").split(":")
    for seed in range(20):
        with socket.create_connection((host, int(port))) as raw:
            raw.sendall(b"\xff" * (seed % 2) + random.Random(seed).randbytes(500))
    served.check()


def test_an_oversized_message_ends_its_connection_unread(served):
    connection = link.Connection(served.address, served.keys, 0)
    with connection.socket, connection.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as ended:
        connection.send(bytes(wire.largest_message(served.shape) + 4096))
        assert ended.poll(30_000) and not connection.socket.poll(0)
    served.check()


def mutations(frame, count):
    for seed in range(count):
        dice, changed = random.Random(seed), bytearray(frame)
        # The header and the plan at the end are what gets parsed.
        for _ in range(dice.randint(1, 3)):
            place = dice.choice([dice.randrange(wire.HEADER.size), -dice.randint(1, 34 * TOKENS)])
            changed[place] = dice.choice([0, 1, 2, 3, 127, 128, 255, dice.randrange(256)])
        yield bytes(dice.choice([changed] * 3 + [changed[: dice.randrange(40)], changed + b"\0"]))


def test_fuzzed_messages_are_answered_or_refused(served):
    connection = link.Connection(served.address, served.keys, wire.largest_message(served.shape))
    kinds = []
    with connection.socket:
        for frame in mutations(wire.encode(served.round()[0]), 1500):
            connection.send(frame)
            while (kind := wire.decode(connection.receive()).kind) == Kind.WORKING:
                pass
            kinds.append(kind)
        connection.socket.send_multipart([wire.encode(Message(Kind.PING)), b"more"])
        assert wire.decode(connection.receive()).kind == Kind.REFUSED
    assert kinds.count(Kind.DONE) > 100 and kinds.count(Kind.REFUSED) > 100
    served.check()


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        wire.encode(Message(Kind.DONE, 7, body=memoryview(bytes(8)))),
        wire.encode(Message(Kind.DONE, 1, body=memoryview(bytes(9)))),
        wire.encode(Message(Kind.ROUND, 1, body=memoryview(bytes(8)))),
    ],
    ids=["empty", "late", "long", "wrong kind"],
)
def test_a_wrong_reply_is_never_used(served, reply):
    listener, keys, answer = link.Listener("127.0.0.1", 100), link.new_keys(), np.ones(2, "f4")
    listener.admit(keys.public)
    with listener.socket, closing(Client(listener.address, keys, served.shape, None)) as client:
        client._connection.send(b"")
        listener.send(listener.receive()[0], reply)
        with pytest.raises(HybridMoEError, match="could not go on"):
            client.ask(Message(Kind.PING), answer=answer)
    assert answer.all()


def test_a_shard_sent_again_is_never_of_another_pack(pack, tmp_path):
    shutil.copy(pack.path, path := tmp_path / "pack.gguf")
    os.utime(path, (0, 0))
    read, found = pack_reader(opened := Pack(path)), np.empty(len(pack.data), np.uint8)
    with path.open("r+b") as old:
        path.unlink()
        path.write_bytes(bytes(len(found)))
        read(0, found)
        assert np.array_equal(found, opened.data)
        old.write(b"other")
    with pytest.raises(HybridMoEError, match="changed while in use"):
        read(0, found)
