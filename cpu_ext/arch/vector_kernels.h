// The Kernels of any vector width. Included last in a target stretch.

#include "arch/vector_product.h"
// After it, since it builds on it.
#include "arch/vector_chunks.h"
#include "arch/vector_scales.h"

namespace by_nibble {
constexpr int kLookUpBits = 4;
HM_INLINE Words look_up_low_bits(Words table, Words bytes) {
  return look_up(table, bytes & in_every_byte(15));
}
#include "arch/vector_row_sums.h"
}  // namespace by_nibble

using namespace engine;
#include "engine/arch/vector_bytes.h"
#include "engine/arch/vector_floats.h"

constexpr EngineKernels kEngineKernels{multiply_bytes, multiply_panel, attend};

consteval Kernels vector_kernels(const char* name, Quantise quantise_operand = quantise<>,
                                 decltype(Kernels::least_range) least_range = nullptr) {
  return {.name = name,
          .multiply = multiply,
          .quantise = quantise<>,
          .quantise_operand = quantise_operand,
          .silu = silu,
          .repeat_dots = repeat_dots,
          .multiply_int4 = multiply_int4,
          .multiply_mxfp4 = multiply_mxfp4,
          .multiply_ggml = multiply_superblocks<multiply_open>,
          .quantise_chunks = quantise_chunks,
          .multiply_rows = by_nibble::multiply_rows,
          .add_rows = by_nibble::add_rows,
          .square_scales = square_scales,
          .for_engine = &kEngineKernels,
          .least_range = least_range};
}
