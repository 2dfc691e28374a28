#include "arch/target.h"
#include "engine/steps.h"
#include "ggml_blocks.h"

#if defined(__x86_64__)
#include <immintrin.h>

HM_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")
namespace hm {
namespace {

constexpr int kLanes = 16, kRowVectors = 2, kTokenBlock = 8, kPackedSums = 8;
#include "arch/vector_math.h"

HM_INLINE Ints dot(Ints sums, Words w, Words x) {
  HM_DPBUSD(sums, w, x);
  return sums;
}
constexpr int dots_before_widening(int) { return kGroup; }
HM_INLINE Ints widen(Ints sums) { return sums; }
HM_INLINE Words widen_bytes(const uint8_t* bytes) {
  return Words(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(bytes)));
}
HM_INLINE Words widen_shorts(const void* shorts) {
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(shorts)));
}
HM_INLINE Words look_up(Words table, Words codes) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
}

constexpr int kSumVectors = 4, kSumTokens = 6;
HM_INLINE Words repeat_piece(const void* address) {
  return Words(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(address)));
}
HM_INLINE Words load_pieces(const uint8_t* const* addresses, ptrdiff_t offset) {
  __m512i pieces = __m512i(repeat_piece(addresses[0] + offset));
  HM_UNROLL for (int i = 1; i < 4; ++i) pieces =
      _mm512_mask_broadcast_i32x4(pieces, 15 << 4 * i, load<__m128i>(addresses[i] + offset));
  return Words(pieces);
}

// For the no-GPU engine.
constexpr int kRowBlock = 8, kByteTokenBlock = 8, kWeightOffset = 128;
HM_INLINE Ints signed_dot(Ints sums, Words w, Words x) { return dot(sums, w ^ 0x80808080, x); }
HM_INLINE Floats widen_halves(const uint16_t* address) {
  return Floats(_mm512_maskz_cvtph_ps(0xffff, load<__m256i>(address)));
}

#include "arch/vector_kernels.h"

}  // namespace
}  // namespace hm
HM_END_TARGET

HM_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,avx512vbmi")
namespace hm {
namespace {
namespace by_six_bits {

constexpr int kLookUpBits = 6;
HM_INLINE Words look_up_low_bits(Words table, Words bytes) {
  return Words(_mm512_maskz_permutexvar_epi8(-1, __m512i(bytes), __m512i(table)));
}
#include "arch/vector_row_sums.h"

}  // namespace by_six_bits
}  // namespace
}  // namespace hm
HM_END_TARGET

const hm::Kernels* hm::avx512vbmi_kernels() {
  static constexpr Kernels kernels = []() consteval {
    Kernels own = vector_kernels("avx512vbmi");
    own.multiply_rows = by_six_bits::multiply_rows, own.add_rows = by_six_bits::add_rows;
    return own;
  }
  ();
  return avx512_kernels() && __builtin_cpu_supports("avx512vbmi") ? &kernels : nullptr;
}

const hm::Kernels* hm::avx512_kernels() {
  static constexpr Kernels kernels = vector_kernels("avx512");
  const bool present = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                       __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  return present ? &kernels : nullptr;
}
#else
const hm::Kernels* hm::avx512vbmi_kernels() { return nullptr; }
const hm::Kernels* hm::avx512_kernels() { return nullptr; }
#endif
