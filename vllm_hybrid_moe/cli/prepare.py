"""hybrid-moe prepare: a calibrated pack and its profile, in a folder that `vllm serve` takes."""

import argparse
from contextlib import suppress
from typing import Any

from vllm_hybrid_moe.calibrate.allocation import MeanRecipe
from vllm_hybrid_moe.calibrate.prepare import (
    FULL_RECIPE,
    FULL_WINDOWS,
    QUICK_RECIPE,
    QUICK_WINDOWS,
    Asked,
    check_output,
    prepare,
    prepare_without_calibration,
)
from vllm_hybrid_moe.cli.options import (
    add_revision,
    config_of,
    count,
    positive,
    print_figures,
    revision_of,
)
from vllm_hybrid_moe.config import EXACT, SOURCE, RowRecipe
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import named_recipes
from vllm_hybrid_moe.paths import expanded
from vllm_hybrid_moe.plugin.description import describe_anywhere


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a model folder or a GGUF file")
    parser.add_argument("-o", "--output", type=expanded, required=True, help="a new folder")
    add_revision(parser)
    parser.add_argument(
        "--config",
        metavar="MODEL",
        help="for a GGUF file: a hub name or folder whose configuration replaces its own",
    )
    parser.add_argument(
        "--no-calibration",
        action="store_true",
        help="convert without running the model, and from the hub a shard at a time",
    )
    parser.add_argument(
        "--calibration",
        type=expanded,
        help="plain text, or JSON Lines of text or chats (default: the model writes its own)",
    )
    parser.add_argument(
        "--recipe",
        default="auto",
        help=f'a size such as "4.5bit", mean base+residual bits, "exact", "source" or "paper" '
        f'(default: "exact" for a 4-bit model; else {FULL_RECIPE}, or {QUICK_RECIPE} with --quick '
        "or --no-calibration)",
    )
    parser.add_argument(
        "--stored-bits",
        type=positive,
        help="in place of --recipe: the best pack of at most so many bits a weight",
    )
    parser.add_argument(
        "--quick", action="store_true", help="only scales, neuron order, β and thresholds"
    )
    parser.add_argument(
        "--windows",
        type=count,
        help=f"of 512 tokens (default: {FULL_WINDOWS}, or {QUICK_WINDOWS} with --quick)",
    )
    parser.add_argument("--workers", type=count, help="Ray workers (default: one for each core)")


def _recipe(text: str, stored_bits: float | None) -> Asked:
    if text == "auto":
        return stored_bits
    if stored_bits:
        raise HybridMoEError("--stored-bits chooses the recipe. Leave it or --recipe out.")
    if text in (EXACT, SOURCE, *named_recipes()):
        return text
    with suppress(ValueError):
        return RowRecipe.parse(text)
    return MeanRecipe.parse(text)


def run(args: argparse.Namespace) -> None:
    recipe = _recipe(args.recipe, args.stored_bits)
    options = {name: getattr(args, name) for name in ("calibration", "quick", "windows", "workers")}
    if args.no_calibration and (given := [name for name, value in options.items() if value]):
        raise HybridMoEError(f"--{given[0]} is for calibration. Leave it or --no-calibration out.")
    config, revision = config_of(args), revision_of(args)
    check_output(args.output)
    model = describe_anywhere(args.model, revision, config)
    if not (args.no_calibration or model.can_calibrate):
        raise HybridMoEError(
            f"Calibration runs Transformers' model a layer at a time, which {args.model} does not "
            "allow. Use `prepare --no-calibration`."
        )
    source: dict[str, Any] = {"config": config, "revision": revision, "family": model.family}
    if args.no_calibration:
        figures = prepare_without_calibration(args.model, args.output, recipe, **source)
    else:
        figures = prepare(args.model, args.output, recipe=recipe, **source, **options)
    print_figures(figures, args.json)
