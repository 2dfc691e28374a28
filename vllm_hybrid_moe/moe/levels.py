"""What each level of quality reads when decoding, and what it is known to cost."""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

import torch

from vllm_hybrid_moe.layout import FAST_DISCOUNT, GROUP, LEVELS, MAX_DEPTH, TokenFlag
from vllm_hybrid_moe.moe.rules import SAFE_PRICE
from vllm_hybrid_moe.pack.layer import LayerShape, Plane, bits_for_each_weight
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.routing.profile import Profile
from vllm_hybrid_moe.routing.usage import DECODING_BITS, Usage

# Fitted on Granite: the bits read go with these powers of the price and of the share stored.
PRICE_POWER, STORED_POWER = -0.18, 1 / 3
DRAWN_TOKENS = 64


class Level(NamedTuple):
    read_bits: float
    # None if `tune` has not measured these rules. Then the bits are an estimate too.
    kl: float | None = None

    def __str__(self) -> str:
        if self.kl is None:
            return f"about {self.read_bits:.1f} bits"
        return f"{self.read_bits:.2f} bits at KL {self.kl:.3g}"


def _estimate(shape: LayerShape, rule: Rule, top_k: int, flag: int) -> float:
    draw = torch.Generator().manual_seed(0)
    scores = torch.randn(DRAWN_TOKENS, shape.experts, generator=draw)
    gates, experts = scores.softmax(-1).topk(min(top_k, shape.experts))
    flags = torch.full((DRAWN_TOKENS,), flag | TokenFlag.DECODE.value, dtype=torch.uint8)
    (usage := Usage()).add(0, shape, plan := make_plan(experts, gates, flags, rule, shape.blocks))
    if not plan.prices.any():
        return usage.read_bits
    price = rule.price * (FAST_DISCOUNT**2 if flag & TokenFlag.FAST else 1)
    # In a row format, `bits` has the rows of a block with each later plane.
    stored = 1 if shape.format.keeps_codes else (1 + 2 * shape.bits.mean() / GROUP) / MAX_DEPTH
    bits = DECODING_BITS * (price / SAFE_PRICE) ** PRICE_POWER * stored**STORED_POWER
    return min(usage.read_bits, float(bits) + bits_for_each_weight([shape], Plane.SCALES))


def levels_of(
    pack: Pack, rules: Mapping[int, Rule], top_k: int, profile: Profile | None
) -> dict[str, Level]:
    """A profile's figures count only while neither an edit nor a setting has changed its rules."""
    is_measured = profile and profile.levels and profile.levels_for == profile.rules_digest()
    if profile and is_measured and profile.rules().items() <= rules.items():
        return {name: Level(**profile.levels[name]) for name in LEVELS}
    return {
        name: Level(fmean(_estimate(pack.layers[n].shape, rules[n], top_k, flag) for n in rules))
        for name, flag in LEVELS.items()
    }
