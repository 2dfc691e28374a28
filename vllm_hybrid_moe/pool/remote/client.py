"""Asking a remote unit for one thing at a time."""

from collections.abc import Callable

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.channel import ChannelShape
from vllm_hybrid_moe.pool.remote import wire
from vllm_hybrid_moe.pool.remote.link import Address, Connection, Keys
from vllm_hybrid_moe.pool.remote.wire import Kind, MalformedError, Message


class Client:
    """`on_progress` is called for every sign that the unit is at work."""

    def __init__(
        self, address: Address, keys: Keys, shape: ChannelShape, on_progress: Callable[[], None]
    ) -> None:
        self._connection = Connection(address, keys, wire.largest_message(shape))
        self._on_progress, self._serial = on_progress, 0

    def close(self) -> None:
        self._connection.socket.close()

    def ask(self, message: Message, *arrays: np.ndarray, answer: np.ndarray | None = None) -> int:
        """Returns the first number of the reply."""
        self._serial = (self._serial + 1) % 2**32
        self._connection.send(wire.encode(message._replace(serial=self._serial), *arrays))
        try:
            while (reply := self._reply()).kind == Kind.WORKING:
                self._on_progress()
            wire.fill([] if answer is None else [answer], reply.body)
            return reply.place
        except MalformedError as error:
            raise HybridMoEError(
                f"The unit at {self._connection.endpoint} could not go on: {error}"
            ) from None

    def _reply(self) -> Message:
        reply = wire.decode(self._connection.receive())
        if reply.kind == Kind.REFUSED:
            raise MalformedError(bytes(reply.body[:1000]).decode(errors="replace"))
        if reply.serial != self._serial or reply.kind not in (Kind.DONE, Kind.WORKING):
            raise MalformedError("it answered something that was not asked")
        return reply
