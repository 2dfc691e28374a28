"""Device functions that decode ggml's superblocks, exactly as ggml does.

Each takes the first byte of a run of superblocks and the numbers of some chunks in that run, and
gives their weights as float32 [chunks, CHUNK].
"""

import triton
import triton.language as tl

from vllm_hybrid_moe.formats.paper import GGML_BYTES
from vllm_hybrid_moe.triton_kernels.planes import CHUNK

IQ1_M_BYTES, Q2_K_BYTES = map(tl.constexpr, GGML_BYTES[0])
Q4_K_BYTES = tl.constexpr(GGML_BYTES[1][1])
IQ1_DELTA = tl.constexpr(0.125)


@triton.jit
def load_byte(address):
    return tl.load(address).to(tl.int32)


@triton.jit
def load_half(address):
    return tl.load(address.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def iq1_m(start, chunks, codebook):
    """For each 8 weights a byte of the grid index, then a nibble with its top and a sign.

    Last come four 16-bit words, each with four 3-bit factors and a nibble of the scale.
    """
    superblock = (start + (chunks >> 3) * IQ1_M_BYTES)[:, None]
    octets = (chunks & 7)[:, None] * 4 + tl.arange(0, 4)[None, :]
    nibble = load_byte(superblock + 32 + (octets >> 1)) >> (octets & 1) * 4
    index = load_byte(superblock + octets) | (nibble & 7) << 8
    words = tl.load((superblock + 48).to(tl.pointer_type(tl.int64)))
    scale = words >> 12 & 0xF | words >> 24 & 0xF0 | words >> 36 & 0xF00 | words >> 48 & 0xF000
    scale = scale.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    factor = (words >> (octets >> 3) * 16 + (octets >> 1 & 3) * 3).to(tl.int32) & 7
    delta = tl.where(nibble & 8 == 0, IQ1_DELTA, -IQ1_DELTA)
    grid = tl.load(codebook + (index * 8)[:, :, None] + tl.arange(0, 8)[None, None, :])
    steps = scale * (2 * factor + 1).to(tl.float32)
    weights = steps[:, :, None] * (grid.to(tl.float32) + delta[:, :, None])
    return weights.reshape(chunks.shape[0], CHUNK)


@triton.jit
def q2_k(start, chunks):
    """A byte of factor and minimum for each 16 weights, the codes, and the scales of both."""
    superblock = (start + (chunks >> 3) * Q2_K_BYTES)[:, None, None]
    chunk, half = (chunks & 7)[:, None, None], tl.arange(0, 2)[None, :, None]
    factors = load_byte(superblock + chunk * 2 + half)
    columns = half * 16 + tl.arange(0, 16)[None, None, :]
    codes = load_byte(superblock + 16 + (chunk >> 2) * CHUNK + columns) >> (chunk & 3) * 2 & 3
    step = load_half(superblock + 80) * (factors & 15).to(tl.float32)
    least = load_half(superblock + 82) * (factors >> 4).to(tl.float32)
    return (step * codes.to(tl.float32) - least).reshape(chunks.shape[0], CHUNK)


@triton.jit
def q4_k(start, chunks):
    """Two scales, a 6-bit factor and minimum for each chunk in 12 bytes, and the codes."""
    superblock = (start + (chunks >> 3) * Q4_K_BYTES)[:, None]
    chunk = (chunks & 7)[:, None]
    packed = superblock + 4 + (chunk & 3)
    factors, minima, lows = load_byte(packed), load_byte(packed + 4), load_byte(packed + 8)
    factor = tl.where(chunk < 4, factors & 63, lows & 15 | factors >> 6 << 4)
    minimum = tl.where(chunk < 4, minima & 63, lows >> 4 | minima >> 6 << 4)
    columns = tl.arange(0, CHUNK)[None, :]
    codes = load_byte(superblock + 16 + (chunk >> 1) * CHUNK + columns) >> (chunk & 1) * 4 & 15
    step = load_half(superblock) * factor.to(tl.float32)
    return step * codes.to(tl.float32) - load_half(superblock + 2) * minimum.to(tl.float32)
