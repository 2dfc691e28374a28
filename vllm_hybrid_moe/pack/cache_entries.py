"""What the cache holds, and removing it safely. Files that are not ours are never touched."""

import fcntl
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.paths import LOCK_FILE

_STAMP = "[0-9a-f]{16}"
_PACK = re.compile(rf"(?P<pack>.+-{_STAMP}-[\w+.]+\.gguf)(?P<unfinished>\.partial)?")
_TUNED = re.compile(rf".+-{_STAMP}-[\w+.]+\.tuned")
FREE, IN_USE, BEING_WRITTEN = "free", "in use", "being written"


class Entry(NamedTuple):
    name: str  # within the cache
    kind: str
    bytes: int
    last_used: float
    state: str


@contextmanager
def _claim(path: Path) -> Iterator[str]:
    """The state of `path`. While it is FREE, no conversion of it can start.

    A converter locks the file beside a pack, and whoever maps a pack locks the pack itself.
    """
    state, locks = FREE, {IN_USE: path}
    if match := _PACK.fullmatch(path.name):
        locks[BEING_WRITTEN] = path.with_name(match["pack"] + ".lock")
    elif _TUNED.fullmatch(path.name):
        locks = {IN_USE: path.with_suffix(".gguf"), BEING_WRITTEN: path / LOCK_FILE}
    with ExitStack() as held:
        for meaning, lock in locks.items():
            try:
                fcntl.flock(held.enter_context(lock.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                state = meaning
            except (FileNotFoundError, IsADirectoryError):
                pass
            except OSError as error:
                state = f"of unknown use ({error.strerror})"
        yield state


def _paths(folder: Path) -> Iterator[tuple[Path, str]]:
    for path in sorted(folder.glob("*.gguf*")):
        if match := _PACK.fullmatch(path.name):
            yield path, "unfinished pack" if match["unfinished"] else "pack"
    for path in sorted(folder.glob("*.tuned/")):
        if _TUNED.fullmatch(path.name):
            yield path, "tuned profile"
    for path in sorted(folder.glob("reference/*/")):
        if re.fullmatch(_STAMP, path.name):
            yield path, "reference outputs"


def list_entries(folder: Path) -> list[Entry]:
    """Reads no file, which would count as a use."""
    entries = []
    for path, kind in _paths(folder):
        # A conversion may finish, and rename its file, meanwhile.
        with suppress(FileNotFoundError), _claim(path) as state:
            inside = (file for file in path.rglob("*") if not file.is_dir())
            files = [file.stat() for file in (inside if path.is_dir() else [path])]
            used = max((max(file.st_atime, file.st_mtime) for file in files), default=0)
            size = sum(file.st_size for file in files)
            entries.append(Entry(str(path.relative_to(folder)), kind, size, used, state))
    return entries


def remove(folder: Path, entry: Entry) -> str:
    """The state that it is in now. Only what is FREE is removed."""
    path = folder / entry.name
    try:
        with _claim(path) as state:
            if state == FREE and path.is_dir():
                shutil.rmtree(path)
            elif state == FREE:
                # Its empty lock file stays: another process may be about to wait on it.
                path.unlink(missing_ok=True)
    except OSError as error:
        raise HybridMoEError(
            f"Cannot remove {path}: {error.strerror}. Run this as a user who may write there."
        ) from None
    return state
