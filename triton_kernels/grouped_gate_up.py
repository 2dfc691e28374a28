"""Gate/up for many tokens. A program takes NEURONS neurons for one tile of an expert's pairs."""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.activation import activation, gated, neuron_inputs
from vllm_hybrid_moe.triton_kernels.planes import FINISH, GATE_UP, GROUP, whole_block
from vllm_hybrid_moe.triton_kernels.row_planes import for_down
from vllm_hybrid_moe.triton_kernels.tile_product import open_tile

# A thread's results come in rows this far apart, so gate and up meet in its registers.
NEIGHBOURS = tl.constexpr(8)


@triton.jit(do_not_specialize_on_alignment=["tiles"])
def grouped_gate_up(
    x,
    routes,
    order,
    tiles,
    bases,
    residuals,
    tables,
    out,
    TOP_K: tl.constexpr,
    LAYER: tl.constexpr,
    PRODUCT: tl.constexpr,
    OUT_BLOCKS: tl.constexpr,
    WORK: tl.constexpr,
    BITS: tl.constexpr,
    LOW_BITS: tl.constexpr,
    NEURONS: tl.constexpr,
    TOKENS: tl.constexpr,
    RUN: tl.constexpr,
    DOTS: tl.constexpr,
):
    """`out` is [pair, block, gate or up, GROUP] for FINISH, else activated [pair, block, GROUP]."""
    expert, start, count = open_tile(
        tiles, bases, residuals, tables.bits, LAYER, GATE_UP, BITS, LOW_BITS
    )
    if count <= 0:
        return
    block = tl.program_id(0) // (GROUP // NEURONS)
    first = tl.program_id(0) % (GROUP // NEURONS) * NEURONS
    slots = tl.arange(0, TOKENS)
    # Spare slots repeat the last pair, so the loop needs no mask.
    members = order + start + tl.minimum(slots, count - 1)
    pairs = tl.load(members)
    if block >= tl.max(tl.load(routes.blocks + pairs)):
        return

    lanes = tl.arange(0, LAYER.matrices * NEURONS)
    rows = first + lanes // (LAYER.matrices * NEIGHBOURS) * NEIGHBOURS + lanes % NEIGHBOURS
    rows += lanes // NEIGHBOURS % LAYER.matrices * GROUP
    rows = tl.max_contiguous(tl.multiple_of(rows, NEIGHBOURS), NEIGHBOURS)
    products = PRODUCT(
        bases, residuals, tables, expert, rows, block, x, pairs // TOP_K, LAYER.groups,
        LAYER.groups, LAYER, GATE_UP, BITS, LOW_BITS, RUN, DOTS,
    )  # fmt: skip
    # Read again: held through the loop, the pairs and their mask would spill registers.
    pairs = tl.load(members, eviction_policy="evict_first")
    wanted = (slots < count) & (block < tl.load(routes.blocks + pairs))
    starts = (pairs * OUT_BLOCKS).to(tl.int64)[None, :]
    if WORK == FINISH:
        at = (starts + whole_block(expert, block, LAYER)) * 2 * GROUP + rows[:, None]
        tl.store(out + at, products, wanted[None, :])
    else:
        gates = routes.gates + pairs[None, :]
        inputs = neuron_inputs(products, gates, tables.biases, expert, block, rows[:, None], LAYER)
        if LAYER.matrices == 2:
            apart = inputs.reshape(NEURONS // NEIGHBOURS, 2, NEIGHBOURS, TOKENS).permute(0, 2, 3, 1)
            gate, up = apart.reshape(NEURONS, TOKENS, 2).split()
            neurons = gated(gate, up, LAYER)
        else:
            neurons = activation(inputs, LAYER)
        numbers = first + tl.arange(0, NEURONS)[:, None]
        slot = bases.arena + tl.load(bases.offsets + expert)
        neurons = for_down(neurons, slot, block, numbers, LAYER)
        tl.store(out + (starts + block) * GROUP + numbers, neurons, wanted[None, :])
