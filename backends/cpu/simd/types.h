/* Vectors of LANES 32-bit lanes. The compiler supplies their arithmetic and bit operations, so an
 * instruction set's header holds only what C cannot say. */
#pragma once

#include "../panel.h"

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));
typedef uint32_t vword __attribute__((vector_size(4 * LANES)));

#define SIMD static ALWAYS_INLINE

#ifdef QN_ROLLED
#define UNROLLED
#elif defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

SIMD int32_t load_four(const int8_t *bytes) {
    int32_t four;
    __builtin_memcpy(&four, bytes, sizeof(four));
    return four;
}
