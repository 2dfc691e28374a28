"""The CPU kernels against the reference, on every instruction set that this CPU runs."""

import ctypes

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis.strategies import booleans, integers, sampled_from

from support.layers import (
    ACTIVATION_ROUNDING,
    WEIGHT_FORMATS,
    quantise_layer,
    random_coded_layer,
    random_experts,
    random_input,
    random_layer,
    random_plan,
    relative_error,
)
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.expert import Expert
from vllm_hybrid_moe.formats.rotation import rotate
from vllm_hybrid_moe.layout import BASE_BITS, GATE_UP, GROUP, RESIDUAL_BITS, ActivationSpec, Work
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.native.library import instruction_set, instruction_sets
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.pack.layer import LayerShape, Plane
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.plan import Plan


@pytest.fixture(params=list(instruction_sets()))
def isa(request, monkeypatch):
    monkeypatch.setenv("HYBRID_MOE_ISA", request.param)


def run(layer, x, plan, threads=2, **options):
    with LocalPool({0: layer}, plan.experts.shape[1], threads, **options) as pool:
        return pool.run(0, x, plan)


def error_of(layer, x, plan, **options):
    return relative_error(run(layer, x, plan, **options), reference(x, plan, layer))


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(isa, seed):
    random = np.random.default_rng(seed)
    experts, hidden, intermediate = random.integers([2, 100, 60], [12, 700, 500]).tolist()
    tokens = [1, 2, 3, 7, 30, 200][seed % 6]
    layer = random_layer(experts, hidden, intermediate, seed=seed)
    plan = random_plan(layer, tokens, int(random.integers(1, experts + 1)), seed)
    assert error_of(layer, random_input(tokens, hidden, seed), plan) < ACTIVATION_ROUNDING


@pytest.mark.parametrize("base", BASE_BITS)
@pytest.mark.parametrize("residual", RESIDUAL_BITS)
def test_every_recipe_at_every_tile_height(isa, base, residual):
    layer = random_layer(1, bits=(base, residual))
    for tokens in range(1, 20):
        plan = random_plan(layer, tokens, 1, widths=False)
        for critical in (False, True):
            plan.critical[:] = critical
            assert error_of(layer, random_input(tokens, 256), plan) < ACTIVATION_ROUNDING


def test_width_of_1408_and_experts_with_no_token(isa):
    layer = random_layer(6, 256, 1408)
    plan = random_plan(layer, 5, 1, widths=False)
    plan.experts[:, 0] = torch.tensor([4, 1, 4, 4, 1])
    assert error_of(layer, random_input(5, 256), plan) < ACTIVATION_ROUNDING


@pytest.mark.parametrize("size", [1e-6, 3e3, 1e9])
def test_tiny_and_huge_activations(isa, size):
    layer, x = random_layer(), random_input(6, 256) * size
    x[0, 17] *= 1000
    assert error_of(layer, x, random_plan(layer, 6)) < ACTIVATION_ROUNDING


@pytest.mark.parametrize("bits", [(2, 0), (2, 2), (3, 2), (2, 3), (4, 0), (4, 2), (4, 3)])
@pytest.mark.parametrize("tokens", [1, 2, 9])
def test_largest_codes_and_activations_do_not_overflow(isa, bits, tokens):
    layer = random_layer(1, bits=bits)
    for plane in (Plane.BASE, Plane.RESIDUAL):
        gate_bytes = layer.shape.part_bytes[plane, 0, GATE_UP] // 2
        layer.planes[plane].view(2, layer.shape.block_bytes[plane, 0])[:, :gate_bytes] = 255
    plan, columns = random_plan(layer, tokens, 1), torch.arange(256).expand(tokens, -1)
    plan.critical[:] = True
    # All of a group, or only the columns that meet in one 16-bit sum.
    for chosen in (columns >= 0, columns % 4 < 2, (columns % 4 >= 2) & (columns % 128 >= 64)):
        # Small, because SiLU's tail would magnify the rounding.
        for size in (1e-3, -1e-3):
            x = rotate(chosen * size) / layer.input_scale
            assert error_of(layer, x, plan) < ACTIVATION_ROUNDING


def test_zero_weights_and_zero_input_give_exact_zeros(isa):
    experts = random_experts(2, 256, 128)
    experts[0] = Expert(*map(torch.zeros_like, experts[0]))
    layer = quantise_layer(experts, LayerShape.uniform(2, 256, 128, (3, 2)))
    plan, x = random_plan(layer, 3, 1), random_input(3, 256)
    plan.experts[:, 0] = torch.tensor([0, 1, 1])
    x[1] = 0
    y = run(layer, x, plan)
    assert not y[:2].any()
    assert y[2].all()


def test_a_nan_reaches_its_own_token_and_no_other(isa):
    layer, x = random_layer(), random_input(4, 256)
    x[2, 5] = torch.nan
    y = run(layer, x, random_plan(layer, 4))
    assert y.isnan().any(-1).tolist() == [False, False, True, False]


def test_padding_costs_nothing_and_gives_zeros(isa):
    layer = random_layer()
    plan, x = random_plan(layer, 4), random_input(4, 256)
    plan.blocks[1], plan.experts[1], x[1] = 0, -1, torch.nan
    y = run(layer, x, plan)
    assert not y[1].any()
    assert relative_error(y, reference(x, plan, layer)) < ACTIVATION_ROUNDING


def test_a_token_does_not_depend_on_its_batch_or_the_threads(isa):
    layer = random_layer(6, 384, 384)
    plan, x = random_plan(layer, 90, 3), random_input(90, 384)
    together = run(layer, x, plan, threads=3)
    assert torch.equal(run(layer, x, plan, threads=1, round_tokens=7), together)
    for token in (0, 41, 89):
        alone = Plan(*(field[token : token + 1] for field in plan))
        assert torch.equal(run(layer, x[token : token + 1], alone)[0], together[token])


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    isa=sampled_from(list(instruction_sets())),
    code=sampled_from(list(WEIGHT_FORMATS)),
    shards=integers(2, 5),
    blocks=integers(1, 6),
    tokens=integers(1, 12),
    biased=booleans(),
    seed=integers(0, 99),
)
def test_shards_add_up_to_the_whole(isa, code, shards, blocks, tokens, biased, seed):
    spec = ActivationSpec(biased=biased)
    layer = random_coded_layer(WEIGHT_FORMATS[code], 3, 256, blocks * GROUP, activation_spec=spec)
    plan, x = random_plan(layer, tokens, seed=seed), random_input(tokens, 256, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYBRID_MOE_ISA", isa)
        parts = [run(layer, x, plan, shard=Shard(number, shards)) for number in range(shards)]
        assert relative_error(sum(parts), run(layer, x, plan)) < 1e-5
    for number, part in enumerate(parts):
        has_blocks = Shard(number, shards).blocks_below(plan.experts, plan.blocks) > 0
        assert torch.equal(part.any(1), has_blocks.any(1))


@pytest.mark.parametrize("tokens", [1, 40])
def test_finishing_a_devices_partial_gate_up(isa, tokens):
    layer = random_layer(4, 300, 384)
    plan, x = random_plan(layer, tokens), random_input(tokens, 300)
    bases = [layer.dequantise(expert, precise=False) for expert in range(4)]
    gate_up = torch.stack([torch.stack([base.gate, base.up]) for base in bases])
    partial = torch.einsum("tkpnh,th->tkpn", gate_up[plan.experts], x)
    with LocalPool({0: layer}, 2, 2) as pool:
        pool.load(x, plan, torch.where(plan.critical, Work.FINISH.value, Work.BASE.value))
        pool.channel.partial[:tokens] = partial.unflatten(-1, (-1, GROUP)).transpose(2, 3).numpy()
        pool.channel.post(0, tokens)
        y = torch.from_numpy(pool.channel.collect(tokens)[:, :300])
        assert relative_error(y, reference(x, plan, layer)) < ACTIVATION_ROUNDING


def heap_bytes():
    """In use by malloc, in every thread: mallinfo2's `hblkhd` and `uordblks`."""

    class Totals(ctypes.Structure):
        _fields_ = [("values", ctypes.c_size_t * 10)]

    read = ctypes.CDLL(None).mallinfo2
    read.restype = Totals
    totals = read().values
    return totals[4] + totals[7]


def test_scratch_does_not_grow_with_the_batch():
    layer = random_layer(4, 128, 128)
    plan, x = random_plan(layer, 5000), random_input(5000, 128)
    before = heap_bytes()
    with LocalPool({0: layer}, 2, 2, round_tokens=64) as pool:
        pool.run(0, x[:64], random_plan(layer, 64))
        short = heap_bytes()
        y = pool.run(0, x, plan)
        # Less than one index for each pair.
        assert heap_bytes() - short - y.nbytes < plan.experts.nbytes
        assert 0 < short - before < x.nbytes
    assert relative_error(y.flatten(), reference(x, plan, layer).flatten()) < ACTIVATION_ROUNDING


@pytest.mark.parametrize(("field", "value"), [("experts", 4), ("experts", -1), ("blocks", 3)])
def test_a_plan_that_does_not_fit_is_refused(field, value):
    layer = random_layer()
    plan = random_plan(layer, 2)
    getattr(plan, field)[1, 0] = value
    with pytest.raises(HybridMoEError, match="does not have"):
        run(layer, random_input(2, 256), plan)


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("HYBRID_MOE_ISA", "sve9")
    with pytest.raises(HybridMoEError, match=r"runs only .*scalar"):
        instruction_set()
