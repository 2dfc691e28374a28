// SIMDe in place of the compiler's intrinsics, with the operations that Debian's lacks.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/shuffle.h>

template <class From, class To, class Source>
auto convert_lanes(Source source) {
  typedef From Narrow __attribute__((vector_size(16 * sizeof(From))));
  typedef To Wide __attribute__((vector_size(64)));
  return __builtin_convertvector(Narrow(source), Wide);
}

#define _mm512_maskz_cvtepu8_epi32(all, source) convert_lanes<uint8_t, int32_t>(source)
#define _mm512_maskz_cvtepu16_epi32(all, source) convert_lanes<uint16_t, int32_t>(source)
#define _mm512_maskz_cvtph_ps(all, source) convert_lanes<_Float16, float>(source)
