"""Down, with each row read to its chosen depth. A program takes a group of one pair's outputs."""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.activation import weighted_outputs
from vllm_hybrid_moe.triton_kernels.choose_depths import open_pair
from vllm_hybrid_moe.triton_kernels.planes import CHUNKS, GROUP, slot_start
from vllm_hybrid_moe.triton_kernels.row_planes import load_cover, residual_rings
from vllm_hybrid_moe.triton_kernels.row_vector_product import down_plane


@triton.jit
def selected_down(
    neurons,
    choices,
    routes,
    bases,
    residuals,
    tables,
    above_price,
    out,
    LAYER: tl.constexpr,
    SLICES: tl.constexpr,
):
    """`out` is [pair, padded hidden]."""
    pair, expert, offset = open_pair(routes, bases, residuals, 0, above_price)
    if offset < 0:
        return
    slot, residual = slot_start(bases.arena, offset), residual_rings(residuals, expert)
    group, cover = tl.program_id(0), load_cover(tables.bits, expert)
    depths, width = choices.down_depths + pair * LAYER.blocks * GROUP, tl.load(routes.blocks + pair)
    x_start, y = pair * LAYER.blocks * CHUNKS, tl.full((GROUP,), 0, tl.float32)
    DEPTH: tl.constexpr = LAYER.depth
    for plane in tl.static_range(DEPTH):
        y += down_plane(
            slot, residual, cover, depths, group, neurons, x_start, width, plane, LAYER, SLICES
        )
    rows = group * GROUP + tl.arange(0, GROUP)
    y = weighted_outputs(y, routes.gates + pair, tables.biases, expert, rows, LAYER)
    tl.store(out + pair.to(tl.int64) * LAYER.groups * GROUP + rows, y)
