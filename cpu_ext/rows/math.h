// The work on activations around the kernels for rows.
#pragma once

#include <vector>

#include "rows/kernels.h"

namespace hm {

// formats/rotation.py's `rotate_row`, which is its own inverse.
class RowRotation {
 public:
  explicit RowRotation(int groups);
  // out = rotate(values * factors), with null for no factors. It overwrites `spare`.
  void operator()(const float* values, const float* factors, float* spare, float* out) const;

 private:
  int groups_;
  std::vector<float> across_;  // [group][group]
};

// The same for many rows, as the encoder takes them.
void rotate_rows(const float* values, const float* factors, int64_t rows, int groups, float* out);

// To -127..127, which stands for at least `least`. Returns the step, which a NaN reaches.
float round_to_bytes(const float* values, int count, float least, int8_t* codes);

// Into the order of `input_place`, for one group.
void order_codes(const int8_t* codes, bool is_scaled, int group, InputGroups* out);

// `count` is a multiple of 16.
float sum_of_squares(const float* values, int count);

// Adds `from` to `to`, and leaves it zero.
void move_sums(double* from, double* to, int count);

// From the order of `sum_place` to that of the columns.
void order_sums(const double* sums, int groups, float* out);

}  // namespace hm
