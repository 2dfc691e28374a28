"""What sets each layer's thresholds apart: β, and the price of each block of neurons."""

from statistics import geometric_mean

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from vllm_hybrid_moe.adapters.transformers import split_layers
from vllm_hybrid_moe.calibrate.ablation import Worth
from vllm_hybrid_moe.calibrate.evaluation import Judge, divergence
from vllm_hybrid_moe.calibrate.search import Routing
from vllm_hybrid_moe.calibrate.work import WorkFolder
from vllm_hybrid_moe.routing.plan import Rule

ALL_BASE, ALL_CRITICAL = Rule(), Rule(prefill_threshold=0.0, decode_threshold=0.0)
# Keeps β finite where a layer has no residual, or none that matters.
_LEAST = 1e-6
# Below 1, since a few hundred tokens give a layer's KL only roughly.
ROW_BETA_POWER = 0.8


def layer_divergences(judge: Judge, windows: Tensor, work: WorkFolder) -> dict[int, float]:
    """The KL that each layer's residual saves. A layer's run starts at that layer."""
    model, layers = judge.model, list(judge.shapes)
    precise = dict.fromkeys(layers, ALL_CRITICAL)
    if missing := [layer for layer in layers if not work.has(f"layer-{layer}")]:
        with model.using(split_layers(judge.experts, precise)):
            stream, reached = model.embed(windows), 0
            reference = list(model.log_probabilities(model.finish(stream)))
            for layer in tqdm(missing, "Weighing layers", unit="layer"):
                stream, reached = model.advance(stream, range(reached, layer)), layer
                with model.using(split_layers(judge.experts, precise | {layer: ALL_BASE})):
                    variant = model.log_probabilities(model.finish(stream, layer))
                kl = torch.cat(list(map(divergence, reference, variant)), 1).mean()
                work.save(f"layer-{layer}", kl=kl)
    return {layer: max(_LEAST, float(work.load(f"layer-{layer}")["kl"])) for layer in layers}


def scaled_to_one(values: dict[int, float]) -> dict[int, float]:
    mean = geometric_mean(values.values())
    return {layer: value / mean for layer, value in values.items()}


def _residual_bits(routing: Routing, layer: int) -> float:
    base, both = (routing.usage({layer: rule}, True).read_bits for rule in (ALL_BASE, ALL_CRITICAL))
    return max(_LEAST, both - base)


def paper_beta(divergences: dict[int, float]) -> dict[int, float]:
    return scaled_to_one({layer: 1 / kl for layer, kl in divergences.items()})


def row_beta(divergences: dict[int, float]) -> dict[int, float]:
    """Prices are in a layer's own energy, so with 1 / KL a byte would save the same KL in each."""
    return scaled_to_one({layer: kl**-ROW_BETA_POWER for layer, kl in divergences.items()})


def priced_beta(divergences: dict[int, float], routing: Routing) -> dict[int, float]:
    """The β at which a residual byte saves the same KL in every layer.

    A pair's part in its layer's KL goes with the square of its share, hence the square root.
    """
    shares = routing.gates.float() / routing.gates.float().sum(-1, keepdim=True)
    squares = dict(zip(routing.shapes, shares.square().mean((1, 2)).tolist(), strict=True))
    prices = {n: _residual_bits(routing, n) * squares[n] / kl for n, kl in divergences.items()}
    return scaled_to_one({layer: price**0.5 for layer, price in prices.items()})


def block_factors(precision: Worth, width: Worth, energy: Tensor) -> tuple[float, ...]:
    """The share at which a block's base is worth its bytes, over that at which a residual is.

    `energy` is each block's. The first block always runs: no expert is ever dropped.
    """
    energies = np.maximum(energy.numpy(), _LEAST * max(float(energy.sum()), _LEAST))
    if len(energies) == 1:
        return (0.0,)
    worths = width.mean * energies[1:] / energies[-(len(energies) // 2) :].mean()
    # With no residual to compare with, width must still be able to give.
    ratios = np.sqrt(max(precision.mean, width.mean / 1000) / worths)
    return (0.0, *np.maximum.accumulate(ratios).round(6).tolist())
