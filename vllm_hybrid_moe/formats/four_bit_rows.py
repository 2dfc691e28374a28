"""The codes of a 4-bit source in rows: two planes of its own bits, and its own scales."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.formats.base import StoredMatrix
from vllm_hybrid_moe.formats.blocks import ExpertPlanes, join_parts
from vllm_hybrid_moe.formats.expert import Expert, Importance
from vllm_hybrid_moe.formats.four_bit import SCALE_DTYPES, FourBit
from vllm_hybrid_moe.formats.int4 import Int4
from vllm_hybrid_moe.formats.mxfp4 import Mxfp4
from vllm_hybrid_moe.formats.rows import CodedRows, RowFormat, digits, neuron_rows
from vllm_hybrid_moe.layout import (
    DOWN,
    FOUR_BIT_ERRORS,
    FOUR_BIT_SPREAD,
    GROUP,
    INT4_ROW_LEVELS,
    MXFP4_ROW_LEVELS,
    FormatKind,
    GpuDescriptor,
    RowLevels,
    ScaleType,
    groups_in,
)


class FourBitRows(RowFormat, FourBit):
    """The base is the top two bits of codes that are in rising order."""

    bits = (GROUP, 0)
    errors = FOUR_BIT_ERRORS
    row_levels: ClassVar[RowLevels]
    # A row that is refined is read again from its base, but the others need not be.
    splits = True

    def encode(
        self, expert: Expert, bits: np.ndarray, input_scale: Tensor, importance: Importance | None
    ) -> ExpertPlanes:
        blocks = groups_in(len(expert.up.codes))
        inputs = [self.padded(matrix) for matrix in (expert.gate, expert.up) if len(matrix.codes)]
        gate_up = [neuron_rows(*part) for part in zip(*inputs, strict=True)]
        codes, *runs = (part.T for part in self.padded(expert.down))
        down = [codes, *map(in_sum_order, runs)]
        return join_parts(self._coded(blocks, *gate_up), self._coded(blocks, *down), blocks)

    def _coded(self, blocks: int, codes: Tensor, scales: Tensor, zeros: Tensor) -> ExpertPlanes:
        quads = torch.stack([codes >> 2, codes & 3]).unflatten(-1, (-1, 4))
        planes = quads[..., 0] | quads[..., 1] << 2 | quads[..., 2] << 4 | quads[..., 3] << 6
        runs = (scales, zeros) if self.zero_points else (scales,)
        stored = [run.flatten().view(torch.uint8).view(blocks, -1) for run in runs]
        return CodedRows(planes, torch.cat(stored, 1)).parts(self.bits)

    def _scales(self, matrix: StoredMatrix) -> tuple[Tensor, Tensor]:
        """And the levels of 0. Gate/up's are [rows, spans, 1], and down's [spans, 1, hidden]."""
        stored = matrix.scales.view(matrix.blocks, -1)
        size = self.scale_type.nbytes
        first_zero = stored.shape[1] * size // (size + self.zero_points)
        scales = self.scale_values(
            stored[:, :first_zero].flatten().view(SCALE_DTYPES[self.scale_type])
        )
        middles = torch.full_like(scales, self.row_levels.middle)
        if self.zero_points:
            middles = 2.0 * stored[:, first_zero:].flatten()

        def shaped(run: Tensor) -> Tensor:
            if matrix.projection != DOWN:
                return run.view(-1, matrix.hidden // self.span, 1)
            places = in_sum_order(torch.arange(matrix.hidden)[None])[0].argsort()
            return run.view(-1, 1, matrix.hidden)[..., places]

        return shaped(scales), shaped(middles)

    def decode_rows(self, matrix: StoredMatrix, planes: Tensor, depths: Tensor) -> Tensor:
        codes, table = digits(planes[0]), self.row_levels.base
        if depths.max() > 1:
            codes, table = 4 * codes + digits(planes[1]), self.row_levels.whole
        scales, middles = self._scales(matrix)
        levels = torch.tensor(table, dtype=torch.float32)[codes.int()]
        spans = (self.span, matrix.hidden) if matrix.projection == DOWN else (-1, self.span)
        return ((levels.view(len(scales), *spans) - middles) * scales / 2).view(codes.shape)

    def spreads(self, matrix: StoredMatrix) -> Tensor:
        spreads = (self._scales(matrix)[0] * FOUR_BIT_SPREAD).square().mean((1, 2))
        return spreads.repeat_interleave(self.span) if matrix.projection == DOWN else spreads


class Int4Rows(FourBitRows, Int4):
    number, name = 5, "int4 rows"
    row_levels = INT4_ROW_LEVELS
    cpu_kernels = FormatKind.INT4_ROWS
    # Halved, so that levels count as zero points do.
    gpu = GpuDescriptor(
        zero=Int4.zero,
        row_levels=tuple(tuple(level // 2 for level in plane) for plane in INT4_ROW_LEVELS[:2]),
    )


@dataclass(frozen=True)
class Mxfp4Rows(FourBitRows, Mxfp4):
    span: int = Mxfp4.span
    scale_type: ScaleType = Mxfp4.scale_type

    number, name = 6, "mxfp4 rows"
    row_levels = MXFP4_ROW_LEVELS
    cpu_kernels = FormatKind.MXFP4_ROWS
    gpu = GpuDescriptor(unit=0.5, zero=row_levels.middle, row_levels=row_levels[:2])


def in_rows(tiled: FourBit) -> FourBitRows:
    if isinstance(tiled, FourBitRows):
        return tiled
    kind = Int4Rows if isinstance(tiled, Int4) else Mxfp4Rows
    return kind(tiled.span, tiled.scale_type, tiled.zero_points)


def in_sum_order(rows: Tensor) -> Tensor:
    """Column 64p + 16j + 4i + s goes to [j, s, p, i], where the CPU's sums of down rows have it."""
    return rows.unflatten(1, (-1, 4, 4, 4)).permute(0, 2, 4, 1, 3).flatten(1)
