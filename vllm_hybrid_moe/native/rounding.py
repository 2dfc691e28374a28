"""The native round-to-nearest quantiser."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import GROUP
from vllm_hybrid_moe.native.library import cpu_ext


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
    rows, columns = weights.shape
    if not cpu_ext.round_groups(
        weights, factors, rows, columns, base_bits, residual_bits, codes=codes, scales=scales
    ):
        raise HybridMoEError("a weight is NaN, infinite or absurdly large")
    return codes, scales
