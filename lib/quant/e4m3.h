/* The scales of NVFP4: unsigned E4M3 floats, halved because its codes are doubled. */
#pragma once

#include "base/common.h"
#include "base/half.h"

enum { E4M3_HIGHEST = 0x7e, E4M3_BIAS = (127 - 8) << 23 };

#define E4M3_LEAST 0x1p-10f
#define E4M3_MOST 224.0f

/* For 0 to 0x7f, which ascend. */
static inline float e4m3_scale(uint32_t stored) {
    return stored < 8 ? (float)stored * E4M3_LEAST : f32_from_bits((stored << 20) + E4M3_BIAS);
}

/* For a scale that is not negative. */
static inline int e4m3_nearest(float scale) {
    if (scale < 8 * E4M3_LEAST) return (int)(scale / E4M3_LEAST + 0.5f);
    return (int)((f32_bits(MIN(scale, E4M3_MOST)) - E4M3_BIAS + (1 << 19)) >> 20);
}
