"""A layer's running counts: one flat int64 array, to which the CPU layer and the router add."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.routing.plan import Plan, couples


def counts_size(experts: int) -> int:
    return 4 + 3 * experts + experts**2


class Counts(NamedTuple):
    """Views of the array, in its order. Padding is not counted."""

    tokens: np.ndarray  # [prefill, decode]
    critical: np.ndarray  # [prefill, decode]: critical pairs that ran
    uses: np.ndarray  # [expert]: the pairs routed to it, skipped ones too
    blocks: np.ndarray  # [expert]: the blocks that they ran
    critical_blocks: np.ndarray  # [expert]: those of them that read the residual
    couples: np.ndarray  # [stronger expert, weaker expert]

    @classmethod
    def of(cls, flat: np.ndarray) -> Self:
        experts = math.isqrt(len(flat) - 4) - 1
        *vectors, square = np.split(flat, np.cumsum([2, 2, experts, experts, experts]))
        return cls._make([*vectors, square.reshape(experts, experts)])


def count_couples(experts: Tensor, gates: Tensor, size: int) -> np.ndarray:
    """int64 [stronger, weaker], from chosen experts and gates [tokens, top_k]."""
    stronger, weaker = couples(experts, gates)
    known = (stronger.minimum(weaker) >= 0) & (stronger.maximum(weaker) < size)
    return (stronger * size + weaker)[known].bincount(minlength=size**2).view(size, size).numpy()


def expert_uses(couple_counts: np.ndarray) -> np.ndarray:
    """[..., expert], from [..., stronger, weaker]."""
    return couple_counts.sum(-1) + couple_counts.sum(-2) - couple_counts.diagonal(0, -2, -1)


def add_plan(flat: Tensor, plan: Plan, flags: Tensor) -> None:
    """What the native code and the router kernel do, in torch."""
    counts = Counts.of(flat.numpy())
    size, real = len(counts.uses), flags & TokenFlag.PADDING.value == 0
    experts, gates, critical, blocks, _ = (field[real] for field in plan)
    phases = (flags[real] & TokenFlag.DECODE.value != 0).long()
    known = (experts >= 0) & (experts < size)
    critical = critical & known & (blocks > 0)
    np.add.at(counts.tokens, phases.numpy(), 1)
    np.add.at(counts.critical, phases.numpy(), critical.sum(1).numpy())
    for total, values in (
        (counts.uses, torch.ones_like(blocks)),
        (counts.blocks, blocks),
        (counts.critical_blocks, blocks * critical),
    ):
        np.add.at(total, experts[known].numpy(), values[known].numpy())
    counts.couples[:] += count_couples(experts, gates, size)
