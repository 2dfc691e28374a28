"""Users' text and chat logs, as windows of tokens. Of a large file only those are read."""

import json
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from vllm_hybrid_moe.calibrate.text_file import MAX_RECORD_BYTES, Line, TextFile
from vllm_hybrid_moe.errors import HybridMoEError

# A tokenizer takes some 100 times the size of its text.
WHOLE_BYTES = 2**21
# Far more than a token has.
TOKEN_BYTES = 32
TOOLS_SHARE, TOOLS_EXCERPTS = 1 / 20, 32
RECORD_FORMS = 'a string, {"text": "..."} or {"messages": [{"role": ..., "content": ...}]}'


def _text_of(part: Any) -> str:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
    raise ValueError("a message has a part that is not text")


def _with_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Templates need an object, so one that a model wrote badly is empty."""
    if not (function := call.get("function")):
        return call
    arguments = function.get("arguments")
    with suppress(ValueError, TypeError):
        arguments = json.loads(arguments)
    given = arguments if isinstance(arguments, dict) else {}
    return call | {"function": function | {"arguments": given}}


def as_served(message: dict[str, Any]) -> dict[str, Any]:
    """As vLLM's server hands it to a template. Its own parser would fetch a log's images."""
    message = {key: value for key, value in message.items() if value is not None}
    parts = content if isinstance(content := message.get("content", ""), list) else [content]
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_with_arguments, calls))
    return message | {"content": "\n".join(map(_text_of, parts))}


def _render(record: Any, tokenizer: PreTrainedTokenizerBase) -> str:
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case [{"role": _}, *_]:
            return _render({"messages": record}, tokenizer)
        case {"messages": [{"role": _}, *_] as messages}:
            if not tokenizer.chat_template:
                raise ValueError("it holds chat messages, and this model has no chat template")
            chat = list(map(as_served, messages))
            return tokenizer.apply_chat_template(chat, record.get("tools"), tokenize=False)
    raise ValueError(f"a record must be {RECORD_FORMS}")


def text_of(file: TextFile, lines: list[Line], tokenizer: PreTrainedTokenizerBase) -> str:
    if not file.has_records:
        return "".join(f"{line}\n" for _, line in lines)
    texts = []
    for place, record in file.records(lines):
        try:
            texts.append(_render(record, tokenizer).removesuffix("\n") + "\n")
        except (ValueError, TypeError, AttributeError, RecursionError, TemplateError) as error:
            raise HybridMoEError(f"Cannot use {place} of {file.path}: {error}.") from None
    # JSON can hold half of an emoji, which no tokenizer takes.
    return "".join(texts).encode(errors="replace").decode()


def has_tools(path: Path) -> bool:
    """In enough of the file for some of its windows to have them."""
    if not (file := TextFile(path, WHOLE_BYTES)).has_records:
        return False
    shares = np.linspace(0, 1, TOOLS_EXCERPTS)
    parts = [file.lines] if file.is_whole else (file.excerpt(n, WHOLE_BYTES) for n in shares)
    with_tools = everything = 0
    for _, record in (found for lines in parts for found in file.records(lines)):
        everything += (size := len(str(record)))
        if isinstance(record, dict) and "text" not in record and record.get("tools"):
            with_tools += size
    return with_tools >= max(TOOLS_SHARE * everything, 1)


def _tokens(text: str, tokenizer: PreTrainedTokenizerBase) -> Tensor:
    pieces = (text[start : start + WHOLE_BYTES] for start in range(0, len(text) + 1, WHOLE_BYTES))
    lists = (tokenizer(p, add_special_tokens=False, verbose=False).input_ids for p in pieces)
    return torch.cat([torch.tensor(ids, dtype=torch.int64) for ids in lists])


def _window_at(
    file: TextFile, share: float, length: int, tokenizer: PreTrainedTokenizerBase
) -> Tensor:
    size = letters = length * TOKEN_BYTES
    while size <= 4 * max(MAX_RECORD_BYTES, letters):
        text = text_of(file, file.excerpt(share, size), tokenizer)
        # Anywhere in a long chat, or every window would be a system prompt.
        start = random.Random(share).randint(0, max(len(text) - letters, 0))
        if len(tokens := _tokens(text[start : start + letters], tokenizer)) >= length:
            return tokens[:length]
        size *= 2
    raise HybridMoEError(
        f"{share:.0%} into {file.path} there is too little text, or a record of more than "
        f"{MAX_RECORD_BYTES >> 20} MiB. JSON Lines has one record on each line."
    )


def read_windows(
    path: Path, tokenizer: PreTrainedTokenizerBase, length: int, most: int, least: int = 1
) -> Tensor:
    """Up to `most` windows [windows, length], spread evenly from the text's first to its last."""
    file = TextFile(path, min(max(WHOLE_BYTES, most * length * TOKEN_BYTES), 2**30))
    if not file.is_whole:
        shares = np.linspace(0, 1, most).tolist()
        return torch.stack([_window_at(file, share, length, tokenizer) for share in shares])
    tokens = _tokens(text_of(file, file.lines, tokenizer), tokenizer)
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
