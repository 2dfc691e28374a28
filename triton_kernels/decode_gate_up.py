"""Base gate/up for few tokens. A program takes NEURONS neurons of one pair."""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.activation import activation, gated, neuron_inputs
from vllm_hybrid_moe.triton_kernels.planes import BASE, CHUNKS, FINISH, GATE_UP, GROUP, whole_block
from vllm_hybrid_moe.triton_kernels.row_planes import for_down


@triton.jit
def own_rows(NEURONS: tl.constexpr, LAYER: tl.constexpr):
    """This program's block, its neurons in that block, and their rows of gate and then of up."""
    block = tl.program_id(0) // (GROUP // NEURONS)
    first = tl.program_id(0) % (GROUP // NEURONS) * NEURONS
    lanes = tl.arange(0, LAYER.matrices * NEURONS)
    return block, first + tl.arange(0, NEURONS), first + lanes // NEURONS * GROUP + lanes % NEURONS


@triton.jit
def activated(products, gates, biases, expert, block, rows, LAYER: tl.constexpr):
    inputs = neuron_inputs(products, gates, biases, expert, block, rows, LAYER)
    if LAYER.matrices == 2:
        gate, up = inputs.reshape(2, rows.shape[0] // 2).trans().split()
        neurons = gated(gate, up, LAYER)
    else:
        neurons = activation(inputs, LAYER)
    return neurons


@triton.jit
def decode_gate_up(
    x,
    routes,
    bases,
    tables,
    out,
    TOP_K: tl.constexpr,
    LAYER: tl.constexpr,
    PRODUCT: tl.constexpr,
    OUT_BLOCKS: tl.constexpr,
    WORK: tl.constexpr,
    BITS_IN_LAYER: tl.constexpr,
    NEURONS: tl.constexpr,
    SLICES: tl.constexpr,
):
    """`out` is activated [pair, block, GROUP] for BASE, else [pair, block, gate or up, GROUP]."""
    pair = tl.program_id(1)
    block, numbers, rows = own_rows(NEURONS, LAYER)
    expert = tl.load(routes.experts + pair)
    wanted = (tl.load(routes.device_work + pair) == WORK) & (block < tl.load(routes.blocks + pair))
    offset = tl.load(bases.offsets + expert, wanted, -1)
    if offset < 0:
        return

    x_start = pair // TOP_K * LAYER.groups * CHUNKS
    products = PRODUCT(
        bases.arena, offset, tables, expert, rows, block, x, x_start, LAYER.groups,
        LAYER, GATE_UP, BITS_IN_LAYER, SLICES,
    )  # fmt: skip
    start = pair.to(tl.int64) * OUT_BLOCKS
    if WORK == BASE:
        neurons = activated(
            products, routes.gates + pair, tables.biases, expert, block, rows, LAYER
        )
        neurons = for_down(neurons, bases.arena + offset, block, numbers, LAYER)
        tl.store(out + (start + block) * GROUP + numbers, neurons)
    else:
        place = whole_block(expert, block, LAYER) if WORK == FINISH else block
        tl.store(out + (start + place) * 2 * GROUP + rows, products)
