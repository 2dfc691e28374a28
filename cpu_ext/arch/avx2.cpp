#include "arch/target.h"
#include "engine/steps.h"
#include "ggml_blocks.h"

#if defined(__x86_64__)
#include <immintrin.h>

HM_BEGIN_TARGET("avx2,fma,f16c")
namespace hm {
namespace {

constexpr int kLanes = 8, kRowVectors = 2, kTokenBlock = 4, kPackedSums = 4;
#include "arch/vector_math.h"

// Sums stay 16 bits wide for as long as they cannot overflow, which saves a multiply a step.
HM_INLINE Ints dot(Ints sums, Words w, Words x) {
  sums = Ints(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(w), __m256i(x))));
  asm("" : "+x"(sums));  // or GCC regroups the additions, and spills the products
  return sums;
}
// A 16-bit sum takes two neighbouring columns of every four. Over half a group, their positive
// activations add up to no more than this, nor do the negative ones. A typical sum is 600.
constexpr int kLargestHalfSum = INT16_MAX / 31;
constexpr int dots_before_widening(int bits) {
  return bits <= 4 ? 32 : bits == 5 ? 16 : 128 >> bits;
}
static_assert(2 * kLargestHalfSum * 15 <= INT16_MAX);
static_assert(dots_before_widening(7) * 2 * 127 * 127 <= INT16_MAX);
HM_INLINE Ints widen(Ints sums) {
  return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}
HM_INLINE Words widen_bytes(const uint8_t* bytes) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes))));
}
HM_INLINE Words widen_shorts(const void* shorts) {
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(shorts)));
}
HM_INLINE Words look_up(Words table, Words codes) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
}

constexpr int kSumVectors = 2, kSumTokens = 4;
HM_INLINE Words repeat_piece(const void* address) {
  return Words(_mm256_broadcastsi128_si256(load<__m128i>(address)));
}
HM_INLINE Words load_pieces(const uint8_t* const* addresses, ptrdiff_t offset) {
  return Words(
      _mm256_set_m128i(load<__m128i>(addresses[1] + offset), load<__m128i>(addresses[0] + offset)));
}

// For the no-GPU engine.
constexpr int kRowBlock = 6, kByteTokenBlock = 4, kWeightOffset = 0;
// With w's sign moved to x, a pair of products cannot saturate 16 bits.
HM_INLINE Ints signed_dot(Ints sums, Words w, Words x) {
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(w)), _mm256_sign_epi8(__m256i(x), __m256i(w)));
  sums += widen(Ints(pairs));
  asm("" : "+x"(sums));  // as in `dot`
  return sums;
}
HM_INLINE Floats widen_halves(const uint16_t* address) {
  return Floats(_mm256_cvtph_ps(load<__m128i>(address)));
}

#include "arch/vector_kernels.h"

// Lanes 0 and 2 get the sums of the two runs.
HM_INLINE Floats by_run(Floats a, Floats b, bool is_down) {
  return by_column_pair(is_down ? a + b : Floats(_mm256_hadd_ps(__m256(a), __m256(b))));
}

float least_range(const float* values, int count, bool is_down) {
  Floats twice{};
  for (int i = 0; i < count; i += 2 * kLanes) {
    const Floats a = load<Floats>(values + i), b = load<Floats>(values + i + kLanes);
    const Floats own = by_run(size_of(a), size_of(b), is_down) + size_of(by_run(a, b, is_down));
    twice = own > twice ? own : twice;
  }
  // Rounding adds at most a half to each of the eight.
  return std::max(twice[0], twice[2]) * (127.f / 2 / (kLargestRun - 4));
}

}  // namespace
}  // namespace hm
HM_END_TARGET

const hm::Kernels* hm::avx2_kernels() {
  static constexpr Kernels kernels = vector_kernels("avx2", quantise<kLargestHalfSum>, least_range);
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &kernels : nullptr;
}
#else
const hm::Kernels* hm::avx2_kernels() { return nullptr; }
#endif
