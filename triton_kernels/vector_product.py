"""The decode kernels' inner loop: rows of a base plane times one row of int16 activations."""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.byte_instructions import add_dot4, permute_bytes
from vllm_hybrid_moe.triton_kernels.codes import level_unit, scale_values
from vllm_hybrid_moe.triton_kernels.planes import (
    CHUNK,
    CHUNKS,
    TILE_ROWS,
    base_slot,
    locate_scales,
    locate_words,
    span_start,
)

# A step is four neighbouring weights: one shift and one mask leave a code in each byte.
STEPS = tl.constexpr(CHUNK.value // 4)


@triton.jit
def chunk_dots(words, quads, BITS: tl.constexpr):
    """int32 [chunks, rows]: the unsigned codes of each chunk times its activations."""
    WIDTH: tl.constexpr = 4 if BITS == 4 else 2  # of the first digit
    total = tl.full(words.shape, 0, tl.int32)
    if BITS == 3:
        last_digits = tl.load(words + 2 * TILE_ROWS)
    for step in tl.static_range(STEPS):
        if step * WIDTH % 8 == 0:
            word = tl.load(words + step * WIDTH // 8 * TILE_ROWS)
        codes = word >> step * WIDTH % 8 & 0x01010101 * (2**WIDTH - 1)
        if BITS == 3:
            codes = codes << 1 | last_digits >> step & 0x01010101
        total = add_dot4(total, codes, tl.load(quads + step)[:, None])
    return total


@triton.jit
def looked_up_chunk_dots(words, quads, LEVELS: tl.constexpr):
    """The same for the levels of a 3-bit base, which are looked up by nibbles, eight at a time.

    A byte's two nibbles are a code from each half of the chunk: see `interleave_halves`.
    """
    early, late = tl.load(words), tl.load(words + TILE_ROWS)
    last_digits = tl.load(words + 2 * TILE_ROWS)
    total = tl.full(words.shape, 0, tl.int32)
    for step in tl.static_range(STEPS // 2):
        if step == 0:
            digits = early & 0x0F0F0F0F | late << 4 & ~0x0F0F0F0F
        elif step == 2:
            digits = early >> 4 & 0x0F0F0F0F | late & ~0x0F0F0F0F
        codes = (digits >> 1 if step % 2 else digits << 1) & 0x66666666
        codes |= last_digits >> step & 0x11111111
        for half in tl.static_range(2):
            levels = permute_bytes(LEVELS, codes >> 16 * half)
            total = add_dot4(total, levels, tl.load(quads + 2 * step + half)[:, None])
    return total


@triton.jit
def interleave_halves(values):
    """Each chunk of a vector in the order 0, 16, 1, 17 and so on."""
    SIZE: tl.constexpr = values.shape[0]
    return values.reshape(SIZE // CHUNK, 2, CHUNK // 2).permute(0, 2, 1).reshape(SIZE)


@triton.jit
def as_scales(address, SIZE: tl.constexpr):
    ELEMENT: tl.constexpr = tl.uint8 if SIZE == 1 else tl.uint16 if SIZE == 2 else tl.int32
    return address.to(tl.pointer_type(ELEMENT))


@triton.jit
def zero_level(zero_points, BITS: tl.constexpr, LAYER: tl.constexpr):
    """Where 0 lies among the base's levels."""
    if LAYER.base_levels:
        level = LAYER.zero * 1.0
    elif LAYER.centred:
        level = (2**BITS - 1) / 2
    elif LAYER.zero_points:
        level = tl.load(zero_points).to(tl.float32) * 0.5 - 0.25
    else:
        level = LAYER.zero * 0.5 - 0.25
    return level


@triton.jit
def tiles_times_vector(
    arena,
    offset,
    tables,
    expert,
    rows,
    block,
    x,
    x_start,
    groups,
    LAYER: tl.constexpr,
    PROJECTION: tl.constexpr,
    BITS_IN_LAYER: tl.constexpr,
    SLICES: tl.constexpr,
):
    """float32 [rows], over the first `groups` groups. `x_start` counts chunks.

    A thread takes four neighbouring rows of a chunk, which is one 16-byte load for each bit.
    SLICES chunks go side by side, and threads meet only once, after the loop.
    """
    slot, words = base_slot(arena, offset, LAYER)
    own_bits = tables.bits + expert * 4 + PROJECTION * 2
    base_bits, residual_bits = tl.load(own_bits), tl.load(own_bits + 1)
    scale_starts, scale_stride = locate_scales(rows, block, LAYER.scale_size, LAYER, PROJECTION)
    zero_starts, zero_stride = locate_scales(rows, block, 1, LAYER, PROJECTION)
    word_starts, word_stride = locate_words(tables.bits, expert, rows, block, 0, LAYER, PROJECTION)
    scales = as_scales(slot, LAYER.scale_size) + scale_starts[None, :]
    zeros = slot + LAYER.zeros_in_tile + zero_starts[None, :]
    words += word_starts[None, :]
    quads = x.numbers.to(tl.pointer_type(tl.int64)) + x_start * STEPS
    factors = x.factors + x_start * 2

    total = tl.full((SLICES, rows.shape[0]), 0, tl.float32)
    for option in tl.static_range(len(BITS_IN_LAYER)):
        if base_bits == BITS_IN_LAYER[option]:
            for first in range(0, groups * CHUNKS, SLICES):
                # Slices past the end read the last chunk again, and count for nothing.
                wanted = first + tl.arange(0, SLICES)
                chunks = tl.minimum(wanted, groups * CHUNKS - 1)
                group, chunk = chunks >> 2, chunks & CHUNKS - 1
                at = group * word_stride + chunk * BITS_IN_LAYER[option] * TILE_ROWS
                span = span_start(chunk, LAYER)
                raw_scale = tl.load(scales + (group * scale_stride + span)[:, None])
                zero = zero_level(
                    zeros + (group * zero_stride + span)[:, None], BITS_IN_LAYER[option], LAYER
                )
                step = tl.where(wanted == chunks, tl.load(factors + chunks * 2), 0.0)
                own_words, own_quads = words + at[:, None], quads + chunks * STEPS
                if LAYER.base_levels:
                    dots = looked_up_chunk_dots(own_words, own_quads, LAYER.base_levels)
                else:
                    dots = chunk_dots(own_words, own_quads, BITS_IN_LAYER[option])
                centred = dots.to(tl.float32) - tl.load(factors + chunks * 2 + 1)[:, None] * zero
                total += centred * (scale_values(raw_scale, LAYER).to(tl.float32) * step[:, None])
    return tl.sum(total, 0) * level_unit(residual_bits, LAYER)
