"""`hybrid-moe cache`, on real packs."""

import io
import json
import os
import time

import pytest
from filelock import FileLock

from support.layers import random_layer
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.writer import write_pack

STAMP = "0123456789abcdef"
FIRST, SECOND = f"First-1B-{STAMP}-3+2.gguf", f"second-{STAMP}-source.gguf"
UNFINISHED, REFERENCE = f"third-{STAMP}-2+2.gguf.partial", f"reference/{STAMP}"
OURS = {FIRST, SECOND, UNFINISHED, REFERENCE}
OTHERS = {"llama-Q4_K_M.gguf", "notes.txt", "reference/mine"}


@pytest.fixture
def cache(empty_cache):
    for name in (REFERENCE, "reference/mine"):
        (empty_cache / name).mkdir(parents=True)
    for name in (SECOND, UNFINISHED, f"{REFERENCE}/answer", "llama-Q4_K_M.gguf", "notes.txt"):
        (empty_cache / name).write_bytes(b"bytes")
    write_pack(
        empty_cache / FIRST, Origin("first", "0" * 32, "3+2"), {0: random_layer(2, 128, 128)}
    )
    return empty_cache


def left(cache):
    return {name for name in OURS | OTHERS if (cache / name).exists()}


def listed(capsys):
    capsys.readouterr()
    main(["cache", "--json"])
    return {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)["entries"]}


def test_listing_changes_nothing(cache, capsys):
    os.utime(cache / FIRST, (1000, 1000))
    before, entries = set(cache.rglob("*")), listed(capsys)
    assert entries.keys() == OURS and entries[FIRST]["bytes"] == (cache / FIRST).stat().st_size
    assert set(cache.rglob("*")) == before and listed(capsys)[FIRST]["last_used"] == 1000


def test_a_cache_that_is_not_there_is_empty(empty_cache, capsys):
    main(["cache"])
    assert "0 entries" in capsys.readouterr().out and not empty_cache.exists()


@pytest.mark.parametrize(
    "words, removed",
    [
        (["org/first-1b"], {FIRST}),
        (["--unfinished"], {UNFINISHED}),
        (["--unused-for", "7"], {SECOND}),
        (["first", "--unused-for", "7"], set()),
        (["--all"], OURS),
    ],
)
def test_only_what_is_asked_for_goes(cache, words, removed):
    if "--unused-for" in words and os.statvfs(cache).f_flag & os.ST_NOATIME:
        pytest.skip("this file system does not record use")
    os.utime(cache / SECOND, (time.time() - 8 * 86400,) * 2)
    main(["cache", "prune", *words, "--yes"])
    assert left(cache) == (OURS | OTHERS) - removed


@pytest.mark.parametrize(
    "words, message",
    [
        (["--yes"], "Say what to prune"),
        (["first", "fourth", "--yes"], "named 'fourth'"),
        (["", "--yes"], "named ''"),
        (["--all"], "Add --yes"),
    ],
)
def test_nothing_goes_unasked(cache, words, message, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    with pytest.raises(SystemExit, match=message):
        main(["cache", "prune", *words])
    assert left(cache) == OURS | OTHERS


def test_a_terminal_is_asked(cache, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})
    monkeypatch.setattr("sys.stdin", terminal("\nY\n"))
    with pytest.raises(SystemExit, match="Nothing was removed"):
        main(["cache", "prune", "first"])
    assert FIRST in left(cache)
    main(["cache", "prune", "first"])
    assert FIRST not in left(cache)


def test_a_pack_that_is_served_or_being_written_is_kept_and_named(cache, capsys):
    pack = Pack(cache / FIRST)
    with FileLock(cache / UNFINISHED.replace(".partial", ".lock")):
        assert listed(capsys)[FIRST]["state"] == "in use"
        with pytest.raises(SystemExit, match=r"First.* is in use; third.* is being written"):
            main(["cache", "prune", "--all", "--yes"])
    assert left(cache) == OTHERS | {FIRST, UNFINISHED}
    pack.verify()
