"""Activations, clamps, biases and gates on the input, against the reference."""

import pytest

from support.kernels import DEVICES, both_forms, check, plan_for
from support.layers import ACTIVATION_SPECS, random_input, random_layer


@pytest.mark.parametrize("device", DEVICES)
@both_forms
@pytest.mark.parametrize("name", ACTIVATION_SPECS)
def test_each_familys_mathematics(device, grouped, name):
    layer = random_layer(3, 100, 200, (3, 2), activation_spec=ACTIVATION_SPECS[name])
    plan = plan_for(layer, 2, grouped, seed=1)
    assert plan.blocks.unique().tolist() == [1, 2]
    check(layer, random_input(2, 100) * 2, plan, grouped, device)
