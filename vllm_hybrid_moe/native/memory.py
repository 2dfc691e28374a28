"""Mapping weights so that the kernels can read them at the memory's full speed."""

import fcntl
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.library import cpu_ext


def _with_huge_pages(mapping: mmap.mmap) -> np.ndarray:
    with suppress(OSError):  # a kernel built without them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def map_file(path: Path | str) -> np.ndarray:
    """Read-only bytes. Every process that maps the file shares one copy, the page cache's.

    If the file is truncated, reading them fails with a message: see cpu_ext/guard.h.
    """
    with Path(path).open("rb") as file:
        # It lasts as long as the mapping, and tells `hybrid-moe cache` that the file is in use.
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        data = _with_huge_pages(mapping)
        guard = cpu_ext.Guard.take(data, file=os.dup(file.fileno()), path=os.fsencode(path))
    # Not at exit, when a daemon thread may still be reading.
    weakref.finalize(mapping, guard.vacate).atexit = False
    return data


@contextmanager
def guarded(guard: Any) -> Iterator[None]:
    """Raises at the end if what was read from the guard's file cannot be trusted."""
    if guard:
        guard.enter()
    try:
        yield
    finally:
        if guard and not guard.leave():
            raise HybridMoEError(
                "The pack was truncated or changed while in use. Check it with `hybrid-moe "
                "inspect`, and start again."
            )


def _mapping(data: np.ndarray) -> mmap.mmap:
    return data.base.obj  # type: ignore[union-attr]


def leave_holes(data: np.ndarray) -> None:
    """For a mapped file of which only parts are in RAM. Linux would fill them out to huge pages."""
    with suppress(OSError):
        _mapping(data).madvise(mmap.MADV_NOHUGEPAGE)


def forget_spans(path: Path, data: np.ndarray, spans: list[list[int]]) -> None:
    """Drop from RAM the pages that lie within these spans of a file, which is mapped as `data`."""
    with path.open("rb") as file:
        for start, end in spans:
            start += -start % mmap.PAGESIZE
            if (size := end - end % mmap.PAGESIZE - start) > 0:
                _mapping(data).madvise(mmap.MADV_DONTNEED, start, size)
                os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


def forget_file(path: Path | str, data: np.ndarray) -> None:
    """Drop a file, mapped as `data`, from the page cache. A later touch brings back one page."""
    leave_holes(data)
    _mapping(data).madvise(mmap.MADV_RANDOM)
    _mapping(data).madvise(mmap.MADV_DONTNEED)
    with Path(path).open("rb") as file:
        with suppress(OSError):  # pages that are still to be written would stay
            os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes that start on a page."""
    return _with_huge_pages(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE))[:size]
