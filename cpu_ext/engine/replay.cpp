// Running a recorded list of steps.
#include "engine/steps.h"

namespace hm::engine {

const EngineKernels* kernels_named(const std::string& name) {
#if defined(__x86_64__)
  if (name == "avx512") return &kAvx512;
  if (name == "avx2") return &kAvx2;
#elif defined(__aarch64__)
  if (name == "neon") return &kNeon;
#endif
  return name == "scalar" ? &kScalar : nullptr;
}

bool run(Context&, const Experts& op, int tokens) {
  op.status = op.layer->forward(op.x.data, op.logits.data, op.flags, op.out.data, tokens);
  return op.status == Status::kOpen;
}

size_t Program::replay(Context& context, int tokens) {
  int64_t before = nanoseconds_now();
  for (size_t i = 0; i < steps.size(); ++i) {
    if (!steps[i](context, tokens)) return i;
    const int64_t after = nanoseconds_now();
    nanoseconds[i] += after - before, before = after;
  }
  return steps.size();
}

}  // namespace hm::engine
