// What each instruction set provides. One is picked at run time.
#pragma once

#include "formats.h"
#include "rows/kernels.h"

namespace hm {

namespace engine {
struct EngineKernels;
}

// Adds the product of `count` tiles and some tokens to the tokens' outputs.
struct Product {
  Tiles tiles;
  int count;
  // Tile i multiplies group i into the same kTileRows outputs, or else the same group into
  // the i-th kTileRows outputs.
  bool along_groups;
  int tokens;
  const ActivationGroup* x;  // token t starts at x + x_offsets[t]
  const int32_t* x_offsets;
  float* out;  // token t starts at out + out_offsets[t]
  const int32_t* out_offsets;
  Tiles next;  // what this thread will read after these tiles: a hint for prefetching
  // For the codes that are not rotated, which read these in place of x.
  const ActivationChunks* chunks = nullptr;
  const Layer* layer = nullptr;
};

using Multiply = void (*)(const Product&);
using Quantise = void (*)(const float* values, const float* factors, float gain,
                          ActivationGroup* out);

struct Kernels {
  const char* name;
  Multiply multiply;  // the nested format
  // One group: out = round(rotate(values * factors)) * gain.
  Quantise quantise;
  // The same, but now and then with a coarser step, so that `multiply`'s sums cannot overflow.
  Quantise quantise_operand;
  // One group, in place.
  void (*silu)(float* values);
  // Nothing but int8 dot products on registers. Returns the multiply-adds done.
  int64_t (*repeat_dots)(int rounds);
  // As `multiply` and `quantise`, for the codes that are not rotated.
  Multiply multiply_int4, multiply_mxfp4, multiply_ggml;
  void (*quantise_chunks)(const float* values, const float* factors, float gain,
                          ActivationChunks* out);
  void (*multiply_rows)(const RowProduct&);
  void (*add_rows)(const RowSum&);
  // The mean square of each of `rows` runs of `count` scales.
  void (*square_scales)(const RowScales& scales, int rows, int count, float* out);
  const engine::EngineKernels* for_engine;
  // Only where sums are narrow: the least that 127 must stand for, to keep to kLargestRun.
  float (*least_range)(const float* values, int count, bool is_down) = nullptr;
};

// Each is null where the CPU lacks the instructions.
const Kernels* avx512vbmi_kernels();
const Kernels* avx512_kernels();
const Kernels* avx2_kernels();
const Kernels* neon_kernels();
const Kernels* scalar_kernels();

inline constexpr std::array kFastestFirst{avx512vbmi_kernels, avx512_kernels, avx2_kernels,
                                          neon_kernels, scalar_kernels};

}  // namespace hm
