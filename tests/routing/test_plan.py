import pytest
import torch

from support.layers import (
    generator,
    random_input,
    random_layer,
    random_trellis_layer,
    relative_error,
)
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.moe.cpu_layer import CpuMoELayer
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.counts import Counts, add_plan, counts_size, expert_uses
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.routing.router import Router, select_experts

PREFILL, FIRST, DECODE, PADDING = 0, TokenFlag.FIRST, TokenFlag.DECODE, TokenFlag.PADDING
BIAS = torch.randn(16, generator=generator(0)) * 0.2
WEIGHTS = tuple((torch.rand(16, generator=generator(2)) + 0.5).tolist())
TIERS = bytes(torch.randint(3, (2 * 16 * 16,), generator=generator(3)).tolist())


def plan_of(rule, *flags):
    gates = torch.tensor([[0.2, 1.0, 0.6, 0.2]]).expand(len(flags), 4)
    experts = torch.arange(4).expand_as(gates)
    return make_plan(experts, gates, torch.tensor(flags, dtype=torch.uint8), rule, blocks=3)


def test_the_strongest_are_critical_and_the_rest_are_kept():
    plan = plan_of(Rule(count=3), PREFILL)
    assert plan.critical.tolist() == [[True, True, True, False]]
    assert plan.pool_work().all()


def test_thresholds_judge_the_normalised_gate_by_phase():
    plan = plan_of(Rule(prefill_threshold=0.4, decode_threshold=0.25), PREFILL, DECODE)
    assert plan.critical.int().tolist() == [[0, 1, 0, 0], [0, 1, 1, 0]]


def test_a_first_token_is_precise_and_wide_and_padding_is_nothing():
    plan = plan_of(Rule(width_thresholds=(0, 0.2, 0.4)), FIRST, PREFILL, PADDING)
    assert plan.critical.sum(-1).tolist() == [4, 0, 0]
    assert plan.blocks.tolist() == [[3, 3, 3, 3], [1, 3, 2, 1], [0, 0, 0, 0]]


def test_a_fast_token_decodes_as_if_its_shares_were_halved():
    fast = DECODE | TokenFlag.FAST

    def critical(rule):
        return plan_of(rule, DECODE, fast, TokenFlag.FAST).critical.sum(1).tolist()

    assert critical(Rule(count=3)) == [3, 1, 3]
    assert critical(Rule(prefill_threshold=0.2, decode_threshold=0.2)) == [2, 1, 2]
    usual, dearer, best = plan_of(Rule(4, price=1), DECODE, fast, DECODE | FIRST).prices
    assert torch.allclose(dearer, 4 * usual) and usual.all() and not best.any()


def test_an_experts_weights_scale_its_share():
    rule = Rule(0, 0.25, 0.25, False, (0, 0.2, 0.4), (3, 0.1, 1, 1), (1, 0.5, 1, 5))
    plan = plan_of(rule, PREFILL)
    assert plan.critical.int().tolist() == [[1, 0, 1, 0]]
    assert plan.blocks.tolist() == [[1, 2, 2, 3]]


def test_tiers_cut_each_couple_of_a_strong_and_a_weak_expert():
    # By share the experts rank 1, 2, 0, 3, so the couples are (1, 3) and (2, 0).
    cuts = torch.zeros(2, 4, 4, dtype=torch.uint8)
    cuts[1, 3, 1], cuts[0, 2, 0], cuts[0, 3, 1], cuts[1, 0, 1] = 2, 1, 1, 2
    plan = plan_of(Rule(tiers=cuts.numpy().tobytes()), DECODE, FIRST)
    assert plan.blocks.tolist() == [[3, 3, 2, 0], [3, 3, 3, 3]]


@pytest.mark.parametrize(
    "rule", [Rule(tiers=TIERS), Rule(width_weights=WEIGHTS), Rule(width_thresholds=(0, 0, 0))]
)
def test_tables_of_another_size_are_refused(rule):
    with LocalPool({0: random_layer()}, 2, 1) as pool, pytest.raises(HybridMoEError, match="4 ex"):
        CpuMoELayer(pool, 0, rule, Router(2))


def test_only_a_decoding_tokens_critical_pairs_have_a_price():
    plan = plan_of(Rule(3, price=0.02), PREFILL, FIRST | DECODE, DECODE, DECODE | PADDING)
    assert plan.prices.any(1).tolist() == [False, False, True, False]
    shares = plan.gates[2] / plan.gates[2].sum()
    assert torch.allclose(plan.prices[2], 0.02 / (4 * shares) ** 2 * plan.critical[2])


def test_counts_by_hand():
    flags = torch.tensor([FIRST, DECODE, DECODE, PADDING], dtype=torch.uint8)
    flat = torch.zeros(counts_size(4), dtype=torch.int64)
    add_plan(flat, plan_of(Rule(1, width_thresholds=(0.2, 0.2, 0.4)), *flags), flags)
    counts = Counts.of(flat.numpy())
    assert [part.tolist() for part in counts[:5]] == [
        *([1, 2], [4, 2]),
        *([3, 3, 3, 3], [3, 9, 7, 3], [3, 9, 3, 3]),
    ]
    assert counts.couples[1, 3] == counts.couples[2, 0] == 3 and counts.couples.sum() == 6


@pytest.mark.parametrize(
    "router",
    [
        Router(4),
        Router(5, renormalise=False, scale=2.0),
        Router(4, groups=4, top_groups=2),
        Router(4, "sigmoid", scale=2.5, bias=BIAS, groups=4, top_groups=2),
    ],
)
@pytest.mark.parametrize(
    "rule",
    [
        Rule(count=2),
        Rule(1, 0.31, 0.21, width_thresholds=(0, 0.13, 0.24)),
        Rule(0, 0.27, 0.22, token_averaged=True),
        Rule(0, 0.31, 0.21, False, (0.1, 0.13, 0.24), WEIGHTS, WEIGHTS[::-1]),
        Rule(count=1, tiers=TIERS),
        Rule(count=3, precision_weights=WEIGHTS, price=0.01),
    ],
)
def test_the_native_router_makes_the_same_plan_and_counts(router, rule):
    layer, tokens = (random_trellis_layer if rule.price else random_layer)(16, 128, 384), 60
    # Coarse logits, so that many tie.
    logits = (torch.randn(tokens, 16, generator=generator(1)) * 2).round() / 2
    flags = torch.tensor([PREFILL, DECODE, FIRST, DECODE, PADDING] * 12, dtype=torch.uint8)
    plan, x = make_plan(*select_experts(logits, router), flags, rule, 3), random_input(tokens, 128)
    add_plan(counts := torch.zeros(counts_size(16), dtype=torch.int64), plan, flags)
    with LocalPool({5: layer}, router.top_k, 1) as pool:
        cpu_layer = CpuMoELayer(pool, 5, rule, router)
        y = cpu_layer(x, logits, flags)
        assert pool.channel.blocks[:tokens].tolist() == plan.blocks.tolist()
        assert pool.channel.experts[:tokens].tolist() == plan.experts.tolist()
        assert pool.channel.work[:tokens].tolist() == plan.pool_work().tolist()
        assert pool.channel.prices[:tokens] == pytest.approx(plan.prices.numpy(), rel=1e-5)
        assert relative_error(y, pool.run(5, x, plan)) < 1e-5
        assert relative_error(y, cpu_layer.routed(x, plan.experts, plan.gates, flags)) < 1e-5
    assert cpu_layer.counts.tolist() == (2 * counts).tolist()
    seen = Counts.of(cpu_layer.counts)
    assert expert_uses(seen.couples).tolist() == seen.uses.tolist()


def test_ids_that_are_no_experts_and_gates_that_are_no_numbers_do_no_harm():
    rule = Rule(1, 0.2, 0.2, False, (), WEIGHTS, WEIGHTS, TIERS)
    experts = torch.tensor([[3, -1], [99, 5], [1, 2]])
    gates = torch.tensor([[0.7, 0.3], [0.7, 0.3], [torch.nan] * 2])
    with LocalPool({0: random_layer(16, 128, 256)}, 2, 1) as pool:
        layer = CpuMoELayer(pool, 0, rule, Router(2))
        y = layer.routed(random_input(3, 128), experts, gates, torch.zeros(3, dtype=torch.uint8))
        assert pool.channel.blocks[:2].tolist() == [[2, 0], [0, 2]] and y[:2].isfinite().all()
    assert Counts.of(layer.counts).uses.nonzero()[0].tolist() == [1, 2, 3, 5]


def test_a_batch_longer_than_a_round():
    layer, x, logits = random_layer(), random_input(23, 256), random_input(23, 4, seed=1)
    flags = torch.tensor([FIRST, *[PREFILL] * 21, FIRST], dtype=torch.uint8)
    pools = (LocalPool({0: layer}, 2, 2, round_tokens=size) for size in (5, 64))
    short, whole = (CpuMoELayer(pool, 0, Rule(), Router(2))(x, logits, flags) for pool in pools)
    assert torch.equal(short, whole)
