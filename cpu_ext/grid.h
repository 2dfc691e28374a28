// The two quantisers of the nested format, and what both know about its grid.
#pragma once

#include <cmath>

#include "formats.h"

namespace hm {

// The step of the best uniform grid for a unit Gaussian, by bits.
constexpr float kGaussianStep[] = {0,      1.596f, 0.996f, 0.586f, 0.335f,
                                   0.188f, 0.104f, 0.057f, 0.031f};

inline int scale_byte_near(float scale) {
  if (scale < scale_value(8)) return std::lrint(scale / scale_value(1));
  return (std::bit_cast<uint32_t>(scale) - (102u << 23) + (1u << 19)) >> 20;
}

// To the nearest. With `factors`, one for each column, the rows are first multiplied by them and
// rotated. Returns false if a weight is not finite or too large for any scale.
bool round_groups(const float* weights, const float* factors, int64_t rows, int64_t columns,
                  int base_bits, int residual_bits, uint8_t* codes, uint8_t* scales);

// A group of columns, as its base or its precise values stand for it.
struct Reading {
  const float* weights;   // [kGroup][rows]
  float* carried;         // [kGroup][rows]: feedback from earlier groups in, weights - value out
  const float* feedback;  // [kGroup][kGroup]: row j weighs the errors of the columns before j
  const float* cost;      // [kGroup]: of a squared miss in each column
};

// `rows` is a multiple of kTileRows, codes are [kGroup][rows] and scales [rows]. Each row tries
// `trials` scale bytes, downwards from `highest` above the one that suits a plain grid.
void round_with_feedback(const Reading& base, const Reading& precise, int64_t rows, int base_bits,
                         int residual_bits, int highest, int trials, uint8_t* codes,
                         uint8_t* scales);

}  // namespace hm
