// Viterbi's search in 16-bit integers, with a chunk in each lane.
#include "rows/trellis.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "cloned.h"
#include "formats.h"

#define HM_EACH(name, count) _Pragma("GCC unroll 16") for (uint16_t name = 0; name < count; ++name)

namespace hm {
namespace {

#if defined(__x86_64__)
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
using Signed = int16_t __attribute__((vector_size(2 * kLanes)));
using Unsigned = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr uint16_t kStates = 4, kNoDigit = uint16_t(-kStates);
// A word is a ring. A search over this many weights on each side of its seam fixes the digit there.
constexpr int kSeam = 8;
// What is left to code is held with so many bits after the point.
constexpr int16_t kFractionBits = 6, kOne = 1 << kFractionBits, kHalf = kOne / 2;
// Each plane counts its misses in these parts of a level, so that the largest is about 255.
constexpr int16_t kParts[kMaxDepth] = {2, 6, 20};
// Above the cost of any one weight. The sum of two such costs fits in 16 bits.
constexpr uint16_t kBarred = 0x7ffc;

template <class Vector>
HM_INLINE Vector lesser(Vector a, Vector b) {
  return a < b ? a : b;
}

template <int kPlane>
HM_INLINE Unsigned aim_at(Signed left) {
  constexpr int16_t kFarthest = (255 / kParts[kPlane] - std::ranges::max(kTrellisLevels[kPlane]))
                                << kFractionBits;
  left = -lesser(-lesser(left, Signed{} + kFarthest), Signed{} + kFarthest);
  return Unsigned((left * kParts[kPlane] + kHalf) >> kFractionBits);
}

// A miss of m levels costs m² + 0.004 m⁴ in the base, and m² + 0.035 m⁴ in the second plane, since
// the next plane cannot repair a rare large one.
template <int kPlane>
HM_INLINE Unsigned cost_of(Unsigned aim, int window) {
  const Unsigned miss = aim - uint16_t(kTrellisLevels[kPlane][window] * kParts[kPlane]);
  const Unsigned square = miss * miss, root = lesser(square >> 5, Unsigned{} + 255);
  return (kPlane + 1 < kMaxDepth ? (square >> 2) + (root * root >> 2) : square >> 1) & kNoDigit;
}

// Weight k's level is chosen by digits k and k + 1, and a state is a digit.
struct Search {
  Signed left[kChunk];
  // Of the best way on from each state. The last two bits are the digit after.
  Unsigned costs[kChunk + 1][kStates];
  Unsigned digits[kChunk + 1];

  // Fills costs[count - 1] to costs[0], for the weights from `first` on.
  template <int kPlane>
  HM_INLINE void go_back(int first, int count) {
    _Pragma("GCC unroll 1") for (int k = count - 1; k >= 0; --k) {
      const Unsigned aim = aim_at<kPlane>(left[unsigned(first + k) % kChunk]),
                     *ahead = costs[k + 1];
      const Unsigned lowest = lesser(lesser(ahead[0], ahead[1]), lesser(ahead[2], ahead[3]));
      HM_EACH(after, kStates) {
        const Unsigned rest = (ahead[after] & kNoDigit) - (lowest & kNoDigit) + after;
        HM_EACH(digit, kStates) {
          const Unsigned cost = rest + cost_of<kPlane>(aim, kStates * after + digit);
          costs[k][digit] = after ? lesser(costs[k][digit], cost) : cost;
        }
      }
    }
  }

  HM_INLINE void follow(int count) {
    for (int k = 0; k < count; ++k) {
      Unsigned after{};
      HM_EACH(digit, kStates) after |= costs[k][digit] & Unsigned(digits[k] == digit);
      digits[k + 1] = after % kStates;
    }
  }

  template <int kPlane>
  HM_INLINE void find_digits() {
    std::ranges::fill(costs[2 * kSeam], Unsigned{});
    go_back<kPlane>(kChunk - kSeam, 2 * kSeam);
    Unsigned least = ~Unsigned{};
    HM_EACH(digit, kStates) least = lesser(least, (costs[0][digit] & kNoDigit) | digit);
    digits[0] = least % kStates;
    follow(kSeam);
    digits[0] = digits[kSeam];
    HM_EACH(digit, kStates) costs[kChunk][digit] = Unsigned(digits[0] != digit) & kBarred;
    go_back<kPlane>(0, kChunk);
    follow(kChunk);
  }

  template <int kPlane>
  HM_INLINE void take(uint64_t* words, int lanes) {
    find_digits<kPlane>();
    Unsigned quarters[4] = {};
    for (int k = kChunk - 1; k >= 0; --k) {
      quarters[k / 8] = quarters[k / 8] * kStates + digits[k];
      const Unsigned own = kStates * digits[k + 1] + digits[k];
      Signed level{};
      HM_EACH(window, 16) level |= (own == window) & kTrellisLevels[kPlane][window];
      left[k] -= level * kOne;
    }
    for (int lane = 0; lane < lanes; ++lane) {
      words[lane] = 0;
      HM_EACH(i, 4) words[lane] |= uint64_t{quarters[i][lane]} << 16 * i;
    }
  }
};

using Square = std::array<int16_t, kLanes * kChunk>;

// Each round zips the two halves, which moves the top bit of an index to the bottom.
HM_INLINE void transpose(Square& values, int rows) {
  for (; rows > 1; rows /= 2) {
    const Square old = values;
    for (size_t i = 0; i < old.size() / 2; ++i)
      values[2 * i] = old[i], values[2 * i + 1] = old[old.size() / 2 + i];
  }
}

}  // namespace

HM_CLONED void search_trellis(float* values, int64_t chunks, int first, int end, uint64_t* words) {
  constexpr float kUnit = 1.f / kOne, kRounder = 0x1.8p23f;
  constexpr int32_t kZero = std::bit_cast<int32_t>(kRounder), kFar = INT16_MAX / 2;
  Search search;
  Square fixed{};
  for (int64_t chunk = 0; chunk < chunks; chunk += kLanes, values += kLanes * kChunk) {
    const int lanes = std::min<int64_t>(kLanes, chunks - chunk);
    // What is too fine or too far for 16 bits stays in `values`.
    for (int i = 0; i < lanes * kChunk; ++i) {
      const int32_t nearest = std::bit_cast<int32_t>(values[i] / kUnit + kRounder);
      fixed[i] = std::clamp(nearest, kZero - kFar, kZero + kFar) - kZero;
      values[i] -= fixed[i] * kUnit;
    }
    transpose(fixed, kLanes);
    std::memcpy(search.left, &fixed, sizeof fixed);
    for (int plane = first; plane < end; ++plane) {
      uint64_t* own = words + (plane - first) * chunks + chunk;
      plane == 0   ? search.take<0>(own, lanes)
      : plane == 1 ? search.take<1>(own, lanes)
                   : search.take<2>(own, lanes);
    }
    std::memcpy(&fixed, search.left, sizeof fixed);
    transpose(fixed, kChunk);
    for (int i = 0; i < lanes * kChunk; ++i) values[i] += fixed[i] * kUnit;
  }
}

}  // namespace hm
