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

/* What gather_two() gives: each lane has two neighbouring indexes of `size` bytes, in a word of its
 * own, and gets their entries in a table. */
typedef struct TwoVectors {
    vword of[2];
} TwoVectors;

/* Keeps the compiler from splitting a load into one for each field. */
#define KEEP_WHOLE(x) __asm__("" : "+r"(x))

/* The entries of two lanes. Loads are what bounds a lookup, so each brings several indexes. */
SIMD void four_entries(uint32_t out[2][2], const uint32_t *table, const uint8_t *fields, int size) {
    uint64_t both = 0;
    if (size == 2) __builtin_memcpy(&both, fields, sizeof(both));
    KEEP_WHOLE(both);
    UNROLLED for (int lane = 0; lane < 2; lane++) {
        uint16_t bytes;
        __builtin_memcpy(&bytes, fields + 4 * lane, sizeof(bytes));
        uint32_t pair = size == 2 ? (uint32_t)(both >> 32 * lane) : bytes;
        KEEP_WHOLE(pair);
        out[lane][0] = table[pair & ((1 << 8 * size) - 1)];
        out[lane][1] = table[pair >> 8 * size];
    }
}

typedef uint32_t Quad __attribute__((vector_size(16)));

SIMD void gather_quads(Quad out[2], const uint32_t *table, const uint8_t *fields, int size) {
    uint32_t e[4][2];
    four_entries(e, table, fields, size);
    four_entries(e + 2, table, fields + 8, size);
    UNROLLED for (int i = 0; i < 2; i++) out[i] = (Quad){e[0][i], e[1][i], e[2][i], e[3][i]};
}
