"""Trying each path of a layer on the real device, against something that does not use it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.moe.gpu.layer import HybridMoELayer
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.pack.layer import PackedLayer
from vllm_hybrid_moe.routing.placement import Costs
from vllm_hybrid_moe.routing.plan import Plan, make_plan
from vllm_hybrid_moe.routing.router import Router, select_experts

# Rounding activations costs the pool 2 to 4 %. A wrong pair, plane or round costs over 10 %.
TOLERANCE = 0.05
DECODE_TOKENS = 2
REPLAYS = 3
SECOND_OPINIONS = 2
# For each expert: past the point where the kernels change to their grouped form.
BATCH_PAIRS = 3
NUDGE = 1e-3
# Above every default.
HIGHEST_TESTED_PRICE = 0.05
_FLAGS = (TokenFlag.DECODE, 0, TokenFlag.FIRST, TokenFlag.DECODE, TokenFlag.PADDING)

Oracle = Callable[[Tensor, Plan], Tensor]


class Case(NamedTuple):
    x: Tensor
    # Logits, or for a layer with no router, experts and gates. Then flags.
    routing: tuple[Tensor, ...]
    plan: Plan
    expected: Tensor


def _choices(plan: Plan) -> Tensor:
    order = plan.experts.argsort(1)
    return torch.cat([f.gather(1, order) for f in (plan.experts, plan.critical, plan.blocks)], 1)


def _case(layer: HybridMoELayer, tokens: int, seed: int, oracle: Oracle, decodes: bool) -> Case:
    work, packed = layer.workspace, layer.layout.layer
    shape, random = packed.shape, torch.Generator().manual_seed(seed)

    def normal(columns: int) -> Tensor:
        return torch.randn(tokens, columns, generator=random, dtype=torch.float32, device="cpu")

    x = normal(shape.hidden) / packed.input_scale
    x = (x / x.square().mean().sqrt()).to(work.device_spec.dtype)
    logits = normal(shape.experts)
    # However small the cache, every other token hits it.
    logits[::2] += 3 * torch.from_numpy((work.cache.addresses(layer.index) >= 0).sum(0))
    flags = torch.tensor(_FLAGS * tokens, dtype=torch.uint8, device="cpu")[:tokens]
    if not decodes:
        flags[flags == TokenFlag.DECODE.value] = 0

    def plan_for(logits: Tensor) -> Plan:
        chosen = select_experts(logits, layer.router or Router(work.pool.channel.shape.top_k))
        return make_plan(*chosen, flags, layer.rule, shape.blocks)

    # Two sound routers may settle a near tie differently, so such a token is left out.
    nudge = NUDGE * normal(shape.experts)
    is_close = (_choices(plan_for(logits + nudge)) != _choices(plan_for(logits - nudge))).any(1)
    flags[is_close] = TokenFlag.PADDING.value
    chosen = (plan := plan_for(logits))[:2]
    return Case(x, (*((logits,) if layer.router else chosen), flags), plan, oracle(x, plan))


def _error(y: Tensor, case: Case, packed: PackedLayer) -> float:
    """Of the worst token. One whose output happens to be small is judged by the mean."""
    sizes = case.expected.norm(dim=1)
    sizes = sizes.clamp_min(sizes.mean() + 1e-30)
    misses = ((y.float().cpu() - case.expected).norm(dim=1) / sizes).nan_to_num(math.inf, math.inf)
    # Now and then the pool's own rounding is to blame. The reference is too slow for every token.
    if 0 < len(rows := (misses > TOLERANCE).nonzero()[:, 0]) <= SECOND_OPINIONS:
        exact = reference(case.x[rows].float(), Plan(*(f[rows] for f in case.plan)), packed)
        rounding = (exact - case.expected[rows]).norm(dim=1) / sizes[rows]
        misses[rows] -= rounding.nan_to_num(0).clamp_max(TOLERANCE)
    return misses.max().item()


@contextmanager
def _streaming(layer: HybridMoELayer, stream_from: float, link_expert: float = 1) -> Iterator[None]:
    """At 1, the pool and the link each get about half of a batch's experts."""
    work = layer.workspace
    before = work.stream_from, work.costs
    work.stream_from = stream_from
    work.costs = Costs(link_expert / float(layer.layout.sizes.sum(0).mean()), 0, 1 / BATCH_PAIRS)
    try:
        with work.cache.ignoring():
            yield
    finally:
        work.stream_from, work.costs = before


def try_paths(
    layer: HybridMoELayer, oracle: Oracle, decodes: bool = True
) -> Iterator[tuple[str, float]]:
    """Each path's name and relative error."""
    work, device = layer.workspace, layer.workspace.device
    forward: Callable[..., Tensor] = layer if layer.router else layer.routed

    def run(tokens: int, seeds: int = 1, captured: bool = False) -> float:
        # The oracle may use the pool, and the channel has one caller at a time.
        device.record_event().synchronize()
        tokens = min(tokens, work.round_tokens)
        cases = [_case(layer, tokens, seed, oracle, decodes) for seed in range(seeds)]
        inputs = [torch.zeros_like(t, device=device.place) for t in (cases[0].x, *cases[0].routing)]
        y = torch.empty_like(inputs[0])

        def step() -> None:
            y.copy_(forward(*inputs))

        replay, errors = device.capture(step) if captured else step, []
        for case in cases:
            for given, values in zip(inputs, (case.x, *case.routing), strict=True):
                given.copy_(values)
            replay()
            device.record_event().synchronize()
            work.check()
            errors.append(_error(y, case, layer.layout.layer))
        return max(errors)

    batch = BATCH_PAIRS * layer.layout.layer.shape.experts // work.pool.channel.shape.top_k + 1
    with _streaming(layer, math.inf):
        yield "decode", run(DECODE_TOKENS)
        yield "graph replay", run(DECODE_TOKENS, REPLAYS, captured=True)
        yield "batch", run(batch)
    if work.streamer:
        with _streaming(layer, 1):
            yield "streamed batch", run(batch)
        # The cache may have no whole expert yet, and these are the kernels that would run one.
        with _streaming(layer, 1, link_expert=0):
            yield "streamed decode", run(DECODE_TOKENS)


def require_sound(layer: HybridMoELayer) -> None:
    """The short form, for start-up: the model's own layer, against the pool alone."""
    work = layer.workspace
    # Rounding tips rows that lie near their price. At a high one, or against a calibrated energy,
    # noise may keep so few that this costs more than the tolerance.
    tables, price = layer.layout.layer.row_tables, layer.rule.price
    decodes = price <= HIGHEST_TESTED_PRICE and not (price and tables and tables.energy)
    oracle = partial(work.pool.run, layer.index)
    for path, error in try_paths(layer, oracle, decodes):
        if error > TOLERANCE:
            raise HybridMoEError(
                f"The self-test failed on {work.device.name}: layer {layer.index}'s {path} is "
                f"{error:.0%} from the CPU's result, so nothing will be served. Run `hybrid-moe "
                "doctor`, and report what it prints."
            )
