"""What the launches compile to, for each GPU generation. No GPU is needed."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from support.layers import ROW_FORMATS, WEIGHT_FORMATS
from support.servers import user_environment
from vllm_hybrid_moe import triton_kernels
from vllm_hybrid_moe.triton_kernels.settings import GENERATIONS

# The most that one block may have, from NVIDIA's tuning guides.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_CORE_OPCODE = {80: "HMMA", 86: "HMMA", 89: "HMMA", 90: "HGMMA", 100: "UTCHMMA", 120: "HMMA"}
WEIGHTS_IN_A_DOT_INSTRUCTION = 2
FOR_ROWS = {"rotate_row", "choose_depths", "selected_gate_up", "selected_down"}


# Every run checks these. The slow tests check each code for each generation.
QUICK = [(89, "nested"), (89, "mxfp4"), (89, "trellis")]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            target, id="sm_{}-{}".format(*target), marks=[] if target in QUICK else pytest.mark.slow
        )
        for target in product(GENERATIONS, WEIGHT_FORMATS)
    ],
)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def architecture(target):
    return target[0]


@pytest.fixture(scope="module")
def code(target):
    return target[1]


@pytest.fixture(scope="module")
def kernels(architecture, code):
    """From a process of its own, since this one may be interpreting."""
    environment = user_environment(PYTHONPATH=str(Path(__file__).parents[1]))
    command = [sys.executable, "-Pm", "support.compiling", str(architecture), code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def count(loop, *prefixes):
    return sum(opcode.startswith(prefixes) for opcode in loop)


def test_every_kernel_is_compiled(kernels, code):
    files = Path(triton_kernels.__file__).parent.glob("*.py")
    written = {file.stem for file in files if f"\ndef {file.stem}(" in file.read_text()}
    helpers = {"launch", "activation"}
    routers = set() if code == "nested" else {"route", "average_shares"}
    for_rows = set() if code in ROW_FORMATS else FOR_ROWS
    assert {kernel["kernel"] for kernel in kernels} == written - helpers - routers - for_rows


def test_one_warm_up_serves_every_token_count(kernels):
    assert [kernel["kernel"] for kernel in kernels if kernel["recompiles"]] == []


def test_nothing_spills_and_shared_memory_suffices(kernels, architecture):
    for kernel in kernels:
        assert kernel["spilled"] == 0, (kernel["kernel"], kernel["constants"])
        assert kernel["shared"] <= SHARED_KIB[architecture] * 1024, kernel["kernel"]


def test_grouped_kernels_feed_tensor_cores_from_registers(kernels, architecture, code):
    for kernel in (kernel for kernel in kernels if kernel["kernel"].startswith("grouped")):
        loops = [loop for loop in kernel["loops"] if count(loop, TENSOR_CORE_OPCODE[architecture])]
        inner = min(loops, key=len)
        if code == "paper":
            continue  # Its kernels are plain: any loop on tensor cores will do.
        assert not count(inner, "I2F", "LDG.")
        assert count(inner, "WARPGROUP") < count(inner, TENSOR_CORE_OPCODE[architecture])
        if code in ROW_FORMATS and kernel["kernel"] == "grouped_down":
            # It is stored transposed, so each weight passes through shared memory once.
            assert count(inner, "STS") == count(inner, "STS.128") <= 8
        else:
            # Only the scales change threads once unpacked.
            # On sm_100 the weights do too, on their way to tensor memory.
            assert max(count(inner, "STS"), count(inner, "SHFL")) <= 4 or architecture == 100


def test_inner_decode_loops_take_at_most_two_and_a_half_instructions_a_weight(
    kernels, architecture, code
):
    if code == "paper":
        pytest.skip("its kernels are plain")
    for kernel in (kernel for kernel in kernels if kernel["kernel"].startswith("decode")):
        loops = [loop for loop in kernel["loops"] if count(loop, "IDP")]
        if code in ROW_FORMATS:
            loops = [min(loops, key=len)]  # Down's lies within another, in which threads meet.
        loops.sort(key=lambda loop: count(loop, "LDG.E.128"))  # By bits.
        costs = [len(loop) / (count(loop, "IDP") * WEIGHTS_IN_A_DOT_INSTRUCTION) for loop in loops]
        bits = kernel["constants"]["BITS_IN_LAYER"]
        print(f"sm_{architecture} {kernel['kernel']} {code} {bits}:", *(f"{c:.2f}" for c in costs))
        assert len(costs) == len(bits)
        assert max(costs) <= 2.5
        for loop in loops:
            assert count(loop, "LDG.E.128") and not count(loop, "BAR", "STS", "LDS", "SHFL")
