// Running a recorded list of steps.
#include "engine/steps.h"

namespace hm::engine {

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
