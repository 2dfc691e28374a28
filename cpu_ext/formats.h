// Every layout that crosses into or through the extension. layout.py holds the same numbers.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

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

// kGroup activations that are not rotated. An outlier then coarsens its own chunk alone.
constexpr int kChunks = kGroup / kChunk;
struct ActivationChunks {
  int8_t codes[kGroup];
  float scales[kChunks];
  float sums[kChunks];          // of the rounded values
  float first_halves[kChunks];  // the same, over the first half of each chunk
  uint32_t starts[kChunks];  // what an instruction set's sums begin with, to centre MXFP4's levels
};

// An MXFP4 weight is scale * unit * levels[code].
using Levels = std::array<int8_t, 16>;
constexpr Levels kMxfp4Levels{-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12, 12};
constexpr Levels kMxfp4BaseLevels{-12, -7, -3, -1, 2, 5, 9, 16};
constexpr float kMxfp4Unit = 0.5f, kMxfp4BaseUnit = 0.375f;
constexpr int kLargestLevel = 16;
constexpr int kInt4Middle = 8;

// The formats with a row for each neuron. layout.py says what these mean.
constexpr int kPlaneBits = 2, kMaxDepth = 3;
constexpr std::array<Levels, kMaxDepth> kTrellisLevels{
    {{-15, 42, 0, 18, -42, 15, -18, 0, 27, -27, 9, -9, 6, -6, 27, -27},
     {6, -8, 0, -4, -4, 4, 10, 2, -9, -2, 4, 9, 1, 16, -6, -16},
     {-3, -1, 3, 1, 0, 5, 2, -2, -1, -3, 0, 2, 2, 1, -2, 0}}};
constexpr float kTrellisSpread = 18.75f, kFourBitSpread = 2.875f;
constexpr std::array<float, kMaxDepth + 1> kTrellisErrors{1, 0.093f, 0.0096f, 0.001f},
    kFourBitErrors{1, 0.14f, 0, 0};
struct RowLevels {
  std::array<int8_t, 4> base;
  Levels whole;
  int middle;
};
constexpr RowLevels kInt4RowLevels{
    {4, 12, 18, 26}, {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30}, 16};
constexpr RowLevels kMxfp4RowLevels{
    {5, 11, 14, 20}, {0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24, 24}, 12};
// NVFP4 has those levels too. Its scales follow every half of a chunk, and a block ends them with
// so many bytes for each matrix: a float that multiplies them all, and one that divides them.
constexpr int kMaxSpans = 2 * kChunks, kGlobalScaleBytes = 64;

// The paper's recipe names ggml's types by their bits: 1 is IQ1_M, 2 is Q2_K and 4 is Q4_K.
constexpr int kSuperblock = 256;
constexpr int superblock_bytes(int bits) { return bits == 1 ? 56 : bits == 2 ? 84 : 144; }

// Each has a row in descriptors.h.
enum class FormatKind : int32_t {
  kNested,
  kInt4,
  kMxfp4,
  kGgml,
  kTrellis,
  kInt4Rows,
  kMxfp4Rows,
  kNvfp4Rows
};
enum class ScaleType : int32_t { kByte, kE8M0, kFloat16, kBfloat16, kFloat32 };

// A tile of the scales plane is scales [kGroup / span][row], then any zero points likewise.
struct Format {
  FormatKind kind = FormatKind::kNested;
  int32_t span = kGroup;
  ScaleType scale_type = ScaleType::kByte;
  int32_t zero_points = false;

  constexpr int scale_size() const {
    return scale_type == ScaleType::kFloat32 ? 4 : scale_type >= ScaleType::kFloat16 ? 2 : 1;
  }
  constexpr int spans() const { return kGroup >> std::countr_zero(unsigned(span)); }
  constexpr ptrdiff_t scale_bytes() const {
    return kTileRows * spans() * (scale_size() + zero_points);
  }
};

enum class Activation : int32_t { kSilu, kGelu, kGeluTanh, kRelu2, kStep, kSitu };

struct ActivationSpec {
  Activation activation = Activation::kSilu;
  int32_t gated = true;
  float limit = __builtin_inff(), alpha = 1, beta = 0;
  int32_t gate_on_input = false;

  constexpr int input_matrices() const { return 1 + gated; }
};

// A run of tiles. A nested weight is unit * scale * (code - middle), code = high << low_bits | low.
struct Tiles {
  const uint8_t* scales;  // [tile][row]
  const uint8_t* high;
  const uint8_t* low;
  int high_bits;
  int low_bits;
  float unit;

  // For the nested format.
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
// the gate's rows first (ungated: up's 4 alone), then down tiles [hidden / kTileRows].
struct ExpertPlanes {
  const uint8_t* planes[3];  // base, residual, scales
  uint8_t bits[2][2];        // [Projection][base, residual]; or as in formats/rows.py
};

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
  ActivationSpec activation_spec{};
  Format format{};
  // Null, or for each expert: [block][gate, up][kGroup], then down's [groups * kGroup].
  const float* biases = nullptr;
  const int8_t* codebook = nullptr;  // IQ1_M's grid, [2048][8]
  // With a row for each neuron: see RowTables in formats/base.py.
  const float* output_scale = nullptr;
  float base_gain = 1, energy = 0;
};

enum class Work : uint8_t { kSkip, kBase, kFull, kFinish };

enum TokenFlag : uint8_t { kFirst = 1, kDecode = 2, kPadding = 4, kFast = 8 };
constexpr int kFastDiscount = 2;

// The buffers of one round. Rows of x and y are groups * kGroup long.
struct Round {
  float* x;          // [token]
  int32_t* experts;  // [token][top_k], as are the next four
  float* gates;
  int32_t* blocks;
  float* prices;
  Work* work;
  float* partial;  // [token][top_k][max_blocks][gate, up][kGroup], for Work::kFinish
  float* y;        // [token]
};

}  // namespace hm
