"""Describe this machine, and test the kernels and the hand-off on its device."""

import argparse
import textwrap
from collections.abc import Iterator

import torch

from vllm_hybrid_moe import __version__
from vllm_hybrid_moe.bench.device import find_device, self_test
from vllm_hybrid_moe.capacity import findings
from vllm_hybrid_moe.capacity.findings import Finding
from vllm_hybrid_moe.cli.options import print_figures
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.machine import nvidia_gpus, usable_cores
from vllm_hybrid_moe.moe.gpu.self_test import TOLERANCE
from vllm_hybrid_moe.plugin.patching import check_vllm_version


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true")


def _examine() -> Iterator[Finding]:
    """What may raise comes late, so that a fault leaves as much as possible."""
    yield Finding("vllm_hybrid_moe", __version__)
    for part in (findings.software, findings.processors, findings.memory, findings.cache):
        yield from part()
    yield from findings.gpus([] if torch.cuda.is_available() else nvidia_gpus())
    yield from findings.instructions()
    yield from findings.speed()
    check_vllm_version()
    results = self_test(find_device(), usable_cores())
    yield from (Finding(name, value) for name, value in results.items())
    if not results["passed"]:
        raise HybridMoEError(
            f"The self-test is more than {TOLERANCE:.0%} from the reference, so do not serve on "
            "this device. If only graph replay fails, try HYBRID_MOE_HANDOFF=function."
        )


def _report(found: list[Finding], as_json: bool) -> None:
    facts = {name: value for name, value, _ in found}
    cures = {name: cure for name, _, cure in found if cure}
    print_figures(facts | {"cures": cures} if as_json else facts, as_json)
    for name, cure in () if as_json else cures.items():
        print("\n" + textwrap.fill(f"! {name}: {cure}", 100, subsequent_indent="  "))


def run(args: argparse.Namespace) -> None:
    found: list[Finding] = []
    try:
        for finding in _examine():
            found.append(finding)
    finally:
        _report(found, args.json)
