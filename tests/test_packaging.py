"""Building and installing, and running on a CPU older than the builder's."""

import os
import pickle
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from support.layers import (
    exact_input,
    random_input,
    random_layer,
    random_plan,
    random_trellis_layer,
    relative_error,
    rounding_of,
    with_prices,
    without_ties,
)
from vllm_hybrid_moe import __version__
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.pool.local import LocalPool

ROOT = Path(__file__).parents[1]


def build(kind, source, output):
    program = f"from scikit_build_core import build; build.build_{kind}({str(output)!r})"
    subprocess.run([sys.executable, "-c", program], cwd=source, check=True, capture_output=True)
    (made,) = output.iterdir()
    return made


@pytest.fixture(scope="module")
def unpacked_sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.so", "__pycache__")
    shutil.copytree(ROOT, folder / "clone", symlinks=True, ignore=leftovers)
    shutil.unpack_archive(build("sdist", folder / "clone", folder / "dist"), folder)
    return folder / f"vllm_hybrid_moe-{__version__}"


def test_with_no_compiler_the_build_says_what_to_install(unpacked_sdist, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        build("wheel", unpacked_sdist, tmp_path)
    assert b"needs a C++20 compiler" in failure.value.stderr


@pytest.mark.slow
def test_the_sdist_builds_a_whole_wheel_that_links_neither_torch_nor_python(
    unpacked_sdist, tmp_path
):
    with zipfile.ZipFile(build("wheel", unpacked_sdist, tmp_path / "dist")) as wheel:
        wheel.extractall(site := tmp_path / "site")
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"vllm_hybrid_moe"}
    assert (site / "vllm_hybrid_moe/triton_kernels/route.py").exists()
    linked = subprocess.check_output(["ldd", *site.rglob("*.so")], text=True)
    assert "libc.so" in linked and "torch" not in linked and "python" not in linked
    program = "import vllm_hybrid_moe.native.library as n; print(n.__file__, *n.instruction_sets())"
    found = subprocess.check_output(
        [sys.executable, "-SPc", program], env={"PYTHONPATH": str(site)}, text=True
    )
    assert found.startswith(str(site)) and "scalar" in found


def test_the_install_does_not_expose_a_bare_triton_kernels(tmp_path):
    program = "import importlib.util as u; print(u.find_spec('triton_kernels'))"
    found = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert str(ROOT) + "/triton_kernels" not in found


ONE_ROUND = """
import pickle, sys
import numpy as np
from vllm_hybrid_moe.native.channel import Channel
from vllm_hybrid_moe.native.library import instruction_set
from vllm_hybrid_moe.native.team import Team
from vllm_hybrid_moe.native.unit import WHOLE, Unit
from vllm_hybrid_moe.native.weights import hold_shard

shape, memory, table, planes, tokens = pickle.load(sys.stdin.buffer)
(channel := Channel(shape)).memory[:] = memory
weights = hold_shard({0: table}, WHOLE, lambda at, to: np.copyto(to, planes[at : at + len(to)]))
unit = Unit(channel, 0, {0: table}, weights, Team(2), WHOLE, instruction_set())
channel.inline_unit = unit.handle
channel.post(0, tokens)
pickle.dump((instruction_set(), channel.collect(tokens)), sys.stdout.buffer)
"""


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
@pytest.mark.parametrize(("cpu", "expected"), [("Nehalem", "scalar"), ("Haswell", "avx2")])
@pytest.mark.parametrize("kind", ["tiles", "rows"])
def test_an_older_cpu_meets_no_instruction_that_it_lacks(cpu, expected, kind):
    if kind == "tiles":
        layer, x = random_layer(4, 256, 256), random_input(3, 256)
        plan = random_plan(layer, 3)
    else:
        x = exact_input(layer := random_trellis_layer(4, 256, 256), 3)
        plan = without_ties(layer, x, with_prices(random_plan(layer, 3)))
    pool = LocalPool({0: layer}, 2, 1, round_tokens=4)
    pool.load(x, plan, plan.pool_work())
    table, sizes = layer.table(), [0, *map(len, layer.planes[:-1])]
    table.experts["planes"] += np.cumsum(sizes) - [plane.data_ptr() for plane in layer.planes]
    given = pool.channel.shape, pool.channel.memory, table, torch.cat(layer.planes).numpy(), 3
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-P", "-c", ONE_ROUND]
    environment = {k: v for k, v in os.environ.items() if k != "HYBRID_MOE_ISA"}
    # Under QEMU, numpy's BLAS may pick kernels that the emulated CPU lacks.
    environment["OPENBLAS_CORETYPE"] = cpu
    output = subprocess.check_output(command, input=pickle.dumps(given), env=environment)
    chosen, y = pickle.loads(output)
    assert chosen == expected
    assert relative_error(torch.from_numpy(y), reference(x, plan, layer)) < rounding_of(layer)
