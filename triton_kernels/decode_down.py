"""Base down for few tokens. A program takes ROWS outputs of one pair, and applies its gate."""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.activation import weighted_outputs
from vllm_hybrid_moe.triton_kernels.planes import BASE, CHUNKS, DOWN, GROUP


@triton.jit
def decode_down(
    neurons,
    routes,
    bases,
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
    offset = tl.load(bases.offsets + expert, tl.load(routes.device_work + pair) == BASE, -1)
    if offset < 0:
        return

    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    y = PRODUCT(
        bases.arena, offset, tables, expert, rows, 0, neurons, pair * LAYER.blocks * CHUNKS,
        width, LAYER, DOWN, BITS_IN_LAYER, SLICES,
    )  # fmt: skip
    y = weighted_outputs(y, routes.gates + pair, tables.biases, expert, rows, LAYER)
    tl.store(out + pair.to(tl.int64) * LAYER.groups * GROUP + rows, y)
