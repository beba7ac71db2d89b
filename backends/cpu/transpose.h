/* Turns a tile of keys into the tile of values that has the same numbers; kernels.h has both
 * layouts. It only moves bits, so slots that hold nothing yet do no harm. */
#pragma once

#include <string.h>

#include "kernels.h"

enum { LINE = 16 }; /* bytes that every instruction set can shuffle freely */

typedef uint8_t Bytes __attribute__((vector_size(LINE)));
typedef uint16_t Halves __attribute__((vector_size(LINE)));
typedef uint32_t Words __attribute__((vector_size(LINE)));

/* Takes items of `size` bytes from a and b by turns: their first halves, and then their second. */
static ALWAYS_INLINE void zip(Bytes out[2], Bytes a, Bytes b, int size) {
    if (size == 4) {
        out[0] = (Bytes)__builtin_shufflevector((Words)a, (Words)b, 0, 4, 1, 5);
        out[1] = (Bytes)__builtin_shufflevector((Words)a, (Words)b, 2, 6, 3, 7);
    } else if (size == 2) {
        out[0] = (Bytes)__builtin_shufflevector((Halves)a, (Halves)b, 0, 8, 1, 9, 2, 10, 3, 11);
        out[1] = (Bytes)__builtin_shufflevector((Halves)a, (Halves)b, 4, 12, 5, 13, 6, 14, 7, 15);
    } else {
        out[0] =
            __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        out[1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30,
                                         15, 31);
    }
}

/* Each round moves one bit of a row's number into the column's. */
static ALWAYS_INLINE void transpose_lines(Bytes *lines, int size) {
    const int n = LINE / size;
    UNROLLED for (int round = 0; round < __builtin_ctz(n); round++) {
        Bytes zipped[LINE];
        UNROLLED for (int i = 0; i < n / 2; i++)
            zip(zipped + 2 * i, lines[i], lines[n / 2 + i], size);
        UNROLLED for (int i = 0; i < n; i++) lines[i] = zipped[i];
    }
}

static ALWAYS_INLINE void transpose_tile(uint8_t *restrict out, const uint8_t *restrict in,
                                         int size) {
    const int n = LINE / size;
    for (int row = 0; row < SPAN; row += n) {
#pragma GCC unroll 1
        for (int col = 0; col < PAGE; col += n) {
            Bytes lines[LINE];
            UNROLLED for (int i = 0; i < n; i++)
                memcpy(&lines[i], in + ((row + i) * PAGE + col) * size, LINE);
            transpose_lines(lines, size);
            UNROLLED for (int i = 0; i < n; i++)
                memcpy(out + ((col + i) * SPAN + row) * size, &lines[i], LINE);
        }
    }
}

/* A value's bytes pair the nibbles of a key's words 0 and 2, and then of 1 and 3. */
static inline void transpose_nibbles(uint8_t *restrict out, const uint8_t *restrict in) {
    for (int first = 0; first < PAGE; first += 4) {
        Bytes words[4], lines[4];
        UNROLLED for (int w = 0; w < 4; w++) memcpy(&words[w], in + (w * PAGE + first) * 4, LINE);
        UNROLLED for (int w = 0; w < 2; w++) {
            lines[2 * w] = (words[w] & 15) | words[w + 2] << 4;
            lines[2 * w + 1] = words[w] >> 4 | (words[w + 2] & 0xf0);
        }
        transpose_lines(lines, 4);
        memcpy(out + first * LINE, lines, sizeof(lines));
    }
}

static inline void keys_to_values(uint8_t *out, const uint8_t *keys, TypeId type) {
    if (type == TYPE_F32) transpose_tile(out, keys, 4);
    if (type == TYPE_F16) transpose_tile(out, keys, 2);
    if (type == TYPE_Q8_0) transpose_tile(out, keys, 1);
    if (type == TYPE_Q4_0) transpose_nibbles(out, keys);
    if (cache_types[type].scaled)
        memcpy(out + tile_scales_at(type), keys + tile_scales_at(type), PAGE * sizeof(uint16_t));
}
