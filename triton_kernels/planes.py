"""Device functions that find weights in an expert's planes. formats/tiles.py defines the order.

LAYER is an operands.LayerConstants throughout.
"""

import triton
import triton.language as tl

from vllm_hybrid_moe import layout

# A kernel may read only those globals that are constexpr.
GROUP = tl.constexpr(layout.GROUP)
CHUNK = tl.constexpr(layout.CHUNK)
CHUNKS = tl.constexpr(layout.GROUP // layout.CHUNK)
TILE_ROWS = tl.constexpr(layout.TILE_ROWS)
TILES = tl.constexpr(layout.GROUP // layout.TILE_ROWS)
GATE_UP, DOWN = tl.constexpr(layout.GATE_UP), tl.constexpr(layout.DOWN)
SKIP, BASE, FULL, FINISH = (tl.constexpr(work.value) for work in layout.Work)


@triton.jit
def slot_start(arena, offset):
    return arena + offset // 16 * 16  # It changes no offset, and proves that wide loads align.


@triton.jit
def base_slot(arena, offset, LAYER: tl.constexpr):
    """An expert's scale bytes and the words of its base plane."""
    scales = slot_start(arena, offset)
    return scales, (scales + LAYER.scales_in_slot).to(tl.pointer_type(tl.int32))


@triton.jit
def locate(rows, block, gate_up_tile, down_tile, LAYER: tl.constexpr, PROJECTION: tl.constexpr):
    """Where each row's first group starts in a plane, and the distance to its next group.

    All is counted in the plane's elements, as are the sizes of a tile. The rows of gate/up count
    within `block`. Those of down cross all blocks, which are their groups.
    """
    gate_up_part = LAYER.matrices * TILES * LAYER.groups * gate_up_tile
    block_size = gate_up_part + TILES * LAYER.groups * down_tile
    tiles, lanes = rows // TILE_ROWS, rows % TILE_ROWS
    if PROJECTION == GATE_UP:
        stride = gate_up_tile
        starts = block * block_size + tiles * LAYER.groups * stride + lanes
    else:
        stride = block_size
        starts = gate_up_part + tiles * down_tile + lanes
    # Rows come in aligned fours. No more is promised, or a thread would take 16 scale bytes' rows.
    return tl.max_contiguous(tl.multiple_of(starts, 4), 4), stride


@triton.jit
def locate_words(
    bits, expert, rows, block, PLANE: tl.constexpr, LAYER: tl.constexpr, PROJECTION: tl.constexpr
):
    """In the base (0) or the residual (1)."""
    gate_up_tile = tl.load(bits + expert * 4 + PLANE) * (CHUNKS * TILE_ROWS)
    down_tile = tl.load(bits + expert * 4 + 2 + PLANE) * (CHUNKS * TILE_ROWS)
    return locate(rows, block, gate_up_tile, down_tile, LAYER, PROJECTION)


@triton.jit
def locate_scales(rows, block, SIZE: tl.constexpr, LAYER: tl.constexpr, PROJECTION: tl.constexpr):
    """In the scales plane, for elements of SIZE bytes."""
    TILE: tl.constexpr = TILE_ROWS * LAYER.scale_bytes // SIZE
    return locate(rows, block, TILE, TILE, LAYER, PROJECTION)


@triton.jit
def span_start(chunks, LAYER: tl.constexpr):
    """From a tile's first scale or zero point to those of these chunks of its group."""
    return chunks * LAYER.spans // CHUNKS * TILE_ROWS


@triton.jit
def first_own_block(expert, SHARD: tl.constexpr, SHARDS: tl.constexpr):
    """Block b of expert e is in shard (e + b) % shards. A slot holds those blocks back to back."""
    return (SHARD + SHARDS - expert % SHARDS) % SHARDS


@triton.jit
def whole_block(expert, own_block, LAYER: tl.constexpr):
    """A block's number in the whole expert."""
    return first_own_block(expert, LAYER.shard, LAYER.shards) + own_block * LAYER.shards
