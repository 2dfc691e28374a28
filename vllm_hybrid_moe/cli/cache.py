"""hybrid-moe cache: list the converted packs, and remove those that are named."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

from vllm_hybrid_moe.bench.report import table
from vllm_hybrid_moe.capacity.sizes import shown
from vllm_hybrid_moe.cli.options import positive
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pack.cache_entries import FREE, Entry, list_entries, remove
from vllm_hybrid_moe.paths import cache_folder

DAY = 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=("list", "prune"), default="list")
    add("names", nargs="*", metavar="NAME", help="only entries with one of these in their name")
    add("--unused-for", type=positive, metavar="DAYS", help="only entries not read for so long")
    add("--unfinished", action="store_true", help="only conversions that were broken off")
    add("--all", action="store_true", help="prune every entry")
    add("-y", "--yes", action="store_true", help="prune without asking")


def _chosen(folder: Path, args: argparse.Namespace) -> list[Entry]:
    entries = list_entries(folder)

    def named(name: str) -> list[Entry]:
        # So that a model's name on the hub, or a pack's path, will do.
        part = Path(name).name.lower()
        if not (found := [entry for entry in entries if part and part in entry.name.lower()]):
            raise HybridMoEError(f"Nothing in {folder} is named {name!r}. See `hybrid-moe cache`.")
        return found

    if args.names:
        entries = sorted({entry for name in args.names for entry in named(name)})
    if args.unfinished:
        entries = [entry for entry in entries if entry.name.endswith(".partial")]
    if args.unused_for and entries:
        if os.statvfs(folder).f_flag & os.ST_NOATIME:
            raise HybridMoEError(
                f"{folder} is mounted with noatime, so it does not record use. Name the entries."
            )
        entries = [e for e in entries if time.time() - e.last_used > args.unused_for * DAY]
    return entries


def _total(entries: list[Entry]) -> str:
    count = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}"
    return f"{count}, {shown(sum(entry.bytes for entry in entries))}"


def _print(folder: Path, entries: list[Entry]) -> None:
    rows = [
        {
            "name": entry.name,
            "kind": entry.kind,
            "size": shown(entry.bytes),
            "last used": time.strftime("%Y-%m-%d", time.localtime(entry.last_used)),
            "state": entry.state,
        }
        for entry in entries
    ]
    print(table(rows) + "\n" if rows else "", f"{_total(entries)} in {folder}", sep="")


def _confirm(entries: list[Entry]) -> None:
    if not sys.stdin.isatty():
        raise HybridMoEError("Nothing was removed, since there is no terminal to ask. Add --yes.")
    print(f"Remove {_total(entries)}? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise HybridMoEError("Nothing was removed.")


def _prune(folder: Path, entries: list[Entry], is_confirmed: bool) -> None:
    free = [entry for entry in entries if entry.state == FREE]
    if free and not is_confirmed:
        _confirm(free)
    states = {e: remove(folder, e) if e in free else e.state for e in entries}
    print(f"Removed {_total([entry for entry in free if states[entry] == FREE])}.")
    if kept := [f"{entry.name} is {state}" for entry, state in states.items() if state != FREE]:
        raise HybridMoEError(f"{'; '.join(kept)}, and so was kept. Stop what uses it first.")


def run(args: argparse.Namespace) -> None:
    folder, prunes = cache_folder(), args.action == "prune"
    if prunes and not (args.names or args.unused_for or args.unfinished or args.all):
        raise HybridMoEError("Say what to prune: a name, --unused-for DAYS, --unfinished or --all.")
    entries = _chosen(folder, args)
    if args.json and not prunes:
        print(json.dumps({"folder": str(folder), "entries": [e._asdict() for e in entries]}))
        return
    _print(folder, entries)
    if prunes:
        _prune(folder, entries, args.yes)
