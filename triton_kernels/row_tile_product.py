"""The grouped kernels' inner loops for a row for each neuron, on tensor cores.

A row's planes join into one operand. Gate and up are unpacked in registers, as tiles are. Down is
stored transposed, so it is the right operand: unpacked once, and read from shared memory.
"""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.codes import scale_values
from vllm_hybrid_moe.triton_kernels.planes import CHUNK, CHUNKS, DOWN, GATE_UP, GROUP, base_slot
from vllm_hybrid_moe.triton_kernels.row_planes import (
    BYTES,
    as_rings,
    first_rings,
    has_plane,
    levels_of,
    load_cover,
    load_down_spans,
    nibbles,
    quarters,
    residual_rings,
    row_scales,
    span_tables,
    with_global_scale,
)
from vllm_hybrid_moe.triton_kernels.tile_product import biased_halves, dequantise

# Rows of down in one dot.
DOWN_ROWS = tl.constexpr(64)


@triton.jit
def load_planes(
    base,
    residual,
    cover,
    block,
    rows,
    group,
    DEPTH: tl.constexpr,
    LAYER: tl.constexpr,
    PROJECTION: tl.constexpr,
):
    """For each plane, the rings [rows, CHUNKS] of one group."""
    rings = tl.arange(0, CHUNKS)[None, :] + group * CHUNKS
    starts = first_rings(cover, block, rows, 0, LAYER, PROJECTION)
    planes = (tl.load(base + starts[:, None] + rings),)
    for plane in tl.static_range(1, DEPTH):
        starts = first_rings(cover, block, rows, plane, LAYER, PROJECTION)
        is_stored = has_plane(cover, rows, plane, PROJECTION)[:, None]
        planes += (tl.load(residual + starts[:, None] + rings, is_stored),)  # type: ignore
    return planes


@triton.jit
def joined_levels(planes, stored, ODD: tl.constexpr, LAYER: tl.constexpr):
    """[rows, chunk, 4]: the level of each even or odd weight, in a byte."""
    FIRST: tl.constexpr = 0 if LAYER.trellis else len(planes) - 1
    levels = levels_of(quarters(nibbles(planes[FIRST], planes[0], ODD, FIRST, LAYER)), FIRST, LAYER)
    if len(planes) > 1:
        levels += (LAYER.joined_middle - LAYER.middles[0]) * BYTES
    for plane in tl.static_range(FIRST + 1, len(planes)):
        more = levels_of(quarters(nibbles(planes[plane], None, ODD, plane, LAYER)), plane, LAYER)
        # Each byte may borrow from the next, but the sums are all positive again.
        levels += (more - LAYER.middles[plane] * BYTES) * stored[plane][:, :, None, None]
    return levels.reshape(levels.shape[0], CHUNKS, 4)


@triton.jit
def stored_planes(cover, rows, byte_shifts, DEPTH: tl.constexpr, PROJECTION: tl.constexpr):
    """For each plane, [rows, chunk]: 1 if the row has it, and otherwise 0.

    Given `byte_shifts`, these come by way of a load, so that the weights stay in registers.
    """
    stored = (tl.full((rows.shape[0], CHUNKS), 1, tl.int32),)
    for plane in tl.static_range(1, DEPTH):
        has = stored[0] * has_plane(cover, rows, plane, PROJECTION)[:, None]
        stored += (has if byte_shifts is None else tl.load(byte_shifts + has) >> 3,)  # type: ignore
    return stored


@triton.jit
def biased_middle(DEPTH: tl.constexpr, LAYER: tl.constexpr):
    """The level of 0, as `biased_halves` has it."""
    MIDDLE: tl.constexpr = LAYER.joined_middle if DEPTH > 1 else LAYER.middles[0]
    return tl.full((1, 1), 1024 + MIDDLE, tl.float16)


@triton.jit
def biased(levels):
    """As `biased_halves`, from whole integers."""
    return (levels | 0x6400).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def load_row_spans(table, byte_shifts, rows, group, SIZE: tl.constexpr, LAYER: tl.constexpr):
    """[rows, chunk]: integers that end in values of SIZE bytes. See `scale_words` for why.

    Where a chunk has two bytes, they end in both.
    """
    STRIDE: tl.constexpr = LAYER.spans * SIZE
    spans = tl.arange(0, CHUNKS) * LAYER.spans // CHUNKS
    first = rows[:, None] * (LAYER.groups * STRIDE) + spans[None, :] * SIZE
    raw = tl.load(table.to(tl.pointer_type(tl.int32)) + (first + group * STRIDE >> 2))
    if SIZE < 4:
        raw >>= tl.load(byte_shifts + (first + group * (STRIDE % 4) & 3))
    return raw & 0xFF if SIZE == 1 and LAYER.spans <= CHUNKS else raw


@triton.jit
def gate_up_sums(
    slot,
    residual,
    cover,
    tables,
    rows,
    block,
    x_starts,
    DEPTH: tl.constexpr,
    LAYER: tl.constexpr,
    RUN: tl.constexpr,
    DOTS: tl.constexpr,
):
    base, shifts = as_rings(slot + LAYER.scales_in_slot), tables.byte_shifts
    scales, zeros = span_tables(block, LAYER, GATE_UP)
    columns = x_starts[None, :] + tl.arange(0, GROUP // DOTS)[:, None]
    stored = stored_planes(cover, rows, shifts, DEPTH, GATE_UP)
    total = tl.full((rows.shape[0], x_starts.shape[0]), 0, tl.float32)
    for group in range(LAYER.groups):
        planes = load_planes(base, residual, cover, block, rows, group, DEPTH, LAYER, GATE_UP)
        zero, scale = biased_middle(DEPTH, LAYER), tl.full((1, 1, 1), 1, tl.float16)
        if not LAYER.trellis:
            raw = load_row_spans(slot + scales, shifts, rows, group, LAYER.scale_size, LAYER)
            if LAYER.spans > CHUNKS:
                halves = scale_values(tl.join(raw, raw >> 8) & 0xFF, LAYER)[:, :, :, None]
                scale = halves.broadcast_to(rows.shape[0], CHUNKS, 2, CHUNK // 4)
                scale = scale.reshape(rows.shape[0], CHUNKS, CHUNK // 2)
            else:
                scale = scale_values(raw, LAYER).to(tl.float16)[:, :, None]
        if LAYER.zero_points:
            zero = biased(load_row_spans(slot + zeros, shifts, rows, group, 1, LAYER))
        activations = columns + group * GROUP
        for odd in tl.static_range(2):
            levels = joined_levels(planes, stored, odd, LAYER)
            weights = dequantise(levels, zero[:, :, None], scale, False, RUN)
            if DOTS == 2:
                total = tl.dot(weights, tl.load(activations + odd * GROUP // 2), total)
            elif odd == 0:
                evens = weights
            else:
                whole = tl.join(evens, weights).permute(0, 2, 1).reshape(rows.shape[0], GROUP)
                total = tl.dot(whole, tl.load(activations), total)
    is_refined = has_plane(cover, rows, 1, GATE_UP) & (DEPTH > 1)
    factors = tl.where(is_refined, 1.0, tl.load(tables.base_gain))
    if LAYER.trellis:
        factors *= row_scales(slot, block, rows, LAYER)
    return total * with_global_scale(factors, slot, rows // GROUP, LAYER, GATE_UP)[:, None]


@triton.jit
def down_sums(
    slot, residual, cover, group, x_starts, blocks, DEPTH: tl.constexpr, LAYER: tl.constexpr
):
    PARTS: tl.constexpr = GROUP // DOWN_ROWS  # of a block
    SPANS: tl.constexpr = (LAYER.spans + PARTS - 1) // PARTS  # in a part
    lanes = tl.arange(0, DOWN_ROWS)
    total = tl.full((x_starts.shape[0], GROUP), 0, tl.float32)
    tl.assume(blocks > 0)
    for part in range(blocks * PARTS):
        block = part // PARTS
        first = (part - block * PARTS) * DOWN_ROWS
        rows = lanes + first + LAYER.matrices * GROUP
        planes = load_planes(residual, residual, cover, block, rows, group, DEPTH, LAYER, DOWN)
        stored = stored_planes(cover, rows, None, DEPTH, DOWN)
        levels = tl.join(
            joined_levels(planes, stored, 0, LAYER), joined_levels(planes, stored, 1, LAYER)
        )
        weights = biased_halves(levels).permute(0, 1, 2, 5, 4, 3)
        weights = weights.reshape(SPANS, DOWN_ROWS // SPANS, GROUP)
        scales, zeros = span_tables(block, LAYER, DOWN)
        spans = tl.arange(0, SPANS) + first * LAYER.spans // GROUP
        if LAYER.zero_points:
            raw = load_down_spans(slot + zeros, spans, group, 1, LAYER)
            weights -= biased(raw)[:, None, :]
        else:
            weights -= biased_middle(DEPTH, LAYER)
        if not LAYER.trellis:
            raw = load_down_spans(slot + scales, spans, group, LAYER.scale_size, LAYER)
            weights *= scale_values(raw, LAYER).to(tl.float16)[:, None, :]
        neurons = tl.load(x_starts[:, None] + lanes[None, :] + part * DOWN_ROWS)
        total = tl.dot(neurons, weights.reshape(DOWN_ROWS, GROUP), total)
    return with_global_scale(total, slot, 0, LAYER, DOWN).trans()


@triton.jit
def rows_times_tile(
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
    """As tiles_times_tile. A program of down has the group of outputs with its own number."""
    DEPTH: tl.constexpr = 1 + LOW_BITS // BITS
    slot = base_slot(bases.arena, tl.load(bases.offsets + expert), LAYER)[0]
    residual, cover = None, load_cover(tables.bits, expert)
    if DEPTH > 1 or PROJECTION == DOWN:
        residual = residual_rings(residuals, expert)
    x_starts = x.numbers + x_rows.to(tl.int64) * (X_GROUPS * GROUP)
    if PROJECTION == GATE_UP:
        total = gate_up_sums(
            slot, residual, cover, tables, rows, block, x_starts, DEPTH, LAYER, RUN, DOTS
        )
    else:
        total = down_sums(slot, residual, cover, tl.program_id(0), x_starts, groups, DEPTH, LAYER)
    return total * (tl.load(x.factors + x_rows) * LAYER.unit)[None, :]
