"""Down for many tokens. A program takes ROWS outputs for one tile of pairs, and applies gates."""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.activation import weighted_outputs
from vllm_hybrid_moe.triton_kernels.planes import DOWN, GROUP
from vllm_hybrid_moe.triton_kernels.tile_product import open_tile


@triton.jit(do_not_specialize_on_alignment=["tiles"])
def grouped_down(
    neurons,
    routes,
    order,
    tiles,
    bases,
    residuals,
    tables,
    out,
    LAYER: tl.constexpr,
    PRODUCT: tl.constexpr,
    BITS: tl.constexpr,
    LOW_BITS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    RUN: tl.constexpr,
    DOTS: tl.constexpr,
):
    """`out` is [pair, padded hidden]."""
    expert, start, count = open_tile(
        tiles, bases, residuals, tables.bits, LAYER, DOWN, BITS, LOW_BITS
    )
    if count <= 0:
        return
    slots = tl.arange(0, TOKENS)
    pairs = tl.load(order + start + tl.minimum(slots, count - 1))
    # A narrower pair's neurons are zero past its width.
    widest = tl.maximum(tl.max(tl.load(routes.blocks + pairs)), 1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    y = PRODUCT(
        bases, residuals, tables, expert, rows, 0, neurons, pairs, widest,
        LAYER.blocks, LAYER, DOWN, BITS, LOW_BITS, RUN, DOTS,
    )  # fmt: skip
    gates = routes.gates + pairs[None, :]
    y = weighted_outputs(y, gates, tables.biases, expert, rows[:, None], LAYER)
    at = pairs.to(tl.int64)[None, :] * (LAYER.groups * GROUP) + rows[:, None]
    tl.store(out + at, y, (slots < count)[None, :])
