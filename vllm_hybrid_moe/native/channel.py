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

TOKEN_BITS = 16
RECENT_ROUNDS = 4096

_TIMES = [(name, np.int64) for name in ("posted", "started", "ended", "collected")]
# A request's low half is its tokens, and its high half its layer.
_ROUND = np.dtype([("number", np.uint32), ("tokens", np.uint16), ("layer", np.uint16), *_TIMES])
# What Python reads of struct Mailbox: each field's type and offset.
_MAILBOX = np.dtype(  # type: ignore[call-overload]
    {
        "words": ((np.uint32, 32), 0),
        "request": (np.uint32, 0),
        "waited_ns": (np.int64, 32),
        "progress": (np.uint32, 64),
        "silent_ms": (np.uint32, 72),
        "restarts": (np.uint32, 76),
        "rounds": (np.uint64, 80),
        "busy_ns": (np.int64, 88),
        "counters": ((np.uint64, 16), 128),
        "recent": ((_ROUND, RECENT_ROUNDS), 256),
    }
)


class Status(IntEnum):
    OPEN = 0
    CLOSED = 1
    BAD_PLAN = 2
    STALLED = 3
    LOST = 4
    READ_FAILED = 5
    PACK_CHANGED = 6


FAILURES = {
    Status.CLOSED: "The CPU pool has been shut down",
    Status.BAD_PLAN: "The CPU pool was sent a layer, expert or width that its pack does not have",
    Status.STALLED: "A unit of the CPU pool has stopped answering",
    Status.LOST: "A unit of the CPU pool has died and could not be restarted (the log says why)",
    Status.READ_FAILED: "The pack could not be read from its disk (the log says why)",
    Status.PACK_CHANGED: (
        "The pack was truncated, overwritten or damaged while serving (the log says where; "
        "`hybrid-moe inspect` checks it)"
    ),
}


def raise_unless_open(status: int) -> None:
    if status != Status.OPEN:
        raise HybridMoEError(
            f"{FAILURES[Status(status)]}, so the step was dropped. Start the engine again."
        )


class ChannelShape(NamedTuple):
    units: int
    max_num_tokens: int  # in one round
    top_k: int
    groups: int  # of the hidden size
    blocks: int


class UnitTotals(NamedTuple):
    """Since the channel was made, through any restarts."""

    rounds: int
    busy_ns: int
    # By the device, once the units before this one had answered. A GPU's own waits are not seen.
    waited_ns: int
    restarts: int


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

    # uint32 [unit, word]. Word 0 is the request: `layer << TOKEN_BITS | tokens`.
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
        pairs, row = (shape.max_num_tokens, shape.top_k), shape.groups * GROUP
        layout = np.dtype(
            [
                ("mailboxes", _MAILBOX, (shape.units,)),
                ("x", np.float32, (shape.max_num_tokens, row)),
                ("y", np.float32, (shape.units, shape.max_num_tokens, row)),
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
        self._boxes, self.mailboxes = self.mailboxes, self.mailboxes["words"]
        self.counters = self._boxes["counters"]  # uint64 [unit, 16]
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

    def take(
        self, mailbox: int, seconds: float, spin: int = 100, nap: int = 5000
    ) -> tuple[int, int] | None:
        """For a unit in Python: the pending request's layer and tokens, if one comes in time.

        `spin` and `nap` are those of `Waiting`.
        """
        take = function("hm_mailbox_take", c_uint32, c_void_p, c_int, c_int, c_int)
        request = take(self.mailboxes[mailbox].ctypes.data, spin, nap, round(seconds * 1000))
        return divmod(request, 1 << TOKEN_BITS) if request else None

    def progress(self, mailbox: int) -> int:
        return int(self._boxes["progress"][mailbox])

    def report_progress(self, mailbox: int) -> None:
        self._boxes["progress"][mailbox : mailbox + 1] += 1

    def answer(self, mailbox: int) -> None:
        """Once `y[mailbox]` holds the result of the request that was taken."""
        function("hm_mailbox_answer", None, c_void_p)(self.mailboxes[mailbox].ctypes.data)

    def is_asked(self, mailbox: int) -> bool:
        return bool(self._boxes["request"][mailbox])

    def silent_seconds(self, mailbox: int) -> float:
        """How long the watchdog has seen a request there, and no progress."""
        return int(self._boxes["silent_ms"][mailbox]) / 1000

    def note_restart(self, mailbox: int) -> None:
        """Between the end of one unit and the start of the next."""
        function("hm_mailbox_note_restart", None, c_void_p)(self.mailboxes[mailbox].ctypes.data)

    def totals(self) -> list[UnitTotals]:
        return [UnitTotals(*(int(box[n]) for n in UnitTotals._fields)) for box in self._boxes]

    def recent_rounds(self, mailbox: int, since: int = 0) -> np.ndarray:
        """Those from number `since` on that are still kept. See RoundTimes in cpu_ext/channel.h."""
        box = self._boxes[mailbox]
        end, ring = int(box["rounds"]), box["recent"].copy()
        # The unit went on writing over the oldest while they were copied.
        first = max(since, int(box["rounds"]) + 1 - RECENT_ROUNDS)
        return ring[np.arange(first, end) % RECENT_ROUNDS]


class Watchdog:
    """While it lives, it ends the channel if a unit makes no progress for `patience` seconds."""

    def __init__(self, channel: Channel, patience: float) -> None:
        create = function("hm_watchdog_create", c_void_p, c_void_p, c_int)
        handle = create(channel.address, round(patience * 1000))
        destroy_with(self, "hm_watchdog_destroy", handle, keeping=channel)
