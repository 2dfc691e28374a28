"""The real CUDA code and the compiled kernels, on tests/support/stand_in."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
OWN = HERE / "on_stand_in.py"
# They run large layers or very many steps, or compile every kernel again for each shard.
TOO_LONG = "many_replays", "needs_no_disk", "place_and_shards", "tensor_parallel"

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")


def run(architecture, *arguments):
    """In a process of its own, since Triton interprets in this one."""
    plugin = "-p", "support.stand_in.plugin", f"--stand-in={architecture}"
    command = [sys.executable, "-Pm", "pytest", *plugin, "--tb=short", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("architecture", "chosen"),
    [(89, "not trellis and not rows"), (90, "trellis and every_path and memory")],
    ids=["sm_89", "sm_90"],
)
def test_the_short_form(architecture, chosen):
    run(architecture, OWN, "-k", chosen)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [89, 90])
def test_every_format(architecture):
    run(architecture, OWN)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [89, 90])
def test_the_tests_that_need_a_gpu(architecture):
    chosen = " and ".join(f"not {name}" for name in TOO_LONG)
    run(architecture, HERE, "-m", "gpu and not slow", "-k", chosen)
