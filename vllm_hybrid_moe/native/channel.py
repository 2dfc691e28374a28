"""The shared memory between a device and its units: cpu_ext/channel.h."""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_int32, c_uint32, c_void_p
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import GROUP
from vllm_hybrid_moe.native.library import destroy_with, function

MAILBOX_WORDS = 64
FIRST_COUNTER_WORD = 32
TOKEN_BITS = 16


class Status(IntEnum):
    OPEN = 0
    CLOSED = 1
    BAD_PLAN = 2
    STALLED = 3
    LOST = 4
    READ_FAILED = 5
    PACK_CHANGED = 6


_FAILURES = {
    Status.CLOSED: "The CPU pool has been shut down",
    Status.BAD_PLAN: "The CPU pool was sent a layer, expert or width that its pack does not have",
    Status.STALLED: "A unit of the CPU pool has stopped answering",
    Status.LOST: "A unit of the CPU pool has died, perhaps killed for lack of memory",
    Status.READ_FAILED: "The pack could not be read from its disk (the log says why)",
    Status.PACK_CHANGED: (
        "The pack was truncated, overwritten or damaged while serving (the log says where; "
        "`hybrid-moe inspect` checks it)"
    ),
}


def raise_unless_open(status: int) -> None:
    if status != Status.OPEN:
        raise HybridMoEError(
            f"{_FAILURES[Status(status)]}, so the step was dropped. Start the engine again."
        )


class ChannelShape(NamedTuple):
    units: int
    most_tokens: int  # in one round
    top_k: int
    groups: int  # of the hidden size
    blocks: int


# In the order of struct Channel.
_BUFFERS = ("mailboxes", "x", "experts", "gates", "blocks", "work", "partial", "y")


class _View(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in _BUFFERS),
        *((name, c_int32) for name in ChannelShape._fields[:4]),
        ("inline_unit", c_void_p),
    )


class Channel:
    """Makes a channel, or with the `path` of another process's, joins that.

    The memory has no name in any file system, so nothing is left when its users have gone, and
    the size of /dev/shm does not matter. Pages that are never touched take no room.
    """

    # uint32 [unit, MAILBOX_WORDS]. Word 0 is the request: `layer << TOKEN_BITS | tokens`.
    mailboxes: np.ndarray
    x: np.ndarray
    experts: np.ndarray
    gates: np.ndarray
    blocks: np.ndarray
    work: np.ndarray
    partial: np.ndarray
    y: np.ndarray

    def __init__(self, shape: ChannelShape, path: str | None = None) -> None:
        self.shape = shape
        pairs, row = (shape.most_tokens, shape.top_k), shape.groups * GROUP
        layout = np.dtype(
            [
                ("mailboxes", np.uint32, (shape.units, MAILBOX_WORDS)),
                ("x", np.float32, (shape.most_tokens, row)),
                ("y", np.float32, (shape.units, shape.most_tokens, row)),
                ("partial", np.float32, (*pairs, shape.blocks, 2, GROUP)),
                ("experts", np.int32, pairs),
                ("gates", np.float32, pairs),
                ("blocks", np.int32, pairs),
                ("work", np.uint8, pairs),
            ]
        )
        file = os.open(path, os.O_RDWR) if path else os.memfd_create("hybrid-moe-channel")
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, layout.itemsize)
        self.path = f"/proc/{os.getpid()}/fd/{file}"
        self.memory = np.frombuffer(mmap.mmap(file, layout.itemsize), np.uint8)
        for name in _BUFFERS:
            setattr(self, name, self.memory.view(layout)[name][0])
        # uint64 [unit, 16]
        self.counters = self.mailboxes[:, FIRST_COUNTER_WORD:].view(np.uint64)
        self.view = _View(*(getattr(self, name).ctypes.data for name in _BUFFERS), *shape[:4])
        self.address = ctypes.addressof(self.view)

    def post(self, layer: int, tokens: int) -> None:
        function("hm_channel_post", None, c_void_p, c_int, c_int)(self.address, layer, tokens)

    def collect(self, tokens: int) -> np.ndarray:
        """Wait for the round that was posted. Its result is valid until the next."""
        collect = function("hm_channel_collect", c_uint32, c_void_p, c_int)
        raise_unless_open(collect(self.address, tokens))
        return self.y[0, :tokens]

    def status(self) -> Status:
        return Status(function("hm_channel_status", c_uint32, c_void_p)(self.address))

    def wake(self) -> None:
        """Set sleeping units spinning, ahead of requests from a device that cannot wake them."""
        function("hm_channel_wake", None, c_void_p)(self.address)

    def make_vital(self) -> None:
        """From now on the watchdog ends the process if the channel fails, and frees no device."""
        function("hm_channel_make_vital", None, c_void_p)(self.address)

    def end(self, why: Status) -> None:
        function("hm_channel_end", None, c_void_p, c_uint32)(self.address, why)


class Watchdog:
    """While it lives, it ends the channel if a unit makes no progress for `patience` seconds."""

    def __init__(self, channel: Channel, patience: float) -> None:
        create = function("hm_watchdog_create", c_void_p, c_void_p, c_int)
        handle = create(channel.address, round(patience * 1000))
        destroy_with(self, "hm_watchdog_destroy", handle, keeping=channel)
