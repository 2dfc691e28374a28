"""Device functions for what the tiled codes stand for: scales, and MXFP4's levels."""

import triton
import triton.language as tl

from vllm_hybrid_moe import layout
from vllm_hybrid_moe.triton_kernels.byte_instructions import permute_bytes
from vllm_hybrid_moe.triton_kernels.planes import MXFP4, NESTED

BYTE, E8M0, FLOAT16, BFLOAT16, FLOAT32 = (tl.constexpr(kind.value) for kind in layout.ScaleType)
SCALE_SHIFT = tl.constexpr(layout.SCALE_SHIFT)
SCALE_UNIT = tl.constexpr(layout.SCALE_UNIT)
MXFP4_UNIT, MXFP4_BASE_UNIT = tl.constexpr(layout.MXFP4_UNIT), tl.constexpr(layout.MXFP4_BASE_UNIT)
INT4_ZERO = tl.constexpr(8)
# Levels are looked up with this added, since the products take unsigned bytes.
MXFP4_ZERO = tl.constexpr(-min(layout.MXFP4_LEVELS + layout.MXFP4_BASE_LEVELS))


def _table(levels: tuple[int, ...]) -> tl.constexpr:
    unsigned = bytes(level + MXFP4_ZERO.value for level in levels)
    return tl.constexpr(int.from_bytes(unsigned, "little"))


BASE_LEVELS = _table(layout.MXFP4_BASE_LEVELS)
EVEN_LEVELS, ODD_LEVELS = _table(layout.MXFP4_LEVELS[::2]), _table(layout.MXFP4_LEVELS[1::2])


@triton.jit
def scale_values(raw, FORMAT: tl.constexpr):
    """From integers that end in a stored scale. It is float16 if that is exact, else float32."""
    if FORMAT.scale_type == BYTE:
        values = (raw.to(tl.uint16) << SCALE_SHIFT).to(tl.float16, bitcast=True)
    elif FORMAT.scale_type == FLOAT16:
        values = raw.to(tl.uint16).to(tl.float16, bitcast=True)
    elif FORMAT.scale_type == E8M0:
        values = (raw.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        values = (raw.to(tl.int32) << 32 - 8 * FORMAT.scale_size).to(tl.float32, bitcast=True)
    return values


@triton.jit
def level_unit(unread_bits, FORMAT: tl.constexpr):
    """The worth of one level at a scale of 1, when the code's last bits are left unread."""
    if FORMAT.kind == MXFP4:
        unit = tl.where(unread_bits > 0, MXFP4_BASE_UNIT, MXFP4_UNIT)
    else:
        unit = (1 << unread_bits).to(tl.float32) * (SCALE_UNIT if FORMAT.kind == NESTED else 1.0)
    return unit


@triton.jit
def look_up(codes, TABLE: tl.constexpr):
    """For each byte's code below 8, that byte of TABLE. The middle two change places."""
    return permute_bytes(TABLE, codes + (codes >> 12))


@triton.jit
def mxfp4_base_levels(base):
    return look_up(base, BASE_LEVELS)


@triton.jit
def mxfp4_levels(base, residual):
    is_odd = look_up(residual, 0xFF00)
    return look_up(base, ODD_LEVELS) & is_odd | look_up(base, EVEN_LEVELS) & ~is_odd
