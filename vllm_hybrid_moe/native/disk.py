"""Reading a pack past the page cache, piece by piece: cpu_ext/disk/."""

import errno
import mmap
import os
import threading
import weakref
from typing import NamedTuple

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.library import cpu_ext
from vllm_hybrid_moe.native.tables import LayerTable

PAGE = mmap.PAGESIZE
# A plane with smaller blocks is read for a whole expert at once.
MIN_PIECE_BYTES = 8192
# Its `blocks` is 0 where no piece starts.
PIECE = np.dtype(cpu_ext.PIECE)
_FAULTS = {
    cpu_ext.TRUNCATED: "it has been truncated",
    cpu_ext.DAMAGED: "it has changed since the start",
}


class Policy(NamedTuple):
    """Only benchmarks and tests change these."""

    only_planes: bool = True  # no residual for an expert with no critical pair
    only_prefix: bool = True  # no block past the widest pair's
    by_frequency: bool = True  # or else the cache is LRU
    overlap: bool = True  # or else one expert is read, then run, then the next
    widest_first: bool = True  # or else in the order of the experts' numbers
    readers: int = 8
    bytes_a_second: float = 0.0  # above 0, a simulated link
    patience_seconds: float = 120.0  # with no read finished


class Disk(NamedTuple):
    """A checked pack, and the RAM that may hold some of it. It can be sent to another process."""

    path: str
    budget: int
    pieces: dict[int, np.ndarray]  # for each layer, PIECE [expert, plane, block]
    policy: Policy = Policy()

    def divided(self, units: int) -> "Disk":
        return self._replace(budget=self.budget // units)


class DiskCounts(NamedTuple):
    """Since the start. Hits and misses are of pieces."""

    hits: int
    misses: int
    hit_bytes: int
    streamed_bytes: int
    cached_bytes: int  # now
    read_ns: int  # with a read outstanding
    compute_ns: int
    overlap_ns: int  # both at once
    wait_ns: int  # with no expert ready
    schedule_ns: int

    @classmethod
    def of(cls, counters: np.ndarray) -> "DiskCounts":
        """Summed over the units of a channel's `counters`."""
        totals = counters.sum(0).tolist()
        return cls(**{counter.name.lower(): totals[counter] for counter in cpu_ext.Counter})


def cut_into_pieces(table: LayerTable) -> np.ndarray:
    """With no digests yet. The table counts from the start of the pack."""
    starts, blocks = table.experts["planes"], table.blocks
    pieces = np.zeros((*starts.shape, blocks), PIECE)
    sizes, block = table.block_bytes.T[..., None], np.arange(blocks)
    pieces["offset"], pieces["block_bytes"] = starts[..., None] + block * sizes, sizes
    pieces["blocks"] = np.where(sizes < MIN_PIECE_BYTES, blocks * (block == 0), 1) * (sizes > 0)
    # Pieces of one size have one room, that of the worst placed, so that they can swap slots.
    lengths = sizes * pieces["blocks"]
    for length in np.unique(lengths[lengths > 0]):
        reach = length + (pieces["offset"][lengths == length] % PAGE).max()
        pieces["room"][lengths == length] = reach + -reach % PAGE
    return pieces


def digest(data: np.ndarray) -> int:
    return cpu_ext.digest(data, data.size)


def _open_directly(path: str) -> int | None:
    """None if the file system has no direct I/O. Some say so only when read."""
    descriptor = None
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        os.preadv(descriptor, [mmap.mmap(-1, PAGE)], 0)
        return descriptor
    except OSError as error:
        if descriptor is not None:
            os.close(descriptor)
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        return None


class DirectFile:
    """Without direct I/O, it reads through the page cache and drops each page once it is read.

    Any thread may read. What it is given lasts until its next read.
    """

    def __init__(self, path: str) -> None:
        self.path, self._own = path, threading.local()
        try:
            descriptor = _open_directly(path)
            self.is_direct = descriptor is not None
            if descriptor is None:
                descriptor = os.open(path, os.O_RDONLY)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        except OSError as error:
            raise self._fault(error.errno or errno.EIO) from None
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.native = cpu_ext.File(
            path=os.fsencode(path), descriptor=descriptor, page=PAGE, is_direct=self.is_direct
        )

    def read(self, offset: int, size: int) -> np.ndarray:
        pages = self._pages(size)
        if error := self.native.read(pages, offset, size):
            raise self._fault(error)
        return pages[offset % PAGE :][:size]

    def copy(self, target: np.ndarray, pieces: np.ndarray, blocks: slice, columns: slice) -> None:
        """Into [blocks, columns], from the pieces of one expert's plane."""
        if pieces["blocks"][0] > 1:
            target[:] = self._checked(pieces[0]).reshape(len(pieces), -1)[blocks, columns]
            return
        for row, piece in zip(target, pieces[blocks], strict=True):
            row[:] = self._checked(piece)[columns]

    def _checked(self, piece: np.void) -> np.ndarray:
        data = self.read(int(piece["offset"]), int(piece["blocks"]) * int(piece["block_bytes"]))
        if digest(data) != piece["digest"]:
            raise self._fault(cpu_ext.DAMAGED)
        return data

    def _pages(self, size: int) -> np.ndarray:
        if len(getattr(self._own, "pages", ())) < size + 2 * PAGE:
            self._own.pages = np.frombuffer(mmap.mmap(-1, size + 2 * PAGE), np.uint8)
        return self._own.pages

    def _fault(self, error: int) -> HybridMoEError:
        return HybridMoEError(
            f"Cannot read the pack {self.path}: {_FAULTS.get(error) or os.strerror(error)}. "
            "Check its disk, and the pack with `hybrid-moe inspect`."
        )
