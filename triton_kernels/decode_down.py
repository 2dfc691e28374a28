"""Base down for few tokens. A program takes ROWS outputs of one pair, and applies its gate."""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.activation import weighted_outputs
from vllm_hybrid_moe.triton_kernels.planes import BASE, CHUNKS, DOWN, GROUP, slot_start
from vllm_hybrid_moe.triton_kernels.row_planes import residual_rings
from vllm_hybrid_moe.triton_kernels.row_vector_product import down_plane


@triton.jit
def decode_down(
    neurons,
    routes,
    bases,
    residuals,
    tables,
    out,
    LAYER: tl.constexpr,
    PRODUCT: tl.constexpr,
    BITS_IN_LAYER: tl.constexpr,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
):
    """`out` is [pair, padded hidden]."""
    pair = tl.program_id(1)
    expert = tl.load(routes.experts + pair)
    width = tl.load(routes.blocks + pair)
    wanted = tl.load(routes.device_work + pair) == BASE
    if LAYER.depth:
        wanted &= tl.load(residuals.offsets + expert, wanted, -1) >= 0
    offset = tl.load(bases.offsets + expert, wanted, -1)
    if offset < 0:
        return

    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    x_start = pair * LAYER.blocks * CHUNKS
    if LAYER.depth:
        slot, residual = slot_start(bases.arena, offset), residual_rings(residuals, expert)
        group = tl.program_id(0)
        y = down_plane(slot, residual, None, None, group, neurons, x_start, width, 0, LAYER, SLICES)
    else:
        y = PRODUCT(
            bases.arena, offset, tables, expert, rows, 0, neurons, x_start,
            width, LAYER, DOWN, BITS_IN_LAYER, SLICES,
        )  # fmt: skip
    y = weighted_outputs(y, routes.gates + pair, tables.biases, expert, rows, LAYER)
    tl.store(out + pair.to(tl.int64) * LAYER.groups * GROUP + rows, y)
