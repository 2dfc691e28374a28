// All that sets one weight format apart from another. Only rows/ also looks at a Format's kind.
#pragma once

#include "kernels.h"

namespace hm {

// Of one tile of the base or the residual, by that plane's bits.
using TileSizes = std::array<ptrdiff_t, 5>;

constexpr TileSizes tile_sizes(auto bytes) { return {0, bytes(1), bytes(2), bytes(3), bytes(4)}; }

struct Descriptor {
  TileSizes plane_bytes = tile_sizes(tile_bytes);
  bool has_scales_plane = true;
  // Its activations are then ActivationGroups, and otherwise ActivationChunks.
  bool is_rotated = false;
  // Null for a format with a row for each neuron, of which nothing above counts.
  Multiply Kernels::*multiply = nullptr;
  // As Work::kFinish needs.
  bool reads_residual_alone = true;
  // The down projection's residual plane is the whole precise matrix, and no addition to the base.
  bool has_own_precise_down = false;

  constexpr ptrdiff_t scale_bytes(const Format& format) const {
    return has_scales_plane ? format.scale_bytes() : 0;
  }
};

// In the order of FormatKind.
inline constexpr std::array kDescriptors{
    Descriptor{.is_rotated = true, .multiply = &Kernels::multiply},
    Descriptor{.multiply = &Kernels::multiply_int4},
    // What MXFP4's last bit adds depends on the other three.
    Descriptor{.multiply = &Kernels::multiply_mxfp4, .reads_residual_alone = false},
    Descriptor{.plane_bytes = tile_sizes([](int bits) {
                 return kTileRows * kGroup / kSuperblock * superblock_bytes(bits);
               }),
               .has_scales_plane = false,
               .multiply = &Kernels::multiply_ggml,
               .has_own_precise_down = true},
    Descriptor{},
    Descriptor{},
    Descriptor{},
    Descriptor{},
};

constexpr const Descriptor& descriptor_of(const Format& format) {
  return kDescriptors.at(size_t(format.kind));
}

}  // namespace hm
