"""RESplit as a nested code: the base is the high bits of a uniform grid, the residual the low."""

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.formats.base import QuantFormat, StoredMatrix
from vllm_hybrid_moe.formats.blocks import (
    ExpertPlanes,
    down_by_block,
    gate_up_by_block,
    join_parts,
    stack_expert,
)
from vllm_hybrid_moe.formats.expert import CodedMatrix, Expert, Importance
from vllm_hybrid_moe.formats.rotation import random_signs, rotate
from vllm_hybrid_moe.formats.tiles import pack_codes, pack_scales, unpack_codes, unpack_scales
from vllm_hybrid_moe.layout import (
    BASE_BITS,
    DOWN,
    GATE_UP,
    GROUP,
    RESIDUAL_BITS,
    SCALE_SHIFT,
    SCALE_UNIT,
    FormatKind,
    GpuDescriptor,
)
from vllm_hybrid_moe.native.rounding import round_groups


class Nested(QuantFormat):
    number, name = 0, "nested"
    cpu_kernels = FormatKind.NESTED
    gpu = GpuDescriptor(rotated=True, centred=True, unit=SCALE_UNIT, headroom=2.0**-6)

    def is_valid(self, bits: np.ndarray) -> bool:
        known = np.isin(bits[..., 0], BASE_BITS) & np.isin(bits[..., 1], RESIDUAL_BITS)
        return self == NESTED and bool(known.all())

    def input_scale(self, hidden: int) -> Tensor:
        return random_signs(hidden)

    def encode(
        self, expert: Expert, bits: np.ndarray, input_scale: Tensor, importance: Importance | None
    ) -> ExpertPlanes:
        """Rounds to nearest. Calibration rounds for itself, between the two functions below."""
        (gate_up_bits, down_bits), factors = bits.tolist(), 1 / input_scale
        rounded = (
            round_groups(expert.gate, *gate_up_bits, factors=factors),
            round_groups(expert.up, *gate_up_bits, factors=factors),
            round_groups(expert.down, *down_bits, factors=torch.ones(1)),
        )
        codes, scales = (stack_expert(Expert(*parts)) for parts in zip(*rounded, strict=True))
        gate_up, down = map(CodedMatrix, codes, scales)
        return lay_out_expert(gate_up, down, bits)

    def decode(self, matrix: StoredMatrix) -> Tensor:
        rows, columns, (base_bits, residual_bits) = matrix.rows, matrix.columns, matrix.bits

        def centred(plane: Tensor, bits: int) -> Tensor:
            return unpack_codes(plane, bits, rows, columns).float() - (2**bits - 1) / 2

        steps = centred(matrix.base, base_bits) * 2**residual_bits
        if matrix.residual is not None:
            steps += centred(matrix.residual, residual_bits)
        scales = scale_values(unpack_scales(matrix.scales, rows, columns // GROUP))
        return rotate((steps.view(rows, -1, GROUP) * scales[..., None]).view(rows, columns))


NESTED = Nested()


def rotate_expert(expert: Expert, input_scale: Tensor) -> tuple[Tensor, Tensor]:
    """The two matrices of `stack_expert` as they are rounded."""
    gate_up, down = stack_expert(expert)
    return rotate(gate_up / input_scale), rotate(down)


def lay_out_expert(gate_up: CodedMatrix, down: CodedMatrix, bits: np.ndarray) -> ExpertPlanes:
    """From the rounded results of `rotate_expert`."""
    blocks = down.scales.shape[1]
    first = (gate_up_by_block(part, blocks) for part in gate_up[:2])
    second = (down_by_block(part, blocks) for part in down[:2])
    return join_parts(_tiles(*first, bits=bits[GATE_UP]), _tiles(*second, bits=bits[DOWN]), blocks)


def _tiles(codes: Tensor, scales: Tensor, *, bits: np.ndarray) -> ExpertPlanes:
    base_bits, residual_bits = bits.tolist()
    return (
        pack_codes(codes >> residual_bits, base_bits),
        pack_codes(codes & (2**residual_bits - 1), residual_bits),
        pack_scales(scales),
    )


def scale_values(scales: Tensor) -> Tensor:
    return (scales.to(torch.int16) << SCALE_SHIFT).view(torch.float16).float() * SCALE_UNIT
