/* The rotation of a cache's heads. It spreads a few large dimensions over all of them, so that they
 * do not set a scale that is too coarse for the rest. Saved slots hold rotated heads, so it must
 * not change. */
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"

/* The size of the blocks that a head is rotated in, or 0. A key's are the largest power of two that
 * divides its padded size; values gain nothing from more than a span, and a latent is rotated as a
 * value. */
static inline int rotation_size(TypeId type, int head_size, bool is_key) {
    if (!cache_types[type].rotated) return 0;
    const int padded = ROUND_UP(head_size, SPAN);
    return is_key ? padded & -padded : SPAN;
}

/* The orthonormal Walsh-Hadamard transform of each block of n values. It is its own inverse. */
static inline void hadamard(float *x, int n, int block) {
    const float scale = 1 / sqrtf((float)block);
    float before[MAX_HEAD_SIZE];
    for (float *out = x; out < x + n; out += block) {
        for (int size = 1; size < block; size *= 2) {
            memcpy(before, out, block * sizeof(float));
            for (int i = 0; i < block / 2; i++) out[i] = before[2 * i] + before[2 * i + 1];
            for (int i = 0; i < block / 2; i++)
                out[block / 2 + i] = before[2 * i] - before[2 * i + 1];
        }
        for (int i = 0; i < block; i++) out[i] *= scale;
    }
}
