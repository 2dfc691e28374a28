"""Running C++ for an instruction set that this CPU lacks."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCALAR_SOURCES = "cpu_ext/arch/scalar.cpp", "cpu_ext/engine/arch/scalar.cpp"
# The compiler, its flags, what runs the program, and what has to be installed.
EMULATORS = {
    "avx512": ("g++", [f"-I{ROOT}/tests/cpu/simde"], [], "/usr/include/simde/simde-common.h"),
    "neon": ("aarch64-linux-gnu-g++", ["-static"], ["qemu-aarch64", "-cpu", "max"], "qemu-aarch64"),
}


def run_emulated(isa, folder, program):
    """The output of `program`, which is named from the project's root, and can call KERNELS()."""
    compiler, flags, runner, needed = EMULATORS[isa]
    if not shutil.which(compiler) or not (shutil.which(needed) or Path(needed).exists()):
        pytest.skip("needs Debian's libsimde-dev, qemu-user and g++-aarch64-linux-gnu")
    options = ["-std=c++20", "-O1", "-Wno-psabi", *flags, "-Icpu_ext", "-o", folder / "program"]
    sources = program, f"cpu_ext/arch/{isa}.cpp", *SCALAR_SOURCES
    subprocess.run([compiler, *options, f"-DKERNELS={isa}_kernels", *sources], cwd=ROOT, check=True)
    result = subprocess.run([*runner, folder / "program"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
