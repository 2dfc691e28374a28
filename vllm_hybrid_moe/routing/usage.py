"""What plans ask for: bits read and critical experts."""

from collections import Counter
from statistics import fmean

import numpy as np
import torch

from vllm_hybrid_moe.pack.layer import LayerShape, Plane, bits_for_each_weight
from vllm_hybrid_moe.routing.plan import Plan

# Measured on Granite at the default price, scales aside, and at the level `fast`.
DECODING_BITS, FAST_BITS = 2.8, 2.2


def chosen_share(shape: LayerShape, bits: float = DECODING_BITS) -> float:
    """Of the bytes that selection decides on: about how many a pair with a price reads."""
    base, residual = (bits_for_each_weight([shape], p) for p in (Plane.BASE, Plane.RESIDUAL))
    always = base * (1 - 1 / (shape.activation_spec.input_matrices + 1))
    return float(np.clip((bits - always) / (base + residual - always), 0, 1))


def block_costs(shape: LayerShape) -> tuple[np.ndarray, np.ndarray]:
    """[expert]: the bytes that any pair reads of a block, and how many more a critical one does."""
    base, precise = shape.read_bytes
    return base, precise - base


class Usage:
    """Totals by layer, over plans with no padding token."""

    def __init__(self) -> None:
        self._bytes = self._weights = 0
        self._critical: Counter[int] = Counter()
        self._tokens: Counter[int] = Counter()

    def add(self, layer: int, shape: LayerShape, plan: Plan, unread_bytes: int = 0) -> None:
        """`unread_bytes` is what the plan's prices spared when it was run."""
        block = torch.from_numpy(shape.read_bytes)[plan.critical.long(), plan.experts]
        self._bytes += int((block * plan.blocks).sum()) - unread_bytes
        self._weights += plan.experts.numel() * shape.expert_weights
        self._critical[layer] += int((plan.critical & (plan.blocks > 0)).sum())
        self._tokens[layer] += len(plan.critical)

    @property
    def read_bits(self) -> float:
        """The bytes that the routed experts need, scales included, over their full weights."""
        return 8 * self._bytes / self._weights

    @property
    def critical_by_layer(self) -> dict[int, float]:
        return {layer: self._critical[layer] / tokens for layer, tokens in self._tokens.items()}

    @property
    def mean_critical(self) -> float:
        return fmean(self.critical_by_layer.values())
