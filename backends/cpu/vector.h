/* What the templates share: the vectors of the instruction set being compiled, and the functions
 * built on them. Lanes never mix here except in sum_of(), so results do not depend on LANES. */
#pragma once

#include <math.h>
#include <string.h>

#include ISA_HEADER
#include "matrix.h"

#define PASTE(a, b) a##_##b
#define WITH_SUFFIX(name, isa) PASTE(name, isa)
#define FOR_ISA(name) WITH_SUFFIX(name, ISA)

typedef float unaligned_vfloat __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

SIMD vfloat load(const void *from) {
    return *(const unaligned_vfloat *)from;
}

SIMD void store(void *to, vfloat x) {
    *(unaligned_vfloat *)to = x;
}

SIMD vfloat splat(float x) {
    return x - (vfloat){0};
}

SIMD vfloat to_float(vint x) {
    return __builtin_convertvector(x, vfloat);
}

SIMD vfloat choose(vint mask, vfloat yes, vfloat no) {
    return (vfloat)((mask & (vint)yes) | (~mask & (vint)no));
}

/* Sums along a row keep sixteen partial sums, element i going to number i % 16. */
enum { SUM_LANES = 16 };

typedef union PartialSums {
    vfloat vectors[SUM_LANES / LANES];
    float lanes[SUM_LANES];
} PartialSums;

SIMD float sum_of(PartialSums s) {
    UNROLLED for (int half = SUM_LANES / 2; half; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) s.lanes[i] += s.lanes[i + half];
    }
    return s.lanes[0];
}

/* The sum of x - center, or of its square. */
SIMD float row_sum(const float *x, int n, float center, bool squared) {
    PartialSums s = {0};
    int i = 0;
    for (; i + SUM_LANES <= n; i += SUM_LANES) {
        UNROLLED for (int v = 0; v < SUM_LANES / LANES; v++) {
            const vfloat d = load(x + i + v * LANES) - center;
            s.vectors[v] = squared ? fused(d, d, s.vectors[v]) : s.vectors[v] + d;
        }
    }
    for (; i < n; i++) {
        const float d = x[i] - center, sum = s.lanes[i % SUM_LANES];
        s.lanes[i % SUM_LANES] = squared ? fmaf(d, d, sum) : sum + d;
    }
    return sum_of(s);
}

/* e^x for x up to 0, within three units in the last place; 0 where that would be nearly subnormal.
 */
SIMD vfloat exp_negative(vfloat x) {
    const vfloat rounded = fused(x, splat(0x1.715476p0f), splat(ROUNDER)), n = rounded - ROUNDER;
    const vfloat r = fused(n, splat(-0x1.7f7d1cp-20f), fused(n, splat(-0x1.62e4p-1f), x));
    vfloat p = splat(1.0f / 720);
    p = fused(p, r, splat(1.0f / 120));
    p = fused(p, r, splat(1.0f / 24));
    p = fused(p, r, splat(1.0f / 6));
    p = fused(p, r, splat(0.5f));
    p = fused(p, r, splat(1));
    p = fused(p, r, splat(1));
    const vfloat power = (vfloat)(((vword)rounded + 127) << 23);
    return (vfloat)((vint)(p * power) & ~(x < -86.0f));
}
