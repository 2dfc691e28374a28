"""Layers of real models' shapes, generated already packed, and routing for them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from vllm_hybrid_moe.formats import MXFP4, TRELLIS, in_rows
from vllm_hybrid_moe.formats.rotation import random_signs
from vllm_hybrid_moe.formats.trellis import even_cover
from vllm_hybrid_moe.layout import TRELLIS_SPREAD, ActivationSpec
from vllm_hybrid_moe.native.memory import allocate
from vllm_hybrid_moe.pack.layer import LayerShape, PackedLayer, Plane
from vllm_hybrid_moe.routing.plan import Plan


class Model(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.intermediate


MODELS = {
    "granite": Model(1024, 512, 32, 8),
    "qwen3-30b": Model(2048, 768, 128, 8),
    "deepseek-v3": Model(7168, 2048, 256, 8),
    "mixtral": Model(4096, 14336, 8, 2),
    "gpt-oss": Model(2880, 2880, 128, 4),
}
SHAPE_HELP = f"any of {list(MODELS)}, or hidden,intermediate,experts,top_k"
# Dealt to the experts in turn: 2.44 base bits and 4.56 in all, as in a calibrated pack.
CALIBRATED_MIX = ((2, 2), (3, 2), (2, 2), (2, 3), (3, 2), (2, 2), (3, 2), (2, 2))
_PATTERN_BYTES = 2**22
_TYPICAL_SCALE_BYTES = (140, 156)
_TYPICAL_E8M0_BYTES = (119, 123)
_GPT_OSS = ActivationSpec(limit=7.0, alpha=1.702, beta=1.0, biased=True)


def model_named(name: str) -> Model:
    return MODELS.get(name) or Model(*map(int, name.split(",")))


def fill(target: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    for start in range(0, len(target), len(pattern)):
        target[start : start + len(pattern)] = pattern[: len(target) - start]
    return target


def _random_planes(
    shape: LayerShape, scale_bytes: tuple[int, int], seed: int
) -> tuple[torch.Tensor, ...]:
    random = np.random.default_rng(seed)

    def plane(which: Plane) -> torch.Tensor:
        low, high = scale_bytes if which == Plane.SCALES else (0, 256)
        pattern = random.integers(low, high, _PATTERN_BYTES, np.uint8)
        return torch.from_numpy(fill(allocate(int(shape.offsets[which, -1])), pattern))

    return tuple(map(plane, Plane))


def synthetic_layer(
    model: Model, recipes: tuple[tuple[int, int], ...] = CALIBRATED_MIX, seed: int = 0
) -> PackedLayer:
    """Random codes, with scales that keep the output finite."""
    bits = np.resize(np.array(recipes, np.uint8), (model.experts, 2))
    shape = LayerShape(model.hidden, model.intermediate, np.stack([bits, bits], 1))
    planes = _random_planes(shape, _TYPICAL_SCALE_BYTES, seed)
    return PackedLayer(shape, random_signs(model.hidden), planes)


def synthetic_trellis_layer(model: Model, bits: float = 5, seed: int = 0) -> PackedLayer:
    """Random codes, with scales that make a unit input's products of unit size."""
    shape = LayerShape.uniform(model.experts, model.hidden, model.intermediate, TRELLIS)
    shape.bits[:] = even_cover(model.experts, bits)
    planes = _random_planes(shape, (0, 1), seed)
    # They differ, and so do the two ends' signs, so that a kernel that takes a wrong one shows.
    scales, random = planes[Plane.SCALES].view(torch.bfloat16), torch.Generator().manual_seed(seed)
    scales.uniform_(0.7, 1.3, generator=random).mul_(model.hidden**-0.5 / TRELLIS_SPREAD)
    tables = TRELLIS.row_tables(model.hidden)
    tables = tables._replace(output_scale=tables.output_scale.roll(1))
    return PackedLayer(shape, TRELLIS.input_scale(model.hidden), planes, row_tables=tables)


def synthetic_mxfp4_layer(model: Model, by_neuron: bool = False, seed: int = 0) -> PackedLayer:
    """As gpt-oss has them: MXFP4, biases and a clamped SwiGLU."""
    code = in_rows(MXFP4) if by_neuron else MXFP4
    shape = LayerShape.uniform(model.experts, model.hidden, model.intermediate, code, _GPT_OSS)
    tables = code.row_tables(model.hidden)
    biases = np.random.default_rng(0).standard_normal((model.experts, shape.bias_floats), "float32")
    planes = _random_planes(shape, _TYPICAL_E8M0_BYTES, seed)
    return PackedLayer(
        shape, torch.ones(model.hidden), planes, torch.from_numpy(biases), row_tables=tables
    )


LAYER_MAKERS: dict[str, Callable[..., PackedLayer]] = {
    "trellis": synthetic_trellis_layer,
    "nested": partial(synthetic_layer, recipes=((2, 2),)),
    "mxfp4": synthetic_mxfp4_layer,
    "mxfp4-rows": partial(synthetic_mxfp4_layer, by_neuron=True),
}


def random_routing(model: Model, tokens: int, random: np.random.Generator) -> np.ndarray:
    """int32 [tokens, top_k], with every expert as likely as any other."""
    order = random.random((tokens, model.experts)).argsort(-1)
    return np.ascontiguousarray(order[:, : model.top_k], np.int32)


def critical_share(shape: LayerShape, read_bits: float) -> float:
    """Of the pairs, for a token to read `read_bits` for each routed weight."""
    base, residual, scales = 8 * shape.offsets[:, -1] / (shape.experts * shape.expert_weights)
    return float(np.clip((read_bits - base - scales) / residual, 0, 1))


def plan_for(shape: LayerShape, experts: np.ndarray, share: float, step: int = 0) -> Plan:
    """Over the steps, exactly `share` of the pairs are critical, spread evenly."""
    counts = np.floor((np.arange(experts.size + 1) + step * experts.size) * share)
    critical = torch.from_numpy(np.diff(counts).reshape(experts.shape) > 0)
    gates = torch.full(experts.shape, 1 / experts.shape[1])
    blocks = torch.full(experts.shape, shape.blocks, dtype=torch.int32)
    return Plan.unpriced(torch.from_numpy(experts), gates, critical, blocks)


def bytes_read(shape: LayerShape, plan: Plan) -> int:
    """Each expert counts once, however many tokens chose it."""
    base, residual, scales = np.diff(shape.offsets)
    chosen, precise = plan.experts.unique(), plan.experts[plan.critical].unique()
    return int((base + scales)[chosen.numpy()].sum() + residual[precise.numpy()].sum())
