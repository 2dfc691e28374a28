#include "arch/target.h"
#include "engine/steps.h"

#if defined(__aarch64__)
#include <arm_neon.h>

HM_BEGIN_TARGET("arch=armv8.2-a+dotprod")
namespace hm::engine {
namespace {

constexpr int kLanes = 4, kRowBlock = 5, kTokenBlock = 8, kWeightOffset = 0;
#include "arch/vector_math.h"

HM_INLINE Ints dot(Ints sums, Words w, Words x) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(w), int8x16_t(x)));
}
HM_INLINE Words widen_shorts(const uint16_t* address) {
  return Words(vmovl_u16(vld1_u16(address)));
}
HM_INLINE Floats widen_halves(const uint16_t* address) {
  return Floats(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(address))));
}

#include "engine/arch/vector_bytes.h"
#include "engine/arch/vector_floats.h"

}  // namespace
}  // namespace hm::engine
HM_END_TARGET

const hm::engine::EngineKernels hm::engine::kNeon{multiply_bytes, multiply_panel, attend};
#endif
