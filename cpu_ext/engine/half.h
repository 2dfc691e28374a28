// Conversions that need no instruction beyond the baseline.
#pragma once

#include <bit>
#include <cstdint>

#include "engine/steps.h"

namespace hm::engine {

// Rounds to the nearest fp16, and saturates.
inline uint16_t to_half(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value), sign = bits >> 16 & 0x8000;
  const uint32_t magnitude = bits & 0x7fffffff;
  if (magnitude >= std::bit_cast<uint32_t>(65504.f))
    return sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7bff);
  // One unit in the last place of 0.5 is the step between subnormal halves.
  if (magnitude < std::bit_cast<uint32_t>(0x1p-14f))
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) & 0x7ff);
  return sign | (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

// For one half in a uint32_t, or a vector of them.
template <class Float, class Word>
inline Float from_half(Word half) {
  const Word magnitude = (half & 0x7fff) << 13;
  const Word finite = __builtin_bit_cast(Word, __builtin_bit_cast(Float, magnitude) * 0x1p112f);
  const Word value = magnitude >= 0x7c00 << 13 ? magnitude | 0x7f800000 : finite;
  return __builtin_bit_cast(Float, value | (half & 0x8000) << 16);
}

inline void read_stored(Storage storage, const void* data, int64_t start, int count, float* out) {
  const auto* shorts = static_cast<const uint16_t*>(data) + start;
  if (storage == Storage::kFloat32)
    std::copy_n(static_cast<const float*>(data) + start, count, out);
  else if (storage == Storage::kFloat16)
    for (int i = 0; i < count; ++i) out[i] = from_half<float, uint32_t>(shorts[i]);
  else
    for (int i = 0; i < count; ++i) out[i] = std::bit_cast<float>(uint32_t{shorts[i]} << 16);
}

}  // namespace hm::engine
