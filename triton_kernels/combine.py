"""The last step: a token's weighted pairs from the device, in a fixed order, plus the pool's y."""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.activation import down_biases
from vllm_hybrid_moe.triton_kernels.planes import BASE, FULL, GROUP, SKIP
from vllm_hybrid_moe.triton_kernels.rotate_row import SIDE, add_across_groups, within_groups


@triton.jit
def is_ours(routes, pair):
    work = tl.load(routes.device_work + pair)
    return (work == BASE) | (work == FULL)


@triton.jit
def add_pairs(
    total, pair_outputs, routes, token, columns, TOP_K: tl.constexpr, LAYER: tl.constexpr
):
    PADDED: tl.constexpr = LAYER.groups * GROUP
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        ours = (columns < PADDED) & is_ours(routes, pair)
        total += tl.load(pair_outputs + pair * PADDED + columns, ours, 0.0).to(tl.float32)
    return total


@triton.jit
def unrotated_pairs(pair_outputs, routes, hartley, token, TOP_K: tl.constexpr, LAYER: tl.constexpr):
    """This program's SIDE groups of the sum of the trellis's pairs."""
    lanes, mixed = tl.arange(0, SIDE * GROUP), tl.full((SIDE, GROUP), 0, tl.float32)
    for first in range(0, LAYER.groups, SIDE):
        sums = tl.full(lanes.shape, 0, tl.float32)
        sums = add_pairs(sums, pair_outputs, routes, token, first * GROUP + lanes, TOP_K, LAYER)
        mixed = add_across_groups(mixed, sums, hartley, first, LAYER)
    return within_groups(mixed)


@triton.jit
def count_bytes(totals, read_bytes, routes, token, TOP_K: tl.constexpr):
    size = tl.full((), 0, tl.int64)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        work = tl.load(routes.device_work + pair)
        block = tl.load(read_bytes + tl.load(routes.experts + pair) * 4 + work, work != SKIP, 0)
        size += block * tl.load(routes.blocks + pair)
    tl.atomic_add(totals, size, sem="relaxed")


@triton.jit
def combine(
    pair_outputs,
    routes,
    hartley,
    output_scale,
    tables,
    read_bytes,
    pool_y,
    pool_rows,
    unit_stride,
    out,
    out_stride,
    UNITS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    LAYER: tl.constexpr,
    SIZE: tl.constexpr,
):
    """The trellis's pairs come rotated and without their biases. SIZE is then SIDE groups."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    inside = columns < HIDDEN
    total = tl.full((SIZE,), 0, tl.float32)
    if tl.program_id(1) == 0:
        count_bytes(tables.totals, read_bytes, routes, token, TOP_K)
    pool_row = token if pool_rows is None else tl.load(pool_rows + token).to(tl.int64)
    for unit in tl.static_range(UNITS):
        # It may be host memory that the unit has just written: no cached line will do.
        row = pool_y + unit * unit_stride + pool_row * LAYER.groups * GROUP
        total += tl.load(row + columns, inside & (pool_row >= 0), 0.0, cache_modifier=".cv")
    if LAYER.trellis:
        has_any = is_ours(routes, token * TOP_K)
        for rank in tl.static_range(1, TOP_K):
            has_any |= is_ours(routes, token * TOP_K + rank)
        if has_any:
            sums = unrotated_pairs(pair_outputs, routes, hartley, token, TOP_K, LAYER)
            total += sums * tl.load(output_scale + columns, inside, 0.0)
        if tables.biases is not None:
            for pair in range(token * TOP_K, (token + 1) * TOP_K):
                if is_ours(routes, pair):
                    expert, rows = tl.load(routes.experts + pair), tl.where(inside, columns, 0)
                    gate = 1.0 if LAYER.gate_on_input else tl.load(routes.gates + pair)
                    total += gate * down_biases(tables.biases, expert, rows, LAYER)
    else:
        total = add_pairs(total, pair_outputs, routes, token, columns, TOP_K, LAYER)
    tl.store(out + token * out_stride + columns, total, inside)
