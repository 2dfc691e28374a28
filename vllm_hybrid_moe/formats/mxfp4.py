"""MXFP4: E2M1 numbers, and a power of two for every 32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_hybrid_moe.formats.four_bit import FourBit
from vllm_hybrid_moe.layout import FormatKind, GpuDescriptor, ScaleType

# A weight is scale * unit * levels[code]. A base level is the mean of two neighbours in
# bell-shaped weights.
LEVELS, UNIT = (-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12, 12), 0.5
BASE_LEVELS, BASE_UNIT = (-12, -7, -3, -1, 2, 5, 9, 16), 0.375


@dataclass(frozen=True)
class Mxfp4(FourBit):
    span: int = 32
    scale_type: ScaleType = ScaleType.E8M0

    number, name = 2, "mxfp4"
    zero = LEVELS.index(0)
    # What the last bit adds depends on the other three.
    splits = False
    cpu_kernels = FormatKind.MXFP4
    gpu = GpuDescriptor(unit=UNIT, levels=LEVELS, base_unit=BASE_UNIT, base_levels=BASE_LEVELS)

    def in_rising_order(self, codes: Tensor) -> Tensor:
        """Bit 3 of E2M1 is the sign, and the others count up from zero."""
        return torch.where(codes < 8, self.zero + codes, self.zero + 8 - codes)

    def scale_values(self, scales: Tensor) -> Tensor:
        return scales.view(torch.float8_e8m0fnu).float()

    def levels(self, codes: Tensor, zeros: Tensor | int, precise: bool) -> Tensor:
        levels, unit = (LEVELS, UNIT) if precise else (BASE_LEVELS, BASE_UNIT)
        return (torch.tensor(levels) * unit)[codes.int()]


MXFP4 = Mxfp4()
