"""Masking each routed pair, wholly or in part, and measuring what its layer's output loses."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from vllm_hybrid_moe.calibrate.evaluation import Judge
from vllm_hybrid_moe.calibrate.work import WorkFolder
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.moe.experts import Experts
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.routing.plan import Plan, couples
from vllm_hybrid_moe.routing.usage import block_costs

# A few tokens have outputs far above the rest, and would otherwise speak for their experts.
LARGEST_QUANTILE = 0.995
# An expert's own losses are blended with its layer's mean, which counts as this many pairs.
PRIOR_PAIRS = 16
# Likewise a couple's, with what its two experts lose elsewhere.
PRIOR_COUPLES = 2
_TINY = 1e-30


class Worth(NamedTuple):
    """The squared error that a byte saves, for a pair whose share is 1."""

    mean: float
    # Each expert's over the mean, as a factor on its shares.
    weights: tuple[float, ...]


class Ablation(NamedTuple):
    """One layer's. Every field is [tokens, top_k], and losses are squared errors of the output."""

    experts: Tensor
    shares: Tensor
    without_expert: Tensor
    without_residual: Tensor
    # On top of that, without the later half of the blocks.
    without_tail: Tensor

    def precision_worth(self, shape: LayerShape) -> Worth:
        return self._worth(self.without_residual, block_costs(shape)[1] * shape.blocks)

    def width_worth(self, shape: LayerShape) -> Worth:
        return self._worth(self.without_tail, block_costs(shape)[0] * (shape.blocks // 2))

    def _worth(self, losses: Tensor, sizes: np.ndarray) -> Worth:
        experts, sizes = self.experts.flatten().numpy(), sizes.clip(1)
        costs = self.shares.flatten().square().numpy() * sizes[experts]
        loss, cost = (
            np.bincount(experts, values, len(sizes)) + PRIOR_PAIRS * max(values.mean(), _TINY)
            for values in (_tempered(losses).flatten().double().numpy(), costs)
        )
        mean = loss.sum() / cost.sum()
        return Worth(float(mean), tuple(np.sqrt(loss / cost / mean).round(4).tolist()))

    def weaker_dominates(self, size: int) -> np.ndarray:
        """bool [stronger, weaker]: whether masking the weaker of that couple loses more."""
        losses, squares = _tempered(self.without_expert), self.shares.square()
        worth = self._worth(self.without_expert, np.ones(size))
        usual = worth.mean * np.square(worth.weights)
        slots = couples(torch.arange(losses.shape[1]).expand_as(losses), self.shares)
        stronger, weaker = (self.experts.long().gather(1, role).flatten() for role in slots)

        def lost(role: Tensor, prior: np.ndarray) -> np.ndarray:
            own = (stronger * size + weaker).bincount(losses.gather(1, role).flatten(), size**2)
            prior = PRIOR_COUPLES * prior * float(squares.gather(1, role).mean())
            return own.view(size, size).numpy() + prior

        return lost(slots[1], usual[None, :]) > lost(slots[0], usual[:, None])


def _tempered(losses: Tensor) -> Tensor:
    return losses.clamp(0, float(losses.abs().quantile(LARGEST_QUANTILE)))


def ablate(
    experts: Experts, layer: int, x: Tensor, chosen: Tensor, gates: Tensor, in_part: bool = True
) -> tuple[Tensor, Ablation]:
    """Also gives the layer's precise output. Unless `in_part`, the last two losses are 0."""
    run = experts.pool.run
    blocks, y, losses = experts.pack.layers[layer].shape.blocks, torch.zeros_like(x), []
    cuts = ((False, blocks), (False, blocks - blocks // 2)) if in_part else ()
    for slot in torch.eye(chosen.shape[1], dtype=torch.int32):
        alone = slot.expand_as(chosen)
        precise, *parts = (
            run(layer, x, Plan.unpriced(chosen, gates, alone.bool() & critical, alone * width))
            for critical, width in ((True, blocks), *cuts)
        )
        base, narrow = parts or (precise, precise)
        y += precise
        whole, coarse, both = ((precise - kept).square().sum(1) for kept in (0, base, narrow))
        losses.append(torch.stack([whole, coarse, both - coarse]))
    return y, Ablation(chosen, gates / gates.sum(1, keepdim=True), *torch.stack(losses, -1))


def ablations(judge: Judge, windows: Tensor, work: WorkFolder) -> dict[int, Ablation]:
    """In one pass. A sequence's first token is left out, since it is never cut."""
    model, layers = judge.model, judge.shapes
    if not all(work.has(f"ablation-{layer}") for layer in layers):
        bar = tqdm(desc="Masking experts", total=len(layers), unit="layer", leave=False, delay=1)

        def run(layer: int, x: Tensor, chosen: Tensor, gates: Tensor, flags: Tensor) -> Tensor:
            given = x.cpu(), chosen.int().cpu(), gates.cpu()
            # A price needs no worth of a residual or a tail.
            y, found = ablate(judge.experts, layer, *given, in_part=not judge.by_neuron)
            later = flags & TokenFlag.FIRST.value == 0
            work.save(f"ablation-{layer}", **{k: v[later] for k, v in found._asdict().items()})
            bar.update()
            return y

        with bar, model.using(run):
            model.advance(model.embed(windows), range(len(model.layers)))
    return {layer: Ablation(**work.load(f"ablation-{layer}")) for layer in layers}
