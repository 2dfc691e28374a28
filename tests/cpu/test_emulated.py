import pytest

from support.emulation import EMULATORS, run_emulated


@pytest.mark.slow
@pytest.mark.parametrize("isa", EMULATORS)
def test_the_kernels_match_the_scalar_ones(isa, tmp_path):
    sources = "tests/cpu/against_scalar.cpp", f"cpu_ext/arch/{isa}.cpp", "cpu_ext/arch/scalar.cpp"
    products, activations = 13 * 21 * 2 + 14 * 9 * 2, 150
    output = run_emulated(isa, tmp_path, f"-DKERNELS={isa}_kernels", *sources)
    assert output.split() == [isa, str(products + activations)]
