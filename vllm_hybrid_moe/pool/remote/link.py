"""The encrypted connection between a relay and its unit: ZeroMQ with CURVE.

Each end makes its own key pair, and only the public halves travel through Ray. ZeroMQ bounds a
frame's size but not a message's frames, which only the key's holder can send.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import zmq
from zmq.auth.thread import ThreadAuthenticator

from vllm_hybrid_moe.errors import HybridMoEError

# A unit at work says so every second.
SILENCE_SECONDS = 8.0


class Keys(NamedTuple):
    public: bytes
    secret: bytes


def new_keys() -> Keys:
    return Keys(*zmq.curve_keypair())


class Address(NamedTuple):
    endpoint: str
    key: bytes


def _socket(context: zmq.Context, kind: int, keys: Keys, largest: int) -> zmq.Socket:
    socket = context.socket(kind)
    socket.curve_publickey, socket.curve_secretkey = keys
    # The limit also applies to the handshake, and counts the cipher's own bytes.
    socket.maxmsgsize = largest + 1024
    socket.linger, socket.rcvhwm = 0, 2
    return socket


def _receive(socket: zmq.Socket) -> memoryview:
    """A message's first frame, or nothing if it has more."""
    frame = socket.recv(copy=False)
    if not frame.more:
        return frame.buffer
    while socket.recv(copy=False).more:
        pass
    return memoryview(b"")


class Listener:
    """The unit's end. It admits the holder of one key, and none until `admit` is called."""

    def __init__(self, host: str, largest: int) -> None:
        context, keys = zmq.Context(), new_keys()
        self._admitted: bytes | None = None
        self._authenticator = ThreadAuthenticator(context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback(credentials_provider=self)
        self.socket = _socket(context, zmq.ROUTER, keys, largest)
        self.socket.curve_server = True
        self.socket.ipv6 = ":" in host
        self.socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        self.address = Address(self.socket.getsockopt_string(zmq.LAST_ENDPOINT), keys.public)

    def admit(self, key: bytes) -> None:
        self._admitted = key

    def callback(self, domain: str, key: bytes) -> bool:
        """ZeroMQ's authenticator asks this in each handshake."""
        return key == self._admitted

    def receive(self) -> tuple[bytes, memoryview]:
        return self.socket.recv(), _receive(self.socket)

    def send(self, peer: bytes, message: bytes | memoryview) -> None:
        self.socket.send_multipart((peer, message))


class Connection:
    """The relay's end."""

    def __init__(self, address: Address, keys: Keys, largest: int) -> None:
        self.endpoint = address.endpoint
        self.socket = _socket(zmq.Context.instance(), zmq.DEALER, keys, largest)
        self.socket.curve_serverkey = address.key
        self.socket.ipv6 = "[" in address.endpoint
        self.socket.rcvtimeo = self.socket.sndtimeo = round(SILENCE_SECONDS * 1000)
        self.socket.connect(address.endpoint)

    def send(self, message: bytes | memoryview) -> None:
        with self._in_time():
            self.socket.send(message)

    def receive(self) -> memoryview:
        with self._in_time():
            return _receive(self.socket)

    @contextmanager
    def _in_time(self) -> Iterator[None]:
        try:
            yield
        except zmq.Again:
            raise HybridMoEError(
                f"The unit at {self.endpoint} has not answered for {SILENCE_SECONDS:.0f} s. Check "
                "its machine, and that the network lets this one reach that port."
            ) from None
