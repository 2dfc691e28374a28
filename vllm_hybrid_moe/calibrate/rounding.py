"""Error-compensated rounding of one matrix to the nested grid.

An error E costs trace(G E H Eᵀ), where H is the second moment of the inputs and G says what each
output is worth. Factoring H and G turns that into a sum of squares, one for each weight, in which
each weight can make up for the errors of those before it (LDLQ, on both sides).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_hybrid_moe.formats.expert import CodedMatrix
from vllm_hybrid_moe.layout import GROUP
from vllm_hybrid_moe.native.rounding import round_with_feedback

# Of the mean diagonal. The base may stray only as far as the precise reading can bear, so it is
# asked to correct only the directions that matter most.
BASE_DAMPING, PRECISE_DAMPING = 0.25, 0.1
# What a squared error of the base counts for, beside one of the precise reading. Fitting the
# residual to a frozen base, the limit of a large weight, doubles the precise error.
BASE_WEIGHT = 0.06
SCALE_STEPS = range(-2, 1)
# Rows pass their errors on in bands of this many.
BAND = 128


class Feedback(NamedTuple):
    """For the base and for the precise reading: how each index weighs the errors before it."""

    weights: Tensor  # [2, size, size], read below the diagonal
    costs: Tensor  # [2, size]


def factor(
    moment: Tensor, band: int = 1, dampings: tuple[float, float] = (BASE_DAMPING, PRECISE_DAMPING)
) -> Feedback:
    """moment = Lᵀ D L with L unit lower triangular, in blocks of `band`."""
    size = len(moment)
    moment = (moment / moment.diagonal().mean().clamp(min=1e-30)).flip(0, 1)
    damped = moment.repeat(2, 1, 1)
    damped.diagonal(dim1=1, dim2=2).add_(moment.new_tensor(dampings)[:, None])
    lower = torch.linalg.cholesky(damped).mT.flip(1, 2)
    costs = lower.diagonal(dim1=1, dim2=2).square()
    bands = lower.unflatten(1, (size // band, band))
    pivots = bands.unflatten(3, (size // band, band)).diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
    if band == 1:
        return Feedback((bands / pivots).flatten(1, 2).contiguous(), costs)
    return Feedback(torch.linalg.solve_triangular(pivots, bands, upper=False).flatten(1, 2), costs)


def _round_band(
    weights: Tensor, inputs: Feedback, bits: tuple[int, int]
) -> tuple[CodedMatrix, Tensor]:
    """`weights` and the errors returned are [2, columns, rows]."""
    errors = torch.empty_like(weights)
    costs = inputs.costs * inputs.costs.new_tensor([[BASE_WEIGHT], [1]])
    codes, scales = [], []
    for start in range(0, weights.shape[1], GROUP):
        group = slice(start, start + GROUP)
        carried = inputs.weights[:, group, :start] @ errors[:, :start]
        within = inputs.weights[:, group, group]
        group_codes, group_scales, errors[:, group] = round_with_feedback(
            weights[:, group], carried, within, costs[:, group], bits, SCALE_STEPS
        )
        codes.append(group_codes)
        scales.append(group_scales)
    return CodedMatrix(torch.cat(codes).T, torch.stack(scales, 1)), errors


def round_matrix(
    matrix: Tensor, inputs: Feedback, outputs: Feedback | None, bits: tuple[int, int]
) -> CodedMatrix:
    """`inputs` is factored by single columns and `outputs` by BAND rows."""
    rows, columns = matrix.shape
    band = BAND if outputs else rows
    errors = matrix.new_empty(2, rows, columns)
    bands = []
    for start in range(0, rows, band):
        span = slice(start, start + band)
        carried = errors[:, span].zero_()
        if outputs:
            carried = outputs.weights[:, span, :start] @ errors[:, :start]
        codes, missed = _round_band((matrix[span] + carried).mT.contiguous(), inputs, bits)
        errors[:, span] = missed.mT - carried
        bands.append(codes)
    return CodedMatrix(torch.cat([b.codes for b in bands]), torch.cat([b.scales for b in bands]))
