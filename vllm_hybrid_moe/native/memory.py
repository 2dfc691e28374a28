"""Mapping weights so that the kernels can read them at the memory's full speed."""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_bool, c_char_p, c_int, c_void_p
from pathlib import Path

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.library import destroy_with, function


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
        create = function("hm_guard_create", c_void_p, c_void_p, c_int, c_char_p)
        guard = create(data.ctypes.data, os.dup(file.fileno()), os.fsencode(path))
    destroy_with(mapping, "hm_guard_destroy", guard)
    return data


def guard_of(address: int) -> int | None:
    """The guard of the file that `map_file` mapped there, if any."""
    return function("hm_guard_of", c_void_p, c_void_p)(address)


@contextmanager
def guarded(guard: int | None) -> Iterator[None]:
    """Raises at the end if what was read from the guard's file cannot be trusted."""
    if guard:
        function("hm_guard_enter", None, c_void_p)(guard)
    try:
        yield
    finally:
        if guard and not function("hm_guard_leave", c_bool, c_void_p)(guard):
            raise HybridMoEError(
                "The pack was truncated or changed while in use. Check it with `hybrid-moe "
                "inspect`, and start again."
            )


def forget_file(path: Path | str, data: np.ndarray) -> None:
    """Drop a file, mapped as `data`, from the page cache. A later touch brings back one page."""
    mapping = data.base.obj  # type: ignore[union-attr]
    with suppress(OSError):
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
    mapping.madvise(mmap.MADV_RANDOM)
    mapping.madvise(mmap.MADV_DONTNEED)
    with Path(path).open("rb") as file:
        with suppress(OSError):  # pages that are still to be written would stay
            os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes that start on a page."""
    return _with_huge_pages(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE))[:size]
