"""Both inner loops for the paper's recipe. They are plain: the recipe is there as a baseline."""

import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.ggml_blocks import (
    IQ1_M_BYTES,
    Q2_K_BYTES,
    Q4_K_BYTES,
    iq1_m,
    q2_k,
    q4_k,
)
from vllm_hybrid_moe.triton_kernels.planes import CHUNK, CHUNKS, GATE_UP, GROUP, slot_start


@triton.jit
def ggml_weights(
    base, residual, tables, rows, block, chunk, LAYER: tl.constexpr, PROJECTION: tl.constexpr
):
    """float32 [rows, CHUNK] of one chunk of the rows, which count as in planes.locate."""
    DOWN_BLOCKS: tl.constexpr = LAYER.groups * GROUP // 2  # superblocks in a block's part
    GATE_UP_BLOCKS: tl.constexpr = LAYER.matrices * DOWN_BLOCKS
    BASE_BYTES: tl.constexpr = (GATE_UP_BLOCKS + DOWN_BLOCKS) * IQ1_M_BYTES
    RESIDUAL_BYTES: tl.constexpr = GATE_UP_BLOCKS * Q2_K_BYTES + DOWN_BLOCKS * Q4_K_BYTES
    if PROJECTION == GATE_UP:
        chunks = rows * (LAYER.groups * CHUNKS) + chunk
        weights = iq1_m(base + block * BASE_BYTES, chunks, tables.codebook)
        if residual is not None:
            weights += q2_k(residual + block * RESIDUAL_BYTES, chunks)
    else:
        group, chunks = chunk >> 2, rows * CHUNKS + (chunk & 3)
        if residual is not None:
            weights = q4_k(residual + group * RESIDUAL_BYTES + GATE_UP_BLOCKS * Q2_K_BYTES, chunks)
        else:
            start = base + group * BASE_BYTES + GATE_UP_BLOCKS * IQ1_M_BYTES
            weights = iq1_m(start, chunks, tables.codebook)
    return weights


@triton.jit
def ggml_times_vector(
    arena,
    offset,
    tables,
    expert,
    rows,
    block,
    x,
    x_start,
    groups,
    LAYER: tl.constexpr,
    PROJECTION: tl.constexpr,
    BITS_IN_LAYER: tl.constexpr,
    SLICES: tl.constexpr,
):
    """As tiles_times_vector."""
    base = slot_start(arena, offset)
    total = tl.full((rows.shape[0], CHUNK), 0, tl.float32)
    for chunk in range(groups * CHUNKS):
        numbers = tl.load(x.numbers + (x_start + chunk) * CHUNK + tl.arange(0, CHUNK))
        values = numbers.to(tl.float32) * tl.load(x.factors + (x_start + chunk) * 2)
        weights = ggml_weights(base, None, tables, rows, block, chunk, LAYER, PROJECTION)
        total += weights * values[None, :]
    return tl.sum(total, 1)


@triton.jit
def ggml_times_tile(
    bases,
    residuals,
    tables,
    expert,
    rows,
    block,
    x,
    x_rows,
    groups,
    X_GROUPS: tl.constexpr,
    LAYER: tl.constexpr,
    PROJECTION: tl.constexpr,
    BITS: tl.constexpr,
    LOW_BITS: tl.constexpr,
    RUN: tl.constexpr,
    DOTS: tl.constexpr,
):
    """As tiles_times_tile."""
    base, residual = slot_start(bases.arena, tl.load(bases.offsets + expert)), None
    if residuals is not None:
        residual = slot_start(residuals.arena, tl.load(residuals.offsets + expert))
    x_starts = x_rows.to(tl.int64) * (X_GROUPS * GROUP)
    columns = x.numbers + x_starts[None, :] + tl.arange(0, CHUNK)[:, None]
    total = tl.full((rows.shape[0], x_rows.shape[0]), 0, tl.float32)
    for chunk in range(groups * CHUNKS):
        weights = ggml_weights(base, residual, tables, rows, block, chunk, LAYER, PROJECTION)
        total = tl.dot(weights.to(tl.float16), tl.load(columns + chunk * CHUNK), total)
    return total * tl.load(x.factors + x_rows)[None, :]
