/* Vectors of floats as wide as the instruction set being compiled for. Every operation gives the
 * same bits in a lane on every CPU, NaNs and signed zeros included. */
#pragma once

#include <string.h>

#include "base/common.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

#ifdef QN_FOR_AVX2
enum { LANES = 8 };
#define FOR_THIS_ISA(name) name##_avx2
#define X86(operation) _mm256_##operation##_ps
#else
enum { LANES = 4 };
#define FOR_THIS_ISA(name) name##_base
#define X86(operation) _mm_##operation##_ps
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

static ALWAYS_INLINE Floats splat(float value) {
    return value - (Floats){0};
}

static ALWAYS_INLINE Floats choose(Mask mask, Floats yes, Floats no) {
    return (Floats)((mask & (Mask)yes) | (~mask & (Mask)no));
}

/* Each gives `b` on a tie or a NaN. */
#ifdef __SSE2__
#define lesser(a, b) ((Floats)X86(min)(a, b))
#define greater(a, b) ((Floats)X86(max)(a, b))
#else
static ALWAYS_INLINE Floats lesser(Floats a, Floats b) {
    return choose(a < b, a, b);
}

static ALWAYS_INLINE Floats greater(Floats a, Floats b) {
    return choose(a > b, a, b);
}
#endif

/* For magnitudes under 2^22. Floats next to this constant are whole numbers. */
static ALWAYS_INLINE Floats nearest(Floats x) {
    return (x + 0x1.8p23f) - 0x1.8p23f;
}

/* Zero where x is too small to divide by. */
static ALWAYS_INLINE Floats inverse(Floats x) {
    const Mask usable = greater(x, -x) > 0x1p-60f;
    return choose(usable, 1 / choose(usable, x, splat(1)), splat(0));
}

static ALWAYS_INLINE float greatest_lane(Floats x) {
    float greatest = x[0];
    for (int l = 1; l < LANES; l++) greatest = MAX(greatest, x[l]);
    return greatest;
}

/* Four columns of a matrix that has a row for each lane. */
static ALWAYS_INLINE void load_columns(Floats *columns, const float *rows, int stride) {
    for (int i = 0; i < 4; i++) {
        Floats column;
        for (int l = 0; l < LANES; l++) column[l] = rows[l * stride + i];
        columns[i] = column;
    }
}
