import pytest

from support.emulation import EMULATORS, run_emulated


@pytest.mark.slow
@pytest.mark.parametrize("isa", EMULATORS)
def test_the_kernels_match_the_scalar_ones(isa, tmp_path):
    products, activations = 13 * 21 * 2 + 14 * 9 * 2 + 5 * 3 * (9 * 2 + 6), 150
    output = run_emulated(isa, tmp_path, "tests/cpu/against_scalar.cpp")
    assert output.split() == [isa, str(products + activations)]
