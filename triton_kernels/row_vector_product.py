"""The decode kernels' inner loops for a row for each neuron: one plane times int16 activations."""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.byte_instructions import add_dot2, add_dot4
from vllm_hybrid_moe.triton_kernels.codes import scale_values
from vllm_hybrid_moe.triton_kernels.planes import CHUNK, CHUNKS, DOWN, GATE_UP, GROUP, base_slot
from vllm_hybrid_moe.triton_kernels.row_planes import (
    BYTES,
    as_rings,
    first_rings,
    levels_of,
    load_down_spans,
    nibbles,
    quarters,
    row_scales,
    span_tables,
    with_global_scale,
)
from vllm_hybrid_moe.triton_kernels.vector_product import STEPS, as_scales

LOW_NIBBLES = tl.constexpr(0x0F0F0F0F0F0F0F0F)
# The loads of down that a thread has in flight.
LOADS_AHEAD = tl.constexpr(8)


@triton.jit
def load_rings(rings, at, wanted):
    return tl.load(rings + at) if wanted is None else tl.load(rings + at, wanted[:, None])


@triton.jit
def gate_up_plane(
    slot,
    residual,
    cover,
    rows,
    wanted,
    block,
    x,
    x_start,
    PLANE: tl.constexpr,
    LAYER: tl.constexpr,
    SLICES: tl.constexpr,
):
    """float32 [rows], of which only the `wanted` are read, if that is given.

    A thread takes two neighbouring rings, which are one 16-byte load, of several rows. x lies
    step by step, so that neighbouring threads read neighbouring activations too.
    """
    RINGS: tl.constexpr = LAYER.groups * CHUNKS
    base = as_rings(slot + LAYER.scales_in_slot)
    base += first_rings(cover, block, rows, 0, LAYER, GATE_UP)[:, None]
    own = base
    if PLANE > 0:
        own = residual + first_rings(cover, block, rows, PLANE, LAYER, GATE_UP)[:, None]
    scales, zeros = span_tables(block, LAYER, GATE_UP)
    quads, factors = as_rings(x.numbers) + x_start * STEPS, x.factors + x_start * 2

    total = tl.full((rows.shape[0], SLICES), 0, tl.float32)
    for first in range(0, RINGS, SLICES):
        # Slices past the end read the first group again, and count for nothing.
        slices = first + tl.arange(0, SLICES)
        chunks = tl.where(slices < RINGS, slices, slices & CHUNKS - 1)
        chunks = tl.max_contiguous(tl.multiple_of(chunks, 2), 2)
        rings = load_rings(own, chunks[None, :], wanted)
        base_rings = rings
        if PLANE > 0 and not LAYER.trellis:
            base_rings = load_rings(base, chunks[None, :], wanted)
        dots = tl.full(total.shape, 0, tl.int32)
        # Where the first half of a chunk has a scale of its own: its dots, and its sum of x.
        early, early_sums = dots, tl.full((SLICES,), 0, tl.int32)
        for step in tl.static_range(STEPS):
            names = nibbles(rings, base_rings, step // 4, PLANE, LAYER) >> step % 4 // 2 * 32
            levels = levels_of(names.to(tl.int32) >> step % 2 * 16, PLANE, LAYER)
            values = tl.load(quads + step * RINGS + chunks)
            if LAYER.spans > CHUNKS and step % 4 < 2:
                early = add_dot4(early, levels, values[None, :])
                early_sums = add_dot4(early_sums, tl.full((SLICES,), BYTES, tl.int32), values)
            else:
                dots = add_dot4(dots, levels, values[None, :])
        weight = tl.where(slices < RINGS, tl.load(factors + chunks * 2), 0.0)[None, :]
        middle = LAYER.middles[PLANE]
        if LAYER.spans > CHUNKS:
            pairs = tl.load(as_scales(slot + scales, 2) + (rows[:, None] * RINGS + chunks[None, :]))
            centred = (early - early_sums[None, :] * middle).to(tl.float32)
            total += centred * weight * scale_values(pairs & 0xFF, LAYER).to(tl.float32)
            weight = weight * scale_values(pairs >> 8, LAYER).to(tl.float32)
        elif not LAYER.trellis:
            spans = (
                rows[:, None] * (LAYER.groups * LAYER.spans)
                + (chunks // (CHUNKS // LAYER.spans))[None, :]
            )
            raw_scale = tl.load(as_scales(slot + scales, LAYER.scale_size) + spans)
            weight = weight * scale_values(raw_scale, LAYER).to(tl.float32)
            if LAYER.zero_points:
                middle = tl.load(slot + zeros + spans).to(tl.float32)
        sums = tl.load(factors + chunks * 2 + 1)[None, :]
        if LAYER.spans > CHUNKS:
            sums -= early_sums[None, :]
        total += (dots.to(tl.float32) - sums * middle) * weight
    products = tl.sum(total, 1) * LAYER.unit
    if LAYER.trellis:
        products *= row_scales(slot, block, rows, LAYER)
    return with_global_scale(products, slot, rows // GROUP, LAYER, GATE_UP)


@triton.jit
def load_nibbles(own, base, row, wanted, PLANE: tl.constexpr, LAYER: tl.constexpr):
    """[slices, ring, even or odd], of one row of each slice."""
    rings = load_rings(own, row * (LAYER.groups * CHUNKS), wanted)
    base_rings = rings
    if PLANE > 0 and not LAYER.trellis:
        base_rings = load_rings(base, row * (LAYER.groups * CHUNKS), wanted)
    even = nibbles(rings, base_rings, 0, PLANE, LAYER)
    return tl.join(even, nibbles(rings, base_rings, 1, PLANE, LAYER))


@triton.jit
def is_read(depths, PLANE: tl.constexpr, LAYER: tl.constexpr):
    return depths > PLANE if LAYER.trellis else depths == PLANE + 1


@triton.jit
def slice_sums(
    own, base, couples, depths, ROWS: tl.constexpr, PLANE: tl.constexpr, LAYER: tl.constexpr
):
    """int32 [slices, GROUP]: each one's levels times its neurons; and those neurons' sums.

    The nibbles of two rows are dealt in turn, so that a look-up gives two columns of both.
    """
    SLICES: tl.constexpr = couples.shape[0]
    ROWS_AHEAD: tl.constexpr = LOADS_AHEAD // (1 if LAYER.trellis else 1 + PLANE)
    early = tl.full((SLICES, CHUNKS, 2, 2, 2, 2), 0, tl.int32)
    late, sums = early, tl.full((SLICES,), 0, tl.int32)
    for first in range(0, ROWS, ROWS_AHEAD):
        for row in tl.static_range(0, ROWS_AHEAD, 2):
            values = tl.load(couples + (first + row) // 2)
            if depths is None:
                upper = load_nibbles(own, base, first + row, None, PLANE, LAYER)
                lower = load_nibbles(own, base, first + row + 1, None, PLANE, LAYER)
            else:
                reads_upper = is_read(tl.load(depths + first + row), PLANE, LAYER)
                reads_lower = is_read(tl.load(depths + first + row + 1), PLANE, LAYER)
                upper = load_nibbles(own, base, first + row, reads_upper, PLANE, LAYER)
                lower = load_nibbles(own, base, first + row + 1, reads_lower, PLANE, LAYER)
                values &= tl.where(reads_upper, 0xFFFF, 0) | tl.where(reads_lower, ~0xFFFF, 0)
            names = tl.join(
                upper & LOW_NIBBLES | lower << 4 & ~LOW_NIBBLES,
                upper >> 4 & LOW_NIBBLES | lower & ~LOW_NIBBLES,
            )
            levels = levels_of(quarters(names), PLANE, LAYER)
            both = values[:, None, None, None, None, None]
            early, late = add_dot2(early, levels, both, 0), add_dot2(late, levels, both, 1)
            sums += (values >> 16) + values.to(tl.int16)
    return tl.join(early, late).permute(0, 1, 4, 5, 6, 3, 2).reshape(SLICES, GROUP), sums


@triton.jit
def down_plane(
    slot,
    residual,
    cover,
    depths,
    group,
    x,
    x_start,
    blocks,
    PLANE: tl.constexpr,
    LAYER: tl.constexpr,
    SLICES: tl.constexpr,
):
    """float32 [GROUP]: one group of columns, from the rows that read this plane at their `depths`.

    A thread sums a slice of rows for one or two rings of columns: a chunk, or a shorter span.
    """
    PARTS: tl.constexpr = LAYER.spans if LAYER.spans > CHUNKS else CHUNKS  # of a block
    ROWS: tl.constexpr = GROUP // PARTS
    columns = (group * CHUNKS + tl.arange(0, CHUNKS))[None, :]
    total = tl.full((GROUP,), 0, tl.float32)
    for first in range(0, blocks * PARTS, SLICES):
        # Slices past the end read the last again, and count for nothing.
        slices = first + tl.arange(0, SLICES)
        parts = tl.minimum(slices, blocks * PARTS - 1)
        block, rows = parts // PARTS, parts % PARTS * ROWS + LAYER.matrices * GROUP
        base = residual + columns + first_rings(cover, block, rows, 0, LAYER, DOWN)[:, None]
        own = base
        if PLANE > 0:
            own = residual + columns + first_rings(cover, block, rows, PLANE, LAYER, DOWN)[:, None]
        couples = x.numbers.to(tl.pointer_type(tl.int32))
        couples += (x_start * (CHUNK // ROWS) + parts) * (ROWS // 2)
        if depths is None:
            dots, sums = slice_sums(own, base, couples, None, ROWS, PLANE, LAYER)
        else:
            dots, sums = slice_sums(own, base, couples, depths + parts * ROWS, ROWS, PLANE, LAYER)
        factors = x.factors + (x_start + parts // (CHUNK // ROWS)) * 2
        step = tl.load(factors) + 0 * tl.load(factors + 1)  # Only their sum shows a NaN.
        weight, middle = tl.where(slices == parts, step, 0.0)[:, None], LAYER.middles[PLANE]
        if not LAYER.trellis:
            scales, zeros = span_tables(block, LAYER, DOWN)
            spans = parts % PARTS // (PARTS // LAYER.spans)
            raw_scale = load_down_spans(slot + scales, spans, group, LAYER.scale_size, LAYER)
            weight = weight * scale_values(raw_scale, LAYER).to(tl.float32)
            if LAYER.zero_points:
                middle = load_down_spans(slot + zeros, spans, group, 1, LAYER)
        total += tl.sum((dots - sums[:, None] * middle).to(tl.float32) * weight, 0)
    return with_global_scale(total * LAYER.unit, slot, 0, LAYER, DOWN)


@triton.jit
def rows_times_vector(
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
    """As tiles_times_vector, for gate/up."""
    slot = base_slot(arena, offset, LAYER)[0]
    products = gate_up_plane(slot, None, None, rows, None, block, x, x_start, 0, LAYER, SLICES)
    return products * tl.load(tables.base_gain)
