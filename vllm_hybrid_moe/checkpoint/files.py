"""A model's files, on this machine or on the hub."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm_hybrid_moe.checkpoint.stored import unreadable
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.paths import expanded

# Configuration, tokenizer and code. Any other text beside a model may be its owner's private text.
SMALL_FILES = ("*.json", "merges.txt", "vocab.txt", "*.model", "*.tiktoken", "*.jinja", "*.py")
LICENCE_FILES = ("LICENSE*", "NOTICE*")
_IGNORED = ["consolidated*", "*/*"]
_NUMBERED = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.\w+)")


@contextmanager
def asking_the_hub(model: str) -> Iterator[None]:
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils import httpx

    try:
        yield
    except (OSError, ValueError, EntryNotFoundError, httpx.HTTPError) as error:
        raise HybridMoEError(
            f"{model!r} is not a folder, and could not be fetched from the hub: {error}"
        ) from None


def model_folder(
    model: str | Path,
    patterns: Sequence[str],
    revision: str | None = None,
    download_dir: str | None = None,
) -> Path:
    """The folder itself, or the hub's cache with the files that match `patterns` in it."""
    if (folder := expanded(model)).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    with asking_the_hub(str(model)):
        return Path(
            snapshot_download(
                str(model),
                revision=revision,
                cache_dir=download_dir,
                allow_patterns=list(patterns),
                ignore_patterns=None if any("/" in pattern for pattern in patterns) else _IGNORED,
            )
        )


def split_files(file: Path) -> list[Path]:
    """All of NAME-00001-of-0000N, from the name of any."""
    if not (match := _NUMBERED.fullmatch(file.name)) or not int(match["count"]):
        return [file]
    stem, count, suffix = match.groups()
    return [file.with_name(f"{stem}-{n:05}-of-{count}{suffix}") for n in range(1, int(count) + 1)]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise HybridMoEError(
            f"Cannot read {path} ({error}). Give a model in Transformers' layout."
        ) from None


class Files:
    """A folder on this machine."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def matching(self, pattern: str) -> list[Path]:
        return sorted(self.folder.glob(pattern))

    def size(self, file: Path) -> int | None:
        """None if there is no such file."""
        return file.stat().st_size if file.is_file() else None

    def read(self, file: Path, start: int, size: int) -> bytes:
        try:
            with file.open("rb") as opened:
                opened.seek(start)
                return opened.read(size)
        except OSError as error:
            raise unreadable(file, error.strerror) from None
