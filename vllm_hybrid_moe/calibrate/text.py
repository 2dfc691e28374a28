"""Users' text files, however they were saved, as windows of tokens."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from vllm_hybrid_moe.errors import HybridMoEError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
TOOLS_SHARE = 1 / 20
RECORD_FORMS = 'a string, {"text": "..."} or {"messages": [{"role": ..., "content": ...}]}'


def _encoding(data: bytes) -> str:
    if (marked := json.detect_encoding(data)) in ("utf-16", "utf-32"):
        return marked
    # Unmarked UTF-16 gives itself away by the zero half of each space and line end.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd) + len(data) // 100:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise HybridMoEError(f"Cannot read {path}: {error.strerror}.") from None
    cure = "Give plain text or JSON Lines, saved as UTF-8 or UTF-16."
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        raise HybridMoEError(
            f"{path} is binary or in an old encoding: byte {error.start} is not "
            f"{error.encoding.upper()}. {cure}"
        ) from None
    # Joining files leaves marks in the middle, and DOS ends a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    if len(CONTROL_CHARACTERS.findall(text)) > len(text) // 1000:
        raise HybridMoEError(f"{path} is binary: it is full of control characters. {cure}")
    if not text.strip():
        raise HybridMoEError(f"{path} is empty. {cure}")
    return ((n, line) for n, line in enumerate(re.split(r"\r*\n|\r", text), 1) if line.strip())


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in read_lines(path):
        try:
            yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise HybridMoEError(
                f"Line {number} of {path} is not JSON ({error.msg}). JSON Lines has one whole "
                "record on each line."
            ) from None


def _is_json_lines(path: Path, first_line: str) -> bool:
    try:
        return path.suffix.lower() in (".jsonl", ".ndjson", ".json") or isinstance(
            json.loads(first_line), dict
        )
    except json.JSONDecodeError:
        return False


def _render(record: Any, tokenizer: PreTrainedTokenizerBase) -> str:
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case [{"role": _}, *_]:
            return _render({"messages": record}, tokenizer)
        case {"messages": [{"role": _}, *_] as messages}:
            if not tokenizer.chat_template:
                raise ValueError("it holds chat messages, and this model has no chat template")
            return tokenizer.apply_chat_template(messages, record.get("tools"), tokenize=False)
    raise ValueError(f"a record must be {RECORD_FORMS}")


def read_text(path: Path, tokenizer: PreTrainedTokenizerBase) -> str:
    lines = [line for _, line in read_lines(path)]
    if _is_json_lines(path, lines[0]):
        lines = []
        for number, record in read_records(path):
            try:
                lines.append(_render(record, tokenizer).removesuffix("\n"))
            except (ValueError, TypeError, TemplateError) as error:
                raise HybridMoEError(f"Cannot use line {number} of {path}: {error}.") from None
    return "\n".join(lines) + "\n"


def has_tools(path: Path) -> bool:
    """In enough of the file for some of its windows to have them."""
    if not _is_json_lines(path, next(read_lines(path))[1]):
        return False
    records = [record for _, record in read_records(path)]
    chats = [r for r in records if isinstance(r, dict) and "text" not in r and r.get("tools")]
    return len(str(chats)) >= TOOLS_SHARE * len(str(records))


def read_windows(
    path: Path, tokenizer: PreTrainedTokenizerBase, length: int, most: int, least: int = 1
) -> Tensor:
    """Up to `most` windows [windows, length], spread evenly from the text's first to its last."""
    text = read_text(path, tokenizer)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    count = len(tokens) // length
    if count < least:
        raise HybridMoEError(
            f"{path} is too short: it has {len(tokens):,} tokens, and at least "
            f"{least * length:,} are needed. Give more text."
        )
    chosen = torch.linspace(0, count - 1, min(most, count)).long()
    return tokens[: count * length].view(count, length)[chosen]


def calibration_windows(
    path: Path, tokenizer: PreTrainedTokenizerBase, length: int, most: int, least: int
) -> Tensor:
    """Shuffled, so that the first few and the last few are each a fair sample."""
    windows = read_windows(path, tokenizer, length, most, least)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
