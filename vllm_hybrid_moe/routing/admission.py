"""What it is worth to hold an expert on the device: the bytes that it saves, and how often."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from vllm_hybrid_moe.layout import GATE_UP, Work
from vllm_hybrid_moe.pack.layer import LayerShape, Plane, by_layer
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.usage import chosen_share

# In decode steps of one token: how far back the estimate of use looks, and what a guess counts for.
MEMORY, GUESS = 35.0, 4.0


class Tiers(NamedTuple):
    """Tier 0 is an expert's base slot, and tier 1 the residual slot that makes it whole.

    The first two arrays are [tier, expert].
    """

    sizes: np.ndarray  # int64; 0 for what is never held
    savings: np.ndarray  # the bytes that the pool need not read, for a decoding pair
    is_joined: np.ndarray  # bool [expert]: the base alone is the worse buy, so tier 0 is both slots

    @classmethod
    def of(cls, shape: LayerShape, rule: Rule, top_k: int, blocks: int) -> Self:
        """For slots of so many blocks."""
        sizes, savings = shape.slot_bytes * blocks, slot_savings(shape, rule, top_k) * blocks
        if not shape.format.can_be_held_whole:
            return cls(sizes * [[1], [0]], savings * [[1], [0]], sizes[0] == 0)
        is_joined = savings[1] * sizes[0] >= savings[0] * sizes[1]
        sizes, savings = (np.where(is_joined, [a.sum(0), 0 * a[0]], a) for a in (sizes, savings))
        return cls(sizes, savings, is_joined)

    @classmethod
    def stacked(cls, layers: Iterable[Self]) -> Self:
        """With a layer before each array's expert."""
        return cls(*(by_layer(field) for field in zip(*layers, strict=True)))


def slot_savings(shape: LayerShape, rule: Rule, top_k: int) -> np.ndarray:
    """[base or residual slot, expert]: bytes of a block, as a mean over decoding pairs."""
    # A threshold passes about half of the pairs.
    critical = max(rule.count / top_k, (rule.decode_threshold < math.inf) / 2)
    critical = 1 if rule.decode_threshold <= 0 else critical
    (plain, full), gate_up = shape.read_bytes, shape.part_bytes[Plane.BASE, :, GATE_UP]
    chosen = chosen_share(shape) if rule.price else 1
    full = full - (1 - chosen) * (full - gate_up - shape.block_bytes[Plane.SCALES])
    if shape.format.by_neuron and shape.format.keeps_codes:
        gate_up = gate_up * (1 - chosen)  # A row that is refined is read again from its base.
    on_plain, on_critical = (work != Work.SKIP for work in shape.format.with_base)
    by_base = (1 - critical) * plain * on_plain + critical * gate_up * on_critical
    return np.stack([by_base, (1 - critical) * plain + critical * full - by_base])


class RecentUse:
    """`chances` [layer, expert] estimates that of the next token's being routed to each."""

    def __init__(self, shares: np.ndarray, top_k: int, exists: np.ndarray | bool = True) -> None:
        """`shares` is a guess at how each layer's pairs are spread, in any unit."""
        exists = np.broadcast_to(exists, shares.shape)
        self._even = (exists * top_k / exists.sum(1, keepdims=True)).astype(np.float32)
        self._variance = (self._even * (1 - self._even)).mean(1, keepdims=True)
        self._top_k, self._evidence = top_k, np.full((len(shares), 1), GUESS)
        self.chances = (shares * top_k / shares.sum(1, keepdims=True)).astype(np.float32)
        # The averages as counted, and the variance that they would have if routing were even.
        self._rates, self._noise = self.chances.copy(), np.zeros_like(self._evidence)

    def note(self, uses: np.ndarray, layers: slice = slice(None)) -> None:
        """`uses` counts the pairs since the last call, prefill's included."""
        tokens, even = uses.sum(1, keepdims=True) / self._top_k, self._even[layers]
        # Many tokens at once say more than one, but less than as many steps would.
        evidence = self._evidence[layers] + (news := np.sqrt(tokens))
        self._evidence[layers] = np.minimum(evidence, MEMORY)
        weight, tokens, rates = news / evidence, np.maximum(tokens, 1), self._rates[layers]
        rates += (uses / tokens - rates) * weight
        variance = self._variance[layers]
        noise = (1 - weight) ** 2 * self._noise[layers] + weight**2 * variance / tokens
        self._noise[layers] = noise
        # With many experts, much of the spread is luck. Believing it would buy the wrong slots.
        trust = max(0, 1 - noise.mean() / max(np.square(rates - even).mean(), 1e-12))
        self.chances[layers] = even + trust * (rates - even)
