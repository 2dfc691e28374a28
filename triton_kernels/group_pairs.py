"""Sorts the device's pairs by work and expert, and cuts each expert's run into tiles.

A program finds the place of its own run by counting, so there are no atomics and one order.
"""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.planes import BASE, FULL


@triton.jit
def is_wanted(routes, pair, pairs, work, priced_start, priced_end):
    """A FULL pair with a price is left to the kernels that select, if those will see it."""
    wanted = tl.load(routes.device_work + pair, pair < pairs, 0) == work
    may_select = wanted & (work == FULL) & (pair >= priced_start) & (pair < priced_end)
    return wanted & (tl.load(routes.prices + pair, may_select, 0.0) <= 0)


@triton.jit(do_not_specialize=["pairs", "tile_count", "priced_start", "priced_end"])
def group_pairs(
    routes,
    order,
    tiles,
    pairs,
    tile_count,
    priced_start,
    priced_end,
    TOKENS: tl.constexpr,
    SIZE: tl.constexpr,
):
    """The grid is [expert, work - BASE]. `order` is [work - BASE, pairs].

    `tiles` is [work - BASE, tile_count, 3]: the expert, a start in `order` and a count, which
    may be none. Expert e's begin at (pairs before it) // TOKENS + e, so they never overlap.
    """
    expert, kind = tl.program_id(0), tl.program_id(1)
    lanes = tl.arange(0, SIZE)
    earlier = tl.full((SIZE,), 0, tl.int32)
    for first in range(0, pairs, SIZE):
        pair = first + lanes
        wanted = is_wanted(routes, pair, pairs, kind + BASE, priced_start, priced_end)
        earlier += (wanted & (tl.load(routes.experts + pair, pair < pairs) < expert)).to(tl.int32)
    start = tl.sum(earlier)

    end = start
    for first in range(0, pairs, SIZE):
        pair = first + lanes
        wanted = is_wanted(routes, pair, pairs, kind + BASE, priced_start, priced_end)
        own = (wanted & (tl.load(routes.experts + pair, pair < pairs) == expert)).to(tl.int32)
        tl.store(order + kind * pairs + end + tl.cumsum(own, 0) - 1, pair, own == 1)
        end += tl.sum(own)

    first_tile = start // TOKENS + expert
    is_last = expert == tl.num_programs(0) - 1
    own_tiles = tl.where(is_last, tile_count, end // TOKENS + expert + 1) - first_tile
    for first in range(0, own_tiles, SIZE):
        tile = first + lanes
        entry = tiles + (kind * tile_count + first_tile + tile) * 3
        tile_start = start + tile * TOKENS
        tl.store(entry, expert, tile < own_tiles)
        tl.store(entry + 1, kind * pairs + tile_start, tile < own_tiles)
        tl.store(entry + 2, tl.minimum(end - tile_start, TOKENS), tile < own_tiles)
