"""A token's x for a row for each neuron: rotated as a whole for the trellis, and put in 16 bits.

The two forms are those of rotate.py, in the order in which rows are unpacked.
"""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.planes import CHUNK, CHUNKS, GROUP
from vllm_hybrid_moe.triton_kernels.rotate import (
    HADAMARD_NORM,
    butterflies,
    load_scaled,
    store_integers,
)
from vllm_hybrid_moe.triton_kernels.row_planes import evens_first
from vllm_hybrid_moe.triton_kernels.tile_product import in_unpacking_order

# The groups that a program gives, and that it takes at a time: the least for a dot.
SIDE = tl.constexpr(16)
# No value exceeds the norm of its row, which becomes half of float16's range.
HALF_NORM = tl.constexpr(2.0**15)
# Above the norm of any row whose squares vanish in float32.
SMALLEST_NORM = tl.constexpr(1e-16)


@triton.jit
def add_across_groups(total, values, hartley, first, LAYER: tl.constexpr):
    """Adds to this program's groups [SIDE, GROUP] what those from `first` on give them."""
    own, others = tl.program_id(1) * SIDE + tl.arange(0, SIDE), first + tl.arange(0, SIDE)
    inside = (own < LAYER.groups)[:, None] & (others < LAYER.groups)[None, :]
    matrix = tl.load(hartley + own[:, None] * LAYER.groups + others[None, :], inside, 0.0)
    return tl.dot(matrix, values.reshape(SIDE, GROUP), total, input_precision="tf32x3")


@triton.jit
def within_groups(total):
    return butterflies(total.reshape(SIDE * GROUP)) * HADAMARD_NORM


@triton.jit
def rotate_row(
    source,
    source_stride,
    input_scale,
    copy,
    hartley,
    squares,
    out,
    COLUMNS: tl.constexpr,
    LAYER: tl.constexpr,
    RUN: tl.constexpr,
):
    """`copy` gets the plain padded rows, and `squares` the sum of each scaled row's, if given."""
    PADDED: tl.constexpr = LAYER.groups * GROUP
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, SIDE * GROUP)
    start, own = row * PADDED, tl.program_id(1) * SIDE * GROUP
    source += row * source_stride
    plain, values = load_scaled(source, input_scale, own + lanes, COLUMNS)
    if copy is not None:
        tl.store(copy + start + own + lanes, plain, own + lanes < PADDED)

    square, mixed = tl.full(lanes.shape, 0, tl.float32), tl.full((SIDE, GROUP), 0, tl.float32)
    for first in range(0, LAYER.groups, SIDE):
        scaled = load_scaled(source, input_scale, first * GROUP + lanes, COLUMNS)[1]
        square += scaled * scaled
        if LAYER.trellis:
            mixed = add_across_groups(mixed, scaled, hartley, first, LAYER)
    if squares is not None:
        tl.store(squares + row, tl.sum(square), own == 0)
    values = evens_first(within_groups(mixed) if LAYER.trellis else values)

    if out.numbers.dtype.element_ty == tl.float16:
        factor = tl.maximum(tl.sqrt(tl.sum(square)), SMALLEST_NORM) / HALF_NORM
        tl.store(out.factors + row, factor, own == 0)
        halves = in_unpacking_order((values * (1 / factor)).to(tl.float16), RUN)
        tl.store(out.numbers + start + own + lanes, halves, own + lanes < PADDED)
    else:
        chunks, steps = (own + lanes) // CHUNK, lanes % CHUNK // 4
        places = start + (steps * (LAYER.groups * CHUNKS) + chunks) * 4 + lanes % 4
        store_integers(values, out, places, start + own, start + PADDED, 1.0)
