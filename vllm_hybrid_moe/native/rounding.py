"""The native round-to-nearest quantiser."""

from ctypes import c_bool, c_int, c_int64, c_void_p

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import GROUP
from vllm_hybrid_moe.native.library import function


def _whole_groups(values: Tensor) -> Tensor:
    values, missing = values.to("cpu", torch.float32), -values.shape[-1] % GROUP
    return (pad(values, (0, missing)) if missing else values).contiguous()


def round_groups(
    matrix: Tensor, base_bits: int, residual_bits: int, *, factors: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """uint8 codes [rows, padded columns] and scale bytes [rows, groups].

    They stand for rotate(matrix * factors), or with no factors for the matrix as it is.
    """
    weights = _whole_groups(matrix)
    factors = None if factors is None else _whole_groups(factors.expand(matrix.shape[1]))
    codes = torch.empty_like(weights, dtype=torch.uint8)
    scales = codes.new_empty(len(codes), codes.shape[1] // GROUP)
    arguments = *[c_void_p] * 2, c_int64, c_int64, c_int, c_int, *[c_void_p] * 2
    if not function("hm_round_groups", c_bool, *arguments)(
        weights.data_ptr(),
        None if factors is None else factors.data_ptr(),
        *(*weights.shape, base_bits, residual_bits, codes.data_ptr(), scales.data_ptr()),
    ):
        raise HybridMoEError("a weight is NaN, infinite or absurdly large")
    return codes, scales
