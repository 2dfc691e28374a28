"""hybrid-moe tune: a new profile for a model. No weight changes."""

import argparse

from vllm_hybrid_moe.calibrate.retune import retune
from vllm_hybrid_moe.calibrate.tuning import Latency, Target
from vllm_hybrid_moe.cli.options import add_revision, positive, print_figures, revision_of
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.paths import expanded
from vllm_hybrid_moe.routing.latency import Estimator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="as it is served, or the path of its cached pack")
    parser.add_argument("--calibration", type=expanded, help="text of the new workload")
    parser.add_argument(
        "--routing", type=expanded, help="counts that a server saved in routing_file"
    )
    parser.add_argument("--reference", help="the unquantised model, if it has moved")
    add_revision(parser)
    targets = parser.add_argument_group("targets (one kind at a time)")
    targets.add_argument("--read-bits", type=positive, help="most bits read for each routed weight")
    targets.add_argument("--max-kl", type=positive, help="most KL from the unquantised model")
    for phase in ("prefill", "decode"):
        targets.add_argument(
            f"--{phase}-latency",
            type=positive,
            help=f"a layer's {phase} time, as a share of that with every expert critical",
        )
    targets.add_argument(
        "--machine",
        choices=("this", "paper"),
        default="this",
        help="time this machine's CPU pool, or take the paper's curve for a GPU beside it",
    )


def run(args: argparse.Namespace) -> None:
    latency = None
    if args.prefill_latency or args.decode_latency:
        estimator = Estimator() if args.machine == "paper" else None
        latency = Latency(args.prefill_latency or 1.0, args.decode_latency or 1.0, estimator)
    elif args.machine == "paper":
        raise HybridMoEError("--machine paper needs --prefill-latency or --decode-latency.")
    if sum(map(bool, (args.read_bits, args.max_kl, latency))) > 1:
        raise HybridMoEError("Give one target: --read-bits, --max-kl, or the latency limits.")
    target = Target(args.read_bits, args.max_kl, latency)
    revision = revision_of(args)
    figures = retune(args.model, target, args.calibration, args.reference, args.routing, revision)
    print_figures(figures, args.json)
