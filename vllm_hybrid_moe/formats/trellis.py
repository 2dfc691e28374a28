"""Rotated rows in planes that add up: each plane codes what those before it have left.

Every 32 weights of a plane are a ring of 2-bit digits. A weight's level is looked up by its own
digit and the next, so there are 16 levels for 2 bits, and the encoder searches for the best ring.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.base import StoredMatrix
from vllm_hybrid_moe.formats.blocks import ExpertPlanes, join_parts
from vllm_hybrid_moe.formats.expert import Expert, Importance
from vllm_hybrid_moe.formats.rotation import random_signs, rotate_row
from vllm_hybrid_moe.formats.rows import CodedRows, RowFormat, digits, neuron_rows
from vllm_hybrid_moe.layout import (
    CHUNK,
    COVER_STEP,
    DOWN,
    GATE_UP,
    GROUP,
    PLANE_BITS,
    TRELLIS_ERRORS,
    TRELLIS_LEVELS,
    TRELLIS_SPREAD,
    FormatKind,
    GpuDescriptor,
    ScaleType,
)
from vllm_hybrid_moe.native.rounding import rotate_rows, search_trellis

LEVELS = torch.tensor(TRELLIS_LEVELS, dtype=torch.float32, device="cpu")
# No trained row comes near it, and a pair's output would overflow a GPU's float16.
LARGEST_SCALE = 2.0**9


@dataclass(frozen=True)
class Trellis(RowFormat):
    scale_type: ScaleType = ScaleType.BFLOAT16

    number, name = 4, "trellis"
    bits = (GROUP, GROUP)
    errors, base_gain = TRELLIS_ERRORS, 1.1
    cpu_kernels = FormatKind.TRELLIS
    gpu = GpuDescriptor(row_levels=TRELLIS_LEVELS, trellis=True)
    conversion_seconds = 20e-9

    def row_scale_bytes(self, groups: int) -> int:
        return self.scale_type.nbytes

    def is_valid(self, bits: np.ndarray) -> bool:
        second, third = bits[..., 0], bits[..., 1]
        known = (third <= second) & (second <= GROUP) & ((second | third) % COVER_STEP == 0)
        return self == TRELLIS and bool(known.all())

    def input_scale(self, hidden: int) -> Tensor:
        return random_signs(hidden)

    def arrange(self, expert: Expert, bits: np.ndarray) -> Expert:
        """The neurons with the largest weights are dealt to the rows that have the most planes."""
        if not (bits % GROUP).any():
            return expert
        sizes = [m.norm(dim=1) for m in (expert.gate, expert.up, expert.down.T) if len(m)]
        return expert.reordered(in_places(torch.stack(sizes).prod(0), np.arange(GROUP)))

    def encode(
        self, expert: Expert, bits: np.ndarray, input_scale: Tensor, importance: Importance | None
    ) -> ExpertPlanes:
        """With no calibration, whose output scale is the input's."""
        return encode_plainly(expert, bits, input_scale, input_scale)

    def decode_rows(self, matrix: StoredMatrix, planes: Tensor, depths: Tensor) -> Tensor:
        own = digits(planes).unflatten(-1, (-1, CHUNK))
        windows = (own + 4 * own.roll(-1, -1)).flatten(-2).int()
        levels = sum(LEVELS[n, plane] * (depths > n) for n, plane in enumerate(windows))
        return rotate_row(levels * _scales(matrix)[:, None])

    def spreads(self, matrix: StoredMatrix) -> Tensor:
        return (_scales(matrix) * TRELLIS_SPREAD).square()


TRELLIS = Trellis()


def _scales(matrix: StoredMatrix) -> Tensor:
    return matrix.scales.view(torch.bfloat16).float()


def even_cover(experts: int, bits: float) -> np.ndarray:
    """`LayerShape.bits` for a mean of at most `bits`, where no expert is known to matter more."""
    steps = (bits / PLANE_BITS - 1) * (GROUP // COVER_STEP)
    rows = np.diff(np.floor(np.arange(experts + 1) * steps)) * COVER_STEP
    return (rows[:, None, None] - [0, GROUP]).clip(0, GROUP).astype(np.uint8)


def in_places(worth: Tensor, steps: np.ndarray) -> Tensor:
    """An order of neurons. The worthiest fill every block up to the first of `steps`, and so on."""
    places = np.arange(len(worth))
    by_rank = np.searchsorted(np.unique(steps), places % GROUP, "right").argsort(kind="stable")
    return worth.argsort(descending=True, stable=True)[torch.from_numpy(by_rank.argsort())]


def in_levels(rotated: Tensor, spread: float = TRELLIS_SPREAD) -> tuple[Tensor, Tensor]:
    """The rotated rows over their scales, in place, and those scales."""
    scales = (rotated.norm(dim=1) / (spread * rotated.shape[1] ** 0.5)).bfloat16()
    if not scales.le(LARGEST_SCALE).all():
        raise HybridMoEError("a weight is NaN, infinite or absurdly large")
    return rotated.div_(scales.float().clamp(min=1e-30)[:, None]), scales


def lay_out(coded: list[tuple[Tensor, Tensor]], bits: np.ndarray) -> ExpertPlanes:
    """From each projection's planes, as in CodedRows, and its scales."""
    blocks = len(coded[-1][1]) // GROUP
    gate_up, down = (
        CodedRows(planes, scales.cpu().view(torch.uint8).view(blocks, -1)).parts(covered)
        for (planes, scales), covered in zip(coded, bits.tolist(), strict=True)
    )
    return join_parts(gate_up, down, blocks)


def encode_plainly(
    expert: Expert, bits: np.ndarray, input_scale: Tensor, output_scale: Tensor
) -> ExpertPlanes:
    """A block at a time, which stays in the cache, and needs no copy of the expert."""

    def encode(matrices: list[Tensor], scale: Tensor, covered: np.ndarray) -> tuple[Tensor, Tensor]:
        depth, planes, scales = 1 + np.count_nonzero(covered), [], []
        for rows in chain(*zip(*(m.split(GROUP) for m in matrices if len(m)), strict=True)):
            # Torch transposes quickly only what is contiguous.
            rows = rows if rows.is_contiguous() else rows.T.contiguous().T
            whole = rows if len(rows) == GROUP else neuron_rows(rows)
            values, own_scales = in_levels(rotate_rows(whole, 1 / scale))
            planes.append(search_trellis(values, range(depth)))
            scales.append(own_scales)
        return torch.cat(planes, 1), torch.cat(scales)

    gate_up = encode([expert.gate, expert.up], input_scale, bits[GATE_UP])
    return lay_out([gate_up, encode([expert.down.T], output_scale, bits[DOWN])], bits)
