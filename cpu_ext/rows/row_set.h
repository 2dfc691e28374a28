// Some of a block's rows.
#pragma once

#include <algorithm>

#include "cloned.h"
#include "formats.h"

namespace hm {

struct RowSet {
  uint64_t words[kGroup / 64];

  HM_INLINE static RowSet below(int end) {
    const auto word = [](int bits) { return bits >= 64 ? ~0ull : (1ull << std::max(bits, 0)) - 1; };
    return {word(end), word(end - 64)};
  }

  // Those whose value, times `factor`, exceeds `bar`.
  HM_INLINE static RowSet above(const float* values, float factor, float bar) {
    std::array<uint32_t, kGroup / 32> parts{};
    for (int part = 0; part < kGroup / 32; ++part)
      for (int i = 0; i < 32; ++i)
        parts[part] |= uint32_t(values[32 * part + i] * factor > bar) << i;
    return std::bit_cast<RowSet>(parts);
  }

  HM_INLINE RowSet operator&(RowSet other) const {
    return {words[0] & other.words[0], words[1] & other.words[1]};
  }
  HM_INLINE RowSet operator|(RowSet other) const {
    return {words[0] | other.words[0], words[1] | other.words[1]};
  }
  HM_INLINE RowSet operator-(RowSet other) const {
    return {words[0] & ~other.words[0], words[1] & ~other.words[1]};
  }
  HM_INLINE bool has(unsigned row) const { return words[row / 64] >> row % 64 & 1; }
  HM_INLINE int size() const { return std::popcount(words[0]) + std::popcount(words[1]); }

  // In order, and then the last again up to a multiple of `step`. Returns `size`.
  HM_INLINE int list(uint8_t* rows, int step) const {
    int count = 0;
    for (int half = 0; half < 2; ++half)
      for (uint64_t left = words[half]; left; left &= left - 1)
        rows[count++] = 64 * half + std::countr_zero(left);
    for (int i = count; i % step; ++i) rows[i] = rows[count - 1];
    return count;
  }
};

// The rows of one matrix that read each plane.
using Choice = std::array<RowSet, kMaxDepth>;

}  // namespace hm
