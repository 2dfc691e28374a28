"""The device's whole pass against the reference, in both forms."""

import random
from itertools import product

import numpy as np
import pytest
import torch

from support.kernels import (
    DEVICES,
    ROUNDING,
    base_store,
    begin,
    both_forms,
    check,
    plan_for,
    routes_of,
    run,
    stores,
)
from support.layers import (
    quantise_layer,
    random_experts,
    random_input,
    random_layer,
    random_plan,
    random_trellis_layer,
    relative_error,
)
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import TRELLIS
from vllm_hybrid_moe.layout import BASE_BITS, GROUP, LARGEST_SCALE_BYTE, RESIDUAL_BITS, Work
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.pack.layer import Expert, LayerShape, Plane
from vllm_hybrid_moe.routing.plan import Plan
from vllm_hybrid_moe.triton_kernels.launch import recording
from vllm_hybrid_moe.triton_kernels.settings import GENERATIONS

pytestmark = pytest.mark.parametrize("device", DEVICES)


@both_forms
@pytest.mark.parametrize("seed", range(3))
def test_random_shapes(device, grouped, seed):
    draw = random.Random(seed).randint
    layer = random_layer(draw(3, 5), draw(40, 400), draw(40, 300), seed=seed)
    tokens = draw(1, 4)
    plan = plan_for(layer, tokens, grouped, draw(1, 3), seed)
    check(layer, random_input(tokens, layer.shape.hidden, seed), plan, grouped, device)


@both_forms
@pytest.mark.parametrize(("hidden", "intermediate"), [(128, 1408), (2880, 64)])
def test_awkward_sizes(device, grouped, hidden, intermediate):
    layer = random_layer(2, hidden, intermediate, (3, 2))
    plan = plan_for(layer, 1, grouped)
    plan.blocks[0, 0] = layer.shape.blocks
    check(layer, random_input(1, hidden), plan, grouped, device)


def test_every_mix_of_bits(device):
    recipes = list(product(BASE_BITS, RESIDUAL_BITS))
    shape = LayerShape(128, 128, np.array(list(zip(recipes, recipes[::-1], strict=True)), np.uint8))
    layer, count = quantise_layer(random_experts(len(recipes), 128, 128), shape), len(recipes)
    ones = torch.ones(count, 1)
    plan = Plan.unpriced(torch.arange(count).int()[:, None], ones, ones.bool(), ones.int())
    check(layer, random_input(count, 128), plan, True, device)
    check(layer, random_input(count, 128), plan._replace(critical=~plan.critical), False, device)


@both_forms
@pytest.mark.parametrize("generation", [80, 89, 90])
def test_the_tilings_that_gpus_use(device, grouped, generation):
    if device == "cuda" and generation // 10 != torch.cuda.get_device_capability()[0]:
        pytest.skip("made for another generation")
    layer = random_layer(2, 200, 128 + 128 * grouped, (3, 2))
    tokens, top_k = (3, 2) if grouped else (1, 1)
    x, plan = random_input(tokens, 200), plan_for(layer, tokens, grouped, top_k)
    check(layer, x, plan, grouped, device, GENERATIONS[generation])


def test_an_expert_with_many_tiles_beside_experts_with_no_token(device):
    layer, tokens = random_layer(5, 128, 128, (2, 1)), 70
    experts = torch.where(torch.arange(tokens) % 10 == 3, 1, 3).int()[:, None]
    plan = plan_for(layer, tokens, False, top_k=1)._replace(experts=experts)
    plan.critical[::9] = True
    check(layer, random_input(tokens, 128), plan, True, device)


@both_forms
def test_huge_tiny_and_zero_activations_in_one_batch(device, grouped):
    layer = random_layer(2, 256, 128, (3, 2))
    x = random_input(5, 256) * torch.tensor([3000, 1e6, 1e-6, 0, 1])[:, None]
    x[4, 7] = 50_000
    check(layer, x, plan_for(layer, 5, grouped, top_k=1), grouped, device)


@both_forms
@pytest.mark.parametrize("scale_byte", [1, LARGEST_SCALE_BYTE])
def test_extreme_scales(device, grouped, scale_byte):
    layer = random_layer(1, 128, 128, (4, 3))
    layer.planes[Plane.SCALES].fill_(scale_byte)
    plan = plan_for(layer, 1, grouped, top_k=1)
    plan.critical.fill_(grouped)
    check(layer, random_input(1, 128), plan, grouped, device)


@both_forms
def test_zero_weights_give_zero(device, grouped):
    zeros = Expert(*torch.zeros(3, 128, 128))
    layer = quantise_layer([zeros, zeros], LayerShape.uniform(2, 128, 128, (3, 2)))
    assert not run(layer, random_input(1, 128), plan_for(layer, 1, grouped), grouped, device).any()


@both_forms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("recipe", [(3, 2), TRELLIS], ids=["tiles", "rows"])
def test_16_bit_models_whose_neurons_overflow_float16(device, grouped, dtype, recipe):
    if (device, dtype) == ("cpu", torch.bfloat16) and recipe is TRELLIS:
        pytest.skip("the interpreter truncates to bfloat16, and three truncations exceed the bound")
    gate, up, down = random_experts(1, 128, 128)[0]
    shape = LayerShape.uniform(1, 128, 128, recipe)
    layer = quantise_layer([Expert(gate, up, down / 100)], shape)
    x, plan = (random_input(1, 128) * 400).to(dtype), plan_for(layer, 1, grouped, top_k=1)
    assert ((x.float() @ gate.T).relu() * (x.float() @ up.T)).abs().max() > 65504
    y = run(layer, x, plan, grouped, device)
    assert relative_error(y, reference(x, plan, layer)) < ROUNDING[grouped] + torch.finfo(dtype).eps


@both_forms
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_pool_gets_x_and_its_y_is_added(device, grouped):
    layer, hidden = random_layer(3, 200, 128, (2, 2)), 200
    x, plan = random_input(3, hidden + 8).to(device)[:, :hidden], random_plan(layer, 3)
    x[2], plan.blocks[2] = torch.nan, 0
    pool_x = torch.full((3, 2 * GROUP), 7.0, device=device)
    step = begin(layer, x, routes_of(plan, Work.FINISH, device), grouped, pool_x=pool_x)
    step.run_base(*stores(layer, device))
    assert torch.equal(pool_x[:2], torch.nn.functional.pad(x[:2], (0, 56)))

    pool_y = random_input(10, 2 * GROUP, seed=1).view(2, 5, -1)
    y = torch.empty(3, hidden, device=device)
    step.finish(pool_y.to(device), y)
    ours = plan._replace(blocks=plan.blocks * ~plan.critical)
    assert plan.critical[:2].any() and ours.blocks.any()
    expected = reference(x.cpu(), ours, layer) + pool_y.sum(0)[:3, :hidden]
    assert relative_error(y, expected) < ROUNDING[grouped]


def test_experts_may_come_in_waves(device):
    layer = random_layer(4, 128, 256, (2, 2))
    x, plan = random_input(4, 128).to(device), random_plan(layer, 4)
    step, y = begin(layer, x, routes_of(plan, Work.FULL, device), True), torch.empty_like(x)
    for wave in ([0, 3], [1, 2]):
        step.run_base(*stores(layer, device, wave))
        step.run_full(base_store(layer, device), stores(layer, device, wave)[1])
    step.finish(None, y)
    assert torch.equal(y.cpu(), run(layer, x, plan, True, device))


@both_forms
@pytest.mark.parametrize(("make", "bits"), [(random_layer, (3, 1)), (random_trellis_layer, None)])
def test_a_token_does_not_feel_its_batch(device, grouped, make, bits):
    layer = make(2, 128, 128, bits)
    x, plan = random_input(3, 128), plan_for(layer, 3, grouped)
    x[0] *= 1e5
    alone = run(layer, x[2:], Plan(*(field[2:] for field in plan)), grouped, device)
    assert torch.equal(run(layer, x, plan, grouped, device)[2:], alone)


@both_forms
def test_launches_depend_on_neither_routing_nor_residency(device, grouped):
    layer, x = random_layer(4, 128, 256), random_input(3, 128).to(device)

    def launches(seed, resident):
        routes = routes_of(random_plan(layer, 3, seed=seed), Work.FINISH, device)
        with recording() as recorded:
            step, bases = begin(layer, x, routes, grouped), base_store(layer, device, resident)
            step.write_partials(bases, torch.empty(3, 2, 3, 2, GROUP, device=device))
            step.run_base(bases, bases)
            step.finish(None, x)
        return [(launch.kernel, launch.grid, launch.constants) for launch in recorded]

    assert launches(0, [0, 1, 2, 3]) == launches(1, [2]) != []


def test_buffers_that_do_not_fit_are_refused(device):
    layer, x = random_layer(2, 200, 128), random_input(2, 200).to(device)
    routes, bases = routes_of(random_plan(layer, 2), Work.FINISH, device), base_store(layer, device)
    step = begin(layer, x, routes, False)
    with pytest.raises(HybridMoEError, match="do not fit scratch"):
        step.scratch.begin(x.repeat(2, 1), step.layer, routes)
    with pytest.raises(HybridMoEError, match=r"routes\.experts"):
        step.scratch.begin(x[:1], step.layer, routes)
    with pytest.raises(HybridMoEError, match="contiguous rows"):
        step.scratch.begin(x.T.contiguous().T, step.layer, routes)
    with pytest.raises(HybridMoEError, match="partial"):
        step.write_partials(bases, torch.empty(1, 2, 1, 2, GROUP, device=device))
    with pytest.raises(HybridMoEError, match="pool_y"):
        step.finish(x[None], x)


def test_a_decode_step_runs_critical_pairs_of_tiles_too(device):
    layer, x = random_layer(2, 128, 256, (3, 2)), random_input(2, 128)
    plan = random_plan(layer, 2)
    assert plan.critical.any() and not plan.critical.all()
    assert (
        relative_error(run(layer, x, plan, False, device), reference(x, plan, layer))
        < ROUNDING[True]
    )


def test_the_pool_may_give_only_its_own_tokens(device):
    layer, x = random_layer(1, 128, 128, (2, 2)), random_input(3, 128).to(device)
    plan = random_plan(layer, 3, top_k=1)
    step = begin(
        layer, x, routes_of(plan._replace(blocks=plan.blocks * 0), Work.FULL, device), True
    )
    pool_y, y = random_input(3, 128, seed=1).to(device), torch.empty_like(x)
    step.finish(pool_y[None], y, torch.tensor([1, -1, 0], dtype=torch.int32, device=device))
    assert torch.equal(y, torch.stack([pool_y[1], 0 * pool_y[0], pool_y[0]]))
