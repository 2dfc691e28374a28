"""Device functions for what a tile's bytes stand for: scales and levels."""

import triton
import triton.language as tl

from vllm_hybrid_moe import layout
from vllm_hybrid_moe.triton_kernels.byte_instructions import permute_bytes

BYTE, E8M0, FLOAT16, BFLOAT16, FLOAT32 = (tl.constexpr(kind.value) for kind in layout.ScaleType)
SCALE_SHIFT = tl.constexpr(layout.SCALE_SHIFT)


@triton.jit
def scale_values(raw, LAYER: tl.constexpr):
    """From integers that end in a stored scale. It is float16 if that is exact, else float32."""
    if LAYER.scale_type == BYTE:
        values = (raw.to(tl.uint16) << SCALE_SHIFT).to(tl.float16, bitcast=True)
    elif LAYER.scale_type == FLOAT16:
        values = raw.to(tl.uint16).to(tl.float16, bitcast=True)
    elif LAYER.scale_type == E8M0:
        values = (raw.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        values = (raw.to(tl.int32) << 32 - 8 * LAYER.scale_size).to(tl.float32, bitcast=True)
    return values


@triton.jit
def level_unit(unread_bits, LAYER: tl.constexpr):
    """The worth of one level at a scale of 1, when the code's last bits are left unread."""
    if LAYER.base_levels:
        unit = tl.where(unread_bits > 0, LAYER.base_unit, LAYER.unit)
    else:
        unit = (1 << unread_bits).to(tl.float32) * LAYER.unit
    return unit


@triton.jit
def look_up(codes, TABLE: tl.constexpr):
    """For each byte's code below 8, that byte of TABLE. The middle two change places."""
    return permute_bytes(TABLE, codes + (codes >> 12))


@triton.jit
def look_up_whole(base, residual, LAYER: tl.constexpr):
    is_odd = look_up(residual, 0xFF00)
    return look_up(base, LAYER.odd_levels) & is_odd | look_up(base, LAYER.even_levels) & ~is_odd
