// Viterbi's search, for many chunks side by side. Plain loops, which the compiler turns into
// vectors. No clone may fuse a multiply and an add, so that every x86 makes the same pack.
#include "rows/trellis.h"

#include <algorithm>
#include <bit>

#include "cloned.h"
#include "formats.h"

#define HM_EACH_LANE _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes; ++lane)

namespace hm {
namespace {

constexpr int kLanes = 16, kStates = 4;
// A word is a ring. A search over this many weights on each side of its seam fixes the digit there.
constexpr int kSeam = 8;

// Weight k's level is chosen by digits k and k + 1, and a state is a digit.
struct Search {
  const float* levels;
  float caution;
  float aims[kChunk][kLanes];
  // A cost is a float's bits, which order as it does. Its last two are the digit after.
  int32_t costs[kChunk + 1][kStates][kLanes];
  int32_t digits[kChunk + 1][kLanes];

  // Fills costs[count - 1] to costs[0], for the weights from `first` on.
  template <bool kIsCautious>
  HM_INLINE void go_back_with(int first, int count) {
    float table[kStates * kStates];
    std::copy_n(levels, kStates * kStates, table);
    const float weight = caution;
    for (int k = count - 1; k >= 0; --k) {
      const float* own = aims[unsigned(first + k) % kChunk];
#pragma GCC ivdep
      HM_EACH_LANE {
        const float aim = own[lane];
        float ahead[kStates];
#pragma GCC unroll 4
        for (int after = 0; after < kStates; ++after)
          ahead[after] = std::bit_cast<float>(costs[k + 1][after][lane]);
#pragma GCC unroll 4
        for (int digit = 0; digit < kStates; ++digit) {
          int32_t least = INT32_MAX;
#pragma GCC unroll 4
          for (int after = 0; after < kStates; ++after) {
            const float miss = aim - table[kStates * after + digit], square = miss * miss;
            const float cost = ahead[after] + square * (kIsCautious ? 1 + weight * square : 1);
            least = std::min(least, (std::bit_cast<int32_t>(cost) & -kStates) | after);
          }
          costs[k][digit][lane] = least;
        }
      }
    }
  }

  HM_INLINE void go_back(int first, int count) {
    caution ? go_back_with<true>(first, count) : go_back_with<false>(first, count);
  }

  HM_INLINE void follow(int count) {
    for (int k = 0; k < count; ++k) HM_EACH_LANE {
        const int32_t afters = (costs[k][0][lane] & 3) | (costs[k][1][lane] & 3) << 2 |
                               (costs[k][2][lane] & 3) << 4 | (costs[k][3][lane] & 3) << 6;
        digits[k + 1][lane] = afters >> 2 * digits[k][lane] & 3;
      }
  }

  HM_INLINE void find_digits() {
    std::fill_n(costs[2 * kSeam][0], kStates * kLanes, 0);
    go_back(kChunk - kSeam, 2 * kSeam);
    HM_EACH_LANE {
      int32_t least = INT32_MAX;
      for (int digit = 0; digit < kStates; ++digit)
        least = std::min(least, (costs[0][digit][lane] & -kStates) | digit);
      digits[0][lane] = least & 3;
    }
    follow(kSeam);
    std::copy_n(digits[kSeam], kLanes, digits[0]);
    for (int digit = 0; digit < kStates; ++digit)
      HM_EACH_LANE costs[kChunk][digit][lane] =
          digit == digits[0][lane] ? 0 : std::bit_cast<int32_t>(1e30f);
    go_back(0, kChunk);
    follow(kChunk);
  }

  HM_INLINE void take(uint64_t* words, int lanes) {
    uint32_t halves[2][kLanes] = {};
    for (int k = 0; k < kChunk; ++k) HM_EACH_LANE {
        halves[k / 16][lane] |= uint32_t(digits[k][lane]) << 2 * (k % 16);
        aims[k][lane] -= levels[kStates * digits[k + 1][lane] + digits[k][lane]];
      }
    for (int lane = 0; lane < lanes; ++lane)
      words[lane] = uint64_t(halves[1][lane]) << 32 | halves[0][lane];
  }
};

}  // namespace

HM_CLONED void search_trellis(float* values, int64_t chunks, int planes, const float* levels,
                              const float* caution, uint64_t* words) {
  Search search{};
  for (int64_t first = 0; first < chunks; first += kLanes, values += kLanes * kChunk) {
    const int lanes = std::min<int64_t>(kLanes, chunks - first);
    for (int lane = 0; lane < lanes; ++lane)
      for (int k = 0; k < kChunk; ++k) search.aims[k][lane] = values[lane * kChunk + k];
    for (int plane = 0; plane < planes; ++plane) {
      search.levels = levels + plane * kStates * kStates, search.caution = caution[plane];
      search.find_digits();
      search.take(words + plane * chunks + first, lanes);
    }
    for (int lane = 0; lane < lanes; ++lane)
      for (int k = 0; k < kChunk; ++k) values[lane * kChunk + k] = search.aims[k][lane];
  }
}

}  // namespace hm
