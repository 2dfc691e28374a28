// The work on activations and scales around the kernels for rows.
#pragma once

#include <vector>

#include "rows/kernels.h"

namespace hm {

// formats/rotation.py's `rotate_row`, which is its own inverse.
class RowRotation {
 public:
  explicit RowRotation(int groups);
  // out = rotate(values * factors), with null for no factors. It overwrites `spare`, which is
  // aligned.
  void operator()(const float* values, const float* factors, float* spare, float* out) const;

 private:
  int groups_;
  std::vector<float> across_;  // [group][group]
};

// To -127..127. `count` is a multiple of kChunk. Returns the step, which a NaN reaches.
float round_to_bytes(const float* values, int count, int8_t* codes);

// Into the order of `input_place`, for one group.
void order_codes(const int8_t* codes, bool is_scaled, int group, InputGroups* out);

// `count` is a multiple of 4.
float sum_of_squares(const float* values, int count);

// Half of each of a 4-bit source's scales, and twice each of its zero points, `repeats` times over.
void read_scales(const uint8_t* stored, ScaleType type, int count, int repeats, float* out);
void read_middles(const uint8_t* stored, int count, int repeats, float* out);

// Adds `from` to `to`, and leaves it zero.
void move_sums(double* from, double* to, int count);

// From the order of `sum_place` to that of the columns.
void order_sums(const double* sums, int groups, float* out);

}  // namespace hm
