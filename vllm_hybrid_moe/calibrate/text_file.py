"""A user's file of plain text or JSON Lines, however it was saved and however large."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm_hybrid_moe.errors import HybridMoEError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
MAX_RECORD_BYTES = 2**24
# Either end of an excerpt may cut a letter.
_CUT_BYTES = 6
_CURE = "Give plain text or JSON Lines, saved as UTF-8 or UTF-16."

# Where it is, as in "line 3", and its text.
Line = tuple[str, str]


def _encoding(data: bytes) -> str:
    """With its byte order, so that reading can start anywhere."""
    if (marked := json.detect_encoding(data)) in ("utf-16", "utf-32"):
        return f"{marked}-{'le' if data.startswith(codecs.BOM_LE) else 'be'}"
    # Unmarked UTF-16 gives itself away by the zero half of each space and line end.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd) + len(data) // 100:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _split(text: str) -> list[str]:
    # Joining files leaves marks in the middle, and DOS ends a file with Ctrl-Z.
    return re.split(r"\r*\n|\r", text.replace("\ufeff", "").removesuffix("\x1a"))


class TextFile:
    """`lines` has those of its first `most_bytes` that are not blank."""

    def __init__(self, path: Path, most_bytes: int) -> None:
        self.path = path
        data = self._read(0, most_bytes + 1)
        self.is_whole, self._encoding = len(data) <= most_bytes, _encoding(data)
        try:
            text = codecs.getincrementaldecoder(self._encoding)().decode(data, self.is_whole)
        except UnicodeDecodeError as error:
            raise HybridMoEError(
                f"{path} is binary or in an old encoding: byte {error.start} is not "
                f"{error.encoding.upper()}. {_CURE}"
            ) from None
        if len(CONTROL_CHARACTERS.findall(text.removesuffix("\x1a"))) > len(text) // 1000:
            raise HybridMoEError(f"{path} is binary: it is full of control characters. {_CURE}")
        self.lines = [(f"line {n}", line) for n, line in enumerate(_split(text), 1) if line.strip()]
        if not self.lines:
            raise HybridMoEError(f"{path} is empty. {_CURE}")
        first, is_cut = self.lines[0][1], not self.is_whole and len(self.lines) == 1
        self.has_records = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        self.has_records |= is_cut and first.startswith('{"')
        with suppress(ValueError, RecursionError):
            self.has_records |= isinstance(json.loads(first), dict)

    def _read(self, start: int, size: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                if start:
                    file.seek(start)
                return file.read(size)
        except OSError as error:
            raise HybridMoEError(f"Cannot read {self.path}: {error.strerror}.") from None

    def excerpt(self, share: float, size: int) -> list[Line]:
        """About `size` bytes, so far into the file. Records are whole, and there may be none."""
        if not (whole := self.path.stat().st_size):
            raise HybridMoEError(f"{self.path} is too long for a pipe. Save it as a file.")
        start = int(share * max(whole - size, 0)) // 4 * 4
        text = self._read(start, size + 4).decode(self._encoding, "ignore")
        if min(size + 4, whole - start) - len(text.encode(self._encoding)) > _CUT_BYTES:
            raise HybridMoEError(
                f"{self.path} is binary or in an old encoding after byte {start:,}. {_CURE}"
            )
        lines = _split(text)
        if self.has_records:
            lines = lines[bool(start) : None if start + size + 4 >= whole else -1]
        return [(f"a line after byte {start:,}", line) for line in lines if line.strip()]

    def records(self, lines: list[Line]) -> Iterator[tuple[str, Any]]:
        for place, line in lines:
            try:
                yield place, json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "a number is too long, or it is nested too deeply")
                raise HybridMoEError(
                    f"{place.capitalize()} of {self.path} is not JSON ({cause}). JSON Lines has "
                    "one whole record on each line."
                ) from None
