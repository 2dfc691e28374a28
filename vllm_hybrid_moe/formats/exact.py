"""The codes of a source that is 4-bit already, split into base and residual with nothing lost."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.blocks import ExpertPlanes, down_by_block, gate_up_by_block, join_parts
from vllm_hybrid_moe.formats.expert import Biases
from vllm_hybrid_moe.formats.tiles import pack_codes, pack_scales, unpack_codes, unpack_scales
from vllm_hybrid_moe.layout import (
    CHUNK,
    EXACT_BITS,
    GROUP,
    LARGEST_EXACT_SCALE,
    MXFP4,
    MXFP4_BASE_LEVELS,
    MXFP4_BASE_UNIT,
    MXFP4_LEVELS,
    MXFP4_UNIT,
    TILE_ROWS,
    Code,
    CodeKind,
    ScaleType,
    groups_in,
)

_DTYPES = {
    ScaleType.E8M0: torch.uint8,
    ScaleType.FLOAT16: torch.float16,
    ScaleType.BFLOAT16: torch.bfloat16,
    ScaleType.FLOAT32: torch.float32,
}
_FLOAT_SCALES = {dtype: kind for kind, dtype in _DTYPES.items() if dtype.is_floating_point}
_SPANS = (CHUNK, 2 * CHUNK, GROUP)
_INT4_MIDDLE, _MXFP4_ZERO = 8, MXFP4_LEVELS.index(0)
_E8M0_BIAS, _E8M0_NAN = 127, 255


class CodedMatrix(NamedTuple):
    """As the source stores it, one code a byte. MXFP4's codes are its own E2M1 nibbles."""

    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # [rows, groups]: floats, or E8M0 bytes
    zeros: Tensor | None  # uint8 [rows, groups]
    group: int


class CodedExpert(NamedTuple):
    gate: CodedMatrix | None
    up: CodedMatrix
    down: CodedMatrix
    biases: Biases | None = None


def int4_code(group: int, dtype: torch.dtype, zero_points: bool) -> Code:
    """`group` is -1 for a whole row. Scales of longer groups are repeated for every GROUP."""
    span = GROUP if group < 0 or group % GROUP == 0 else group
    if span not in _SPANS or dtype not in _FLOAT_SCALES:
        raise HybridMoEError(
            f"Int4 groups of {group} with {dtype} scales cannot be kept exactly. Choose a "
            '`recipe` such as "3+2", which rounds the weights again.'
        )
    return Code(CodeKind.INT4, span, _FLOAT_SCALES[dtype], zero_points)


def is_exact_code(code: Code) -> bool:
    has_floats = code.scale_type in _FLOAT_SCALES.values()
    return code == MXFP4 or (code.kind == CodeKind.INT4 and code.span in _SPANS and has_floats)


def _scale_values(scales: Tensor, code: Code) -> Tensor:
    return (scales.float() - _E8M0_BIAS).exp2() if code == MXFP4 else scales.float()


def _padded(matrix: CodedMatrix, code: Code) -> tuple[Tensor, Tensor, Tensor]:
    """Codes in rising order, with a scale and a zero point for each span, in whole groups."""
    codes, scales, zeros, group = matrix
    rows, columns = codes.shape
    if scales.dtype != _DTYPES[code.scale_type] or (zeros is not None and not code.zero_points):
        raise HybridMoEError("its scales or zero points are unlike those of the other experts")
    if group % code.span and group < columns:
        raise HybridMoEError(f"it has groups of {group}, unlike the other experts")
    if (scales == _E8M0_NAN if code == MXFP4 else ~scales.isfinite()).any():
        raise HybridMoEError("a scale is NaN or infinite")
    zero = _MXFP4_ZERO if code == MXFP4 else _INT4_MIDDLE
    if zeros is None:
        zeros = torch.full(scales.shape, zero, dtype=torch.uint8)
    if code == MXFP4:
        # Bit 3 is the sign, and the others count up from zero.
        codes = torch.where(codes < 8, zero + codes, zero + 8 - codes)
    starts = torch.arange(0, groups_in(columns) * GROUP, code.span)
    of_span = starts.clamp(max=columns - 1) // group
    below = (0, 0, 0, -rows % GROUP)
    codes = pad(codes, (0, -columns % GROUP, 0, -rows % GROUP), value=zero)
    scales, zeros = pad(scales[:, of_span], below), pad(zeros[:, of_span], below, value=zero)
    # A base cannot be zero by its code, and sources give a span of zeros any scale they like.
    spans = codes.view(len(codes), -1, code.span)
    is_zero = (spans.amax(-1) == zeros) & (spans.amin(-1) == zeros)
    scales = scales.masked_fill(is_zero, 0)
    if _scale_values(scales, code).abs().max() > LARGEST_EXACT_SCALE:
        raise HybridMoEError(f"a scale is above {LARGEST_EXACT_SCALE:g}, which is absurdly large")
    return codes, scales, zeros


def _encode_matrix(code: Code, codes: Tensor, scales: Tensor, zeros: Tensor) -> ExpertPlanes:
    tiles = codes.numel() // (TILE_ROWS * GROUP)
    runs = (scales, zeros) if code.zero_points else (scales,)
    scale_plane = torch.cat([pack_scales(run).view(torch.uint8).view(tiles, -1) for run in runs], 1)
    base_bits, residual_bits = EXACT_BITS
    base, residual = pack_codes(codes >> 1, base_bits), pack_codes(codes & 1, residual_bits)
    return base, residual, scale_plane.flatten()


def encode_exactly(expert: CodedExpert, code: Code) -> ExpertPlanes:
    blocks = groups_in(len(expert.up.codes))
    inputs = [_padded(matrix, code) for matrix in (expert.gate, expert.up) if matrix is not None]
    gate_up = [gate_up_by_block(torch.cat(parts), blocks) for parts in zip(*inputs, strict=True)]
    down = [down_by_block(part, blocks) for part in _padded(expert.down, code)]
    return join_parts(_encode_matrix(code, *gate_up), _encode_matrix(code, *down), blocks)


def exact_values(
    base: Tensor, residual: Tensor | None, scale_plane: Tensor, code: Code, size: tuple[int, int]
) -> Tensor:
    """The matrix that the tiles stand for."""
    rows, columns = size
    spans = rows, columns // code.span
    scale_bytes = TILE_ROWS * GROUP // code.span * code.scale_type.nbytes
    scales, zeros = scale_plane.view(-1, TILE_ROWS * code.scale_bytes).tensor_split(
        [scale_bytes], 1
    )
    scales = unpack_scales(scales.flatten().view(_DTYPES[code.scale_type]), *spans)[..., None]
    codes = unpack_codes(base, EXACT_BITS[0], *size)
    if residual is not None:
        codes = 2 * codes + unpack_codes(residual, EXACT_BITS[1], *size)
    codes = codes.view(*spans, code.span)
    if code == MXFP4:
        levels = torch.tensor(MXFP4_LEVELS) * MXFP4_UNIT
        if residual is None:
            levels = torch.tensor(MXFP4_BASE_LEVELS) * MXFP4_BASE_UNIT
        return (levels[codes.int()] * _scale_values(scales, code)).view(size)
    steps = codes.float() if residual is not None else 2 * codes + 0.5
    steps -= unpack_scales(zeros.flatten(), *spans)[..., None] if code.zero_points else _INT4_MIDDLE
    return (steps * _scale_values(scales, code)).view(size)
