"""The CPU's kernels for a row for each neuron, against the reference, on every instruction set."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support.layers import (
    ACTIVATION_SPECS,
    ROW_FORMATS,
    exact_input,
    random_coded_layer,
    random_input,
    random_layer,
    random_plan,
    random_trellis_layer,
    relative_error,
    rounding_of,
    with_prices,
    without_ties,
)
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.rotation import rotate_row
from vllm_hybrid_moe.formats.rows import stored_depths
from vllm_hybrid_moe.layout import DOWN, GATE_UP, GROUP, SWIGLU, Work
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.moe.selection import run_selectively
from vllm_hybrid_moe.native.library import instruction_sets
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.pack.layer import Plane
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.plan import Plan

SPECS = {"swiglu": SWIGLU, **ACTIVATION_SPECS}
every_format = pytest.mark.parametrize("code", ROW_FORMATS.values(), ids=ROW_FORMATS)


@pytest.fixture(params=list(instruction_sets()))
def isa(request, monkeypatch):
    monkeypatch.setenv("HYBRID_MOE_ISA", request.param)


def run(layer, x, plan, threads=2, **options):
    with LocalPool({0: layer}, plan.experts.shape[1], threads, **options) as pool:
        return pool.run(0, x, plan), pool.channel.unread_bytes()


def checked(layer, x, plan):
    """What each instruction set leaves unread, once its answer has been held to the reference."""
    expected, unreads = reference(x, plan, layer), []
    for name in instruction_sets():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HYBRID_MOE_ISA", name)
            y, unread = run(layer, x, plan)
        assert relative_error(y, expected) < rounding_of(layer), name
        unreads.append(unread)
    return np.array(unreads)


def unread_by_the_reference(layer, x, plan):
    shape, rows = layer.shape, 0
    projections = [GATE_UP] * shape.activation_spec.input_matrices + [DOWN]
    for expert in range(shape.experts):
        pairs = (plan.experts == expert) & (plan.prices > 0)
        widths = plan.blocks[pairs] * GROUP
        given = x[pairs.nonzero()[:, 0]], plan.gates[pairs], widths, plan.prices[pairs]
        stored = sum(int(stored_depths(shape.bits[expert, n].tolist()).sum()) for n in projections)
        rows += (
            stored * plan.blocks[pairs].sum() - run_selectively(layer, expert, *given).depths.sum()
        )
    return int(rows) * shape.padded_hidden // 4


@every_format
@pytest.mark.parametrize("name", SPECS)
def test_priced_pairs_read_the_references_rows_and_give_its_answer(code, name):
    layer = random_coded_layer(code, 3, 384, 256, activation_spec=SPECS[name])
    x = exact_input(layer, 14)
    plan = without_ties(layer, x, with_prices(random_plan(layer, 14)))
    unread = unread_by_the_reference(layer, x, plan)
    assert checked(layer, x, plan) == pytest.approx(unread, rel=1e-3)
    priced, unpriced = (run(layer, x, each)[0] for each in (plan, Plan.unpriced(*plan[:4])))
    assert relative_error(priced, unpriced) > 4 * rounding_of(layer)
    assert torch.equal(run(layer, x, plan, round_tokens=1)[0], priced)


@every_format
def test_a_calibrated_layer_prices_by_its_own_energy(code):
    plain = random_coded_layer(code, 2, 256, 256)
    layer = replace(plain, row_tables=plain.row_tables._replace(energy=torch.tensor([0.02])))
    x, plan = exact_input(layer, 6), with_prices(random_plan(layer, 6))
    plan = without_ties(layer, x, plan)
    assert checked(layer, x, plan).min() > 1.2 * run(plain, x, plan)[1]


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes(seed):
    random, codes = np.random.default_rng(seed), list(ROW_FORMATS.values())
    experts, hidden, intermediate = random.integers([2, 100, 60], [6, 1500, 400]).tolist()
    layer = random_coded_layer(
        codes[seed % len(codes) * (seed > 4)], experts, hidden, intermediate, seed
    )
    tokens = [1, 2, 7, 30, 200][seed % 5]
    x, plan = random_input(tokens, hidden, seed), random_plan(layer, tokens, 2, seed)
    checked(layer, x, plan)


@every_format
def test_a_token_does_not_depend_on_its_batch_or_the_threads(isa, code):
    layer, x = random_coded_layer(code, 2, 1152, 200), random_input(100, 1152)
    plan = with_prices(random_plan(layer, 100))
    together, unread = run(layer, x, plan, threads=3)
    for tokens, threads in ((1, 2), (2, 1), (5, 3), (16, 2)):
        apart = run(layer, x, plan, threads, round_tokens=tokens)
        assert torch.equal(apart[0], together)
        assert apart[1] == unread


@every_format
def test_shards_choose_the_same_rows(code):
    layer = random_coded_layer(code, 3, 256, 640, activation_spec=SPECS["gpt-oss"])
    x, plan = random_input(9, 256), with_prices(random_plan(layer, 9))
    whole, unread = run(layer, x, plan)
    parts, unreads = zip(*(run(layer, x, plan, shard=Shard(n, 3)) for n in range(3)), strict=True)
    assert relative_error(sum(parts), whole) < 1e-5
    assert sum(unreads) == unread


@every_format
@pytest.mark.parametrize("tokens", [1, 12])
def test_finishing_reads_no_base_row_of_gate_or_up_that_it_need_not(code, tokens):
    layer = random_coded_layer(code, 2, 256, 256)
    x, plan = exact_input(layer, tokens), with_prices(random_plan(layer, tokens))
    plan.critical[:] = True
    plan = without_ties(layer, x, plan)
    expected = reference(x, plan, layer)
    bases = [layer.dequantise(expert, precise=False) for expert in range(2)]
    gate_up = torch.stack([torch.stack([base.gate, base.up]) for base in bases])
    partial = torch.einsum("tkpnh,th->tkpn", gate_up[plan.experts], x)
    if not code.keeps_codes:
        layer.planes[Plane.BASE].view(4, -1)[
            :, : layer.shape.part_bytes[Plane.BASE, 0, GATE_UP]
        ] = 0
    with LocalPool({0: layer}, 2, 2) as pool:
        pool.load(x, plan, torch.full_like(plan.blocks, Work.FINISH.value))
        pool.channel.partial[:tokens] = partial.unflatten(-1, (-1, GROUP)).transpose(2, 3).numpy()
        pool.channel.post(0, tokens)
        y = torch.from_numpy(pool.channel.collect(tokens))
        assert relative_error(y, expected) < rounding_of(layer)


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("price", [0, 1e-9])
def test_largest_levels_and_activations_do_not_overflow(tokens, price):
    layer = random_trellis_layer(1, 1024, 128, covered=(GROUP, GROUP))
    # Digits that give every other weight the largest level of each plane, and all neurons one sign.
    layer.planes[Plane.BASE][:] = 0x11
    layer.planes[Plane.RESIDUAL].view(3, 2, -1)[:] = torch.tensor([[0xDD], [0x55]])
    plan = random_plan(layer, tokens, 1)
    plan.critical[:], plan.prices[:] = True, price
    for pattern in ([1, 0], [0, 1], [-1, 0], [1, -1]):
        x = rotate_row(torch.tensor(pattern * 512).expand(tokens, -1) * 1e-3) / layer.input_scale
        checked(layer, x, plan)


@every_format
def test_a_nan_reaches_its_own_token_and_zeros_stay_zero(isa, code):
    layer, x = random_coded_layer(code, 2, 128, 128), random_input(12, 128)
    plan = random_plan(layer, 12)
    plan.critical[:], plan.prices[:] = True, 0.01
    x[1, 5], x[2] = torch.nan, 0
    for round_tokens in (1, 12):
        y = run(layer, x, plan, round_tokens=round_tokens)[0]
        assert y.isnan().any(-1).nonzero().flatten().tolist() == [1]
        assert not y[2].any()


@pytest.mark.parametrize("size", [1e-6, 3e3])
def test_tiny_and_huge_activations_with_an_outlier(size):
    layer, x = random_trellis_layer(2, 1024), random_input(6, 1024) * size
    x[0, 17] *= 1000
    plan = random_plan(layer, 6)
    checked(layer, x, plan)


def test_a_price_is_refused_where_no_row_stands_alone():
    layer = random_layer()
    with pytest.raises(HybridMoEError, match="does not have"):
        run(layer, random_input(4, 256), with_prices(random_plan(layer, 4)))


def test_a_layer_of_another_format_leaves_nothing_behind(isa):
    """Three groups, so that the trellis's padding lies where 4-bit rows keep their codes."""
    layers = {0: random_coded_layer(ROW_FORMATS["mxfp4-rows"], 2, 384, 128)}
    layers[1] = random_trellis_layer(2, 384, 128)
    x, plan = random_input(1, 384), random_plan(layers[1], 1)
    with LocalPool(layers, plan.experts.shape[1], 1) as pool:
        first, _, again = (pool.run(index, x, plan) for index in (1, 0, 1))
    assert torch.equal(first, again)
