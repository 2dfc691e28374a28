#include "rows/math.h"

#include <cmath>
#include <cstring>
#include <numbers>

#include "cloned.h"

namespace hm {
namespace {

// Seven of these are the Hadamard transform.
HM_INLINE void butterflies(const float* __restrict in, float* __restrict out) {
  for (int i = 0; i < kGroup / 2; ++i)
    out[i] = in[2 * i] + in[2 * i + 1], out[i + kGroup / 2] = in[2 * i] - in[2 * i + 1];
}

HM_CLONED void rotate(const float* values, const float* factors, const float* across, int groups,
                      float* spare, float* out) {
  for (int start = 0; start < groups * kGroup; start += kGroup) {
    float a[kGroup], b[kGroup];
    for (int i = 0; i < kGroup; ++i) a[i] = values[start + i] * (factors ? factors[start + i] : 1);
    for (int i = 0; i < 3; ++i) butterflies(a, b), butterflies(b, a);
    butterflies(a, spare + start);
  }
  for (int first = 0; first < kGroup; first += 64)
    for (int to = 0; to < groups; ++to) {
      float sums[64] = {};
      for (int from = 0; from < groups; ++from)
#pragma GCC unroll 16
        for (int i = 0; i < 64; ++i)
          sums[i] += across[to * groups + from] * spare[from * kGroup + first + i];
      std::memcpy(out + to * kGroup + first, sums, sizeof sums);
    }
}

}  // namespace

RowRotation::RowRotation(int groups) : groups_(groups) {
  for (int to = 0; to < groups; ++to)
    for (int from = 0; from < groups; ++from) {
      const double angle = 2 * std::numbers::pi * to * from / groups;
      across_.push_back((std::cos(angle) + std::sin(angle)) / std::sqrt(groups * kGroup));
    }
}

void RowRotation::operator()(const float* values, const float* factors, float* spare,
                             float* out) const {
  rotate(values, factors, across_.data(), groups_, spare, out);
}

void rotate_rows(const float* values, const float* factors, int64_t rows, int groups, float* out) {
  const RowRotation rotation(groups);
  std::vector<float> spare(groups * kGroup);
  for (size_t at = 0; at < rows * spare.size(); at += spare.size())
    rotation(values + at, factors, spare.data(), out + at);
}

HM_CLONED float round_to_bytes(const float* values, int count, float least,
                               int8_t* __restrict codes) {
  // Compared as integers, a NaN is the largest.
  int32_t bits = std::bit_cast<int32_t>(least);
  for (int i = 0; i < count; ++i)
    bits = std::max(bits, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  const float largest = std::bit_cast<float>(bits), inverse = largest > 1e-30f ? 127 / largest : 0;
  // Adding 1.5 * 2^23 leaves the nearest integer in the mantissa.
  for (int i = 0; i < count; ++i)
    codes[i] = std::bit_cast<int32_t>(values[i] * inverse + 0x1.8p23f);
  return largest * (1 / 127.f);
}

HM_CLONED void order_codes(const int8_t* codes, bool is_scaled, int group, InputGroups* out) {
  // A word has the four columns that meet one byte of a plane.
  uint32_t words[2][16];
  for (int c = 0; c < kGroup; c += 16)
    std::memcpy(&words[c / (is_scaled ? 16 : 64) % 2][input_place(c, is_scaled) % 16], codes + c,
                16);
  for (int half = 0; half < 2; ++half)
    for (int step = 0; step < 4; ++step) {
      int8_t* piece = out[group / 4].codes + piece_place(group, half, step, is_scaled);
#pragma GCC unroll 1
      for (int i = 0; i < 16; ++i) piece[i] = words[half][i] >> 8 * step;
    }
}

HM_CLONED float sum_of_squares(const float* values, int count) {
  float sums[16] = {};
  for (int first = 0; first < count; first += 16)
#pragma GCC unroll 4
    for (int i = 0; i < 16; ++i) sums[i] += values[first + i] * values[first + i];
  float total = 0;
  for (int i = 0; i < 16; ++i) total += sums[i];
  return total;
}

HM_CLONED void move_sums(double* __restrict from, double* __restrict to, int count) {
  for (int i = 0; i < count; ++i) to[i] += from[i], from[i] = 0;
}

HM_CLONED void order_sums(const double* sums, int groups, float* out) {
  const int length = stream_length(groups);
  for (int j = 0; j < 4; ++j)
    for (int first = 0; first < groups * kGroup / kStreams; first += 4) {
      typedef double Doubles __attribute__((vector_size(32), aligned(8)));
      typedef float Floats __attribute__((vector_size(16)));
      Floats steps[4];
      for (int s = 0; s < 4; ++s)
        steps[s] = __builtin_convertvector(
            *reinterpret_cast<const Doubles*>(sums + (4 * j + s) * length + first), Floats);
      for (int i = 0; i < 4; ++i) {
        const Floats columns{steps[0][i], steps[1][i], steps[2][i], steps[3][i]};
        std::memcpy(out + 16 * (first + j) + 4 * i, &columns, sizeof columns);
      }
    }
}

}  // namespace hm
