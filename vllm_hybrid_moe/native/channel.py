"""The shared memory between a device and its units: cpu_ext/channel.h."""

import mmap
import os
import weakref
from typing import Any, NamedTuple

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import GROUP
from vllm_hybrid_moe.native.library import cpu_ext

TOKEN_BITS: int = cpu_ext.TOKEN_BITS
Status: Any = cpu_ext.Status
_NativeChannel: Any = cpu_ext.Channel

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
    # Of the planes of critical pairs: what their prices spared them.
    unread_bytes: int


class Channel(_NativeChannel):
    """Makes a channel, or with the `path` of another process's, joins that.

    The memory has no name in any file system, so nothing is left when its users have gone, and
    the size of /dev/shm does not matter. Pages that are never touched take no room.
    """

    x: np.ndarray
    experts: np.ndarray
    gates: np.ndarray
    blocks: np.ndarray
    prices: np.ndarray
    work: np.ndarray
    partial: np.ndarray
    y: np.ndarray

    def __init__(self, shape: ChannelShape, path: str | None = None) -> None:
        self.shape = shape
        pairs, row = (shape.max_num_tokens, shape.top_k), shape.groups * GROUP
        layout = np.dtype(
            [
                ("mailboxes", np.dtype(cpu_ext.MAILBOX), (shape.units,)),
                ("x", np.float32, (shape.max_num_tokens, row)),
                ("y", np.float32, (shape.units, shape.max_num_tokens, row)),
                ("partial", np.float32, (*pairs, shape.blocks, 2, GROUP)),
                ("experts", np.int32, pairs),
                ("gates", np.float32, pairs),
                ("blocks", np.int32, pairs),
                ("prices", np.float32, pairs),
                ("work", np.uint8, pairs),
            ]
        )
        file = os.open(path, os.O_RDWR) if path else os.memfd_create("hybrid-moe-channel")
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, layout.itemsize)
        self.path = f"/proc/{os.getpid()}/fd/{file}"
        self.memory = np.frombuffer(mmap.mmap(file, layout.itemsize), np.uint8)
        buffers = {name: self.memory.view(layout)[name][0] for name in layout.names or ()}
        self._boxes = buffers.pop("mailboxes")
        self.__dict__.update(buffers)
        # uint32 [unit, 1]: each one's `layer << TOKEN_BITS | tokens`.
        self.requests = self._boxes["request"][:, None]
        self.counters = self._boxes["counters"]  # uint64 [unit, counter]
        super().__init__(
            shape, mailboxes=self._boxes, round=cpu_ext.Round(**buffers), inline_unit=None
        )

    def inputs(self, tokens: int) -> list[np.ndarray]:
        """What the device fills for a round, other than partials."""
        buffers = self.x, self.experts, self.gates, self.blocks, self.prices, self.work
        return [buffer[:tokens] for buffer in buffers]

    def collect(self, tokens: int) -> np.ndarray:
        """Wait for the round that was posted. Its result is valid until the next."""
        raise_unless_open(super().collect(tokens))
        return self.y[0, :tokens]

    def make_vital(self) -> None:
        """From now on the watchdog ends the process if the channel fails, and frees no device."""
        self._boxes["is_vital"] = True

    def progress(self, mailbox: int) -> int:
        return int(self._boxes["progress"][mailbox])

    def report_progress(self, mailbox: int) -> None:
        self._boxes["progress"][mailbox : mailbox + 1] += 1

    def report_unread(self, mailbox: int, size: int) -> None:
        self._boxes["unread_bytes"][mailbox : mailbox + 1] += size

    def is_asked(self, mailbox: int) -> bool:
        return bool(self._boxes["request"][mailbox])

    def silent_seconds(self, mailbox: int) -> float:
        """How long the watchdog has seen a request there, and no progress."""
        return int(self._boxes["silent_ms"][mailbox]) / 1000

    def totals(self) -> list[UnitTotals]:
        return [UnitTotals(*(int(box[n]) for n in UnitTotals._fields)) for box in self._boxes]

    def unread_bytes(self) -> int:
        return int(self._boxes["unread_bytes"].sum())

    def recent_rounds(self, mailbox: int, since: int = 0) -> np.ndarray:
        """Those from number `since` on that are still kept. See RoundTimes in cpu_ext/channel.h."""
        box = self._boxes[mailbox]
        end, ring = int(box["rounds"]), box["recent"].copy().view(cpu_ext.ROUND_TIMES)
        # The unit went on writing over the oldest while they were copied.
        first = max(since, int(box["rounds"]) + 1 - len(ring))
        return ring[np.arange(first, end) % len(ring)]
