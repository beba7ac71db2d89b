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

/* The same, but for the sign of a zero, which depends on the CPU. */
#ifdef QN_FOR_AVX2
#define nearest_quickly(x)                                                                         \
    ((Floats)_mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC))
#else
#define nearest_quickly nearest
#endif

/* Zero where x is too small to divide by. */
static ALWAYS_INLINE Floats inverse(Floats x) {
    const Mask usable = greater(x, -x) > 0x1p-60f;
    return choose(usable, 1 / choose(usable, x, splat(1)), splat(0));
}

static ALWAYS_INLINE Floats magnitude(Floats x) {
    return (Floats)((Mask)x & INT32_MAX);
}

static ALWAYS_INLINE Floats clamp(Floats x, Floats least, Floats most) {
    return lesser(greater(x, least), most);
}

/* In every lane. */
static ALWAYS_INLINE Floats least_lane(Floats x) {
#pragma GCC unroll 3
    for (int apart = LANES / 2; apart; apart /= 2) {
        Floats other;
        for (int l = 0; l < LANES; l++) other[l] = x[l ^ apart];
        x = lesser(x, other);
    }
    return x;
}

/* Costs, which must not be negative, with the numbers from `first` up in their lowest bits. The
 * least of them then tells which it was. */
enum { TAG_BITS = 31 };
static ALWAYS_INLINE Floats tagged(Floats costs, int first) {
    Mask numbers;
    for (int l = 0; l < LANES; l++) numbers[l] = l;
    return (Floats)(((Mask)costs & ~TAG_BITS) | (numbers + first));
}

static ALWAYS_INLINE int least_tag(Floats costs) {
    return ((Mask)least_lane(costs))[0] & TAG_BITS;
}

static ALWAYS_INLINE float greatest_lane(Floats x) {
    return -least_lane(-x)[0];
}

static ALWAYS_INLINE Floats widen_bytes(const int8_t *bytes) {
#ifdef QN_FOR_AVX2
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)bytes)));
#else
    return (Floats){bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

static ALWAYS_INLINE Floats load_floats(const float *from) {
    Floats x;
    memcpy(&x, from, sizeof(x));
    return x;
}

static ALWAYS_INLINE void store_floats(float *to, Floats x) {
    memcpy(to, &x, sizeof(x));
}

/* The n columns of a matrix that has a row for each lane; n is a multiple of four. */
static ALWAYS_INLINE void load_columns(Floats *columns, const float *rows, int n) {
#ifdef QN_FOR_AVX2
    for (int i = 0; i < n; i += 4) {
        __m256 r[4];
        for (int l = 0; l < 4; l++)
            r[l] = _mm256_loadu2_m128(rows + (l + 4) * n + i, rows + l * n + i);
        const __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
        const __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
        columns[i] = _mm256_shuffle_ps(a, b, 0x44);
        columns[i + 1] = _mm256_shuffle_ps(a, b, 0xee);
        columns[i + 2] = _mm256_shuffle_ps(c, d, 0x44);
        columns[i + 3] = _mm256_shuffle_ps(c, d, 0xee);
    }
#else
    for (int i = 0; i < n; i++)
        columns[i] = (Floats){rows[i], rows[n + i], rows[2 * n + i], rows[3 * n + i]};
#endif
}
