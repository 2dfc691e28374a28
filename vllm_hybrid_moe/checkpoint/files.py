"""A model's files, on this machine or on the hub."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_hybrid_moe.checkpoint.hub_requests import snapshot
from vllm_hybrid_moe.checkpoint.stored import unreadable
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.paths import expanded

# Configuration, tokenizer and code. Any other text beside a model may be its owner's private text.
SMALL_FILES = ("*.json", "merges.txt", "vocab.txt", "*.model", "*.tiktoken", "*.jinja", "*.py")
LICENCE_FILES = ("LICENSE*", "NOTICE*")
_NUMBERED = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.\w+)")


def model_folder(
    model: str | Path,
    patterns: Sequence[str],
    revision: str | None = None,
    download_dir: str | None = None,
) -> Path:
    """The folder itself, or the hub's cache with the files that match `patterns` in it."""
    if (folder := expanded(model)).is_dir():
        return folder
    return Path(snapshot(str(model), patterns, revision, download_dir))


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
