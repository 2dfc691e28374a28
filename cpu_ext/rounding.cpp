// Round-to-nearest on the nested grid, with a search for each group's scale. Plain loops over a
// group, which the compiler turns into vectors. No clone may fuse a multiply and an add, so that
// every x86 makes the same pack.
#include <algorithm>
#include <array>
#include <cmath>

#include "cloned.h"
#include "grid.h"

namespace hm {
namespace {

using Group = std::array<float, kGroup>;

// A base error counts less than a precise one: the base alone serves the weaker gates.
constexpr float kBaseErrorWeight = 0.25f;

HM_INLINE float total(Group& values) {
#pragma GCC unroll 8
  for (int half = kGroup / 2; half > 0; half /= 2)
    for (int i = 0; i < half; ++i) values[i] += values[i + half];
  return values[0];
}

// Seven of these are the Hadamard transform.
HM_INLINE void butterflies(const Group& in, Group& out) {
  for (int i = 0; i < kGroup / 2; ++i)
    out[i] = in[2 * i] + in[2 * i + 1], out[i + kGroup / 2] = in[2 * i] - in[2 * i + 1];
}

HM_INLINE void rotate(const float* weights, const float* factors, Group& out) {
  Group other;
  for (int i = 0; i < kGroup; ++i) other[i] = weights[i] * factors[i] * kRotationScale;
  butterflies(other, out);
  for (int i = 0; i < 3; ++i) butterflies(out, other), butterflies(other, out);
}

struct Grid {
  int bits, residual_bits;

  // No step is beyond an int, since none is many times the group's spread.
  HM_INLINE int code(float steps) const {
    return std::min(std::max(int(steps + (1 << bits) / 2), 0), (1 << bits) - 1);
  }

  HM_INLINE float error(const Group& group, float scale) const {
    const float middle = ((1 << bits) - 1) * 0.5f;
    const float base_middle = middle - ((1 << residual_bits) - 1) * 0.5f;
    const float inverse = 1 / scale;
    Group errors;
    for (int i = 0; i < kGroup; ++i) {
      const float steps = group[i] * inverse;
      const int chosen = code(steps);
      const float miss = steps + middle - chosen;
      const float base_miss = steps + base_middle - (chosen & -(1 << residual_bits));
      errors[i] = miss * miss + base_miss * base_miss * kBaseErrorWeight;
    }
    return total(errors) * scale * scale;
  }
};

HM_CLONED bool round_group(const Grid grid, const float* weights, const float* factors,
                           uint8_t* codes, uint8_t* scale) {
  Group group, squares;
  if (factors)
    rotate(weights, factors, group);
  else
    std::copy_n(weights, kGroup, group.data());
  for (int i = 0; i < kGroup; ++i) squares[i] = group[i] * group[i];
  const float guess = std::sqrt(total(squares) / kGroup) * kGaussianStep[grid.bits];
  if (!(guess <= scale_value(kLargestScaleByte))) return false;

  // The base wants a finer step than the whole grid does, so the search leans low.
  const int start = scale_byte_near(guess);
  int best = 0;
  float least = INFINITY;
  for (int byte = std::max(1, start - 3); start && byte <= std::min(start + 1, kLargestScaleByte);
       ++byte)
    if (const float error = grid.error(group, scale_value(byte)); error < least)
      least = error, best = byte;
  *scale = best;

  const float inverse = best ? 1 / scale_value(best) : 0;
  for (int i = 0; i < kGroup; ++i) codes[i] = grid.code(group[i] * inverse);
  return true;
}

}  // namespace

bool round_groups(const float* weights, const float* factors, int64_t rows, int64_t columns,
                  int base_bits, int residual_bits, uint8_t* codes, uint8_t* scales) {
  const Grid grid{base_bits + residual_bits, residual_bits};
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t at = 0; at < columns; at += kGroup, weights += kGroup, codes += kGroup)
      if (!round_group(grid, weights, factors ? factors + at : nullptr, codes, scales++))
        return false;
  return true;
}

}  // namespace hm
