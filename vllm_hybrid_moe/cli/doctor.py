"""Describe this machine, and test the kernels and the hand-off on its device."""

import argparse
import textwrap

import torch

from vllm_hybrid_moe import __version__
from vllm_hybrid_moe.bench.device import find_device, self_test
from vllm_hybrid_moe.capacity import findings
from vllm_hybrid_moe.capacity.findings import Findings
from vllm_hybrid_moe.cli.options import print_figures
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.machine import nvidia_gpus, usable_cores
from vllm_hybrid_moe.moe.gpu.self_test import TOLERANCE
from vllm_hybrid_moe.plugin.patching import check_vllm_version


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def _examine(found: Findings) -> None:
    """What may raise comes late, so that a fault leaves as much as possible."""
    found.note("vllm_hybrid_moe", __version__)
    for part in (findings.software, findings.processors, findings.memory, findings.cache):
        part(found)
    findings.gpus(found, [] if torch.cuda.is_available() else nvidia_gpus())
    findings.instructions(found)
    findings.speed(found)
    check_vllm_version()
    results = self_test(find_device(), usable_cores())
    found.facts |= results
    if not results["passed"]:
        raise HybridMoEError(
            f"The self-test is more than {TOLERANCE:.0%} from the reference, so do not serve on "
            "this device. If only graph replay fails, try HYBRID_MOE_HANDOFF=function."
        )


def run(args: argparse.Namespace) -> None:
    found = Findings()
    try:
        _examine(found)
    finally:
        if args.json:
            print_figures(found.facts | {"cures": found.cures}, as_json=True)
        else:
            print_figures(found.facts, as_json=False)
            for name, cure in found.cures.items():
                print("\n" + textwrap.fill(f"! {name}: {cure}", 100, subsequent_indent="  "))
