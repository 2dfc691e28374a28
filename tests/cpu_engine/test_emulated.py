import pytest

from support.emulation import EMULATORS, run_emulated


@pytest.mark.slow
@pytest.mark.parametrize("isa", EMULATORS)
def test_the_kernels_match_the_scalar_ones(isa, tmp_path):
    kernels = f"cpu_ext/engine/arch/{isa}.cpp", "cpu_ext/engine/arch/scalar.cpp"
    output = run_emulated(
        isa, tmp_path, f"-DKERNELS=k{isa.title()}", "tests/cpu_engine/against_scalar.cpp", *kernels
    )
    assert int(output) == 19 * 6
