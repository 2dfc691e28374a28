"""The routers in torch, C++ and Triton make the same plan and the same counts."""

import math
from functools import cache

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.layers import generator, random_trellis_layer
from vllm_hybrid_moe.layout import GROUP, TokenFlag
from vllm_hybrid_moe.moe.cpu_layer import CpuMoELayer
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.counts import add_plan, counts_size
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.routing.router import Router, select_experts
from vllm_hybrid_moe.triton_kernels.operands import Routes
from vllm_hybrid_moe.triton_kernels.router import DeviceRouter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLAGS = [
    alone | phase for alone in (0, *map(int, TokenFlag)) for phase in (0, TokenFlag.DECODE.value)
]


@cache
def layer_of(experts, blocks):
    return random_trellis_layer(experts, GROUP, blocks * GROUP)


@st.composite
def cases(draw):
    def maybe(value, otherwise):
        return chance.choice([value, otherwise])

    def threshold():
        """Near the shares, and seldom on one, where rounding would decide."""
        return chance.choice([0.0, math.inf, *[chance.uniform(0.3, 2) / top_k] * 8])

    def weights():
        return maybe(tuple((torch.rand(experts, generator=random) + 0.5).tolist()), ())

    # Hypothesis favours the plainest values, which would leave most of the rule switched off.
    chance = draw(st.randoms(use_true_random=True))
    random = generator(chance.getrandbits(32))
    groups, members = draw(st.sampled_from([(1, 8), (1, 13), (2, 4), (3, 4), (4, 2), (4, 3)]))
    experts, top_groups = groups * members, draw(st.integers(1, groups))
    top_k, blocks = chance.randint(1, min(8, top_groups * members)), draw(st.integers(1, 3))
    router = Router(
        top_k,
        scoring=draw(st.sampled_from(["softmax", "sigmoid"])),
        renormalise=draw(st.booleans()),
        scale=draw(st.sampled_from([1.0, 2.5])),
        bias=maybe(torch.randn(experts, generator=random) / 8, None),
        groups=groups,
        top_groups=top_groups,
    )
    tiers = torch.randint(3, (2 * experts**2,), generator=random)
    rule = Rule(
        count=maybe(chance.randint(1, top_k), 0),
        prefill_threshold=threshold(),
        decode_threshold=threshold(),
        token_averaged=maybe(True, False),
        width_thresholds=tuple(sorted(threshold() for _ in range(chance.randint(0, blocks)))),
        precision_weights=weights(),
        width_weights=weights(),
        tiers=maybe(bytes(tiers.tolist()), b""),
        price=maybe(0.012, 0.0),
    )
    tokens = chance.choice([40, 12, 12, 1])
    kinds = torch.randint(len(FLAGS), (tokens,), generator=random)
    flags = torch.tensor(FLAGS, dtype=torch.uint8)[kinds]
    # Each kind of token has its own spread, so that a mean over the wrong ones shows.
    spreads = 3 * torch.rand(len(FLAGS), 1, generator=random) ** 2
    logits = spreads[kinds] * torch.randn(tokens, experts, generator=random)
    # Whole logits tie.
    return router, rule, blocks, maybe(logits.round(), logits), flags


def in_torch(router, rule, blocks, logits, flags):
    plan = make_plan(*select_experts(logits, router), flags, rule, blocks)
    add_plan(counts := torch.zeros(counts_size(logits.shape[1]), dtype=torch.int64), plan, flags)
    return plan.experts, plan.gates, plan.blocks, plan.prices, plan.pool_work(), counts


def in_cpp(router, rule, blocks, logits, flags):
    tokens, experts = logits.shape
    with LocalPool({0: layer_of(experts, blocks)}, router.top_k, 1) as pool:
        layer, channel = CpuMoELayer(pool, 0, rule, router), pool.channel
        layer(torch.zeros(tokens, GROUP), logits, flags)
        fields = channel.experts, channel.gates, channel.blocks, channel.prices, channel.work
        return *(torch.tensor(field[:tokens]) for field in fields), torch.tensor(layer.counts)


def in_triton(router, rule, blocks, logits, flags):
    tokens, experts = logits.shape
    counts = torch.zeros(counts_size(experts), dtype=torch.int64, device=DEVICE)
    kernel = DeviceRouter(router, rule, experts, router.top_k, blocks, DEVICE, counts=counts)
    out = Routes.empty(tokens, router.top_k, DEVICE)
    uses = torch.zeros(experts, dtype=torch.int32, device=DEVICE)
    none_resident = torch.full((2, experts), -1, device=DEVICE)
    kernel.route(logits.to(DEVICE), flags.to(DEVICE), none_resident, out, uses)
    return out.experts, out.gates, out.blocks, out.prices, out.pool_work, counts


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(cases())
def test_the_three_routers_agree(case):
    expected = in_torch(*case)
    for router in (in_cpp, in_triton):
        torch.testing.assert_close(
            router(*case), expected, rtol=1e-5, atol=0, check_device=False, check_dtype=False
        )
