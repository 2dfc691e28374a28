// The encoder of the trellis code, which formats/trellis.py describes.
#pragma once

#include <cstdint>

namespace hm {

// Gives each kChunk of `values` a word for each plane from `first` to `end`, and subtracts its
// levels. `words` is [plane][chunk].
void search_trellis(float* values, int64_t chunks, int first, int end, uint64_t* words);

}  // namespace hm
