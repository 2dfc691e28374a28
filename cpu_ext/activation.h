// From one block's gate and up products to its neurons. formats/expert.py says the same plainly.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels.h"

namespace hm {

// v * sigmoid(slope(v) * v), through the one vector function that there is.
template <class Slope>
void scaled_silu(const Kernels& kernels, float* values, Slope slope) {
  float slopes[kGroup];
  for (int i = 0; i < kGroup; ++i) values[i] *= slopes[i] = slope(values[i]);
  kernels.silu(values);
  for (int i = 0; i < kGroup; ++i) values[i] /= slopes[i];
}

// What takes each v to cap * tanh(v / cap), as a factor. tanh(w / 2) is 2 * silu(w) / w - 1.
inline void soft_cap_factors(const Kernels& kernels, float cap, const float* values, float* out) {
  // Below this the difference cancels, and the factor is 1 to within 1e-5.
  constexpr float kSmall = 0.01f;
  const float slope = 2 / cap;
  for (int i = 0; i < kGroup; ++i) out[i] = values[i] * slope;
  kernels.silu(out);
  for (int i = 0; i < kGroup; ++i) {
    const float w = values[i] * slope;
    out[i] = std::abs(w) < kSmall ? 1 : (4 * out[i] - 2 * w) / (w * w);
  }
}

inline void cap_above(float limit, float* values) {
  if (limit < INFINITY)
    for (int i = 0; i < kGroup; ++i) values[i] = values[i] > limit ? limit : values[i];
}

// From the bare gate and up products.
inline void complete_inputs(const ActivationSpec spec, float gate, const float* biases,
                            float* values) {
  const int count = spec.input_matrices() * kGroup;
  if (spec.gate_on_input)
    for (int i = 0; i < count; ++i) values[i] *= gate;
  if (biases)
    for (int i = 0; i < count; ++i) values[i] += biases[i];
}

// `out` may be `up`. In this and the next, a NaN stays a NaN.
inline void write_multipliers(const Kernels& kernels, const ActivationSpec spec, const float* up,
                              float* out) {
  if (!spec.gated) return void(std::fill_n(out, kGroup, 1.f));
  if (spec.activation == Activation::kSitu) {
    float factors[kGroup];
    soft_cap_factors(kernels, spec.limit, up, factors);
    for (int i = 0; i < kGroup; ++i) out[i] = up[i] * factors[i] + spec.beta;
    return;
  }
  for (int i = 0; i < kGroup; ++i) {
    const float capped = up[i] > spec.limit ? spec.limit : up[i];
    out[i] = (capped < -spec.limit ? -spec.limit : capped) + spec.beta;
  }
}

inline void apply_activation(const Kernels& kernels, const ActivationSpec spec, float* values) {
  if (spec.activation < Activation::kStep) cap_above(spec.limit, values);
  switch (spec.activation) {
    case Activation::kSilu:
      if (spec.alpha == 1) return kernels.silu(values);
      return scaled_silu(kernels, values, [&](float) { return spec.alpha; });
    case Activation::kGeluTanh:
      return scaled_silu(kernels, values,
                         [](float v) { return 1.5957691216f * (1 + 0.044715f * v * v); });
    case Activation::kGelu:
      for (int i = 0; i < kGroup; ++i) values[i] *= std::erfc(values[i] * -0.7071067812f) / 2;
      return;
    case Activation::kRelu2:
      for (int i = 0; i < kGroup; ++i) values[i] *= values[i] < 0 ? 0 : values[i];
      return;
    case Activation::kStep:
      kernels.silu(values);
      return cap_above(spec.limit, values);
    case Activation::kSitu:
      float factors[kGroup];
      soft_cap_factors(kernels, spec.alpha, values, factors);
      kernels.silu(values);
      for (int i = 0; i < kGroup; ++i) values[i] *= factors[i];
  }
}

// Leaves two runs of kGroup values whose products are the neurons.
inline void activate_block(const Kernels& kernels, const ActivationSpec spec, float gate,
                           const float* biases, float* values) {
  complete_inputs(spec, gate, biases, values);
  write_multipliers(kernels, spec, values + kGroup, values + kGroup);
  apply_activation(kernels, spec, values);
}

}  // namespace hm
