/* One lane: the arithmetic that the vector paths must equal. Its products are in reference.c. */
#pragma once

#include <math.h>

#include "base/half.h"

#define LANES 1
#include "types.h"

enum { QUERY_TILE = 2, QUERY_ACCUMULATORS = 8 };

SIMD vfloat fused(vfloat a, vfloat b, vfloat c) {
    return (vfloat){fmaf(a[0], b[0], c[0])};
}

SIMD vfloat maximum(vfloat a, vfloat b) {
    return a[0] > b[0] ? a : b;
}

SIMD vfloat load_f16(const void *halves) {
    uint16_t half;
    memcpy(&half, halves, sizeof(half));
    return (vfloat){f16_to_f32(half)};
}

SIMD void store_f16(uint16_t *halves, vfloat x) {
    *halves = f32_to_f16(x[0]);
}

SIMD vint load_i8(const void *bytes) {
    return (vint){*(const int8_t *)bytes};
}

SIMD int32_t dot_start(int low_pairs, int high_pairs) {
    return low_pairs + high_pairs;
}

SIMD vint dot_add(Reach reach, vint sum, vword codes, const int8_t *inputs, int step) {
    (void)reach;
    for (int i = 0; i < 4; i++) sum += (int8_t)(codes[0] >> 8 * i) * inputs[4 * step + i];
    return sum;
}

SIMD vint dot_finish(Reach reach, vint sum) {
    (void)reach;
    return sum;
}
