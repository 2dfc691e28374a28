"""From a pair's base gate/up, the depth of each gate and up row. moe/selection.py is the method."""

import triton
import triton.language as tl

from vllm_hybrid_moe import layout
from vllm_hybrid_moe.triton_kernels.activation import activation, multiplier, neuron_inputs
from vllm_hybrid_moe.triton_kernels.codes import scale_values
from vllm_hybrid_moe.triton_kernels.planes import DOWN, FULL, GATE_UP, GROUP, slot_start
from vllm_hybrid_moe.triton_kernels.row_planes import (
    has_plane,
    load_cover,
    row_scales,
    span_tables,
    with_global_scale,
)
from vllm_hybrid_moe.triton_kernels.vector_product import as_scales

TRELLIS_SPREAD = tl.constexpr(layout.TRELLIS_SPREAD)
FOUR_BIT_SPREAD = tl.constexpr(layout.FOUR_BIT_SPREAD)
# Scales of each row that are read at a time.
STRIP = tl.constexpr(32)


@triton.jit
def open_pair(routes, bases, residuals, block, above_price):
    """This program's pair, its expert and its base's offset: -1 if there is nothing to do."""
    pair = tl.program_id(1)
    expert = tl.load(routes.experts + pair)
    wanted = (tl.load(routes.device_work + pair) == FULL) & (block < tl.load(routes.blocks + pair))
    wanted &= tl.load(routes.prices + pair) > above_price
    wanted &= tl.load(residuals.offsets + expert, wanted, -1) >= 0
    return pair, expert, tl.load(bases.offsets + expert, wanted, -1)


@triton.jit
def spreads(slot, block, MATRIX: tl.constexpr, LAYER: tl.constexpr):
    """[GROUP]: about the mean square of each row's weights, from the scales alone."""
    numbers = tl.arange(0, GROUP)
    if LAYER.trellis:
        sizes = row_scales(slot, block, numbers + MATRIX * GROUP, LAYER) * TRELLIS_SPREAD
        means = sizes * sizes
    else:
        # A span of down's neurons has as many scales as so many rows of gate.
        COUNT: tl.constexpr = LAYER.groups * LAYER.spans
        IS_DOWN: tl.constexpr = LAYER.matrices == MATRIX
        PROJECTION: tl.constexpr = DOWN if IS_DOWN else GATE_UP
        OWN: tl.constexpr = 0 if IS_DOWN else MATRIX
        start = span_tables(block, LAYER, PROJECTION)[0]
        scales = as_scales(slot + start, LAYER.scale_size)
        scales += (numbers[:, None] + OWN * GROUP) * COUNT
        squares = tl.full((GROUP, STRIP), 0, tl.float32)
        for first in range(0, COUNT, STRIP):
            at = tl.arange(0, STRIP)[None, :] + first
            values = scale_values(tl.load(scales + at, at < COUNT, 0), LAYER).to(tl.float32)
            squares += values * values
        whole = with_global_scale(tl.full((1,), 1, tl.float32), slot, OWN, LAYER, PROJECTION)
        means = tl.sum(squares, 1) * (FOUR_BIT_SPREAD * FOUR_BIT_SPREAD / COUNT) * (whole * whole)
        if IS_DOWN:
            by_span = means.reshape(LAYER.spans, GROUP // LAYER.spans)
            shared = tl.sum(by_span, 1, keep_dims=True) * (LAYER.spans / GROUP)
            means = tl.broadcast_to(shared, by_span.shape).reshape(GROUP)
    return means


@triton.jit
def depths_for(loss, bar, cover, numbers, tables, PROJECTION: tl.constexpr, LAYER: tl.constexpr):
    """`loss` is the output's squared error at the least depth: 1, or for down 0."""
    LEAST: tl.constexpr = 0 if PROJECTION == DOWN else 1
    depths, stored = tl.full(loss.shape, LEAST, tl.int32), tl.full(loss.shape, 1, tl.int32)
    DEPTH: tl.constexpr = LAYER.depth
    for plane in tl.static_range(LEAST, DEPTH):
        saving = (LAYER.errors[plane] - LAYER.errors[plane + 1]) / LAYER.errors[LEAST]
        is_read = loss * saving > bar
        if plane > 0:
            is_stored = has_plane(cover, numbers, plane, PROJECTION)
            is_read &= is_stored
            stored += is_stored.to(tl.int32)
        depths += is_read.to(tl.int32)
    unread = tl.sum(stored - depths) * (LAYER.groups * GROUP // 4)
    tl.atomic_add(tables.totals + 1, unread, sem="relaxed")
    return depths


@triton.jit
def choose_depths(
    choices,
    routes,
    bases,
    residuals,
    tables,
    above_price,
    energy,
    TOP_K: tl.constexpr,
    LAYER: tl.constexpr,
):
    """A program takes one block of one pair. `choices` is an operands.Choices."""
    block = tl.program_id(0)
    pair, expert, offset = open_pair(routes, bases, residuals, block, above_price)
    if offset < 0:
        return
    slot, cover = slot_start(bases.arena, offset), load_cover(tables.bits, expert)
    own, numbers, gates = pair * LAYER.blocks + block, tl.arange(0, GROUP), routes.gates + pair

    # The variance of a base product about the precise one, for weights of unit size.
    noise = tl.load(choices.squares + pair // TOP_K) * LAYER.errors[1]
    if LAYER.gate_on_input:
        noise *= tl.load(gates) * tl.load(gates)
    partial = choices.partial + own * 2 * GROUP + numbers
    first = neuron_inputs(tl.load(partial), gates, tables.biases, expert, block, numbers, LAYER)
    step = tl.sqrt(noise * spreads(slot, block, 0, LAYER))
    high, low = activation(first + step, LAYER), activation(first - step, LAYER)
    down = spreads(slot, block, LAYER.matrices, LAYER)
    active, factor = (high * high + low * low) / 2 * down, 1.0
    if LAYER.matrices == 2:
        up = tl.load(partial + GROUP)
        up = neuron_inputs(up, gates, tables.biases, expert, block, numbers + GROUP, LAYER)
        up, up_noise = multiplier(up, LAYER), noise * spreads(slot, block, 1, LAYER)
        factor = up * up + up_noise
    typical, price = tl.load(energy), tl.load(routes.prices + pair)
    typical = tl.where(typical > 0, typical, tl.sum(active * factor) / GROUP)
    bar = tl.where(price > 0, price * typical, -1.0)

    depths = choices.gate_up_depths + own * 2 * GROUP + numbers
    loss = (high - low) * (high - low) / 4 * down * factor
    tl.store(depths, depths_for(loss, bar, cover, numbers, tables, GATE_UP, LAYER))
    if LAYER.matrices == 2:
        loss = active * up_noise
        tl.store(depths + GROUP, depths_for(loss, bar, cover, numbers, tables, GATE_UP, LAYER))
    tl.store(choices.down_spreads + own * GROUP + numbers, down)
    tl.store(choices.bars + own, bar)
