// Vector types and the work on activations. Included inside a target stretch that defines kLanes.

using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Floats = float __attribute__((vector_size(kLanes * 4)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <class Value>
HM_INLINE Value load(const void* address) {
  Value value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <class Value>
HM_INLINE void store(void* address, Value value) {
  __builtin_memcpy(address, &value, sizeof value);
}

template <int kStride, class Vector, int... kLane>
HM_INLINE Vector partners(Vector v, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(v, v, (kLane ^ kStride)...);
#else
  return __builtin_shuffle(v, Ints{(kLane ^ kStride)...});
#endif
}

constexpr auto kEveryLane = std::make_integer_sequence<int, kLanes>();

template <int kStride, int... kLane>
HM_INLINE Floats rotate_lanes(Floats v, std::integer_sequence<int, kLane...> lanes) {
  v = v * Floats{(kLane & kStride ? -1.f : 1.f)...} + partners<kStride>(v, lanes);
  if constexpr (kStride * 2 < kLanes) return rotate_lanes<kStride * 2>(v, lanes);
  return v;
}

template <int kStride = 1>
HM_INLINE int32_t largest_lane(Ints v) {
  const Ints other = partners<kStride>(v, kEveryLane);
  v = v > other ? v : other;
  if constexpr (kStride * 2 < kLanes) return largest_lane<kStride * 2>(v);
  return v[0];
}

template <int kStride = 1, class Vector>
HM_INLINE auto sum_of_lanes(Vector v) {
  v += partners<kStride>(v, kEveryLane);
  if constexpr (kStride * 2 < kLanes) return sum_of_lanes<kStride * 2>(v);
  return v[0];
}

// Adding 1.5 * 2^23 leaves the nearest integer in the mantissa.
constexpr float kRounder = 0x1.8p23f;
HM_INLINE Ints nearest(Floats v) { return Ints(v + kRounder) - Ints(Floats{} + kRounder); }

HM_INLINE Floats exponential(Floats v) {
  v = v < -87.f ? Floats{} - 87.f : v > 88.f ? Floats{} + 88.f : v;
  const Ints power = nearest(v * 1.44269504f);
  const Floats whole = __builtin_convertvector(power, Floats);
  const Floats rest = v - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats series = Floats{} + 1.f;
  HM_UNROLL for (int term = 6; term > 0; --term) series = series * (rest * (1.f / term)) + 1.f;
  return series * Floats((power + 127) << 23);
}

[[maybe_unused]] void silu(float* values) {
  for (int i = 0; i < kGroup; i += kLanes) {
    const Floats v = load<Floats>(values + i);
    store(values + i, v / (1.f + exponential(-v)));
  }
}

HM_INLINE Floats size_of(Floats v) { return Floats(Ints(v) & 0x7fffffff); }
HM_INLINE Floats by_column_pair(Floats v) {
  v += partners<1>(v, kEveryLane);
  if constexpr (kLanes == 8) v += partners<4>(v, kEveryLane);
  return v;
}

// The largest sum of like-signed values, over half a group and two columns of every four.
HM_INLINE float largest_half_sum(const Floats* group) {
  constexpr int kHalf = kGroup / kLanes / 2;
  Floats largest{};
  HM_UNROLL for (int half = 0; half < 2; ++half) {
    Floats sum{}, magnitude{};
    HM_UNROLL for (int i = half * kHalf; i < (half + 1) * kHalf; ++i) sum += group[i],
        magnitude += size_of(group[i]);
    const Floats twice = by_column_pair(magnitude) + size_of(by_column_pair(sum));
    largest = twice > largest ? twice : largest;
  }
  return std::max(largest[0], largest[2]) / 2;
}

template <int kLargestHalfSum = 0>
void quantise(const float* values, const float* factors, float gain, ActivationGroup* out) {
  constexpr int kVectors = kGroup / kLanes;
  Floats v[kVectors];
  HM_UNROLL for (int i = 0; i < kVectors; ++i) v[i] = rotate_lanes<1>(
      load<Floats>(values + i * kLanes) * load<Floats>(factors + i * kLanes), kEveryLane);
  HM_UNROLL for (int stride = 1; stride < kVectors; stride *= 2) {
    HM_UNROLL for (int i = 0; i < kVectors; ++i) {
      if (i & stride) continue;
      const Floats difference = v[i] - v[i + stride];
      v[i] += v[i + stride];
      v[i + stride] = difference;
    }
  }
  // Compared as integers, a NaN is the largest, so it reaches the output through the scale.
  Ints magnitudes{};
  HM_UNROLL for (int i = 0; i < kVectors; ++i) {
    const Ints magnitude = Ints(v[i]) & 0x7fffffff;
    magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
  }
  float largest = __builtin_bit_cast(float, largest_lane(magnitudes));
  if constexpr (kLargestHalfSum > 0) {
    static_assert(kLargestHalfSum == 0 || kLanes == 8);
    // Rounding adds at most a half to each value. A lone outlier rotates into equal values, and
    // a whole number for each rounds those exactly.
    constexpr int kValues = kGroup / 4,
                  kRoom = (kLargestHalfSum - kValues / 2 - 1) / kValues * kValues;
    largest = std::max(largest, largest_half_sum(v) * (127.f / kRoom));
  }
  const float inverse = largest > 1e-30f ? 127.f / largest : 0.f;
  Words sums{};
  HM_UNROLL for (int i = 0; i < kVectors; ++i) {
    const Words codes = Words(nearest(v[i] * inverse));
    sums += codes;
    store(out->codes + i * kLanes, __builtin_convertvector(codes, Bytes));
  }
  out->scale = largest * (kRotationScale / 127.f) * gain;
  out->sum = out->scale * static_cast<int32_t>(sum_of_lanes(sums));
}
