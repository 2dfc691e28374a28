import json
import random
import tracemalloc
from unittest.mock import MagicMock

import pytest
import torch

from support.text import byte_tokenizer, made_up_lines
from vllm_hybrid_moe.calibrate.text import WHOLE_BYTES, as_served, has_tools, read_windows, text_of
from vllm_hybrid_moe.calibrate.text_file import TextFile
from vllm_hybrid_moe.errors import HybridMoEError

LINES = made_up_lines(20)
CLEAN = "\n".join(LINES) + "\n"
RECORDS = "\n".join(json.dumps({"id": 1, "text": line}) for line in LINES)
SAVED_AS = {
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big, marked": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16 little, unmarked": CLEAN.encode("utf-16-le"),
    "utf-16 big, unmarked": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "utf-32 big, marked": ("\ufeff" + CLEAN).encode("utf-32-be"),
    "joined, from DOS": b"".join(f"{line}\r\n".encode("utf-8-sig") for line in LINES) + b"\x1a",
    "blank lines": ("\n" + CLEAN.replace("\n", "\n \t\n\n")).encode(),
    "no last line end": CLEAN.rstrip().encode(),
    "json lines": RECORDS.encode(),
    "json lines from windows": ("\n" + RECORDS).replace("\n", "\r\n\r\n").encode("utf-16"),
}


def read_text(path, tokenizer):
    file = TextFile(path, WHOLE_BYTES)
    return text_of(file, file.lines, tokenizer)


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_clean_text(form, tokenizer, tmp_path):
    (path := tmp_path / "text.txt").write_bytes(SAVED_AS[form])
    assert read_text(path, tokenizer) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_unmarked_utf_16_need_not_start_with_ascii(encoding, tokenizer, tmp_path):
    (path := tmp_path / "text.txt").write_bytes("мост и река\n".encode(encoding))
    assert read_text(path, tokenizer) == "мост и река\n"


def test_chats_go_through_the_template_with_their_tools(tokenizer, tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    tool = {"type": "function", "function": {"name": "f"}}
    records = [{"messages": chat, "tools": [tool]}, chat, "plain"]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert read_text(path, tokenizer) == f"<tool>{json.dumps(tool)}\n<user>hi\n<user>hi\nplain\n"


def test_a_log_is_read_as_vllms_server_reads_it():
    from vllm.renderers.chat_utils import parse_chat_messages

    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    broken = call | {"function": {"name": "f", "arguments": '{"x": '}}
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    log = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call, broken]},
        {"role": "tool", "tool_call_id": "a", "content": "done"},
        {"role": "assistant", "content": "So.", "tool_calls": [], "name": None},
    ]
    ours = list(map(as_served, log))
    assert ours == parse_chat_messages(log, MagicMock(enable_prompt_embeds=False), "string")[0]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('{"text": "a\\ud83d"}', "a?"),
        ("[" * 2000 + " so", None),
        ("1" * 5001, None),
    ],
    ids=["half an emoji", "brackets", "digits"],
)
def test_odd_text_is_read(content, text, tokenizer, tmp_path):
    (path := tmp_path / "text.txt").write_text(content)
    assert read_text(path, tokenizer) == (text or content) + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("form", ["lines", "one line", "records", "long records"])
def test_a_large_file_is_sampled_throughout_in_little_memory(form, encoding, tokenizer, tmp_path):
    size = 300_000 if form == "long records" else 100
    with (path := tmp_path / "large").open("w", encoding=encoding) as file:
        for letter in "aéc":
            line = json.dumps({"text": letter * size}) if "records" in form else letter * size
            file.write((line + "\n" * (form != "one line")) * (8_000_000 // size))
    tracemalloc.start()
    try:
        windows = read_windows(path, tokenizer, length=256, most=3)
        assert tracemalloc.get_traced_memory()[1] < 12 * WHOLE_BYTES
    finally:
        tracemalloc.stop()
    letters = [set(text) - {"\n", "\ufffd"} for text in tokenizer.batch_decode(windows)]
    assert letters == [{"a"}, {"é"}, {"c"}] and windows.shape == (3, 256)


def test_windows_are_spread_from_the_first_to_the_last(tokenizer, tmp_path):
    (path := tmp_path / "text.txt").write_text("".join(letter * 8 for letter in "abcdefg"))
    windows = read_windows(path, tokenizer, length=8, most=3)
    assert tokenizer.batch_decode(windows) == ["a" * 8, "d" * 8, "g" * 8]
    assert len(torch.unique(read_windows(path, tokenizer, 8, most=99), dim=0)) == 7


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n\r\n", "is empty"),
        ("a.txt", random.Random(0).randbytes(9000), "is binary"),
        ("a.txt", bytes(9000), "is binary"),
        ("a.txt", "café au lait".encode("cp1252"), "old encoding: byte 3"),
        ("a.txt", b"too few words", "too short: it has 14 tokens, and at least 1,024"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "Line 3 .* is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2 .* a record must be"),
        ("a.jsonl", b"[" * 5000, "Line 1 .* nested too deeply"),
        ("a.jsonl", b'[{"role": "user", "content": [{"type": "image_url"}]}]', "not text"),
        ("a.txt", b"a b\n" * 10**6 + "мост ".encode("cp1251") * 9, "old encoding after byte"),
        ("a.txt", None, "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files_are_explained(name, content, message, tokenizer, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(HybridMoEError, match=message):
        read_windows(tmp_path / name, tokenizer, 512, most=4, least=2)


@pytest.mark.parametrize(("prose", "expected"), [(17_000, True), (23_000, False)])
def test_a_twentieth_of_the_text_must_be_chats_with_tools(tmp_path, prose, expected):
    tools = [{"type": "function"}]
    chat = {"messages": [{"role": "user", "content": "a" * 950}], "tools": tools}
    records = [chat, {"text": "a" * prose, "tools": tools}]
    (path := tmp_path / "mixed").write_text("\n".join(map(json.dumps, records)))
    assert has_tools(path) == expected
    path.write_text(CLEAN + json.dumps(chat))
    assert not has_tools(path)
