// For plain loops that the compiler turns into vectors: a copy for each width, picked at load time.
#pragma once

#include <cstddef>

// Clang gives such a function no plain symbol for other files to call.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define HM_CLONED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define HM_CLONED
#endif
#define HM_INLINE inline __attribute__((always_inline))
