// One MoE layer when there is no GPU: route, plan and run on the pool, in a single call.
#pragma once

#include "channel.h"

namespace hm {

// Router and Rule mean what they do in routing/router.py and routing/plan.py.
struct Router {
  const float* bias;  // null for none
  int32_t experts, groups, top_groups;
  float scale;
  bool sigmoid, renormalise;
};

struct Rule {
  const float* width_thresholds;
  const float* precision_weights;  // null for none, as are the next two
  const float* width_weights;
  const uint8_t* tiers;
  int32_t width_count, count;
  float prefill_threshold, decode_threshold, price;
  bool token_averaged;
};

struct CpuMoELayer {
  const Channel* channel;
  int64_t* counts;  // laid out as in routing/counts.py
  Router router;
  Rule rule;
  int32_t index, hidden, blocks;

  // x and y are [tokens][hidden] and may be the same; logits are [tokens][experts].
  Status forward(const float* x, const float* logits, const uint8_t* flags, float* y,
                 int tokens) const;
  // The same from a chosen top-k, [tokens][top_k]. An id that is no expert's gets no work.
  Status routed(const float* x, const int32_t* experts, const float* gates, const uint8_t* flags,
                float* y, int tokens) const;
};

}  // namespace hm
