"""Seeded random layers and plans, and the one error measure."""

import numpy as np
import torch

from vllm_hybrid_moe.layout import BASE_BITS, RESIDUAL_BITS, SWIGLU, Activation, Mathematics
from vllm_hybrid_moe.pack.expert import Biases, Expert
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.pack.quantise import quantise_layer
from vllm_hybrid_moe.routing.plan import Plan

# Two roundings to int8 (the input, and the neurons) cost about 0.7 % each, and gate and up
# both carry the first. Any fault in the layout or the plan costs 10 % or more.
ACTIVATION_ROUNDING = 0.02
# The limits are low, so that they bite on inputs of unit size.
MATHEMATICS = {
    "gpt-oss": Mathematics(limit=1.0, alpha=1.702, beta=1.0, biased=True),
    "clamped": Mathematics(limit=0.75),
    "gelu": Mathematics(Activation.GELU),
    "gelu-tanh": Mathematics(Activation.GELU_TANH),
    "ungated": Mathematics(Activation.RELU2, gated=False),
    "ungated-biased": Mathematics(Activation.RELU2, gated=False, biased=True),
    "gate-on-input": Mathematics(gate_on_input=True),
    "gate-on-input-biased": Mathematics(gate_on_input=True, biased=True),
}


def generator(seed):
    return torch.Generator().manual_seed(seed)


def random_experts(count, hidden, intermediate, seed=0, mathematics=SWIGLU):
    random = generator(seed)

    def matrix(rows, columns):
        return torch.randn(rows, columns, generator=random) * columns**-0.5

    def biases():
        return Biases(*(torch.randn(rows, generator=random) / 2 for rows, _ in sizes))

    gate_rows = intermediate * mathematics.gated
    sizes = (gate_rows, hidden), (intermediate, hidden), (hidden, intermediate)
    return [
        Expert(*(matrix(*size) for size in sizes), biases() if mathematics.biased else None)
        for _ in range(count)
    ]


def random_layer(experts=4, hidden=256, intermediate=256, bits=None, seed=0, mathematics=SWIGLU):
    """With no `bits`, every expert and projection draws its own."""
    shape = LayerShape.uniform(experts, hidden, intermediate, bits or (0, 0), mathematics)
    if bits is None:
        random = np.random.default_rng(seed)
        shape.bits[..., 0] = random.choice(BASE_BITS, (experts, 2))
        shape.bits[..., 1] = random.choice(RESIDUAL_BITS, (experts, 2))
    input_scale = torch.randn(hidden, generator=generator(seed))
    input_scale = input_scale.sign() * (0.7 + 0.3 * input_scale.abs())
    weights = random_experts(experts, hidden, intermediate, seed, mathematics)
    return quantise_layer(weights, shape, input_scale)


def random_input(tokens, hidden, seed=0):
    return torch.randn(tokens, hidden, generator=generator(seed + 1000))


def random_plan(layer, tokens, top_k=2, seed=0, widths=True):
    random, shape = generator(seed + 2000), layer.shape
    experts = torch.rand(tokens, shape.experts, generator=random).argsort(-1)[:, :top_k]
    gates = torch.rand(tokens, top_k, generator=random) + 0.1
    critical = torch.rand(tokens, top_k, generator=random) < 0.5
    narrowest = 1 if widths else shape.blocks
    blocks = torch.randint(narrowest, shape.blocks + 1, (tokens, top_k), generator=random)
    return Plan(experts.int(), gates / gates.sum(-1, keepdim=True), critical, blocks.int())


def relative_error(actual, expected):
    """Of the worst row, so that one wrong token cannot hide among many right ones."""
    actual, expected = actual.double().cpu(), expected.double().cpu()
    assert actual.shape == expected.shape
    misses = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    return misses.max().item()
