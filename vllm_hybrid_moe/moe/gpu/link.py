"""Sending weights to the device: straight from where they lie, or by way of a pinned buffer."""

import ctypes
import logging
import mmap
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.gpu.interface import Device
from vllm_hybrid_moe.moe.gpu.slots import Copy, SlotLayout
from vllm_hybrid_moe.native.channel import Channel, Status
from vllm_hybrid_moe.native.memory import guarded

logger = logging.getLogger(__name__)

# The most that is staged in one go, unless one expert is larger.
STAGING_BYTES = 128 * 2**20
# One core copies at about half the speed of a PCIe 4 link.
GATHERING_THREADS = 4
PIECE_BYTES = 4 * 2**20


def _page_runs(spans: np.ndarray) -> np.ndarray:
    """[runs, start or end]: the pages under these spans of addresses. No page is in two runs."""
    starts, ends = np.sort(spans[spans[:, 0] < spans[:, 1]], 0).T
    starts, ends = starts - starts % mmap.PAGESIZE, ends + -ends % mmap.PAGESIZE
    apart = starts[1:] >= ends[:-1]
    return np.stack([starts[np.r_[True, apart]], ends[np.r_[apart, True]]], 1)


class Link:
    def __init__(self, device: Device, threads: int, channel: Channel) -> None:
        self._device, self._channel = device, channel
        self._count = min(threads, GATHERING_THREADS)
        # They copy without the GIL, and never call the device, which may be capturing.
        self._threads = ThreadPoolExecutor(self._count, "hybrid-moe-gather")
        self._registered: list[np.ndarray] = []
        self.staged_bytes = 0

    @property
    def is_direct(self) -> bool:
        return bool(self._registered)

    def register(self, layouts: Sequence[SlotLayout], experts: np.ndarray) -> None:
        """Lock these, bool [layer, expert], in RAM. No other may be sent without staging."""
        spans = [own.layer.spans(some) for own, some in zip(layouts, experts, strict=True)]
        try:
            for start, end in _page_runs(np.concatenate(spans)).tolist() if experts.any() else ():
                buffer = (ctypes.c_uint8 * (end - start)).from_address(start)
                buffer.layouts = layouts  # which keep it mapped
                pages = np.frombuffer(buffer, np.uint8)
                pages.flags.writeable = False
                self._device.register(pages)
                self._registered.append(pages)
        except HybridMoEError as error:
            self.unregister()
            logger.warning(
                "The experts cannot be locked in RAM, so the CPU will copy each once more on its "
                "way to %s, and long prompts will be slower. %s",
                *(self._device.name, error),
            )

    def unregister(self) -> None:
        """It waits for the device."""
        self._registered = []

    def staging(self, size: int) -> Tensor | None:
        """A buffer for `gather` and `send`, if they need one."""
        return None if self.is_direct else self._device.host_buffer((size,), torch.uint8)

    def gather(self, copies: Sequence[Copy], staging: Tensor | None) -> list[Future[None]]:
        """What must be done before `send`."""
        if staging is None:
            return []
        room, pieces = staging.numpy(), []
        for copy in copies:
            rows, room = (
                room[: len(copy.target)].reshape(len(copy.blocks), -1),
                room[len(copy.target) :],
            )
            step = PIECE_BYTES // rows.shape[1] + 1
            for some in (slice(first, first + step) for first in range(0, len(rows), step)):
                pieces.append((copy._replace(blocks=copy.blocks[some]), rows[some]))
        self.staged_bytes += len(staging) - len(room)
        # One iterator for all, so that a thread takes a piece when it is free.
        waiting = iter(pieces)
        return [self._threads.submit(self._gather, waiting) for _ in range(self._count)]

    def send(
        self, copies: Sequence[Copy], staging: Tensor | None, jobs: list[Future[None]]
    ) -> None:
        """Waits for the jobs, and queues the copies on the current stream."""
        for job in jobs:
            job.result()
        if staging is not None:
            for copy in copies:
                self._device.copy(copy.target, staging[: len(copy.target)])
                staging = staging[len(copy.target) :]
        elif copies:
            with self._reading(copies[0].layout):
                for copy in copies:
                    self._device.copy_rows(copy.target, copy.layout.source(copy))

    def _gather(self, pieces: Iterator[tuple[Copy, np.ndarray]]) -> None:
        for copy, target in pieces:
            with self._reading(copy.layout):
                copy.layout.gather(copy, target)

    @contextmanager
    def _reading(self, layout: SlotLayout) -> Iterator[None]:
        try:
            with guarded(layout.guard):
                yield
        except HybridMoEError as error:
            # Other ranks hear of it only through the channel, and would wait for this one.
            logger.error("%s", error)
            self._channel.end(Status.READ_FAILED)
            raise
