"""NVFP4: E2M1 numbers, an E4M3 scale for every 16, and a global scale for each matrix."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.base import StoredMatrix
from vllm_hybrid_moe.formats.blocks import ExpertPlanes
from vllm_hybrid_moe.formats.expert import CodedMatrix, Expert, Importance
from vllm_hybrid_moe.formats.four_bit_rows import Mxfp4Rows
from vllm_hybrid_moe.layout import (
    GLOBAL_SCALE_BYTES,
    GROUP,
    SCALE_SHIFT,
    FormatKind,
    ScaleType,
    groups_in,
)


@dataclass(frozen=True)
class Nvfp4Rows(Mxfp4Rows):
    """It has no tiled form."""

    span: int = 16
    scale_type: ScaleType = ScaleType.BYTE

    number, name = 7, "nvfp4 rows"
    global_scale_bytes = GLOBAL_SCALE_BYTES
    cpu_kernels = FormatKind.NVFP4_ROWS

    def scale_values(self, scales: Tensor) -> Tensor:
        return (scales.short() << SCALE_SHIFT).view(torch.half).float()

    def padded(self, matrix: CodedMatrix) -> tuple[Tensor, Tensor, Tensor]:
        """A scale's sign becomes a fifth bit of exponent, so that no kernel meets a subnormal."""
        halves = matrix.scales.half()
        if (halves < 0).any():
            raise HybridMoEError("a scale is negative")
        scales = (halves.view(torch.int16) >> SCALE_SHIFT).byte()
        return super().padded(matrix._replace(scales=scales))

    def encode(
        self, expert: Expert, bits: np.ndarray, input_scale: Tensor, importance: Importance | None
    ) -> ExpertPlanes:
        base, residual, scales = super().encode(expert, bits, input_scale, importance)
        blocks, ends = groups_in(len(expert.up.codes)), []
        for whole in (matrix.global_scales for matrix in expert if len(matrix.codes)):
            if (whole != whole[0]).any():
                raise HybridMoEError("the rows of a matrix have different global scales")
            pair = whole[0].contiguous().view(torch.uint8)
            ends.append(pad(pair, (0, GLOBAL_SCALE_BYTES - len(pair))).expand(blocks, -1))
        *inputs, down = scales.view(blocks, len(ends), -1).unbind(1)
        return base, residual, torch.cat([*inputs, *ends[:-1], down, ends[-1]], 1).flatten()

    def _scales(self, matrix: StoredMatrix) -> tuple[Tensor, Tensor]:
        stored, each = matrix.scales.view(matrix.blocks, -1), GROUP * matrix.hidden // self.span
        matrices = stored.shape[1] // (each + GLOBAL_SCALE_BYTES)
        own, ends = (part.flatten() for part in stored.tensor_split([matrices * each], 1))
        scales, middles = super()._scales(matrix._replace(scales=own))
        whole = ends.view(torch.float32).view(matrix.blocks * matrices, -1)
        # In this order, it rounds as the library that wrote it does.
        both = scales.reshape(len(whole), -1) * whole[:, :1] / whole[:, 1:2]
        return both.view(scales.shape), middles


NVFP4 = Nvfp4Rows()
