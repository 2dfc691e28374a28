"""The formats with a row for each neuron on the device: whole planes, and selection."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support.kernels import (
    DEVICES,
    ROUNDING,
    begin,
    both_forms,
    bytes_touched,
    check,
    listing_loads,
    routes_of,
    run,
    stores,
)
from support.layers import (
    ACTIVATION_SPECS,
    ROW_FORMATS,
    random_coded_layer,
    random_input,
    random_plan,
    random_trellis_layer,
    relative_error,
    with_prices,
    without_ties,
)
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import GROUP, SWIGLU, Work
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.moe.selection import run_selectively
from vllm_hybrid_moe.routing.plan import Plan
from vllm_hybrid_moe.triton_kernels import steps
from vllm_hybrid_moe.triton_kernels.expert_pass import ExpertPass
from vllm_hybrid_moe.triton_kernels.launch import INTERPRETED
from vllm_hybrid_moe.triton_kernels.settings import GENERATIONS, INTERPRETER, Tiling

on_devices = pytest.mark.parametrize("device", DEVICES)
SPECS = {"swiglu": SWIGLU, **ACTIVATION_SPECS}
# The trellis meets those that its own code could get wrong, and the formats share the rest.
CASES = [
    ("trellis", "gpt-oss"),
    ("trellis", "ungated-biased"),
    ("trellis", "gate-on-input-biased"),
    ("mxfp4-rows", "gpt-oss"),
    ("nvfp4-rows", "gate-on-input-biased"),
    ("int4-32-bf16-rows", "gelu"),
    ("int4-64-fp32-zeros-rows", "ungated"),
    ("int4-128-fp16-zeros-rows", "gelu-tanh"),
]


def layer_of(name, activation, *sizes):
    return random_coded_layer(ROW_FORMATS[name], *sizes, activation_spec=SPECS[activation])


def lone_pairs(critical, blocks, experts=None):
    """A token for each."""
    experts = torch.tensor(experts or [0] * len(blocks)).int()[:, None]
    gates = torch.linspace(0.7, 0.4, len(blocks))[:, None]
    critical, blocks = torch.tensor(critical)[:, None], torch.tensor(blocks).int()[:, None]
    return Plan.unpriced(experts, gates, critical, blocks)


@on_devices
@both_forms
@pytest.mark.parametrize(("name", "activation"), CASES)
def test_base_and_full_pairs_of_one_token_at_padded_sizes(device, grouped, name, activation):
    layer = layer_of(name, activation, 2, 100, 200)
    plan = Plan(*(field.T for field in lone_pairs([False, True], [1, 2], [0, 1])))
    check(layer, random_input(1, 100), plan, grouped, device)


@on_devices
@pytest.mark.parametrize("covered", [(0, 0), (48, 0), (112, 16)])
def test_rows_that_lack_a_plane(device, covered):
    layer = random_trellis_layer(2, 128, 256, covered)
    layer.row_tables.base_gain.fill_(1.3)
    check(layer, random_input(2, 128), lone_pairs([True, True], [2, 1], [1, 1]), True, device)


@on_devices
@both_forms
def test_a_row_of_more_groups_than_one_program_rotates(device, grouped):
    layer = random_trellis_layer(1, 2100, 64, activation_spec=SPECS["gpt-oss"])
    check(layer, random_input(1, 2100), lone_pairs([False], [1]), grouped, device)


@on_devices
def test_more_neurons_than_go_side_by_side(device):
    layer = random_trellis_layer(1, 128, 3 * GROUP)
    settings = replace(INTERPRETER, decode_down_rows=Tiling(rows=128, warps=1, slices=8))
    check(layer, random_input(1, 128), lone_pairs([False], [3]), False, device, settings)


@on_devices
@both_forms
@pytest.mark.parametrize("generation", [89, 90])
def test_the_tilings_that_gpus_use(device, grouped, generation):
    if device == "cuda" and generation // 10 != torch.cuda.get_device_capability()[0]:
        pytest.skip("made for another generation")
    layer, plan = random_trellis_layer(1, 200, 128, (80, 32)), lone_pairs([True], [1])
    check(layer, random_input(1, 200), plan, grouped, device, GENERATIONS[generation])


@on_devices
@both_forms
def test_huge_tiny_and_zero_activations_in_one_batch(device, grouped):
    x = random_input(4, 128) * torch.tensor([1e6, 1e-6, 0, 1])[:, None]
    x[3, 7] = 50_000
    check(random_trellis_layer(1, 128, 128), x, lone_pairs([False] * 4, [1] * 4), grouped, device)


@on_devices
@both_forms
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_reaches_its_own_token_alone(device, grouped):
    layer, x = random_trellis_layer(1, 128, 128), random_input(2, 128)
    x[0, 5] = torch.nan
    y = run(layer, x, lone_pairs([True, False], [1, 1]), grouped, device)
    assert y[0].isnan().all() and y[1].isfinite().all()


@on_devices
@both_forms
def test_the_pools_y_is_added_as_it_is(device, grouped):
    layer = random_trellis_layer(1, 200, 128, activation_spec=SPECS["gpt-oss"])
    x, plan = random_input(2, 200), lone_pairs([False, True], [1, 1])
    pool_x, y = torch.full((2, 256), 7.0, device=device), torch.empty(2, 200, device=device)
    step = begin(layer, x.to(device), routes_of(plan, Work.FINISH, device), grouped, pool_x=pool_x)
    step.run_base(*stores(layer, device))
    step.finish((pool_y := random_input(2, 256, seed=1))[None].to(device), y)
    assert torch.equal(pool_x.cpu(), torch.nn.functional.pad(x, (0, 56)))
    expected = reference(x, plan._replace(blocks=plan.blocks * ~plan.critical), layer)
    assert relative_error(y, expected + pool_y[:, :200]) < ROUNDING[grouped]


@on_devices
@pytest.mark.parametrize(
    ("name", "activation", "energy"), [*((*case, 0) for case in CASES), ("trellis", "swiglu", 0.02)]
)
def test_priced_pairs_give_the_references_answer(device, name, activation, energy):
    layer, x = layer_of(name, activation, 2, 200, 200), random_input(1, 200)
    layer.row_tables.energy.fill_(energy)
    unpriced = Plan(*(field.T for field in lone_pairs([True, True], [2, 1], [0, 1])))
    plan = without_ties(layer, x, unpriced._replace(prices=torch.tensor([[0.05, 0.002]])))
    y = run(layer, x, plan, False, device)
    assert relative_error(y, reference(x, plan, layer)) < ROUNDING[False]
    assert relative_error(y, reference(x, unpriced, layer)) > 100 * ROUNDING[False]


@on_devices
def test_a_priced_token_does_not_feel_its_batch(device):
    layer, x = random_trellis_layer(1, 128, 128), random_input(2, 128)
    x[0] *= 1e3
    plan = lone_pairs([True, True], [1, 1])._replace(prices=torch.tensor([[0.002], [0.05]]))
    alone = run(layer, x[1:], Plan(*(field[1:] for field in plan)), False, device)
    assert torch.equal(run(layer, x, plan, False, device)[1:], alone)


@on_devices
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_among_many_tokens_those_with_a_price_still_select(device, monkeypatch):
    monkeypatch.setattr(steps, "DECODE_TOKENS", 16)
    layer, x = random_trellis_layer(1, 128, 128), random_input(34, 128)
    # In two of the decode form's turns. The other tokens have no work.
    blocks = [n in (0, 17, 18, 33) for n in range(34)]
    unpriced, prices = lone_pairs([True] * 34, blocks), torch.zeros(34, 1)
    prices[[17, 33]] = 0.05
    plan = without_ties(layer, x, unpriced._replace(prices=prices))
    step = begin(layer, x.to(device), routes_of(plan, Work.FULL, device), True)
    step, y = replace(step, priced=range(17, 34)), torch.empty_like(step.x)
    step.run_full(*stores(layer, device))
    step.finish(None, y)
    assert relative_error(y, reference(x, plan, layer)) < ROUNDING[True]
    assert relative_error(y, reference(x, unpriced, layer)) > 20 * ROUNDING[True]
    assert step.scratch.totals[0] == 4 * layer.shape.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROW_FORMATS)
def test_a_batch_of_priced_pairs(name):
    layer, x = layer_of(name, "swiglu", 3, 384, 256), random_input(4, 384)
    check(layer, x, without_ties(layer, x, with_prices(random_plan(layer, 4))), False, "cuda")


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter's loads can be listed")
@pytest.mark.parametrize("name", ["trellis", "mxfp4-rows"])
def test_a_priced_pair_reads_the_chosen_rows_and_no_others(name):
    layer, x = layer_of(name, "swiglu", 1, 128, 256), random_input(1, 128)
    plan = lone_pairs([True], [1])._replace(prices=torch.tensor([[0.05]]))
    bases, residuals = stores(layer, "cpu")
    step = begin(layer, x, routes_of(plan, Work.FULL, "cpu"), False)
    with listing_loads() as loads:
        step.run_full(bases, residuals)

    widths = plan.blocks[0] * GROUP
    depths = run_selectively(layer, 0, x, plan.gates[0], widths, plan.prices[0]).depths[
        0, :, :GROUP
    ]
    covered = layer.shape.bits[0, [0, 0, 1]]
    later = [
        d[:n] > p for d, own in zip(depths, covered, strict=True) for p, n in enumerate(own, 1)
    ]
    # The second block's base of down is not read.
    read = depths[:2] > 0, [depths[2] > 0, np.zeros(GROUP, bool), *later]
    starts = bases.offsets[0] + step.layer.constants.scales_in_slot, residuals.offsets[0]
    for store, start, rows in zip((bases, residuals), starts, read, strict=True):
        expected = np.hstack(list(rows)).repeat(GROUP // 4)
        touched = bytes_touched(store.arena, loads)[start:]
        assert np.array_equal(np.flatnonzero(touched), np.flatnonzero(expected))
    assert 0 < (depths[2] > 0).float().mean() < 1 and 0 < np.hstack(later).mean() < 1
    unread = (3 * GROUP + covered.sum() - depths.sum()) * GROUP // 4
    assert step.scratch.totals[1] == unread


@on_devices
def test_selection_without_its_scratch_is_refused(device):
    layer, x = random_trellis_layer(1, 128, 128), random_input(1, 128).to(device)
    step = begin(layer, x, routes_of(lone_pairs([True], [1]), Work.FULL, device), False)
    step = ExpertPass(1, 1, 1, 128, 1, x.dtype, device).begin(x, step.layer, step.routes)
    with pytest.raises(HybridMoEError, match="selects=True"):
        step.run_full(*stores(layer, device))
