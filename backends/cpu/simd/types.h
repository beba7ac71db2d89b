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

typedef struct TwoEntries {
    uint32_t first, second;
} TwoEntries;

/* Loads are what bounds a lookup, so one brings both indexes. */
SIMD TwoEntries two_entries(const uint32_t *table, const uint8_t *fields, int size, int lane) {
    uint16_t bytes;
    uint32_t halves;
    __builtin_memcpy(&bytes, fields + 4 * lane, sizeof(bytes));
    if (size == 2) __builtin_memcpy(&halves, fields + 4 * lane, sizeof(halves));
    uint32_t both = size == 1 ? bytes : halves;
    __asm__("" : "+r"(both)); /* or the compiler splits the load again */
    return (TwoEntries){table[both & ((1 << 8 * size) - 1)], table[both >> 8 * size]};
}

typedef uint32_t Quad __attribute__((vector_size(16)));

SIMD void gather_quads(Quad out[2], const uint32_t *table, const uint8_t *fields, int size) {
    TwoEntries e[4];
    UNROLLED for (int lane = 0; lane < 4; lane++) e[lane] = two_entries(table, fields, size, lane);
    out[0] = (Quad){e[0].first, e[1].first, e[2].first, e[3].first};
    out[1] = (Quad){e[0].second, e[1].second, e[2].second, e[3].second};
}
