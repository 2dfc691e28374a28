// What an instruction set is asked to do for the formats with a row for each neuron.
#pragma once

#include <algorithm>
#include <span>

#include "formats.h"

namespace hm {

constexpr int kGroupBytes = kGroup * kPlaneBits / 8;  // of one row of one plane
constexpr int kLine = 64;
// Lists of rows are padded: those of gate/up to this many, and each run of down to four.
constexpr int kRowTile = 16;
constexpr int kMaxDownRows = kMaxDepth * kGroup;
constexpr int kMaxRowTokens = 64;
constexpr int kScaleBytesAhead = 2048;
constexpr int kMaxRuns = 2 * kMaxSpans;
// For fewer tokens than this, the rows of down are read for each token apart.
constexpr int kSharedDownTokens = 4;
// AVX2's 16-bit sums of a trellis's products take runs of eight codes: neighbours in x, and two of
// every four rows of down, if those are in order. Kernels::least_range keeps a run's positive codes
// from adding up to more than this, and its negative ones too.
constexpr int kLargestRun = 264;

// Planes that are read together. A trellis has 16 unsigned levels for each, which add up. A 4-bit
// code has 16 in all: by its base's digit and the next weight's, or else by its two digits.
struct RowReading {
  const uint8_t* planes[kMaxDepth];  // where row 0 starts
  const Levels* levels;
  int depth;
  int middle;  // the sum of levels that stands for 0, unless zero points are stored
};

// Asks for a list of rows, a little at a time. Asked for all at once, their lines would fill the
// CPU's queue of misses and stall the arithmetic. They go to L2, which can await more than L1.
struct Prefetcher {
  const uint8_t *const *row, *const *end;
  int row_bytes, at = 0;

  __attribute__((always_inline)) void line() {
    if (row == end) return;
    __builtin_prefetch(*row + at, 0, 2);
    if ((at += kLine) >= row_bytes) at = 0, ++row;
  }
  // For a loop that asks for a row's lines itself. With no row left, it gets the one that it has.
  __attribute__((always_inline)) const uint8_t* take(const uint8_t* own) {
    return row == end ? own : *row++;
  }
};

// A 4-bit source's, as the pack has them. A weight is scale * (level - middle) / 2.
struct RowScales {
  const uint8_t* scales = nullptr;  // null for a trellis
  const uint8_t* zeros = nullptr;   // null if none are stored
  ScaleType type;
  int spans;  // in a group
};

// Four groups of a token's x, rounded. Past the last there are zeros.
struct alignas(kLine) InputGroups {
  int8_t codes[4 * kGroup];
  // For a 4-bit code, of each chunk: half of those in ActivationChunks.
  float scales[4 * kChunks], sums[4 * kChunks];
  // For NVFP4, of each half of each chunk: what takes the middle out of its levels times the codes.
  int32_t starts[2][4 * kChunks];
};

// A piece is the 16 columns of one half of a group that have the same step: the place of their
// digits in a byte. A 4-bit code's halves are those of each chunk. This is where a piece starts.
constexpr int piece_place(unsigned group, int half, int step, bool is_scaled) {
  return is_scaled ? (4 * half + step) * kLine + group % 4 * 16
                   : (group % 4 / 2 * 4 + step) * kLine + group % 2 * 32 + half * 16;
}
constexpr int input_place(int c, bool is_scaled) {
  return piece_place(c / kGroup, c / (is_scaled ? 16 : 64) % 2, c % 4, is_scaled) +
         (is_scaled ? c % kGroup / kChunk * 4 + c / 4 % 4 : c / 4 % 16);
}

// The sums of down rows lie in 16 streams, each with four columns of every 64.
constexpr int kStreams = 16;
constexpr int stream_length(int groups) { return (groups + groups % 2) * kGroup / kStreams; }
constexpr int sum_place(int c, int groups) {
  return (c / 16 % 4 * 4 + c % 4) * stream_length(groups) + c / 64 * 4 + c / 4 % 4;
}

// Rows of gate or of up, times tokens. A trellis gives the sum of its unsigned levels times the
// codes, and a 4-bit code the true product.
struct RowProduct {
  RowReading reading;
  const uint8_t* rows;
  int count, groups, tokens;
  const InputGroups* const* x;
  float (*out)[kGroup];  // [token][place in rows]
  RowScales scales;      // [row][span]
  Prefetcher* soon;      // a tile ahead
  void* scratch;         // as RowSum's
};

// Rows of down, each times a token's neuron, added to that token's sums.
struct RowSum {
  struct Run {
    RowReading reading;
    int first, end;  // in `rows`
    bool ends_span;
  };
  // Over each span of neurons, it adds scale * (levels * codes - offset). With zero points, the
  // offset is a factor on their middles.
  struct Token {
    int8_t codes[kMaxDownRows];  // by place in `rows`
    float scales[kMaxSpans], offsets[kMaxSpans];
    double* sums;
  };
  std::span<const Run> runs;
  const uint8_t* rows;
  std::span<const Token> tokens;
  int groups;
  RowScales scales;  // [span][stream][its columns]
  // For one token it is a little ahead in these rows. For several it has what comes after them.
  Prefetcher* soon;
  void* scratch;     // aligned, with room for two floats at each sum_place
  bool is_in_order;  // the rows are all of a block's
};

}  // namespace hm
