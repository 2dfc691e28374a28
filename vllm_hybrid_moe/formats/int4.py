"""GPTQ, AWQ, compressed-tensors and Q4_0: a weight is scale × (code − zero point)."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.four_bit import SCALE_DTYPES, FourBit
from vllm_hybrid_moe.layout import CHUNK, GROUP, FormatKind, GpuDescriptor

_FLOAT_SCALES = {dtype: kind for kind, dtype in SCALE_DTYPES.items() if dtype.is_floating_point}
_SPANS = (CHUNK, 2 * CHUNK, GROUP)


class Int4(FourBit):
    number, name = 1, "int4"
    zero = 8
    cpu_kernels = FormatKind.INT4
    gpu = GpuDescriptor(zero=zero)

    @classmethod
    def of(cls, group: int, dtype: torch.dtype, zero_points: bool) -> Self:
        """`group` is -1 for a whole row. Scales of longer groups are repeated for every GROUP."""
        span = GROUP if group < 0 or group % GROUP == 0 else group
        if span not in _SPANS or dtype not in _FLOAT_SCALES:
            raise HybridMoEError(
                f"Int4 groups of {group} with {dtype} scales cannot be kept exactly. Choose a "
                '`recipe` such as "6bit", which rounds the weights again.'
            )
        return cls(span, _FLOAT_SCALES[dtype], zero_points)

    def is_valid(self, bits: np.ndarray) -> bool:
        has_floats = self.scale_type in _FLOAT_SCALES.values()
        return has_floats and self.span in _SPANS and bool((bits == self.bits).all())

    def levels(self, codes: Tensor, zeros: Tensor | int, precise: bool) -> Tensor:
        return (codes.float() if precise else 2 * codes + 0.5) - zeros
