"""hybrid-moe: one module a command, each with `add_arguments(parser)` and `run(args)`."""

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from vllm_hybrid_moe import __version__
from vllm_hybrid_moe.errors import HybridMoEError

COMMANDS = {
    "plan": "will a model fit, where will it sit, and how fast will it be",
    "prepare": "write a calibrated, self-contained model folder",
    "tune": "search a model's profile again, for a new workload or target",
    "eval": "measure quality against the unquantised model",
    "inspect": "list a pack's contents and verify its checksums",
    "bench": "measure speed, beside llama.cpp",
    "doctor": "find what stops or slows serving on this machine, and test its device",
    "cache": "list the converted packs, or prune them",
}


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="hybrid-moe")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        # Importing a command takes seconds, so only the chosen one is.
        if words[:1] == [name]:
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print JSON")
            command.set_defaults(run=module.run)
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> None:
    try:
        # The import fails if the CPU extension is missing.
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        logging.basicConfig(format="%(message)s")
        logging.getLogger("vllm_hybrid_moe").setLevel(logging.INFO)
        args.run(args)
    except HybridMoEError as error:
        sys.exit(f"hybrid-moe: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
