"""RapidMoE's own recipe: an IQ1_M base, a Q2_K residual for gate and up, and down again in Q4_K."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.blocks import (
    ExpertPlanes,
    down_by_block,
    gate_up_by_block,
    join_parts,
    stack_expert,
)
from vllm_hybrid_moe.formats.expert import Expert
from vllm_hybrid_moe.layout import CODEBOOK_SHAPE, GGML_TYPES, GROUP
from vllm_hybrid_moe.native.ggml import quantise_rows

# ggml's searches break down on columns of no importance at all.
_MIN_IMPORTANCE = 1e-6
# Its scales are float16, and on a NaN it ends the process.
_LARGEST_WEIGHT = 6e4


class Importance(NamedTuple):
    """The mean square of an expert's inputs [hidden], and of its neurons."""

    inputs: Tensor
    neurons: Tensor


def codebook() -> Tensor:
    from gguf.quants import IQ1_M

    IQ1_M.init_grid()
    return torch.from_numpy(IQ1_M.grid).view(CODEBOOK_SHAPE).to(torch.int8)


def _decode(data: Tensor, name: str) -> Tensor:
    from gguf import GGMLQuantizationType, dequantize

    return torch.from_numpy(dequantize(data.numpy(), GGMLQuantizationType[name]))


def _encode(matrix: Tensor, name: str, importance: Tensor) -> Tensor:
    """Two rows go to ggml as one, so that any whole number of groups fills whole superblocks."""
    from gguf import GGMLQuantizationType

    pairs = matrix.reshape(len(matrix) // 2, -1)
    return quantise_rows(GGMLQuantizationType[name], pairs, importance.repeat(2))


def _padded_importance(energy: Tensor) -> Tensor:
    relative = energy.float().cpu() / energy.mean().clamp(min=1e-30).item()
    return pad(relative, (0, -len(energy) % GROUP)) + _MIN_IMPORTANCE


def quantise_as_paper(expert: Expert, importance: Importance | None) -> ExpertPlanes:
    if not all(matrix.abs().le(_LARGEST_WEIGHT).all() for matrix in expert):
        raise HybridMoEError("a weight is NaN, infinite or absurdly large")
    importance = importance or Importance(*map(torch.ones, expert.down.shape))
    if not all(energy.isfinite().all() for energy in importance):
        raise HybridMoEError("its activations on the calibration text are not finite")
    inputs, neurons = map(_padded_importance, importance)
    blocks = len(neurons) // GROUP
    gate_up, down = (pad(m.float(), (0, -m.shape[1] % GROUP)) for m in stack_expert(expert))
    gate_up = gate_up_by_block(gate_up, blocks)
    (base_type, residual_type), down_types = GGML_TYPES
    base = _encode(gate_up, base_type, inputs)
    residual = _encode(gate_up - _decode(base, base_type).view_as(gate_up), residual_type, inputs)
    parts = list(zip(down_by_block(down, blocks).chunk(blocks), neurons.chunk(blocks), strict=True))
    downs = [torch.cat([_encode(m, name, energy) for m, energy in parts]) for name in down_types]
    no_scales = base[:0]
    return join_parts((base, residual, no_scales), (*downs, no_scales), blocks)


def paper_values(base: Tensor, residual: Tensor | None, is_down: bool) -> Tensor:
    """The flat matrix that the superblocks stand for."""
    base_type, residual_type = GGML_TYPES[is_down]
    if residual is None:
        return _decode(base, base_type)
    precise = _decode(residual, residual_type)
    return precise if is_down else precise + _decode(base, base_type)
