// For any CPU: the compiler makes what it can of four lanes.
#include "arch/target.h"
#include "engine/half.h"
#include "engine/steps.h"

namespace hm::engine {
namespace {

constexpr int kLanes = 4, kRowBlock = 2, kByteTokenBlock = 2, kWeightOffset = 0;
#include "arch/vector_math.h"

HM_INLINE Ints signed_dot(Ints sums, Words w, Words x) {
  using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
  const Shorts odd = (Shorts(w) >> 8) * (Shorts(x) >> 8);
  const Words pairs = Words(odd + (Shorts(w << 8) >> 8) * (Shorts(x << 8) >> 8));
  return sums + (Ints(pairs) >> 16) + (Ints(pairs << 16) >> 16);
}
HM_INLINE Words widen_shorts(const uint16_t* address) {
  using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
  return __builtin_convertvector(load<Halves>(address), Words);
}
HM_INLINE Floats widen_halves(const uint16_t* address) {
  return from_half<Floats>(widen_shorts(address));
}

#include "engine/arch/vector_bytes.h"
#include "engine/arch/vector_floats.h"

}  // namespace

const EngineKernels kScalar{multiply_bytes, multiply_panel, attend};

}  // namespace hm::engine
