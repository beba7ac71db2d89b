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

/* Packs two 16-bit codes for each lane, as pair_add() takes them. */
SIMD vword pair_up(vword first, vword second) {
    return (first & 0xffff) | second << 16;
}

/* Sums wrap, as those of a lane that nobody reads may need to. */
SIMD vint pair_add(vint sum, vword pairs, const int16_t inputs[2]) {
    const uint32_t first = (int16_t)pairs[0] * inputs[0];
    const uint32_t second = (int16_t)(pairs[0] >> 16) * inputs[1];
    return (vint)((vword)sum + first + second);
}
