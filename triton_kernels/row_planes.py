"""Device functions that find and decode a row for each neuron. formats/rows.py defines the order.

`rows` count within a block: gate's, up's and then down's. A ring is the 64 bits of one chunk of a
row in one plane. Plane 1 of a 4-bit format stands for the whole code, and is read with the base.
A base slot has gate's and up's base. Down's opens the residual slot, and the later planes follow.
"""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.byte_instructions import permute_bytes
from vllm_hybrid_moe.triton_kernels.planes import CHUNKS, DOWN, GROUP, slot_start

BYTES = tl.constexpr(0x01010101)
LOW_DIGITS = tl.constexpr(0x3333333333333333)


@triton.jit
def as_rings(address):
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def residual_rings(residuals, expert):
    return as_rings(slot_start(residuals.arena, tl.load(residuals.offsets + expert)))


@triton.jit
def load_cover(bits, expert):
    """The rows of a block with a second plane and with a third: gate's or up's, then down's."""
    own = bits + expert * 4
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)


@triton.jit
def has_plane(cover, rows, PLANE: tl.constexpr, PROJECTION: tl.constexpr):
    return rows % GROUP < cover[2 * PROJECTION + PLANE - 1]


@triton.jit
def first_rings(
    cover, block, rows, PLANE: tl.constexpr, LAYER: tl.constexpr, PROJECTION: tl.constexpr
):
    """Where these rows start: after a base slot's scales, or in a residual slot."""
    if PLANE > 0:
        matrix = cover[0] + cover[1]
        index = LAYER.blocks * GROUP + block * (LAYER.matrices * matrix + cover[2] + cover[3])
        index += rows // GROUP * matrix + rows % GROUP + (PLANE - 1) * cover[2 * PROJECTION]
    elif PROJECTION == DOWN:
        index = (block - LAYER.matrices) * GROUP + rows
    else:
        index = block * (LAYER.matrices * GROUP) + rows
    return index * (LAYER.groups * CHUNKS)


@triton.jit
def row_scales(slot, block, rows, LAYER: tl.constexpr):
    """Of the trellis."""
    scales = slot.to(tl.pointer_type(tl.bfloat16))
    return tl.load(scales + (block * ((LAYER.matrices + 1) * GROUP) + rows)).to(tl.float32)


@triton.jit
def for_down(neurons, slot, block, numbers, LAYER: tl.constexpr):
    """The trellis has a scale for each row of down, which goes with that row's neuron."""
    if LAYER.trellis:
        neurons *= row_scales(slot, block, numbers + LAYER.matrices * GROUP, LAYER)
    return neurons


@triton.jit
def span_tables(block, LAYER: tl.constexpr, PROJECTION: tl.constexpr):
    """The bytes of a 4-bit slot at which a block's scales start, and what follows them."""
    MATRIX: tl.constexpr = GROUP * LAYER.groups
    scales = (block * (LAYER.matrices + 1) + PROJECTION * LAYER.matrices) * (
        MATRIX * LAYER.scale_bytes + LAYER.global_scale_bytes
    )
    MATRICES: tl.constexpr = 1 if PROJECTION == DOWN else LAYER.matrices
    return scales, scales + MATRICES * MATRIX * LAYER.spans * LAYER.scale_size


@triton.jit
def with_global_scale(values, slot, matrices, LAYER: tl.constexpr, PROJECTION: tl.constexpr):
    """Times NVFP4's, of these of the projection's matrices. Every block has the same."""
    if LAYER.global_scale_bytes:
        start = slot + span_tables(0, LAYER, PROJECTION)[1] + matrices * LAYER.global_scale_bytes
        ratio = start.to(tl.pointer_type(tl.float32))
        values *= tl.load(ratio) / tl.load(ratio + 1)
    return values


@triton.jit
def load_down_spans(table, spans, group, SIZE: tl.constexpr, LAYER: tl.constexpr):
    """[spans, GROUP]: integers that end in down's values of SIZE bytes, for a group of columns.

    They are read as words, which can be prefetched. formats/four_bit_rows.py has their order.
    """
    RUN: tl.constexpr = 2 * SIZE  # words that lie together
    lanes = tl.arange(0, 16 * RUN)
    starts = table.to(tl.pointer_type(tl.int32)) + (spans * (16 * LAYER.groups) + group) * RUN
    raw = tl.load(starts[:, None] + (lanes // RUN * (LAYER.groups * RUN) + lanes % RUN)[None, :])
    if SIZE < 4:
        raw = tl.join(raw, raw >> 16)
    if SIZE == 1:
        raw = tl.join(raw, raw >> 8) & 0xFF
    in_order = raw.reshape(spans.shape[0], 4, 4, 2, 4).permute(0, 3, 1, 4, 2)
    return in_order.reshape(spans.shape[0], GROUP)


@triton.jit
def nibbles(rings, base_rings, ODD: tl.constexpr, PLANE: tl.constexpr, LAYER: tl.constexpr):
    """int64: what names the level of each even or odd weight of a ring, in four bits."""
    if LAYER.trellis:
        names = rings >> 2 & 2**62 - 1 | rings << 62 if ODD else rings
    else:
        names = rings >> 2 * ODD & LOW_DIGITS
        if PLANE == 1:
            names |= base_rings << 2 - 2 * ODD & ~LOW_DIGITS
    return names


@triton.jit
def quarters(names):
    """int32 [..., 2, 2], each of which ends in four of the nibbles."""
    words = tl.join(names.to(tl.int32), (names >> 32).to(tl.int32))
    return tl.join(words, words >> 16)


@triton.jit
def levels_of(names, PLANE: tl.constexpr, LAYER: tl.constexpr):
    """A byte for each of the lowest four nibbles: its level, which is never negative.

    A nibble from 8 up gets 0 from a table of eight, so two look-ups make one of sixteen.
    """
    levels = permute_bytes(LAYER.low_levels[PLANE], names)
    if LAYER.high_levels[PLANE]:
        levels += permute_bytes(LAYER.high_levels[PLANE], names ^ 0x8888)
    return levels


@triton.jit
def evens_first(values):
    """Each chunk of a vector in the order in which its levels are looked up."""
    SIZE: tl.constexpr = values.shape[0]
    return values.reshape(SIZE // 32, 16, 2).permute(0, 2, 1).reshape(SIZE)
