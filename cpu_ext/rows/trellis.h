// The encoder of the trellis code, which formats/trellis.py describes.
#pragma once

#include <cstdint>

namespace hm {

// Gives each kChunk of `values` a word for each of `planes` in turn, and subtracts its levels.
// `levels` is [plane][16] and `words` [plane][chunk]. A miss m costs m² + caution[plane] m⁴.
void search_trellis(float* values, int64_t chunks, int planes, const float* levels,
                    const float* caution, uint64_t* words);

}  // namespace hm
