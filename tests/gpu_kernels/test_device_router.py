"""The fused router against the host's and against vLLM's own top-k."""

import math
from dataclasses import replace

import pytest
import torch

from support.kernels import DEVICES
from support.layers import generator
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import TokenFlag, Work
from vllm_hybrid_moe.routing.counts import Counts, add_plan, counts_size
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.routing.router import Router, select_experts
from vllm_hybrid_moe.triton_kernels.launch import recording
from vllm_hybrid_moe.triton_kernels.operands import Routes
from vllm_hybrid_moe.triton_kernels.router import DeviceRouter

pytestmark = pytest.mark.parametrize("device", DEVICES)
TOKENS, BLOCKS = 45, 5


def bias(experts):
    return torch.randint(-4, 5, (experts,), generator=generator(7)) / 32


MODELS = {
    "mixtral": (8, Router(2)),
    "qwen3": (128, Router(8)),
    "deepseek-v3": (256, Router(8, "sigmoid", scale=2.5, bias=bias(256), groups=8, top_groups=4)),
    "deepseek-v2": (160, Router(6, renormalise=False, scale=16.0, groups=8, top_groups=3)),
    "odd groups": (60, Router(3, "sigmoid", bias=bias(60), groups=5, top_groups=2)),
    "kimi": (384, Router(8, "sigmoid", scale=2.827, bias=bias(384))),
}
RULES = {
    "count": Rule(count=2),
    "thresholds": Rule(1, 0.13, 0.21, width_thresholds=(0.0, 0.0, 0.09, 0.12, 0.31), price=0.012),
    "averaged": Rule(0, 0.13, 0.21, token_averaged=True, price=0.3),
    "skipping": Rule(0, 0.0, math.inf, width_thresholds=(0.11,) * BLOCKS),
}


def with_tables(rule, experts):
    """Tiers, and a worth for each expert."""
    random = generator(3)
    tiers = torch.randint(3, (2 * experts**2,), generator=random, dtype=torch.uint8)
    precision, width = map(tuple, (torch.rand(2, experts, generator=random) + 0.5).tolist())
    return replace(
        rule, tiers=bytes(tiers.numpy()), precision_weights=precision, width_weights=width
    )


def random_logits(experts, tied=False):
    logits = torch.randn(TOKENS, experts, generator=generator(experts))
    if tied:
        logits = logits.round()
        logits[0] = 0
    return logits


def random_flags():
    kinds = [0, 0, TokenFlag.DECODE, TokenFlag.DECODE, TokenFlag.FIRST, TokenFlag.PADDING]
    picks = torch.randint(len(kinds), (TOKENS,), generator=generator(1))
    return torch.tensor([int(kind) for kind in kinds], dtype=torch.uint8)[picks]


def residency(experts):
    """In turn: a base alone, nothing, both slots, and a residual alone."""
    held = torch.tensor([[1, 0, 1, 0], [0, 0, 1, 1]]).bool()[:, torch.arange(experts) % 4]
    return torch.where(held, torch.arange(experts) << 32, -1)


def run(model, rule, device, flags, logits=None, chosen=None, **options):
    experts, router = MODELS[model]
    counts = torch.full((counts_size(experts),), 2**32 - 1, device=device)
    device_router = DeviceRouter(
        router, rule, experts, router.top_k, BLOCKS, device, counts=counts, **options
    )
    out = Routes.empty(len(flags), router.top_k, device)
    uses = torch.ones(experts, dtype=torch.int32, device=device)
    rest = (flags.to(device), residency(experts).to(device), out, uses)
    if chosen is None:
        device_router.route(logits.to(device), *rest)
    else:
        device_router.plan(*(field.to(device) for field in chosen), *rest)
    return Routes(*(field.cpu() for field in out)), (uses.cpu() - 1, counts.cpu() - (2**32 - 1))


def assert_is_plan(routes, totals, plan, flags, splits=True):
    uses, counts = totals
    assert torch.equal(routes.experts, plan.experts)
    torch.testing.assert_close(routes.gates, plan.gates, rtol=1e-5, atol=0)
    torch.testing.assert_close(routes.prices, plan.prices, rtol=1e-5, atol=0)
    assert torch.equal(routes.blocks, plan.blocks)
    asked, (base, residual) = plan.pool_work(), residency(len(uses))[:, plan.experts] >= 0
    is_split = base & ~residual & (asked == Work.FULL) & splits
    is_ours = base & (residual | (asked == Work.BASE) & splits)
    assert torch.equal(routes.pool_work, torch.where(is_split, Work.FINISH.value, asked * ~is_ours))
    assert torch.equal(
        routes.device_work, torch.where(is_split, Work.FINISH.value, asked * is_ours)
    )
    counted = plan.experts[flags & TokenFlag.PADDING.value == 0].flatten()
    assert uses.tolist() == counted.bincount(minlength=len(uses)).tolist()
    add_plan(expected := torch.zeros_like(counts), plan, flags)
    assert torch.equal(counts, expected)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("rule", "tied"), [("count", True), ("thresholds", False), ("averaged", False)]
)
def test_the_plan_is_the_host_routers(device, model, rule, tied):
    experts, router = MODELS[model]
    logits, flags = random_logits(experts, tied).bfloat16(), random_flags()
    plan = make_plan(*select_experts(logits, router), flags, RULES[rule], BLOCKS)
    assert_is_plan(*run(model, RULES[rule], device, flags, logits), plan, flags)


def test_a_base_that_serves_nothing_alone_leaves_its_pairs_to_the_pool(device):
    (experts, router), rule, flags = MODELS["mixtral"], RULES["thresholds"], random_flags()
    plan = make_plan(*select_experts(logits := random_logits(experts), router), flags, rule, BLOCKS)
    found = run("mixtral", rule, device, flags, logits, with_base=(Work.SKIP, Work.SKIP))
    assert_is_plan(*found, plan, flags, splits=False)


@pytest.mark.parametrize("model", ["mixtral", "qwen3", "odd groups"])
@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
def test_tiers_and_worths_are_the_host_routers(device, model, tied):
    experts, router = MODELS[model]
    rule = with_tables(RULES["thresholds"], experts)
    logits, flags = random_logits(experts, tied), random_flags()
    chosen = select_experts(logits, router)
    plan = make_plan(*chosen, flags, rule, BLOCKS)
    for table in ("tiers", "width_weights"):
        without = make_plan(*chosen, flags, replace(rule, **{table: ()}), BLOCKS)
        assert not torch.equal(plan.blocks, without.blocks)
    assert_is_plan(*run(model, rule, device, flags, logits), plan, flags)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("has_tables", [False, True], ids=["plain", "tables"])
def test_a_top_k_chosen_elsewhere(device, rule, has_tables):
    rule = with_tables(RULES[rule], 160) if has_tables else RULES[rule]
    experts = torch.rand(TOKENS, 160, generator=generator(0)).argsort(-1)[:, :6].contiguous()
    gates = torch.randint(1, 8, (TOKENS, 6), generator=generator(1)).sqrt()
    flags = random_flags()
    plan = make_plan(experts, gates, flags, rule, BLOCKS)
    assert_is_plan(*run("deepseek-v2", rule, device, flags, None, (experts, gates)), plan, flags)


def vllm_top_k(logits, router):
    """On a GPU vLLM's CUDA kernels, and otherwise its torch router."""
    from vllm.model_executor.layers.fused_moe.router import (
        cpu_router,
        fused_topk_router,
        grouped_topk_router,
    )

    count = (router.top_k, router.renormalise)
    if router.bias is None and logits.is_cuda:
        return fused_topk_router.fused_topk(logits, logits, *count)[:2]
    if router.bias is None:
        return cpu_router._softmax_topk(logits, *count)
    grouping = (router.groups, router.top_groups, router.scoring, router.scale)
    if logits.is_cuda:
        return grouped_topk_router.fused_grouped_topk(
            logits, logits, *count, router.bias.cuda(), *grouping
        )
    return cpu_router._grouped_topk(logits, *count, *grouping, router.bias)


@pytest.mark.parametrize("model", ["mixtral", "qwen3", "deepseek-v3"])
@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
def test_top_k_is_vllms(device, model, tied):
    pytest.importorskip("vllm")
    experts, router = MODELS[model]
    logits = random_logits(experts, tied)
    routes, _ = run(model, Rule(), device, torch.zeros(TOKENS, dtype=torch.uint8), logits)
    if tied and device == "cpu":
        # vLLM's CUDA kernels give a tie to the lower index, while torch.topk promises nothing.
        logits = logits - torch.arange(experts) * 2e-6
    gates, ids = (field.cpu() for field in vllm_top_k(logits.to(device), router))
    ours, theirs = routes.experts.sort(), ids.sort()
    assert ours.values.tolist() == theirs.values.tolist()
    torch.testing.assert_close(
        routes.gates.gather(1, ours.indices),
        gates.gather(1, theirs.indices),
        rtol=1e-5 + tied * experts * 2e-6,
        atol=0,
    )


def test_a_tokens_plan_does_not_change_with_its_batch(device):
    logits, flags, rule = random_logits(256), random_flags(), RULES["thresholds"]
    together, _ = run("deepseek-v3", rule, device, flags, logits)
    for rows in (slice(40, 41), slice(7, 20)):
        apart, _ = run("deepseek-v3", rule, device, flags[rows], logits[rows])
        assert all(torch.equal(a, b[rows]) for a, b in zip(apart, together, strict=True))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("model", ["mixtral", "odd groups"])
def test_garbage_logits_still_name_distinct_experts(device, model):
    experts, router = MODELS[model]
    logits = torch.tensor([math.nan, math.inf, -math.inf, -1e30])[:, None].repeat(1, experts)
    routes, _ = run(model, RULES["averaged"], device, torch.zeros(4, dtype=torch.uint8), logits)
    for row in routes.experts.tolist():
        assert len(set(row) & set(range(experts))) == router.top_k


def test_an_id_that_is_no_experts_gets_no_work(device):
    chosen = torch.tensor([[-1, 4], [8, 1]]), torch.full((2, 2), 0.5)
    rule, flags = Rule(tiers=bytes([2]) * 128), torch.zeros(2, dtype=torch.uint8)
    routes, (uses, counts) = run("mixtral", rule, device, flags, None, chosen)
    assert routes.device_work.tolist() == [[Work.SKIP, Work.BASE], [Work.SKIP, Work.SKIP]]
    assert routes.pool_work.tolist() == [[Work.SKIP, Work.SKIP], [Work.SKIP, Work.BASE]]
    assert uses.nonzero().flatten().tolist() == [1, 4]
    counts = Counts.of(counts.numpy())
    assert counts.uses.tolist() == uses.tolist() and not counts.couples.any()


def test_routing_is_one_launch(device):
    with recording() as launches:
        run("deepseek-v3", RULES["thresholds"], device, random_flags(), random_logits(256))
    assert len(launches) == 1


def test_what_the_kernel_cannot_route_is_refused(device):
    with pytest.raises(HybridMoEError, match="7 groups"):
        DeviceRouter(Router(2, groups=7), Rule(), 8, 2, 1, device)
    with pytest.raises(HybridMoEError, match="not for 8 experts of 1 blocks"):
        DeviceRouter(None, Rule(width_thresholds=(0.1, 0.2)), 8, 2, 1, device)
    with pytest.raises(HybridMoEError, match="logits"):
        run("mixtral", Rule(), device, random_flags(), random_logits(9))
