from itertools import product

import numpy as np
import pytest
import torch

from support.layers import ACTIVATION_SPECS, random_experts
from vllm_hybrid_moe.calibrate import rounding
from vllm_hybrid_moe.calibrate.allocation import ERRORS, MeanRecipe, allocate
from vllm_hybrid_moe.calibrate.rounding import BAND, factor, round_matrix
from vllm_hybrid_moe.calibrate.source import neurons
from vllm_hybrid_moe.calibrate.statistics import Routed, arrange, second_moment
from vllm_hybrid_moe.formats.nested import scale_values
from vllm_hybrid_moe.native.rounding import round_groups
from vllm_hybrid_moe.pack.layer import Expert


def skewed_moment(size):
    return second_moment(
        torch.randn(4 * size, size)
        @ (torch.randn(size, size) / torch.arange(1, size + 1)[:, None] ** 0.7)
    )


def error(base, residual):
    return rounding.BASE_WEIGHT * ERRORS[base][0] + ERRORS[base][residual]


def readings(codes, scales, bits):
    cell, middle = 2 ** bits[1], (2 ** sum(bits) - 1) / 2
    steps = scale_values(scales).repeat_interleave(128, 1)
    return (codes // cell * cell + (cell - 1) / 2 - middle) * steps, (codes - middle) * steps


@pytest.mark.parametrize("bits", [(2, 0), (2, 2), (2, 3), (3, 2), (4, 3)])
def test_feedback_lowers_the_error_of_both_readings(bits):
    torch.manual_seed(0)
    matrix, inputs, outputs = torch.randn(384, 256), skewed_moment(256), skewed_moment(384)

    def costs(codes):
        errors = (matrix - values for values in readings(*codes[:2], bits))
        return np.array([torch.trace(outputs @ e @ inputs @ e.T) for e in errors])

    plain = costs(round_groups(matrix, *bits))
    one_sided = costs(round_matrix(matrix, factor(inputs), None, bits))
    two_sided = costs(round_matrix(matrix, factor(inputs), factor(outputs, BAND), bits))
    assert (one_sided < 0.6 * plain).all()
    assert (two_sided < 0.9 * one_sided).all()


def test_the_native_loop_picks_the_best_of_all_codes():
    torch.manual_seed(1)
    bits, matrix, inputs = (2, 2), torch.randn(32, 256), factor(skewed_moment(256))
    codes, scales, *_ = round_matrix(matrix, inputs, None, bits)
    errors = matrix - torch.stack(readings(codes, scales, bits))
    aims = matrix + errors @ inputs.weights.tril(-1).mT
    costs = inputs.costs * torch.tensor([[rounding.BASE_WEIGHT], [1]])

    def loss(candidate):
        return ((aims - torch.stack(readings(candidate, scales, bits))) ** 2 * costs[:, None]).sum(
            0
        )

    least = torch.stack([loss(torch.full_like(codes, code)) for code in range(16)]).amin(0)
    assert torch.allclose(loss(codes), least, atol=1e-5)


def test_zero_weights_and_an_empty_moment_stay_zero():
    codes = round_matrix(torch.zeros(32, 128), factor(torch.zeros(128, 128)), None, (2, 2))
    assert max(values.abs().max() for values in readings(*codes[:2], (2, 2))) < 1e-6


@pytest.mark.parametrize("tokens", [0, 1, 300])
def test_arranging_keeps_the_function_however_few_tokens_came(tokens):
    torch.manual_seed(2)
    sizes = torch.logspace(-1, 1, 200)[torch.randperm(200)]
    expert = Expert(torch.randn(200, 64), torch.randn(200, 64), torch.randn(64, 200) * sizes)
    routed = Routed(torch.randn(tokens, 64), torch.rand(tokens), torch.empty(0, 64))
    arranged, x = arrange(expert, routed, torch.randn(64, 64)).expert, torch.randn(500, 64)

    exact = neurons(expert, x) @ expert.down.T
    assert (neurons(arranged, x) @ arranged.down.T - exact).norm() < 1e-5 * exact.norm()
    first_half = neurons(arranged, x)[:, :100] @ arranged.down[:, :100].T
    assert (first_half - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("activation_spec", ACTIVATION_SPECS.values(), ids=ACTIVATION_SPECS)
def test_arranging_keeps_any_mathematics(activation_spec):
    torch.manual_seed(2)
    (expert,) = random_experts(1, 64, 200, activation_spec=activation_spec)
    x, gates = torch.randn(50, 64), torch.rand(50)
    arranged = arrange(expert, Routed(x, gates, x[:0]), x, activation_spec).expert
    assert not torch.equal(arranged.up, expert.up)
    exact = expert.run(x, gates, activation_spec)
    assert (arranged.run(x, gates, activation_spec) - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.parametrize("recipe", ["2+0", "2+2", "2.3+2.2", "3+2", "4+3"])
def test_bits_keep_to_the_budget_and_go_where_they_are_needed(recipe):
    recipe = MeanRecipe.parse(recipe)
    sensitivity = np.exp(np.random.default_rng(0).normal(size=(6, 40, 2)))
    bits = allocate(sensitivity, recipe)
    base, residual = (bits.transpose(3, 0, 1, 2) @ np.array([2, 1]) / 3).mean((1, 2))
    assert base <= recipe.base + 1e-6
    assert sum(recipe) - 0.05 <= base + residual <= sum(recipe) + 1e-6
    for projection in range(2):
        order = sensitivity[..., projection].argsort(None)
        errors = [error(*matrix) for matrix in bits[:, :, projection].reshape(-1, 2)[order]]
        assert errors == sorted(errors, reverse=True)


def test_no_other_allocation_of_as_many_bits_is_better():
    sensitivity = np.array([[9.0, 2.0], [0.3, 1.0]])

    def harm_and_sizes(bits):
        errors = [error(*matrix) for matrix in bits]
        base, residual = np.array([2, 1, 2, 1]) @ np.array(bits)
        return sensitivity.ravel() @ errors, base, base + residual

    harm, base, total = harm_and_sizes(allocate(sensitivity, MeanRecipe(2.5, 2)).reshape(4, 2))
    others = map(harm_and_sizes, product(product((2, 3, 4), range(4)), repeat=4))
    assert harm <= min(h for h, b, t in others if b <= base and t <= total) + 1e-12
