"""Refines the chosen rows of gate/up, and chooses the depths of down. A program takes NEURONS."""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.choose_depths import depths_for, open_pair
from vllm_hybrid_moe.triton_kernels.decode_gate_up import activated, own_rows
from vllm_hybrid_moe.triton_kernels.planes import CHUNKS, DOWN, GROUP, slot_start
from vllm_hybrid_moe.triton_kernels.row_planes import for_down, load_cover, residual_rings
from vllm_hybrid_moe.triton_kernels.row_vector_product import gate_up_plane


@triton.jit
def selected_gate_up(
    x,
    choices,
    routes,
    bases,
    residuals,
    tables,
    above_price,
    out,
    TOP_K: tl.constexpr,
    LAYER: tl.constexpr,
    NEURONS: tl.constexpr,
    SLICES: tl.constexpr,
):
    """`out` is [pair, block, GROUP]."""
    block, numbers, rows = own_rows(NEURONS, LAYER)
    pair, expert, offset = open_pair(routes, bases, residuals, block, above_price)
    if offset < 0:
        return
    slot, residual = slot_start(bases.arena, offset), residual_rings(residuals, expert)
    own, cover = pair * LAYER.blocks + block, load_cover(tables.bits, expert)
    depths = tl.load(choices.gate_up_depths + own * 2 * GROUP + rows)
    products = tl.load(choices.partial + own * 2 * GROUP + rows)
    # The trellis adds to the bare base, and the others start afresh.
    kept = 1 / tl.load(tables.base_gain) if LAYER.trellis else 0.0
    products = tl.where(depths > 1, products * kept, products)
    x_start = pair // TOP_K * LAYER.groups * CHUNKS
    DEPTH: tl.constexpr = LAYER.depth
    for plane in tl.static_range(1, DEPTH):
        wanted = depths > plane
        more = gate_up_plane(
            slot, residual, cover, rows, wanted, block, x, x_start, plane, LAYER, SLICES
        )
        products += tl.where(wanted, more, 0.0)

    neurons = activated(products, routes.gates + pair, tables.biases, expert, block, rows, LAYER)
    at = own * GROUP + numbers
    loss, bar = neurons * neurons * tl.load(choices.down_spreads + at), tl.load(choices.bars + own)
    tl.store(choices.down_depths + at, depths_for(loss, bar, cover, numbers, tables, DOWN, LAYER))
    tl.store(out + at, for_down(neurons, slot, block, numbers, LAYER))
