import pytest

from support.emulation import EMULATORS, run_emulated


@pytest.mark.slow
@pytest.mark.parametrize("isa", EMULATORS)
def test_the_kernels_match_the_scalar_ones(isa, tmp_path):
    output = run_emulated(isa, tmp_path, "tests/cpu_engine/against_scalar.cpp")
    assert int(output) == 19 * 6
