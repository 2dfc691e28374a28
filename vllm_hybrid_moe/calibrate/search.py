"""The frontier search: the thresholds that meet a limit, from recorded gates alone."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.routing.latency import Estimator
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.routing.profile import Profile
from vllm_hybrid_moe.routing.usage import Usage

# Both rise by the same ratio, so a higher Θ never brings a lower Θ·α within reach.
THETAS = tuple(2 ** (step / 128) for step in range(-14 * 128, 8 * 128))
ALPHAS = tuple(2 ** (step / 128) for step in range(22 * 128))


class Limits(NamedTuple):
    """Whether what a phase asks for is within its limit."""

    prefill: Callable[[Usage], bool]
    decode: Callable[[Usage], bool]


def read_limits(bits: float) -> Limits:
    return Limits(*[lambda usage: usage.read_bits <= bits] * 2)


def relative_latency(estimate: Callable[[float], float], usage: Usage, top_k: int) -> float:
    """As a share of the time with every expert critical."""
    return fmean(map(estimate, usage.critical_by_layer.values())) / estimate(top_k)


def latency_limits(estimator: Estimator, top_k: int, prefill: float, decode: float) -> Limits:
    return Limits(
        lambda usage: relative_latency(estimator.prefill, usage, top_k) <= prefill + 1e-9,
        lambda usage: relative_latency(estimator.decode, usage, top_k) <= decode + 1e-9,
    )


class Routing(NamedTuple):
    """What the router chose on some windows: experts and gates are [layer, tokens, top_k]."""

    shapes: Mapping[int, LayerShape]
    experts: Tensor
    gates: Tensor
    window: int

    def usage(self, rules: Mapping[int, Rule], decode: bool = False) -> Usage:
        flags = torch.zeros(self.gates.shape[1], dtype=torch.uint8)
        if decode:
            flags[:] = TokenFlag.DECODE.value
        else:
            flags[:: self.window] = TokenFlag.FIRST.value
        usage = Usage()
        for row, (layer, shape) in enumerate(self.shapes.items()):
            if layer in rules:
                plan = make_plan(
                    self.experts[row], self.gates[row], flags, rules[layer], shape.blocks
                )
                usage.add(layer, shape, plan)
        return usage


def first_within(
    profile: Profile,
    routing: Routing,
    limits: Limits,
    thetas: Sequence[float] = THETAS,
    alphas: Sequence[float] = ALPHAS,
) -> Profile | None:
    """Cost falls and KL rises with Θ and with α, so the first pair within the limits is best.

    `profile` gives β and ω. None if no pair meets the limits with those.
    """

    def prefill_fits(theta: float) -> bool:
        return limits.prefill(routing.usage(replace(profile, theta=theta).rules()))

    def decode_fits(theta: float, alpha: float) -> bool:
        rules = replace(profile, theta=theta, alpha=alpha).rules()
        return limits.decode(routing.usage(rules, decode=True))

    first = bisect_left(thetas, True, key=lambda t: prefill_fits(t) and decode_fits(t, alphas[-1]))
    if first == len(thetas):
        return None
    theta = thetas[first]
    if decode_fits(theta, alphas[0]):
        return replace(profile, theta=theta, alpha=alphas[0])
    alpha = alphas[bisect_left(alphas, True, key=lambda alpha: decode_fits(theta, alpha))]
    return replace(profile, theta=theta, alpha=alpha)
