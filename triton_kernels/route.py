"""The fused router: scoring, top-k, UMIA, prices, widths, tiers, counts and the cache look-up.

It equals routing/router.py, plan.py and counts.py in turn. Tensors here are [token, rank].
"""

import triton
import triton.language as tl

from vllm_hybrid_moe import layout
from vllm_hybrid_moe.routing import plan
from vllm_hybrid_moe.triton_kernels.planes import BASE, FINISH, FULL, SKIP, first_own_block

FIRST, DECODE, PADDING, FAST = (tl.constexpr(flag.value) for flag in layout.TokenFlag)
FAST_DISCOUNT = tl.constexpr(layout.FAST_DISCOUNT)
# Below the key of any float.
TAKEN = tl.constexpr(-(2**31))
MINUS_INFINITY = tl.constexpr(float("-inf"))
LEAST_STRENGTH = tl.constexpr(plan.LEAST_STRENGTH)


@triton.jit
def sort_keys(values):
    """int32 in the floats' order, with NaN on top, so even garbage picks distinct experts."""
    raw = values.to(tl.int32, bitcast=True)
    return tl.where(values == values, tl.where(raw < 0, -(raw & 0x7FFFFFFF), raw), 0x7FFFFFFF)


@triton.jit
def ranks_of(values, valid):
    """Each column's place in a stable descending sort of its row's valid columns."""
    keys = tl.where(valid, sort_keys(values), TAKEN)
    columns = tl.arange(0, values.shape[1])
    mine, other = keys[:, :, None], keys[:, None, :]
    ahead = (other > mine) | ((other == mine) & (columns[None, None, :] < columns[None, :, None]))
    return tl.sum(ahead.to(tl.int32), 2)


@triton.jit
def in_best_groups(choice, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BIASED: tl.constexpr):
    """`choice` is [token, group, member]."""
    merit = tl.max(choice, 2)
    if BIASED:
        is_best = choice == merit[:, :, None]
        runner_up = tl.max(tl.where(is_best, MINUS_INFINITY, choice), 2)
        merit += tl.where(tl.sum(is_best.to(tl.int32), 2) > 1, merit, runner_up)
    ranks = ranks_of(merit, tl.arange(0, choice.shape[1])[None, :] < GROUPS)
    return tl.where(ranks[:, :, None] < TOP_GROUPS, choice, MINUS_INFINITY)


@triton.jit
def choose(
    logit_rows,
    bias,
    scale,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RANKS: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    MEMBER_LANES: tl.constexpr,
):
    TOKENS: tl.constexpr = logit_rows.shape[0]
    lanes = tl.arange(0, GROUP_LANES * MEMBER_LANES)[None, :]
    group, member = lanes // MEMBER_LANES, lanes % MEMBER_LANES
    ids = group * (EXPERTS // GROUPS) + member
    real = (group < GROUPS) & (member < EXPERTS // GROUPS)
    logits = tl.load(logit_rows[:, None] + ids, real, 0.0).to(tl.float32)
    if SOFTMAX:
        logits = tl.where(real, logits, MINUS_INFINITY)
        powers = tl.exp(logits - tl.max(logits, 1)[:, None])
        scores = tl.div_rn(powers, tl.sum(powers, 1)[:, None])
    else:
        scores = tl.div_rn(1.0, 1.0 + tl.exp(-logits))
    choice = scores
    if bias is not None:
        choice += tl.load(bias + ids, real, 0.0)
    if TOP_GROUPS < GROUPS:
        grouped = tl.where(real, choice, MINUS_INFINITY).reshape(TOKENS, GROUP_LANES, MEMBER_LANES)
        choice = in_best_groups(grouped, GROUPS, TOP_GROUPS, bias is not None).reshape(scores.shape)

    keys = tl.where(real, sort_keys(choice), TAKEN)
    ranks = tl.arange(0, RANKS)[None, :]
    experts = tl.full((TOKENS, RANKS), 0, tl.int32)
    gates = tl.full((TOKENS, RANKS), 0, tl.float32)
    for rank in tl.static_range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys, 1)[:, None], ids, EXPERTS), 1)[:, None]
        picked = real & (ids == best)
        experts = tl.where(ranks == rank, best, experts)
        gates = tl.where(ranks == rank, tl.sum(tl.where(picked, scores, 0.0), 1)[:, None], gates)
        keys = tl.where(picked, TAKEN, keys)
    if RENORMALISE:
        gates = tl.div_rn(gates, tl.sum(gates, 1)[:, None])
    return experts, gates * scale


@triton.jit
def shares_and_ranks(gates, valid):
    shares = tl.div_rn(gates, tl.sum(gates, 1)[:, None])
    return shares, ranks_of(shares, valid)


@triton.jit
def weighted(shares, weights, experts, known):
    if weights is not None:
        shares *= tl.load(weights + experts, known, 1.0)
    return shares


@triton.jit
def partners_of(experts, ranks, TOP_K: tl.constexpr):
    """The strongest expert is coupled with the weakest, and so on inwards."""
    coupled = ranks[:, None, :] == TOP_K - 1 - ranks[:, :, None]
    return tl.sum(tl.where(coupled, experts[:, None, :], 0), 2)


@triton.jit
def add_counts(
    counts, experts, partners, critical, blocks, live, leads, phase, EXPERTS: tl.constexpr
):
    """`leads` marks the stronger pair of each couple."""
    precise = live & critical & (blocks > 0)
    precise_pairs = tl.sum(precise.to(tl.int32), 1, keep_dims=True)
    tl.atomic_add(counts + 2 + phase, precise_pairs, precise_pairs > 0, sem="relaxed")
    rows = counts + 4 + experts
    tl.atomic_add(rows, 1, live, sem="relaxed")
    tl.atomic_add(rows + EXPERTS, blocks, live, sem="relaxed")
    tl.atomic_add(rows + 2 * EXPERTS, blocks, precise, sem="relaxed")
    couples = counts + 4 + (3 + experts) * EXPERTS + partners
    tl.atomic_add(couples, 1, live & leads, sem="relaxed")


@triton.jit
def store_plan(routes, pairs, kept, experts, gates, blocks, prices, pool_work):
    tl.store(routes.experts + pairs, experts, kept)
    tl.store(routes.gates + pairs, gates, kept)
    tl.store(routes.blocks + pairs, blocks, kept)
    tl.store(routes.prices + pairs, prices, kept)
    tl.store(routes.pool_work + pairs, pool_work, kept)


@triton.jit(do_not_specialize=["tokens", "count"])
def route(
    logits,
    logits_stride,
    bias,
    scale,
    chosen_experts,
    chosen_gates,
    flags,
    count,
    prefill_threshold,
    decode_threshold,
    price,
    mean_shares,
    precision_weights,
    width_thresholds,
    width_weights,
    tiers,
    offsets,
    out,
    sent,
    uses,
    counts,
    tokens,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    SHARD: tl.constexpr,
    WITH_BASE: tl.constexpr,
    TOKENS: tl.constexpr,
    SOFTMAX: tl.constexpr = True,
    RENORMALISE: tl.constexpr = True,
    GROUPS: tl.constexpr = 1,
    TOP_GROUPS: tl.constexpr = 1,
    GROUP_LANES: tl.constexpr = 1,
    MEMBER_LANES: tl.constexpr = 1,
):
    """Takes either `logits` or the chosen top-k. Lanes are counts raised to a power of two."""
    slots = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    token = tl.minimum(slots, tokens - 1)
    valid = tl.arange(0, RANKS)[None, :] < TOP_K
    pairs = token[:, None] * TOP_K + tl.arange(0, RANKS)[None, :]
    flag = tl.load(flags + token)[:, None]
    if logits is not None:
        experts, gates = choose(
            logits + token.to(tl.int64) * logits_stride, bias, scale, EXPERTS, TOP_K, RANKS,
            SOFTMAX, RENORMALISE, GROUPS, TOP_GROUPS, GROUP_LANES, MEMBER_LANES,
        )  # fmt: skip
    else:
        experts = tl.load(chosen_experts + pairs, valid, 0).to(tl.int32)
        gates = tl.load(chosen_gates + pairs, valid, 0.0).to(tl.float32)
    known = (experts >= 0) & (experts < EXPERTS)
    real = flag & PADDING == 0
    live = known & real
    first, decode = flag & FIRST != 0, flag & DECODE != 0

    shares, ranks = shares_and_ranks(gates, valid)
    judged = shares
    if mean_shares is not None:
        judged = tl.load(mean_shares + decode.to(tl.int32) * RANKS + ranks)
    fast = decode & (flag & FAST != 0)
    discount = tl.where(fast, FAST_DISCOUNT, 1).to(tl.float32)
    judged = tl.div_rn(weighted(judged, precision_weights, experts, known), discount)
    threshold = tl.where(decode, decode_threshold, prefill_threshold)
    strongest = tl.where(fast & (count < TOP_K), count // FAST_DISCOUNT, count)
    critical = first | (ranks < strongest) | (judged >= threshold)
    strength = tl.div_rn(weighted(shares, precision_weights, experts, known), discount) * TOP_K
    prices = tl.div_rn(price, tl.maximum(strength * strength, LEAST_STRENGTH))
    prices = tl.where(critical & real & decode & ~first, prices, 0.0)

    blocks = tl.full((TOKENS, RANKS), BLOCKS, tl.int32)
    if width_thresholds is not None:
        bars = tl.load(width_thresholds + tl.arange(0, BLOCK_LANES))[None, None, :]
        merits = weighted(shares, width_weights, experts, known)[:, :, None]
        blocks -= tl.where(first, 0, tl.sum((merits < bars).to(tl.int32), 2))
    partners, weaker = partners_of(experts, ranks, TOP_K), ranks > TOP_K - 1 - ranks
    coupled = valid & known & (partners >= 0) & (partners < EXPERTS)
    if tiers is not None:
        entry = (weaker.to(tl.int32) * EXPERTS + experts) * EXPERTS + partners
        cut = tl.load(tiers + entry, coupled & ~first, 0).to(tl.int32)
        blocks = tl.minimum(blocks, (BLOCKS * (2 - cut) + 1) // 2)
    blocks = tl.where(live, blocks, 0)

    has_base = tl.load(offsets + experts, known, -1) >= 0
    is_whole = tl.load(offsets + EXPERTS + experts, has_base, -1) >= 0
    asked = tl.where(critical, FULL, BASE)
    device_work = tl.where(has_base, tl.where(critical, WITH_BASE[1], WITH_BASE[0]), SKIP)
    device_work = tl.where(is_whole, asked, device_work)
    pool_work = tl.where(device_work == SKIP, asked, tl.where(device_work == FINISH, FINISH, SKIP))
    pool_work = tl.where(blocks > 0, pool_work, SKIP)
    own_blocks = (blocks - first_own_block(experts, SHARD[0], SHARD[1]) + SHARD[1] - 1) // SHARD[1]
    own_blocks = tl.where(live, own_blocks, 0)

    kept = valid & (slots < tokens)[:, None]
    if chosen_experts is not None:
        # The chosen top-k may be `out` itself, and several threads hold each element.
        tl.debug_barrier()
    store_plan(out, pairs, kept, experts, gates, own_blocks, prices, pool_work)
    tl.store(out.device_work + pairs, tl.where(own_blocks > 0, device_work, SKIP), kept)
    if sent is not None:
        store_plan(sent, pairs, kept, experts, gates, blocks, prices, pool_work)
    if uses is not None:
        tl.atomic_add(uses + experts, 1, kept & live, sem="relaxed")
    if counts is not None:
        phase = decode.to(tl.int32)
        tl.atomic_add(counts + phase, 1, (slots < tokens)[:, None] & real, sem="relaxed")
        leads = coupled & ~weaker
        add_counts(counts, experts, partners, critical, blocks, kept & live, leads, phase, EXPERTS)
