"""RapidMoE's own recipe: an IQ1_M base, a Q2_K residual for gate and up, and down again in Q4_K."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.base import QuantFormat, StoredMatrix
from vllm_hybrid_moe.formats.blocks import (
    ExpertPlanes,
    down_by_block,
    gate_up_by_block,
    join_parts,
    stack_expert,
)
from vllm_hybrid_moe.formats.expert import Expert, Importance
from vllm_hybrid_moe.layout import GROUP, FormatKind, GpuDescriptor
from vllm_hybrid_moe.native.ggml import ggml, quantise_rows

# [projection][base, residual]: ggml's types, and their bytes for a superblock.
GGML_TYPES = (("IQ1_M", "Q2_K"), ("IQ1_M", "Q4_K"))
GGML_BYTES = ((56, 84), (56, 144))
SUPERBLOCK = 256
# ggml's searches break down on columns of no importance at all.
_MIN_IMPORTANCE = 1e-6
# Its scales are float16, and on a NaN it ends the process.
_LARGEST_WEIGHT = 6e4


class Paper(QuantFormat):
    number, name, recipe = 3, "ggml", "paper"
    bits = ((1, 2), (1, 4))
    residual_is_copy = (False, True)
    codebook_shape = (2048, 8)
    scale_bytes = 0  # A superblock holds its own.
    cpu_kernels = FormatKind.GGML
    gpu = GpuDescriptor(superblocks=True)
    conversion_seconds, slowdown = 400e-9, (45, 2.5)

    def code_bytes(self, bits: np.ndarray) -> np.ndarray:
        return np.broadcast_to(GGML_BYTES, bits.shape) * GROUP // SUPERBLOCK

    def codebook(self) -> Tensor:
        """IQ1_M's grid."""
        from gguf.quants import IQ1_M

        IQ1_M.init_grid()
        return torch.from_numpy(IQ1_M.grid).view(self.codebook_shape).to(torch.int8)

    def require_encoder(self) -> None:
        ggml()

    def encode(
        self, expert: Expert, bits: np.ndarray, input_scale: Tensor, importance: Importance | None
    ) -> ExpertPlanes:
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
        error = gate_up - _decode(base, base_type).view_as(gate_up)
        residual = _encode(error, residual_type, inputs)
        down_blocks = down_by_block(down, blocks).chunk(blocks)
        parts = list(zip(down_blocks, neurons.chunk(blocks), strict=True))
        downs = [torch.cat([_encode(m, name, each) for m, each in parts]) for name in down_types]
        no_scales = base[:0]
        return join_parts((base, residual, no_scales), (*downs, no_scales), blocks)

    def decode(self, matrix: StoredMatrix) -> Tensor:
        base_type, residual_type = GGML_TYPES[matrix.projection]
        if matrix.residual is None:
            values = _decode(matrix.base, base_type)
        else:
            values = _decode(matrix.residual, residual_type)
            if not self.residual_is_copy[matrix.projection]:
                values += _decode(matrix.base, base_type)
        return values.view(matrix.rows, matrix.columns)


PAPER = Paper()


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
