// Running a recorded list of steps.
#include <string_view>

#include "engine/steps.h"

namespace hm::engine {

static const EngineKernels& kernels_named([[maybe_unused]] std::string_view name) {
#if defined(__x86_64__)
  if (name == "avx512") return kAvx512;
  if (name == "avx2") return kAvx2;
#elif defined(__aarch64__)
  if (name == "neon") return kNeon;
#endif
  return kScalar;
}

HM_EXPORT Context* hm_engine_create(const Kernels* kernels, Team* team) {
  return new Context{*kernels, kernels_named(kernels->name), *team};
}

HM_EXPORT void hm_engine_destroy(Context* context) { delete context; }

HM_EXPORT bool hm_engine_experts(Context&, const Experts& op, int tokens) {
  op.status = op.layer->forward(op.x.data, op.logits.data, op.flags, op.out.data, tokens);
  return op.status == Status::kOpen;
}

// Returns the number of steps that succeeded.
HM_EXPORT int hm_engine_replay(Context& context, Step* steps, int count, int tokens) {
  Clock::time_point before = Clock::now();
  for (int i = 0; i < count; ++i) {
    if (!steps[i].run(context, steps[i].arguments, tokens)) return i;
    const Clock::time_point after = Clock::now();
    steps[i].nanoseconds += std::chrono::nanoseconds(after - before).count();
    before = after;
  }
  return count;
}

}  // namespace hm::engine
