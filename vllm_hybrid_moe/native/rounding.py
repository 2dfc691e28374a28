"""The native quantisers: cpu_ext/grid.h and cpu_ext/rows/trellis.h."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import CHUNK, GROUP, MAX_DEPTH, TILE_ROWS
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


def rotate_rows(rows: Tensor, factors: Tensor) -> Tensor:
    """rotate_row(rows * factors), on the CPU, with a third of its arithmetic."""
    values, factors = _whole_groups(rows), _whole_groups(factors.expand(rows.shape[1]))
    out = torch.empty_like(values)
    cpu_ext.rotate_rows(values, factors, len(values), values.shape[1] // GROUP, out)
    return out


def search_trellis(values: Tensor, planes: range) -> Tensor:
    """uint8 [plane, rows, columns / 4]. `values` become the error."""
    rows, columns = values.shape
    is_plain = values.dtype == torch.float32 and values.is_cpu and values.is_contiguous()
    if columns % CHUNK or not is_plain or planes != range(MAX_DEPTH)[planes.start : planes.stop]:
        raise ValueError(f"cannot round {values.dtype} {rows, columns} in planes {planes}")
    words = torch.empty(len(planes), rows, columns // 4, dtype=torch.uint8, device="cpu")
    cpu_ext.search_trellis(values, values.numel() // CHUNK, planes.start, planes.stop, words)
    return words


def round_with_feedback(
    weights: Tensor,
    carried: Tensor,
    feedback: Tensor,
    costs: Tensor,
    bits: tuple[int, int],
    scale_steps: range,
) -> tuple[Tensor, Tensor, Tensor]:
    """One group of columns: uint8 codes [GROUP, rows], scale bytes [rows], and the errors.

    The first index of each float32 argument is the reading, base then precise. `weights`,
    `carried` and the errors are [2, GROUP, rows], `feedback` is [2, GROUP, GROUP] and `costs`
    [2, GROUP]. Scale bytes are tried at `scale_steps` from the one that suits a plain grid.
    """
    rows = weights.shape[2]
    if rows % TILE_ROWS or carried.shape != (2, GROUP, rows):
        raise ValueError(f"cannot round a group of shape {tuple(carried.shape)}")
    errors = carried.to("cpu", copy=True, memory_format=torch.contiguous_format)
    weights_here, feedback, costs = (t.cpu().contiguous() for t in (weights, feedback, costs))
    base, precise = (
        cpu_ext.Reading(
            weights=weights_here[k], carried=errors[k], feedback=feedback[k], cost=costs[k]
        )
        for k in range(2)
    )
    codes = torch.empty(GROUP, rows, dtype=torch.uint8)
    scales = codes.new_empty(rows)
    cpu_ext.round_with_feedback(
        base,
        precise,
        rows,
        base_bits=bits[0],
        residual_bits=bits[1],
        highest=scale_steps[-1],
        trials=len(scale_steps),
        codes=codes,
        scales=scales,
    )
    return codes, scales, errors.to(weights.device)
