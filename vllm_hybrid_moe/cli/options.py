"""Arguments and output that several commands share."""

import argparse
import json
import math
from typing import Any

from vllm_hybrid_moe.checkpoint.gguf_paths import is_gguf
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.paths import expanded


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting, such as threads=8; may be repeated",
    )


def add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="on the hub: a branch, a tag or a commit")


def revision_of(args: argparse.Namespace) -> str | None:
    if args.revision and expanded(args.model).exists():
        raise HybridMoEError(f"--revision is for the hub, and {args.model} is here. Leave it out.")
    return args.revision


def config_of(args: argparse.Namespace) -> str | None:
    if args.config and not is_gguf(args.model):
        raise HybridMoEError(f"--config goes with a GGUF file, and {args.model} is none.")
    return args.config


def parse_settings(pairs: list[str]) -> Settings:
    if bare := [pair for pair in pairs if "=" not in pair]:
        raise HybridMoEError(f"--set {bare[0]} has no value. Write KEY=VALUE, as in threads=8.")
    return Settings.parse(dict(pair.split("=", 1) for pair in pairs))


def print_figures(figures: dict[str, Any], as_json: bool) -> None:
    def shown(value: Any) -> str:
        if isinstance(value, list):
            return " ".join(map(shown, value))
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    if as_json:
        print(json.dumps(figures, indent=2))
        return
    width = max(map(len, figures))
    for name, value in figures.items():
        print(f"{name:{width}}  {shown(value)}")
