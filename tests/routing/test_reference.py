from types import SimpleNamespace

import torch

from support.layers import random_experts, random_input, random_plan, relative_error
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.pack.layer import LayerShape


def test_unquantised_it_is_xformers_swiglu():
    from xformers.ops import swiglu

    experts = random_experts(5, 96, 1408)
    layer = SimpleNamespace(
        shape=LayerShape.uniform(5, 96, 1408, (3, 2)), dequantise=lambda e, _: experts[e]
    )
    plan, x = random_plan(layer, 7, top_k=3), random_input(7, 96)
    expected = torch.zeros_like(x)
    for token, rank in torch.cartesian_prod(torch.arange(7), torch.arange(3)):
        gate, up, down = experts[plan.experts[token, rank]]
        width = slice(plan.blocks[token, rank] * 128)
        y = swiglu(x[token, None], gate[width], None, up[width], None, down[:, width], None)
        expected[token] += plan.gates[token, rank] * y[0]
    assert relative_error(reference(x, plan, layer), expected) < 1e-5
