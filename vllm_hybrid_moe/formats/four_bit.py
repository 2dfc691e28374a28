"""The codes of a source that is 4-bit already, split into base and residual with nothing lost."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.base import QuantFormat, StoredMatrix
from vllm_hybrid_moe.formats.blocks import ExpertPlanes, down_by_block, gate_up_by_block, join_parts
from vllm_hybrid_moe.formats.expert import CodedMatrix, Expert, Importance
from vllm_hybrid_moe.formats.tiles import pack_codes, pack_scales, unpack_codes, unpack_scales
from vllm_hybrid_moe.layout import GROUP, TILE_ROWS, ScaleType, groups_in

SCALE_DTYPES = {
    ScaleType.BYTE: torch.uint8,
    ScaleType.E8M0: torch.uint8,
    ScaleType.FLOAT16: torch.float16,
    ScaleType.BFLOAT16: torch.bfloat16,
    ScaleType.FLOAT32: torch.float32,
}
# With a larger scale, a weight would overflow the float16 of a GPU's prefill.
LARGEST_SCALE = 2.0**12


class FourBit(QuantFormat):
    """The base is the top three bits of codes that are in rising order."""

    bits: ClassVar[tuple] = (3, 1)
    keeps_codes = True
    slowdown = (1.3, 1.15)
    # The code of 0, where no zero point is stored.
    zero: ClassVar[int]

    def in_rising_order(self, codes: Tensor) -> Tensor:
        return codes

    def scale_values(self, scales: Tensor) -> Tensor:
        return scales.float()

    @abstractmethod
    def levels(self, codes: Tensor, zeros: Tensor | int, precise: bool) -> Tensor:
        """The weights at a scale of 1, from whole codes or from the base's."""

    def encode(
        self, expert: Expert, bits: np.ndarray, input_scale: Tensor, importance: Importance | None
    ) -> ExpertPlanes:
        blocks = groups_in(len(expert.up.codes))
        inputs = [self.padded(matrix) for matrix in (expert.gate, expert.up) if len(matrix.codes)]
        gate_up = [gate_up_by_block(torch.cat(part), blocks) for part in zip(*inputs, strict=True)]
        down = [down_by_block(part, blocks) for part in self.padded(expert.down)]
        return join_parts(self._tiles(*gate_up), self._tiles(*down), blocks)

    def padded(self, matrix: CodedMatrix) -> tuple[Tensor, Tensor, Tensor]:
        """Codes, and a scale and a zero point for each span, in whole groups."""
        codes, scales, zeros, group, _ = matrix
        rows, columns = codes.shape
        has_stray_zeros = zeros is not None and not self.zero_points
        if scales.dtype != SCALE_DTYPES[self.scale_type] or has_stray_zeros:
            raise HybridMoEError("its scales or zero points are unlike those of the other experts")
        if group % self.span and group < columns:
            raise HybridMoEError(f"it has groups of {group}, unlike the other experts")
        if not self.scale_values(scales).isfinite().all():
            raise HybridMoEError("a scale is NaN or infinite")
        if zeros is None:
            zeros = torch.full(scales.shape, self.zero, dtype=torch.uint8)
        starts = torch.arange(0, groups_in(columns) * GROUP, self.span)
        of_span = starts.clamp(max=columns - 1) // group
        below, beside = (0, -rows % GROUP), (0, -columns % GROUP)
        codes = pad(self.in_rising_order(codes), (*beside, *below), value=self.zero)
        scales = pad(scales[:, of_span], (0, 0, *below))
        zeros = pad(zeros[:, of_span], (0, 0, *below), value=self.zero)
        # A base cannot be zero by its code, and sources give a span of zeros any scale they like.
        spans = codes.view(len(codes), -1, self.span)
        scales = scales.masked_fill((spans.amax(-1) == zeros) & (spans.amin(-1) == zeros), 0)
        if self.scale_values(scales).abs().max() > LARGEST_SCALE:
            raise HybridMoEError(f"a scale is above {LARGEST_SCALE:g}, which is absurdly large")
        return codes, scales, zeros

    def _tiles(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> ExpertPlanes:
        tiles = codes.numel() // (TILE_ROWS * GROUP)
        runs = (scales, zeros) if self.zero_points else (scales,)
        plane = torch.cat([pack_scales(run).view(torch.uint8).view(tiles, -1) for run in runs], 1)
        return pack_codes(codes >> 1, 3), pack_codes(codes & 1, 1), plane.flatten()

    def decode(self, matrix: StoredMatrix) -> Tensor:
        size, spans = (matrix.rows, matrix.columns), (matrix.rows, matrix.columns // self.span)
        tiles = matrix.scales.view(-1, TILE_ROWS * self.scale_bytes)
        first_zero = TILE_ROWS * GROUP // self.span * self.scale_type.nbytes
        stored_scales = tiles[:, :first_zero].flatten().view(SCALE_DTYPES[self.scale_type])
        scales = self.scale_values(unpack_scales(stored_scales, *spans))[..., None]
        zeros: Tensor | int = self.zero
        if self.zero_points:
            zeros = unpack_scales(tiles[:, first_zero:].flatten(), *spans)[..., None]
        codes = unpack_codes(matrix.base, 3, *size)
        if matrix.residual is not None:
            codes = 2 * codes + unpack_codes(matrix.residual, 1, *size)
        levels = self.levels(codes.view(*spans, -1), zeros, precise=matrix.residual is not None)
        return (levels * scales).view(size)
