// A layer whatever its format: where its tiles and biases lie, and which kernels read them.
#pragma once

#include "descriptors.h"

namespace hm {

class LayerView {
 public:
  LayerView(const Kernels& kernels, const Layer& layer, int groups)
      : kernels_(&kernels),
        layer_(&layer),
        descriptor_(&descriptor_of(layer.format)),
        groups_(groups) {}

  int gate_up_row_tiles() const {
    return layer_->activation_spec.input_matrices() * kGroup / kTileRows;
  }

  bool is_by_neuron() const { return !descriptor_->multiply; }

  Work possible(Work work) const {
    return work == Work::kFinish && !descriptor_->reads_residual_alone ? Work::kFull : work;
  }

  // What `work` reads of a projection, from its tile `first` on.
  Tiles tiles(int expert, int block, Projection projection, Work work, int first) const {
    const ExpertPlanes& whole = layer_->experts[expert];
    const auto& [base, residual, scales] =
        layer_->places ? layer_->places[expert * layer_->blocks + block].planes : whole.planes;
    const ptrdiff_t blocks = layer_->places ? 0 : block;
    const bool is_down = projection == kDown;
    const ptrdiff_t gate_ups =
        gate_up_row_tiles() * groups_ * (blocks + is_down) + first * !is_down;
    const ptrdiff_t downs = groups_ * (kGroup / kTileRows) * blocks + first * is_down;
    const auto offset = [&](int plane) {
      return gate_ups * descriptor_->plane_bytes[whole.bits[kGateUp][plane]] +
             downs * descriptor_->plane_bytes[whole.bits[kDown][plane]];
    };
    const Tiles both{scales + (gate_ups + downs) * descriptor_->scale_bytes(layer_->format),
                     base + offset(0),
                     residual + offset(1),
                     whole.bits[projection][0],
                     whole.bits[projection][1],
                     1.f};
    if (work == Work::kBase) return both.high_part();
    const bool is_low = is_down ? descriptor_->has_own_precise_down : work == Work::kFinish;
    return is_low ? both.low_part() : both;
  }

  // Null if the layer has none.
  const float* gate_up_biases(int expert, int block) const {
    if (!layer_->biases) return nullptr;
    const ptrdiff_t block_floats = gate_up_row_tiles() * kTileRows;
    return layer_->biases + expert * (layer_->blocks * block_floats + groups_ * kGroup) +
           block * block_floats;
  }
  const float* down_biases(int expert) const { return gate_up_biases(expert, layer_->blocks); }

  // Activations lie in room for the larger of their two forms, and `index` counts the one in use.
  void quantise(const float* values, const float* factors, float gain, ActivationChunks* room,
                size_t index) const {
    if (!descriptor_->is_rotated)
      return kernels_->quantise_chunks(values, factors, gain, room + index);
    kernels_->quantise_operand(values, factors, gain,
                               reinterpret_cast<ActivationGroup*>(room) + index);
  }

  void multiply(Product&& product, const ActivationChunks* room, size_t index) const {
    if (descriptor_->is_rotated)
      product.x = reinterpret_cast<const ActivationGroup*>(room) + index;
    else
      product.chunks = room + index, product.layer = layer_;
    (kernels_->*descriptor_->multiply)(product);
  }

 private:
  static_assert(sizeof(ActivationGroup) <= sizeof(ActivationChunks));

  const Kernels* kernels_;
  const Layer* layer_;
  const Descriptor* descriptor_;
  int groups_;
};

}  // namespace hm
