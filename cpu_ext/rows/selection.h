// How deep each row of a block is read, for a pair with a price. moe/selection.py says it plainly.
#pragma once

#include "activation.h"
#include "rows/row_set.h"

namespace hm {

class Selection {
 public:
  // `errors` are by depth. `spreads` are each row's mean square, for gate, up and down.
  Selection(const float* errors, const float* spreads) : errors_(errors), spreads_(spreads) {}

  // From the base products with their biases, and the squared size of the input that made them.
  // Returns the bar: the least squared error that a plane must save.
  // `chosen` are gate's and up's, and come with all the rows that are stored.
  HM_INLINE float choose_inputs(const Kernels& kernels, const Layer& layer, const float* base,
                                float input_square, float price, Choice* chosen) const {
    const ActivationSpec spec = layer.activation_spec;
    const float noise = errors_[1] * input_square, *down = spreads_ + 2 * kGroup;
    float high[kGroup], low[kGroup], factors[kGroup], losses[2][kGroup], energy[kGroup];
    for (int i = 0; i < kGroup; ++i) {
      const float step = std::sqrt(noise * spreads_[i]);
      high[i] = base[i] + step, low[i] = base[i] - step;
    }
    apply_activation(kernels, spec, high), apply_activation(kernels, spec, low);
    write_multipliers(kernels, spec, base + kGroup, factors);
    for (int i = 0; i < kGroup; ++i) {
      const float up_noise = noise * spreads_[kGroup + i], change = high[i] - low[i];
      const float factor = factors[i] * factors[i] + up_noise;
      const float active = (high[i] * high[i] + low[i] * low[i]) / 2 * down[i];
      losses[0][i] = change * change / 4 * down[i] * factor, losses[1][i] = active * up_noise;
      energy[i] = active * factor;
    }
    const float bar = price * (layer.energy > 0 ? layer.energy : mean(energy));
    for (int matrix = 0; matrix < spec.input_matrices(); ++matrix)
      choose(losses[matrix], 1, bar, chosen[matrix]);
    return bar;
  }

  HM_INLINE void choose_down(const float* neurons, float bar, Choice& chosen) const {
    float losses[kGroup];
    for (int i = 0; i < kGroup; ++i) losses[i] = neurons[i] * neurons[i] * spreads_[2 * kGroup + i];
    choose(losses, 0, bar, chosen);
  }

 private:
  HM_INLINE static float mean(float (&values)[kGroup]) {
#pragma GCC unroll 8
    for (int half = kGroup / 2; half > 0; half /= 2)
      for (int i = 0; i < half; ++i) values[i] += values[i + half];
    return values[0] / kGroup;
  }

  // `losses` are with the rows at depth `least`. A plane saves less than the one before it.
  HM_INLINE void choose(const float* losses, int least, float bar, Choice& chosen) const {
    for (int plane = least; plane < kMaxDepth; ++plane) {
      const float saving = (errors_[plane] - errors_[plane + 1]) / errors_[least];
      chosen[plane] = chosen[plane] & RowSet::above(losses, saving, bar);
    }
  }

  const float *errors_, *spreads_;
};

}  // namespace hm
