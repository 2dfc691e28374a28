#include "arch/target.h"
#include "engine/steps.h"

#if defined(__x86_64__)
#include <immintrin.h>

HM_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")
namespace hm::engine {
namespace {

constexpr int kLanes = 16, kRowBlock = 8, kTokenBlock = 8, kWeightOffset = 128;
#include "arch/vector_math.h"

HM_INLINE Ints dot(Ints sums, Words w, Words x) {
  HM_DPBUSD(sums, w ^ 0x80808080, x);
  return sums;
}
HM_INLINE Words widen_shorts(const uint16_t* address) {
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(address)));
}
HM_INLINE Floats widen_halves(const uint16_t* address) {
  return Floats(_mm512_maskz_cvtph_ps(0xffff, load<__m256i>(address)));
}

#include "engine/arch/vector_bytes.h"
#include "engine/arch/vector_floats.h"

}  // namespace
}  // namespace hm::engine
HM_END_TARGET

const hm::engine::EngineKernels hm::engine::kAvx512{multiply_bytes, multiply_panel, attend};
#endif
