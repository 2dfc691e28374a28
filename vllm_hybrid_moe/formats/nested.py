"""RESplit as a nested code: the base is the high bits of a uniform grid, the residual the low."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.formats.blocks import (
    ExpertPlanes,
    down_by_block,
    gate_up_by_block,
    join_parts,
    stack_expert,
)
from vllm_hybrid_moe.formats.expert import Expert
from vllm_hybrid_moe.formats.rotation import rotate
from vllm_hybrid_moe.formats.tiles import pack_codes, pack_scales
from vllm_hybrid_moe.layout import DOWN, GATE_UP
from vllm_hybrid_moe.native.rounding import round_groups


class Codes(NamedTuple):
    """A matrix on the grid, as uint8: codes [rows, columns], scales [rows, columns / GROUP]."""

    codes: Tensor
    scales: Tensor


def rotate_expert(expert: Expert, input_scale: Tensor) -> tuple[Tensor, Tensor]:
    """The two matrices of `stack_expert` as they are rounded."""
    gate_up, down = stack_expert(expert)
    return rotate(gate_up / input_scale), rotate(down)


def encode_expert(gate_up: Codes, down: Codes, bits: np.ndarray) -> ExpertPlanes:
    """Lay out the rounded results of `rotate_expert`. `bits` is one row of LayerShape.bits."""
    blocks = down.scales.shape[1]
    return join_parts(
        encode_matrix(Codes(*(gate_up_by_block(m, blocks) for m in gate_up)), *bits[0].tolist()),
        encode_matrix(Codes(*(down_by_block(m, blocks) for m in down)), *bits[1].tolist()),
        blocks,
    )


def encode_matrix(matrix: Codes, base_bits: int, residual_bits: int) -> tuple[Tensor, ...]:
    """A matrix's tiles, indexed by Plane."""
    return (
        pack_codes(matrix.codes >> residual_bits, base_bits),
        pack_codes(matrix.codes & (2**residual_bits - 1), residual_bits),
        pack_scales(matrix.scales),
    )


def quantise_expert(expert: Expert, input_scale: Tensor, bits: np.ndarray) -> ExpertPlanes:
    """Round to nearest, with no calibration data."""
    (gate_up_bits, down_bits), factors = bits.tolist(), 1 / input_scale
    rounded = (
        round_groups(expert.gate, *gate_up_bits, factors=factors),
        round_groups(expert.up, *gate_up_bits, factors=factors),
        round_groups(expert.down, *down_bits, factors=torch.ones(1)),
    )
    codes, scales = (stack_expert(Expert(*parts)) for parts in zip(*rounded, strict=True))
    return encode_expert(
        Codes(codes[GATE_UP], scales[GATE_UP]), Codes(codes[DOWN], scales[DOWN]), bits
    )
