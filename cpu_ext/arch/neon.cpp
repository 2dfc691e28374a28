#include "arch/target.h"
#include "engine/steps.h"
#include "ggml_blocks.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#include <asm/hwcap.h>
#include <sys/auxv.h>

HM_BEGIN_TARGET("arch=armv8.2-a+dotprod")
namespace hm {
namespace {

constexpr int kLanes = 4, kRowVectors = 4, kTokenBlock = 4, kPackedSums = 8;
#include "arch/vector_math.h"

HM_INLINE Ints dot(Ints sums, Words w, Words x) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(w), int8x16_t(x)));
}
constexpr int dots_before_widening(int) { return kGroup; }
HM_INLINE Ints widen(Ints sums) { return sums; }
HM_INLINE Words widen_bytes(const uint8_t* bytes) {
  return Words(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(bytes))))));
}
HM_INLINE Words widen_shorts(const void* shorts) {
  return Words(vmovl_u16(vcreate_u16(load<uint64_t>(shorts))));
}
HM_INLINE Words look_up(Words table, Words codes) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
}

constexpr int kSumVectors = 4, kSumTokens = 4;
HM_INLINE Words repeat_piece(const void* address) { return load<Words>(address); }
HM_INLINE Words load_pieces(const uint8_t* const* addresses, ptrdiff_t offset) {
  return load<Words>(addresses[0] + offset);
}

// For the no-GPU engine.
constexpr int kRowBlock = 5, kByteTokenBlock = 8, kWeightOffset = 0;
HM_INLINE Ints signed_dot(Ints sums, Words w, Words x) { return dot(sums, w, x); }
HM_INLINE Floats widen_halves(const uint16_t* address) {
  return Floats(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(address))));
}

#include "arch/vector_kernels.h"

}  // namespace
}  // namespace hm
HM_END_TARGET

const hm::Kernels* hm::neon_kernels() {
  static constexpr Kernels kernels = vector_kernels("neon");
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? &kernels : nullptr;
}
#else
const hm::Kernels* hm::neon_kernels() { return nullptr; }
#endif
