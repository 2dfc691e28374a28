#include "arch/target.h"
#include "engine/steps.h"

#if defined(__x86_64__)
#include <immintrin.h>

HM_BEGIN_TARGET("avx2,fma,f16c")
namespace hm::engine {
namespace {

constexpr int kLanes = 8, kRowBlock = 6, kTokenBlock = 4, kWeightOffset = 0;
#include "arch/vector_math.h"

// With w's sign moved to x, a pair of products cannot saturate 16 bits.
HM_INLINE Ints dot(Ints sums, Words w, Words x) {
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(w)), _mm256_sign_epi8(__m256i(x), __m256i(w)));
  sums += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  asm("" : "+x"(sums));  // or GCC regroups the additions, and spills the products
  return sums;
}
HM_INLINE Words widen_shorts(const uint16_t* address) {
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(address)));
}
HM_INLINE Floats widen_halves(const uint16_t* address) {
  return Floats(_mm256_cvtph_ps(load<__m128i>(address)));
}

#include "engine/arch/vector_bytes.h"
#include "engine/arch/vector_floats.h"

}  // namespace
}  // namespace hm::engine
HM_END_TARGET

const hm::engine::EngineKernels hm::engine::kAvx2{multiply_bytes, multiply_panel, attend};
#endif
