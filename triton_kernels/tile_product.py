"""The grouped kernels' inner loop: rows of an expert times a tile of tokens, on tensor cores.

The weights are the left operand, which every generation up to Hopper takes from registers. The
order of the columns within a group is free, so it is the one in which a thread unpacks only its
own words, and rotate.py stores the activations to match.
"""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.codes import level_unit, look_up, look_up_whole, scale_values
from vllm_hybrid_moe.triton_kernels.planes import (
    CHUNK,
    CHUNKS,
    GROUP,
    TILE_ROWS,
    base_slot,
    locate_scales,
    locate_words,
    slot_start,
    span_start,
)


@triton.jit
def swap_middles(values):
    """Each four of a vector in the order 0, 2, 1, 3."""
    return values.reshape(values.shape[0] // 4, 2, 2).permute(0, 2, 1).reshape(values.shape[0])


@triton.jit
def in_unpacking_order(values, RUN: tl.constexpr):
    """Reorder each GROUP of a vector: bytes go 0, 2, 1, 3, and the chunks take turns of RUN."""
    SIZE: tl.constexpr = values.shape[0]
    runs = swap_middles(values).reshape(SIZE // GROUP, CHUNKS, CHUNK // RUN, RUN)
    return runs.permute(0, 2, 1, 3).reshape(SIZE)


@triton.jit
def load_digits(words, WIDTH: tl.constexpr, HALF: tl.constexpr):
    """[rows, chunk, 4]: for half of a chunk, one digit of a code in each byte."""
    first = words + HALF * WIDTH // 2 * TILE_ROWS
    digits = tl.load(first) >> HALF * WIDTH % 2 * 4
    later = tl.load(first + TILE_ROWS) if WIDTH == 4 else digits >> 2 * WIDTH
    digits = tl.join(digits, later)
    digits = tl.join(digits, digits >> WIDTH)
    return digits.reshape(words.shape[0], CHUNKS, 4) & 0x01010101 * (2**WIDTH - 1)


@triton.jit
def load_codes(words, BITS: tl.constexpr, HALF: tl.constexpr):
    if BITS == 3:
        codes = load_digits(words, 2, HALF) << 1 | load_digits(words + 2 * TILE_ROWS, 1, HALF)
    else:
        codes = load_digits(words, BITS, HALF)
    return codes


@triton.jit
def load_levels(
    words,
    low_words,
    HALF: tl.constexpr,
    BITS: tl.constexpr,
    LOW_BITS: tl.constexpr,
    LAYER: tl.constexpr,
):
    """[rows, chunk, 4]: for half of a chunk, an unsigned level in each byte."""
    levels = load_codes(words, BITS, HALF)
    if LOW_BITS > 0:
        low = load_codes(low_words, LOW_BITS, HALF)
        levels = (
            look_up_whole(levels, low, LAYER) if LAYER.base_levels else levels << LOW_BITS | low
        )
    elif LAYER.base_levels:
        levels = look_up(levels, LAYER.base_levels)
    elif not LAYER.centred:
        levels <<= 1  # as its zero point counts the whole code's steps
    return levels


@triton.jit
def biased_halves(levels):
    """[..., 2, 2] from bytes 0, 2, 1 and 3, with no conversion: the float16 1024 + level."""
    pairs = tl.join(levels, levels >> 8) & 0x00FF00FF | 0x64006400
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@triton.jit
def dequantise(levels, zero, scale, IS_MIDWAY: tl.constexpr, RUN: tl.constexpr):
    """float16 [rows, GROUP / 2]. `zero` is 1024 too large, as `biased_halves` are.

    With IS_MIDWAY, a weight lies half a step above its level.
    """
    ROWS: tl.constexpr = levels.shape[0]
    weights = (biased_halves(levels).reshape(ROWS, CHUNKS, CHUNK // 2) - zero) * scale
    if IS_MIDWAY:
        weights += scale * 0.5
    ordered = weights.reshape(ROWS, CHUNKS, CHUNK // 2 // RUN, RUN).permute(0, 2, 1, 3)
    return ordered.reshape(ROWS, GROUP // 2)


@triton.jit
def open_tile(
    tiles,
    bases,
    residuals,
    bits,
    LAYER: tl.constexpr,
    PROJECTION: tl.constexpr,
    BITS: tl.constexpr,
    LOW_BITS: tl.constexpr,
):
    """This program's expert, its start in the order, and a count: none if not for this launch."""
    entry = tiles + tl.program_id(1) * 3
    expert = tl.load(entry)
    wanted = tl.load(bases.offsets + expert) >= 0
    if residuals is not None:
        wanted &= tl.load(residuals.offsets + expert) >= 0
    if not LAYER.depth:
        own_bits = bits + expert * 4 + PROJECTION * 2
        wanted &= tl.load(own_bits) == BITS
        if residuals is not None:
            wanted &= tl.load(own_bits + 1) == LOW_BITS
    return expert, tl.load(entry + 1), tl.where(wanted, tl.load(entry + 2), 0)


@triton.jit
def scale_words(
    start,
    byte_shifts,
    rows,
    block,
    SIZE: tl.constexpr,
    LAYER: tl.constexpr,
    PROJECTION: tl.constexpr,
):
    """For values of SIZE bytes: their words [rows, chunk], a group's stride, and their shifts.

    Triton prefetches nothing narrower than a word, so several rows are read at a time. And it
    unpacks in registers only what comes from loads, so the shifts that part them are loaded too.
    """
    starts, stride = locate_scales(rows, block, SIZE, LAYER, PROJECTION)
    at = starts[:, None] + span_start(tl.arange(0, CHUNKS), LAYER)[None, :]
    shifts = tl.load(byte_shifts + tl.broadcast_to((rows * SIZE & 3)[:, None], at.shape))
    return start.to(tl.pointer_type(tl.int32)) + (at * SIZE >> 2), stride * SIZE // 4, shifts


@triton.jit
def tiles_times_tile(
    bases,
    residuals,
    tables,
    expert,
    rows,
    block,
    x,
    x_rows,
    groups,
    X_GROUPS: tl.constexpr,
    LAYER: tl.constexpr,
    PROJECTION: tl.constexpr,
    BITS: tl.constexpr,
    LOW_BITS: tl.constexpr,
    RUN: tl.constexpr,
    DOTS: tl.constexpr,
):
    """float32 [rows, x_rows], over the first `groups` groups, with LOW_BITS of residual."""
    IS_MIDWAY: tl.constexpr = LAYER.centred or (LOW_BITS == 0 and LAYER.base_levels == 0)
    ZERO: tl.constexpr = 2 ** (BITS + LOW_BITS - 1) if LAYER.centred else LAYER.zero
    chunk_starts = tl.arange(0, CHUNKS)[None, :] * TILE_ROWS
    slot, words = base_slot(bases.arena, tl.load(bases.offsets + expert), LAYER)
    starts, stride = locate_words(tables.bits, expert, rows, block, 0, LAYER, PROJECTION)
    word_at = starts[:, None] + chunk_starts * BITS
    low_words, low_at, low_stride = words, word_at, stride
    if LOW_BITS > 0:
        low_slot = slot_start(residuals.arena, tl.load(residuals.offsets + expert))
        low_words = low_slot.to(tl.pointer_type(tl.int32))
        starts, low_stride = locate_words(tables.bits, expert, rows, block, 1, LAYER, PROJECTION)
        low_at = starts[:, None] + chunk_starts * LOW_BITS
    scales, scale_stride, scale_shifts = scale_words(
        slot, tables.byte_shifts, rows, block, LAYER.scale_size, LAYER, PROJECTION
    )
    if LAYER.zero_points:
        zeros, zero_stride, zero_shifts = scale_words(
            slot + LAYER.zeros_in_tile, tables.byte_shifts, rows, block, 1, LAYER, PROJECTION
        )
    x_starts = x_rows.to(tl.int64) * (X_GROUPS * GROUP)
    columns = x.numbers + x_starts[None, :] + tl.arange(0, GROUP // DOTS)[:, None]

    total = tl.full((rows.shape[0], x_rows.shape[0]), 0, tl.float32)
    tl.assume(groups > 0)  # Or else ptxas waits after every one of Hopper's matrix instructions.
    for group in range(groups):
        raw_scale = tl.load(scales + group * scale_stride) >> scale_shifts
        if LAYER.scale_size == 1:
            raw_scale &= 0xFF
        scale = (scale_values(raw_scale, LAYER) * LAYER.headroom).to(tl.float16)
        if LAYER.zero_points:
            raw_zero = tl.load(zeros + group * zero_stride) >> zero_shifts & 0xFF | 0x6400
            zero = raw_zero.to(tl.int16).to(tl.float16, bitcast=True)[:, :, None]
        else:
            zero = tl.full((1, 1, 1), 1024 + ZERO, tl.float16)
        activations = columns + group * GROUP
        for half in tl.static_range(2):
            levels = load_levels(
                words + group * stride + word_at, low_words + group * low_stride + low_at,
                half, BITS, LOW_BITS, LAYER,
            )  # fmt: skip
            weights = dequantise(levels, zero, scale[:, :, None], IS_MIDWAY, RUN)
            if DOTS == 2:
                total = tl.dot(weights, tl.load(activations + half * GROUP // 2), total)
            elif half == 0:
                first_half = weights
            else:
                whole = tl.join(first_half, weights).permute(0, 2, 1).reshape(rows.shape[0], GROUP)
                total = tl.dot(whole, tl.load(activations), total)

    unit = 1 / LAYER.headroom
    if LAYER.centred or LAYER.base_levels != 0:
        unread_bits = tl.load(tables.bits + expert * 4 + PROJECTION * 2 + 1) - LOW_BITS
        unit *= level_unit(unread_bits, LAYER)
    else:
        unit *= LAYER.unit
    return total * (tl.load(x.factors + x_rows) * unit)[None, :]
