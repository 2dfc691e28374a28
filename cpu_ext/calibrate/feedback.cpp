// Rounding one group of columns to the nested grid, with error feedback for both of its readings.
//
// A code has a base value and a precise value. Each reading carries its own errors forward to the
// columns after it, and the code chosen is the one that serves the two best together.
#include <algorithm>
#include <cmath>

#include "grid.h"
#include "kernels.h"

namespace hm {
namespace {

constexpr int kLanes = 32;  // rows rounded side by side
constexpr int kBase = 0, kPrecise = 1;

struct Trial {
  alignas(64) float errors[2][kGroup][kLanes];
  alignas(64) int32_t codes[kGroup][kLanes];
  alignas(64) float loss[kLanes];
};

inline float within(float value, float low, float high) {
  value = value > low ? value : low;
  return value < high ? value : high;
}

inline void attempt(const Reading* readings, ptrdiff_t rows, ptrdiff_t first_row, int base_bits,
                    int residual_bits, const float* __restrict scales, Trial* __restrict trial) {
  const float cell = 1 << residual_bits, levels = 1 << (base_bits + residual_bits);
  const float middle = (levels - 1) / 2, cell_middle = (cell - 1) / 2, to_cells = 1 / cell;
  float inverses[kLanes];
  for (int r = 0; r < kLanes; ++r) inverses[r] = 1 / scales[r], trial->loss[r] = 0;

  for (int j = 0; j < kGroup; ++j) {
    float weights[2][kLanes], aims[2][kLanes];
    for (int k : {kBase, kPrecise}) {
      const Reading& reading = readings[k];
      const ptrdiff_t at = j * rows + first_row;
      float sums[kLanes], odd_sums[kLanes] = {};
      for (int r = 0; r < kLanes; ++r) weights[k][r] = reading.weights[at + r];
      for (int r = 0; r < kLanes; ++r) sums[r] = reading.carried[at + r];
      const float* feedback = reading.feedback + j * kGroup;
      if (j % 2)
        for (int r = 0; r < kLanes; ++r) odd_sums[r] = feedback[j - 1] * trial->errors[k][j - 1][r];
      for (int i = 0; i + 1 < j; i += 2)
        for (int r = 0; r < kLanes; ++r) {
          sums[r] += feedback[i] * trial->errors[k][i][r];
          odd_sums[r] += feedback[i + 1] * trial->errors[k][i + 1][r];
        }
      for (int r = 0; r < kLanes; ++r)
        aims[k][r] = (weights[k][r] + sums[r] + odd_sums[r]) * inverses[r] + middle;
    }

    const float base_cost = readings[kBase].cost[j], precise_cost = readings[kPrecise].cost[j];
    for (int r = 0; r < kLanes; ++r) {
      const float base_aim = aims[kBase][r] - cell_middle, precise_aim = aims[kPrecise][r];
      const auto loss = [&](float start, float code) {
        return base_cost * (base_aim - start) * (base_aim - start) +
               precise_cost * (precise_aim - code) * (precise_aim - code);
      };
      // The nearest code, or the nearest one in the next base cell towards the base's aim.
      const float code = int(within(precise_aim + 0.5f, 0, levels - 1));
      const float start = int(code * to_cells) * cell;
      const float other_start =
          within(start + std::copysign(cell, base_aim - start), 0, levels - cell);
      const float other_code = within(code, other_start, other_start + cell - 1);
      const float move = loss(other_start, other_code) < loss(start, code);
      const float chosen = code + move * (other_code - code);
      const float chosen_start = start + move * (other_start - start);
      trial->codes[j][r] = chosen;
      trial->loss[r] += loss(chosen_start, chosen) * scales[r] * scales[r];
      trial->errors[kBase][j][r] =
          weights[kBase][r] - (chosen_start + cell_middle - middle) * scales[r];
      trial->errors[kPrecise][j][r] = weights[kPrecise][r] - (chosen - middle) * scales[r];
    }
  }
}

#if defined(__x86_64__)
template <class... Arguments>
__attribute__((target("avx2,fma"), flatten)) void attempt_avx2(Arguments... arguments) {
  attempt(arguments...);
}
#endif

template <class... Arguments>
void fastest_attempt(Arguments... arguments) {
#if defined(__x86_64__)
  if (avx2_kernels()) return attempt_avx2(arguments...);
#endif
  attempt(arguments...);
}

}  // namespace

void round_with_feedback(const Reading& base, const Reading& precise, int64_t rows, int base_bits,
                         int residual_bits, int highest, int trials, uint8_t* codes,
                         uint8_t* scales) {
  const Reading readings[] = {base, precise};
  Trial trial, best;
  for (ptrdiff_t first = 0; first < rows; first += kLanes) {
    float squares[kLanes] = {};
    for (int j = 0; j < kGroup; ++j)
      for (int r = 0; r < kLanes; ++r) {
        const ptrdiff_t at = j * rows + first + r;
        const float aim = readings[kPrecise].weights[at] + readings[kPrecise].carried[at];
        squares[r] += aim * aim;
      }
    for (int step = 0; step < trials; ++step) {
      int bytes[kLanes];
      float values[kLanes];
      for (int r = 0; r < kLanes; ++r) {
        const float guess =
            std::sqrt(squares[r] / kGroup) * kGaussianStep[base_bits + residual_bits];
        bytes[r] = std::clamp(scale_byte_near(guess) + highest - step, 1, kLargestScaleByte);
        values[r] = scale_value(bytes[r]);
      }
      fastest_attempt(readings, rows, first, base_bits, residual_bits, values, &trial);
      for (int r = 0; r < kLanes; ++r) {
        if (step && !(trial.loss[r] < best.loss[r])) continue;
        best.loss[r] = trial.loss[r], scales[first + r] = bytes[r];
        for (int j = 0; j < kGroup; ++j) {
          best.codes[j][r] = trial.codes[j][r];
          for (int k : {kBase, kPrecise}) best.errors[k][j][r] = trial.errors[k][j][r];
        }
      }
    }
    for (int j = 0; j < kGroup; ++j) {
      std::copy_n(best.codes[j], kLanes, codes + j * rows + first);
      for (int k : {kBase, kPrecise})
        std::copy_n(best.errors[k][j], kLanes, readings[k].carried + j * rows + first);
    }
  }
}

}  // namespace hm
