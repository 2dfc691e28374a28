"""The block Hadamard rotation of tokens or neurons, and their rounding to 16 bits.

For the decode kernels a row becomes int16, with two factors for each chunk: its step and the sum
of its integers. For the grouped kernels it becomes float16 in the order of their unpacking, with
one factor that brings it into range. Not every format is rotated.
"""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.planes import CHUNK, GROUP
from vllm_hybrid_moe.triton_kernels.tile_product import in_unpacking_order, swap_middles
from vllm_hybrid_moe.triton_kernels.vector_product import interleave_halves

HADAMARD_NORM = tl.constexpr(GROUP.value**-0.5)
STAGES = tl.constexpr(GROUP.value.bit_length() - 1)
# A sum of GROUP values of this size is half of float16's range.
HALF_PEAK = tl.constexpr(2.0**15 / GROUP.value)
SMALLEST_PEAK = tl.constexpr(1e-30)


@triton.jit
def butterflies(values):
    """Each GROUP of a vector times Sylvester's matrix of ones and minus ones."""
    SIZE: tl.constexpr = values.shape[0]
    second = tl.arange(0, 2)[None, :, None] == 1
    for stage in tl.static_range(STAGES):
        pairs = values.reshape(SIZE >> stage + 1, 2, 1 << stage)
        sums = tl.sum(pairs, 1, keep_dims=True)
        values = tl.where(second, sums - 2 * pairs, sums).reshape(SIZE)
    return values


@triton.jit
def store_integers(values, out, places, start, end, NORM: tl.constexpr):
    """`values` are the columns from `start` on, which go to `places` as far as `end`."""
    SIZE: tl.constexpr = values.shape[0]
    chunks = values.reshape(SIZE // CHUNK, CHUNK)
    step = tl.maximum(tl.max(tl.abs(chunks), 1), SMALLEST_PEAK) / 32767
    integers = tl.floor(chunks * (1 / step)[:, None] + 0.5)
    inside = start + tl.arange(0, SIZE) < end
    tl.store(out.numbers + places, integers.to(tl.int16).reshape(SIZE), inside)
    chunk = start // CHUNK + tl.arange(0, SIZE // CHUNK)
    tl.store(out.factors + chunk * 2, step * NORM, chunk < end // CHUNK)
    tl.store(out.factors + chunk * 2 + 1, tl.sum(integers, 1), chunk < end // CHUNK)


@triton.jit
def load_scaled(source, input_scale, columns, width):
    plain = tl.load(source + columns, columns < width, 0.0).to(tl.float32)
    scaled = plain
    if input_scale is not None:
        scaled *= tl.load(input_scale + columns, columns < width, 0.0)
    return plain, scaled


@triton.jit
def rotate(
    source,
    source_stride,
    input_scale,
    copy,
    routes,
    offsets,
    out,
    COLUMNS: tl.constexpr,
    LAYER: tl.constexpr,
    WORK: tl.constexpr,
    RUN: tl.constexpr,
    SIZE: tl.constexpr,
):
    """A row is a token, or with `routes` the neurons of a pair, which are zero past its width.

    `copy`, if given, gets the plain padded rows in float32. A float16 row needs one program;
    an int16 row may be shared by many.
    """
    PADDED: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP * GROUP
    HALVES: tl.constexpr = out.numbers.dtype.element_ty == tl.float16
    NORM: tl.constexpr = HADAMARD_NORM if LAYER.rotated else 1.0
    row = tl.program_id(0).to(tl.int64)
    width = COLUMNS
    if routes is not None:
        width = tl.load(routes.blocks + row) * GROUP
        wanted = tl.load(routes.device_work + row) == WORK
        if tl.load(offsets + tl.load(routes.experts + row), wanted, -1) < 0:
            return
    source += row * source_stride
    lanes = tl.arange(0, SIZE)

    if HALVES:
        peaks = tl.full((SIZE,), SMALLEST_PEAK, tl.float32)
        for first in range(0, PADDED, SIZE):
            peaks = tl.maximum(
                peaks, tl.abs(load_scaled(source, input_scale, first + lanes, width)[1])
            )
        factor = tl.max(peaks) / HALF_PEAK
        tl.store(out.factors + row, factor * NORM)

    start = row * PADDED
    for first in range(tl.program_id(1) * SIZE, PADDED, tl.num_programs(1) * SIZE):
        columns = first + lanes
        plain, scaled = load_scaled(source, input_scale, columns, width)
        if copy is not None:
            tl.store(copy + start + columns, plain, columns < PADDED)
        if HALVES:
            scaled *= 1 / factor
        values = butterflies(scaled) if LAYER.rotated else scaled
        if LAYER.base_levels:  # Levels leave their look-up in another order
            values = swap_middles(values) if HALVES else interleave_halves(values)
        if HALVES:
            halves = values.to(tl.float16)
            if not LAYER.superblocks and not LAYER.depth:
                halves = in_unpacking_order(halves, RUN)
            tl.store(out.numbers + start + columns, halves, columns < PADDED)
        else:
            store_integers(values, out, start + columns, start + first, start + PADDED, NORM)
