"""Formats with a row for each neuron, down included, so that each row can be read to its own depth.

A row is stored as planes of two bits a weight. The first is the base, and the rest the residual.
A later plane may cover only the first rows of each block. So for these formats, an expert's `bits`
say for each projection how many of those rows have a second plane, and how many a third.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.formats.base import QuantFormat, RowTables, StoredMatrix
from vllm_hybrid_moe.formats.blocks import gate_up_by_block
from vllm_hybrid_moe.layout import DOWN, GROUP, PLANE_BITS


class CodedRows(NamedTuple):
    """One projection of an expert, with its rows as `neuron_rows` has them."""

    planes: Tensor  # uint8 [plane, rows, columns / 4]
    scales: Tensor  # uint8 [blocks, bytes]

    def parts(self, covered: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Base, residual and scales. A block of a matrix has its second plane, then its third."""
        base, *later = self.planes.unflatten(1, (-1, GROUP))
        kept = (plane[:, :rows] for plane, rows in zip(later, covered, strict=False))
        return base.flatten(), torch.cat([base[:, :0], *kept], 1).flatten(), self.scales.flatten()


class RowFormat(QuantFormat):
    by_neuron = True
    # By depth: see layout.py.
    errors: ClassVar[tuple[float, ...]]
    # As in RowTables, where there is no calibration.
    base_gain: ClassVar[float] = 1.0

    def code_bytes(self, bits: np.ndarray) -> np.ndarray:
        covered = bits.sum(-1, dtype=np.int64)
        return np.stack([np.full_like(covered, GROUP), covered], -1) * PLANE_BITS // 8

    def row_tables(self, hidden: int) -> RowTables:
        return RowTables(self.input_scale(hidden), torch.tensor([self.base_gain]), torch.zeros(1))

    @abstractmethod
    def decode_rows(self, matrix: StoredMatrix, planes: Tensor, depths: Tensor) -> Tensor:
        """float32 [rows, hidden], from planes as in CodedRows, and each row's depth [rows, 1]."""

    @abstractmethod
    def spreads(self, matrix: StoredMatrix) -> Tensor:
        """float32 [rows]: about the mean square of each one's weights, from the scales alone."""

    def decode(self, matrix: StoredMatrix) -> Tensor:
        base = matrix.base.view(-1, GROUP, matrix.hidden * PLANE_BITS // 8)
        planes = [base]
        if matrix.residual is not None:
            later = matrix.residual.view(len(base), sum(matrix.bits), base.shape[2])
            planes += [pad(p, (0, 0, 0, GROUP - p.shape[1])) for p in later.split(matrix.bits, 1)]
        depths = row_depths(matrix).repeat(len(base))[:, None]
        values = self.decode_rows(matrix, torch.stack(planes).flatten(1, 2), depths)
        if matrix.projection == DOWN:
            return values.view(-1, GROUP, matrix.hidden).mT.flatten(0, 1)
        return values * torch.where(depths == 1, matrix.base_gain, 1)


def stored_depths(covered: Sequence[int]) -> Tensor:
    """[GROUP]: the planes that each row of a block has."""
    return 1 + (torch.arange(GROUP)[:, None] < torch.tensor(list(covered))).sum(1)


def row_depths(matrix: StoredMatrix) -> Tensor:
    """[GROUP]: those that are read."""
    return stored_depths(matrix.bits).clamp(max=1 if matrix.residual is None else matrix.depth)


def neuron_rows(*matrices: Tensor) -> Tensor:
    """Matrices [neurons, columns], padded to whole blocks, and then taking turns block by block."""
    padded = [pad(m, (0, 0, 0, -len(m) % GROUP)) for m in matrices if len(m)]
    return gate_up_by_block(torch.cat(padded), len(padded[0]) // GROUP)


def digits(plane: Tensor) -> Tensor:
    """uint8 [..., 4 * bytes]: weight 4b + s has bits 2s and 2s + 1 of byte b."""
    return (plane[..., None] >> torch.arange(0, 8, PLANE_BITS, dtype=torch.uint8) & 3).flatten(-2)
