// Every layout that crosses into or through the extension. layout.py holds the same numbers.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#define HM_EXPORT extern "C" __attribute__((visibility("default")))

namespace hm {

static_assert(std::endian::native == std::endian::little);

constexpr int kGroup = 128;    // weights that share a scale and a rotation; neurons in a block
constexpr int kTileRows = 32;  // a tile is kTileRows rows of one group
constexpr int kChunk = 32;     // codes of one row that fill one word for each bit
constexpr int kLargestScaleByte = 247;
constexpr float kRotationScale = 0.08838834764f;  // 1 / sqrt(kGroup)

// A tile's plane is uint32 [chunk][word][row]. Byte j of a word holds a digit of the codes
// j, j + 4, ..., so one shift and one mask give four neighbours, ready for an int8 dot product.
constexpr ptrdiff_t tile_bytes(int bits) { return kTileRows * kGroup * bits / 8; }

// A scale byte is an fp16 with no sign and three bits of mantissa, times 2^-10.
constexpr float scale_value(uint32_t byte) {
  return byte < 8 ? byte * 0x1p-27f : std::bit_cast<float>((byte << 20) + (102u << 23));
}
static_assert(scale_value(8) == 0x1p-24f && scale_value(kLargestScaleByte) == 60.f);

// kGroup activations, rotated and rounded to -127..127.
struct ActivationGroup {
  int8_t codes[kGroup];
  float scale;
  float sum;  // of the rounded values: it takes the middle of the grid out of unsigned codes
};
static_assert(sizeof(ActivationGroup) == 136);

// A run of tiles. A weight is unit * scale * (code - middle), code = high << low_bits | low.
struct Tiles {
  const uint8_t* scales;  // [tile][row]
  const uint8_t* high;
  const uint8_t* low;
  int high_bits;
  int low_bits;
  float unit;

  constexpr Tiles operator+(ptrdiff_t tiles) const {
    return {scales + tiles * kTileRows,
            high + tiles * tile_bytes(high_bits),
            low + tiles * tile_bytes(low_bits),
            high_bits,
            low_bits,
            unit};
  }
  constexpr Tiles high_part() const {
    return {scales, high, high, high_bits, 0, unit * (1 << low_bits)};
  }
  constexpr Tiles low_part() const { return {scales, low, low, low_bits, 0, unit}; }
};

enum Projection { kGateUp, kDown };

// Each plane is the expert's blocks in order. A block is gate/up tiles [8 row tiles][groups],
// the gate's rows first, then down tiles [hidden / kTileRows].
struct ExpertPlanes {
  const uint8_t* base;
  const uint8_t* residual;
  const uint8_t* scales;
  uint8_t bits[2][2];  // [Projection][base, residual]
};
static_assert(sizeof(ExpertPlanes) == 32);

// Where one block starts in the base, residual and scales planes.
struct BlockPlanes {
  const uint8_t* planes[3];
};

struct Layer {
  const ExpertPlanes* experts;
  const float* input_scale;  // [groups * kGroup]
  int32_t expert_count;
  int32_t blocks;
  // [expert][block], for a unit that keeps its blocks apart. If null, they lie as in the pack.
  const BlockPlanes* places = nullptr;
};

enum class Work : uint8_t { kSkip, kBase, kFull, kFinish };

enum TokenFlag : uint8_t { kFirst = 1, kDecode = 2, kPadding = 4 };

// The buffers of one round. Rows of x and y are groups * kGroup long.
struct Round {
  float* x;          // [token]
  int32_t* experts;  // [token][top_k], as are the next three
  float* gates;
  int32_t* blocks;
  Work* work;
  float* partial;  // [token][top_k][most_blocks][gate, up][kGroup], for Work::kFinish
  float* y;        // [token]
};

}  // namespace hm
