// The Kernels of any vector width. Included last in a target stretch.

#include "arch/vector_product.h"
// Each of these builds on those before.
#include "arch/vector_chunks.h"
//
#include "arch/vector_rows.h"
//
#include "arch/vector_row_sums.h"

using namespace engine;
#include "engine/arch/vector_bytes.h"
#include "engine/arch/vector_floats.h"

constexpr EngineKernels kEngineKernels{multiply_bytes, multiply_panel, attend};

consteval Kernels vector_kernels(const char* name, Quantise quantise_operand = quantise<>) {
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
          .multiply_rows = multiply_rows,
          .add_rows = add_rows,
          .for_engine = &kEngineKernels};
}
