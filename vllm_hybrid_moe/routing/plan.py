"""UMIA: from a token's gates to the precision and width of each of its experts."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import FAST_DISCOUNT, TokenFlag, Work

# Keeps a price finite.
LEAST_STRENGTH = 1e-12


class Plan(NamedTuple):
    """Every field is [tokens, top_k]."""

    experts: Tensor  # int32
    gates: Tensor  # float32: the weight of the expert's output
    critical: Tensor  # bool: base plus residual, or the base alone
    blocks: Tensor  # int32: the prefix of neuron blocks to run; 0 for a pair that is skipped
    # float32: what a critical pair asks of a row before it reads a plane (moe/selection.py).
    # At 0 it reads them all, and only formats with a row for each neuron take any other.
    prices: Tensor

    @classmethod
    def unpriced(cls, experts: Tensor, gates: Tensor, critical: Tensor, blocks: Tensor) -> Self:
        return cls(experts, gates, critical, blocks, torch.zeros_like(gates, dtype=torch.float32))

    def pool_work(self) -> Tensor:
        """The uint8 Work of each pair when no base is on a device."""
        return ((self.critical + Work.BASE.value) * (self.blocks > 0)).to(torch.uint8)


@dataclass(frozen=True)
class Rule:
    """One layer's rule. A pair's share is its gate, normalised over the token's top-k."""

    # The strongest `count` experts are critical whatever their share.
    count: int = 0
    # So is any whose share reaches Θ·β(layer)·γ(phase).
    prefill_threshold: float = math.inf
    decode_threshold: float = math.inf
    # The paper's variant: judge each rank by its mean share over the batch's tokens of that phase.
    token_averaged: bool = False
    # Ascending, one for each block: block b runs if the share reaches the b-th. Empty: all run.
    width_thresholds: tuple[float, ...] = ()
    # One for each expert: its shares count this many times against those thresholds. Empty: once.
    precision_weights: tuple[float, ...] = ()
    width_weights: tuple[float, ...] = ()
    # uint8 [is the weaker of its couple, expert, partner]: how many halves of its width are cut.
    tiers: bytes = field(default=b"", repr=False)
    # Of a decoding token's critical pair whose weighted share is 1 / top_k. Others' go inversely
    # with the square of theirs.
    price: float = 0.0

    def require_fit(self, experts: int, blocks: int) -> None:
        """Kernels index these tables unchecked."""
        if (
            len(self.width_thresholds) > blocks
            or {len(self.precision_weights), len(self.width_weights)} - {0, experts}
            or len(self.tiers) not in (0, 2 * experts**2)
        ):
            raise HybridMoEError(
                f"The rule's tables are not for {experts} experts of {blocks} blocks. Use the "
                "profile made for this model."
            )


def couples(experts: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """The stronger and the weaker expert of each couple, as int64 [tokens, ⌈top_k / 2⌉].

    A token's strongest expert goes with its weakest, and so on inwards. A middle one has itself.
    """
    ranked = experts.long().gather(1, _by_share(gates)[2])
    count = (experts.shape[1] + 1) // 2
    return ranked[:, :count], ranked.flip(1)[:, :count]


def _by_share(gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The shares, the same with the strongest first, and that order."""
    share = gates.float() / gates.float().sum(-1, keepdim=True)
    ordered, order = share.sort(dim=-1, descending=True, stable=True)
    return share, ordered, order


def _weighted(shares: Tensor, weights: tuple[float, ...], experts: Tensor) -> Tensor:
    return shares * shares.new_tensor(weights)[experts.long()] if weights else shares


def _halves_cut(tiers: bytes, experts: Tensor, order: Tensor, rank: Tensor) -> Tensor:
    count, mirrored = math.isqrt(len(tiers) // 2), rank.shape[1] - 1 - rank
    table = torch.tensor(np.frombuffer(tiers, np.uint8), device=experts.device)
    experts = experts.long()
    partners = experts.gather(1, order.gather(1, mirrored))
    cuts = table.view(2, count, count)[(rank > mirrored).long(), experts, partners]
    return cuts * (partners >= 0)


def make_plan(experts: Tensor, gates: Tensor, flags: Tensor, rule: Rule, blocks: int) -> Plan:
    """`flags` holds each token's TokenFlag as uint8, and `blocks` is an expert's full width.

    A negative id is no expert's, and gets no work.
    """
    first, decode, padding, fast = ((flags & flag.value).bool()[:, None] for flag in TokenFlag)
    share, ordered, order = _by_share(gates)
    rank = order.argsort(-1)

    judged = share
    if rule.token_averaged:
        decode_mean, prefill_mean = (
            torch.where(rows, ordered, 0).sum(0) / rows.sum()
            for rows in (decode & ~padding, ~decode & ~padding)
        )
        judged = torch.where(decode, decode_mean[rank], prefill_mean[rank])
    top_k, fast = experts.shape[1], fast & decode
    discount = torch.where(fast, FAST_DISCOUNT, 1)
    judged = _weighted(judged, rule.precision_weights, experts) / discount
    count = rule.count // discount if rule.count < top_k else top_k
    threshold = torch.where(decode, rule.decode_threshold, rule.prefill_threshold)
    critical = (first | (rank < count) | (judged >= threshold)) & ~padding

    width = torch.full_like(experts, blocks, dtype=torch.int32)
    worth = _weighted(share, rule.width_weights, experts)
    for width_threshold in rule.width_thresholds:
        width -= ((worth < width_threshold) & ~first).int()
    if rule.tiers:
        halves = 2 - _halves_cut(rule.tiers, experts, order, rank).int() * ~first
        width = width.minimum((blocks * halves + 1) // 2)
    strength = _weighted(share, rule.precision_weights, experts) / discount * top_k
    prices = rule.price / strength.square().clamp(min=LEAST_STRENGTH)
    prices = prices.where(critical & decode & ~first, 0) if rule.price else torch.zeros_like(share)
    width *= ~padding & (experts >= 0)
    return Plan(experts.int(), gates.float(), critical, width, prices)
