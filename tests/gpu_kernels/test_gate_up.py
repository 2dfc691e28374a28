"""The base gate/up that the pool finishes."""

import pytest
import torch

from support.kernels import DEVICES, ROUNDING, base_store, begin, both_forms, routes_of
from support.layers import (
    ACTIVATION_SPECS,
    WEIGHT_FORMATS,
    random_coded_layer,
    random_input,
    random_plan,
    relative_error,
)
from vllm_hybrid_moe.layout import GROUP, SWIGLU, Work

UNTOUCHED = 12345.0


@pytest.mark.parametrize("device", DEVICES)
@both_forms
@pytest.mark.parametrize(
    ("code", "hidden", "intermediate", "seed", "activation_spec"),
    [
        ("nested", 128, 128, 0, ACTIVATION_SPECS["gate-on-input-biased"]),
        ("nested", 128, 256, 0, ACTIVATION_SPECS["ungated-biased"]),
        ("nested", 1200, 200, 1, SWIGLU),
        ("trellis", 1200, 200, 1, ACTIVATION_SPECS["gate-on-input-biased"]),
        ("mxfp4-rows", 300, 128, 0, ACTIVATION_SPECS["ungated-biased"]),
    ],
)
def test_partials_are_the_bare_base_products(
    device, grouped, code, hidden, intermediate, seed, activation_spec
):
    tokens = 5
    layer = random_coded_layer(WEIGHT_FORMATS[code], 6, hidden, intermediate, seed, activation_spec)
    x, plan = random_input(tokens, hidden, seed), random_plan(layer, tokens, 3, seed)
    x[0] *= 3000
    step = begin(layer, x.to(device), routes_of(plan, Work.FINISH, device), grouped)
    partial = torch.full((tokens, 3, layer.shape.blocks + 1, 2, GROUP), UNTOUCHED, device=device)
    step.write_partials(base_store(layer, device), partial)

    expected = torch.full(partial.shape, UNTOUCHED)
    assert plan.critical.any()
    for token, rank in plan.critical.nonzero().tolist():
        gate, up, _ = layer.dequantise(plan.experts[token, rank].item(), precise=False)
        width = plan.blocks[token, rank]
        for half, matrix in enumerate((gate, up) if activation_spec.gated else (up,)):
            products = torch.nn.functional.pad(matrix @ x[token], (0, -len(up) % GROUP))
            expected[token, rank, :width, half] = products.view(-1, GROUP)[:width]
    assert torch.equal(partial.cpu() == UNTOUCHED, expected == UNTOUCHED)
    assert relative_error(partial, expected) < ROUNDING[grouped]
