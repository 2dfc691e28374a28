// The superblocks of the paper's recipe, opened into bytes that an int8 dot product can take.
#pragma once

#include <cstring>

#include "kernels.h"

namespace hm {
namespace {

constexpr int kOpenSpan = 16, kOpenSpans = kGroup / kOpenSpan;

// A weight is scale * code - offset, and no code is above 2 * kLargestLevel.
struct alignas(64) OpenTile {
  uint8_t codes[kGroup / 4][kTileRows][4];
  float scales[kOpenSpans][kTileRows], offsets[kOpenSpans][kTileRows];

  void set_four(int row, int column, uint32_t four) {
    std::memcpy(codes[column / 4][row], &four, 4);
  }
  void set_span(int row, int span, float scale, float offset) {
    scales[span][row] = scale, offsets[span][row] = offset;
  }
};

template <class Value>
inline Value read(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// Of a finite float16.
inline float half_value(uint32_t half) {
  const uint32_t magnitude = half & 0x7fff;
  const float size = magnitude < 0x400 ? magnitude * 0x1p-24f
                                       : std::bit_cast<float>((magnitude << 13) + (112u << 23));
  return half & 0x8000 ? -size : size;
}

// Each of these opens one half of a superblock into a row.

// 32 low bytes of grid indices; 32 nibbles of their high bits and a sign; 4 words of 3-bit scales,
// whose top nibbles make the float16. A weight is scale * (grid +- 1/8).
inline void open_iq1_m(const uint8_t* block, int half, const int8_t* grid, int row,
                       OpenTile& open) {
  uint32_t whole_scale = 0;
  for (int i = 0; i < 4; ++i) whole_scale |= block[49 + 2 * i] >> 4 << 4 * i;
  const float eighth = half_value(whole_scale) / 8;
  for (int span = 0; span < kOpenSpans; ++span) {
    const int number = half * kOpenSpans + span;
    const int small_scale = read<uint16_t>(block + 48 + number / 4 * 2) >> number % 4 * 3 & 7;
    const float scale = eighth * (2 * small_scale + 1);
    open.set_span(row, span, scale, scale * 9);
    for (int i = 0; i < 2; ++i) {
      const int nibble = block[32 + number] >> 4 * i;
      const uint64_t signs = read<uint64_t>(grid + 8 * (block[2 * number + i] | (nibble & 7) << 8));
      constexpr uint64_t kOnes = 0x0101010101010101;
      const uint64_t codes =
          (((signs & 3 * kOnes) + kOnes) & 3 * kOnes) * 8 + (nibble & 8 ? 0 : 2 * kOnes);
      open.set_four(row, span * kOpenSpan + 8 * i, codes);
      open.set_four(row, span * kOpenSpan + 8 * i + 4, codes >> 32);
    }
  }
}

// 16 bytes of a 4-bit scale and offset; 64 bytes of codes; the float16 of each.
inline void open_q2_k(const uint8_t* block, int half, int row, OpenTile& open) {
  const float scale = half_value(read<uint16_t>(block + 80));
  const float offset = half_value(read<uint16_t>(block + 82));
  for (int span = 0; span < kOpenSpans; ++span) {
    const int both = block[half * kOpenSpans + span];
    open.set_span(row, span, scale * (both & 15), offset * (both >> 4));
  }
  for (int column = 0; column < kGroup; column += 4) {
    const uint32_t word = read<uint32_t>(block + 16 + half * 32 + column % 32);
    open.set_four(row, column, word >> column / 32 * 2 & 0x03030303);
  }
}

// The two float16; 12 bytes of 6-bit scales and offsets, for 32 weights each; 128 bytes of codes.
inline void open_q4_k(const uint8_t* block, int half, int row, OpenTile& open) {
  const float scale = half_value(read<uint16_t>(block));
  const float offset = half_value(read<uint16_t>(block + 2));
  for (int span = 0; span < kOpenSpans; ++span) {
    const uint8_t* six = block + 4 + span / 2;
    open.set_span(row, span, scale * (half ? (six[8] & 15) | six[0] >> 6 << 4 : six[0] & 63),
                  offset * (half ? six[8] >> 4 | six[4] >> 6 << 4 : six[4] & 63));
  }
  for (int column = 0; column < kGroup; column += 4) {
    const uint32_t word = read<uint32_t>(block + 16 + half * 64 + column / 64 * 32 + column % 32);
    open.set_four(row, column, word >> column / 32 % 2 * 4 & 0x0f0f0f0f);
  }
}

// Row r of the tile is the group numbered first + r * stride.
inline void open_tile(const uint8_t* blocks, int bits, const int8_t* grid, ptrdiff_t first,
                      int stride, OpenTile& open) {
  for (int row = 0; row < kTileRows; ++row) {
    const ptrdiff_t group = first + row * stride;
    const uint8_t* block = blocks + group / 2 * superblock_bytes(bits);
    if (bits == 1) open_iq1_m(block, group % 2, grid, row, open);
    if (bits == 2) open_q2_k(block, group % 2, row, open);
    if (bits == 4) open_q4_k(block, group % 2, row, open);
  }
}

// The base and the residual are two products, since they share no scale.
template <void multiply(const OpenTile&, const Product&, int tile)>
void multiply_superblocks(const Product& p) {
  OpenTile open;
  const auto multiply_plane = [&](const uint8_t* blocks, int bits) {
    for (int tile = 0; tile < p.count; ++tile) {
      open_tile(blocks, bits, p.layer->codebook, p.along_groups ? tile : tile * kTileRows,
                p.along_groups ? p.count : 1, open);
      multiply(open, p, tile);
    }
  };
  multiply_plane(p.tiles.high, p.tiles.high_bits);
  if (p.tiles.low_bits) multiply_plane(p.tiles.low, p.tiles.low_bits);
}

}  // namespace
}  // namespace hm
