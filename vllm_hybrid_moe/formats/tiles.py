"""The byte order of a matrix: codes and scales to tiles, and back."""

import torch
from torch import Tensor

from vllm_hybrid_moe.layout import CHUNK, DIGITS, TILE_ROWS

STEPS = CHUNK // 4


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [rows, columns] -> bytes in the order [row tile, chunk, word, row]."""
    rows, columns = codes.shape
    quads = codes.contiguous().view(torch.int32).view(rows, columns // CHUNK, STEPS)
    words = quads.new_zeros(rows, columns // CHUNK, bits)
    first_word, below = 0, bits
    for width in DIGITS[bits]:
        below -= width
        digits = (quads >> below) & (0x01010101 * (2**width - 1))
        for slot, digit in enumerate(digits.unflatten(-1, (width, 8 // width)).unbind(-1)):
            words[..., first_word : first_word + width] |= digit << (slot * width)
        first_word += width
    tiles = words.view(rows // TILE_ROWS, TILE_ROWS, columns // CHUNK * bits).transpose(1, 2)
    return tiles.flatten().view(torch.uint8)


def unpack_codes(data: Tensor, bits: int, rows: int, columns: int) -> Tensor:
    chunks = columns // CHUNK
    words = data.view(rows // TILE_ROWS, chunks, bits, TILE_ROWS, 4).permute(0, 3, 1, 2, 4)
    codes = data.new_zeros(rows // TILE_ROWS, TILE_ROWS, chunks, STEPS, 4)
    first_word = 0
    for width in DIGITS[bits]:
        codes <<= width
        for step in range(STEPS):
            word, shift = divmod(step * width, 8)
            codes[..., step, :] |= (words[..., first_word + word, :] >> shift) & (2**width - 1)
        first_word += width
    return codes.view(rows, columns)


def pack_scales(scales: Tensor) -> Tensor:
    """Scales [rows, groups] -> the order [row tile, group, row]."""
    return scales.unflatten(0, (-1, TILE_ROWS)).transpose(1, 2).flatten()


def unpack_scales(data: Tensor, rows: int, groups: int) -> Tensor:
    return data.view(rows // TILE_ROWS, groups, TILE_ROWS).transpose(1, 2).reshape(rows, groups)
