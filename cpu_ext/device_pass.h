// What the Triton kernels do on a GPU, for the CPU in the role of the device.
#pragma once

#include <algorithm>
#include <vector>

#include "expert_pass.h"

namespace hm {

class DevicePass {
 public:
  DevicePass(const Kernels& kernels, const PassShape& shape)
      : kernels_(kernels),
        shape_(shape),
        pass_(kernels, team_, shape, unread_progress_),
        input_(shape.groups) {}

  bool run(const Layer& layer, const Round& round, int tokens) {
    return pass_.run(layer, round, tokens);
  }

  int64_t take_unread_bytes() { return pass_.take_unread_bytes(); }

  // The base gate/up of the kFinish pairs.
  void write_partials(const Layer& layer, const Round& round, int tokens) {
    const LayerView view(kernels_, layer, shape_.groups);
    if (view.is_by_neuron()) return pass_.rows().write_partials(layer, round, tokens);
    for (size_t token = 0; token < size_t(tokens); ++token) {
      for (int g = 0; g < shape_.groups; ++g)
        view.quantise(round.x + (token * shape_.groups + g) * kGroup,
                      layer.input_scale + g * kGroup, 1.f, input_.data(), g);
      for (size_t pair = token * shape_.top_k; pair < (token + 1) * shape_.top_k; ++pair) {
        if (view.possible(round.work[pair]) != Work::kFinish) continue;
        for (int block = 0; block < round.blocks[pair]; ++block)
          multiply_block(view, round.experts[pair], block,
                         round.partial + (pair * shape_.max_blocks + block) * 2 * kGroup);
      }
    }
  }

 private:
  void multiply_block(const LayerView& view, int expert, int block, float* out) const {
    const int32_t zero = 0;
    std::fill_n(out, 2 * kGroup, 0.f);
    for (int tile = 0; tile < view.gate_up_row_tiles(); ++tile) {
      const Tiles rows = view.tiles(expert, block, kGateUp, Work::kBase, tile * shape_.groups);
      view.multiply(
          {rows, shape_.groups, true, 1, nullptr, &zero, out + tile * kTileRows, &zero, rows},
          input_.data(), 0);
    }
  }

  const Kernels& kernels_;
  const PassShape shape_;
  Team team_{1};
  std::atomic<uint32_t> unread_progress_{0};
  ExpertPass pass_;
  std::vector<ActivationChunks> input_;
};

}  // namespace hm
