"""The near end: an actor that answers a mailbox by asking a remote unit.

A thread of the worker would not do. Triton may hold the GIL there until the round is answered.
"""

import os
import sys
from functools import partial
from typing import Any, NamedTuple

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.channel import TOKEN_BITS, Channel, ChannelShape, Status
from vllm_hybrid_moe.native.unit import Waiting
from vllm_hybrid_moe.pool.remote import wire
from vllm_hybrid_moe.pool.remote.client import Client
from vllm_hybrid_moe.pool.remote.link import Address, new_keys
from vllm_hybrid_moe.pool.remote.wire import Kind, Message

# So that a unit that goes while the server is idle is replaced before the next request.
PING_MS = 2000


class RelayJob(NamedTuple):
    unit: Any  # the handle of a UnitServer
    address: Address
    channel_path: str
    channel_shape: ChannelShape
    mailbox: int


class Relay:
    def attach(self, job: RelayJob) -> None:
        import ray

        keys, self._mailbox = new_keys(), job.mailbox
        ray.get(job.unit.admit.remote(keys.public))
        self._channel = Channel(job.channel_shape, job.channel_path)
        on_progress = partial(self._channel.report_progress, job.mailbox)
        self._client = Client(job.address, keys, job.channel_shape, on_progress)
        self._client.ask(Message(Kind.PING))

    def serve(self, waiting: Waiting) -> None:
        try:
            while self._channel.status() == Status.OPEN:
                self._pass_on(self._channel.take(self._mailbox, *waiting, patience_ms=PING_MS))
        except HybridMoEError as error:
            print(error, file=sys.stderr, flush=True)
        finally:
            # Which the supervisor sees at once. After an orderly end, Ray would report a crash.
            if self._channel.status() == Status.OPEN:
                os._exit(1)

    def _pass_on(self, request: int) -> None:
        if not request:
            self._client.ask(Message(Kind.PING))
            return
        (layer, tokens), channel = divmod(request, 1 << TOKEN_BITS), self._channel
        message, y = Message(Kind.ROUND, 0, layer, tokens), channel.y[self._mailbox, :tokens]
        unread = self._client.ask(message, *wire.round_body(channel, tokens), answer=y)
        channel.report_unread(self._mailbox, unread)
        channel.answer(self._mailbox)
