/* The AVX-512 intrinsics that the kernels use, in plain C, so that their tiles, panels and offsets
 * are checked on machines without the instructions. Each follows Intel's description of it. */
#pragma once

#include <math.h>

#include "base/half.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef struct {
    uint16_t word[16];
} __m256i;
typedef struct {
    int8_t byte[16];
} __m128i;

typedef uint32_t __mmask32;
typedef uint64_t __mmask64;

enum { _MM_FROUND_TO_NEAREST_INT = 0 };

#define EMULATED static __attribute__((noinline, unused))

#define FOR_LANES(type, value)                                                                     \
    type result;                                                                                   \
    for (int i = 0; i < 16; i++) result[i] = (value);                                              \
    return result

EMULATED __m128i _mm_loadu_si128(const void *from) {
    return *(const __m128i *)from;
}

EMULATED __m256i _mm256_loadu_si256(const void *from) {
    __m256i x;
    memcpy(&x, from, sizeof(x));
    return x;
}

EMULATED void _mm256_storeu_si256(void *to, __m256i x) {
    memcpy(to, &x, sizeof(x));
}

EMULATED __m512i _mm512_set1_epi32(int32_t x) {
    FOR_LANES(__m512i, x);
}

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    FOR_LANES(__m512, fmaf(a[i], b[i], c[i]));
}

EMULATED __m512 _mm512_max_ps(__m512 a, __m512 b) {
    FOR_LANES(__m512, a[i] > b[i] ? a[i] : b[i]);
}

EMULATED __m512 _mm512_cvtph_ps(__m256i x) {
    FOR_LANES(__m512, f16_to_f32(x.word[i]));
}

EMULATED __m256i _mm512_cvtps_ph(__m512 x, int rounding) {
    __m256i result;
    (void)rounding;
    for (int i = 0; i < 16; i++) result.word[i] = f32_to_f16(x[i]);
    return result;
}

EMULATED __m512i _mm512_cvtepi8_epi32(__m128i x) {
    FOR_LANES(__m512i, (int32_t)x.byte[i]);
}

EMULATED __m512i _mm512_cvtepu16_epi32(__m256i x) {
    FOR_LANES(__m512i, x.word[i]);
}

EMULATED __m512i _mm512_broadcast_i32x4(__m128i x) {
    int32_t words[4];
    memcpy(words, &x, sizeof(words));
    FOR_LANES(__m512i, words[i % 4]);
}

EMULATED __m512i _mm512_shuffle_epi8(__m512i table, __m512i indexes) {
    __m512i result;
    for (int i = 0; i < 64; i++) {
        const uint8_t index = ((uint8_t *)&indexes)[i];
        ((uint8_t *)&result)[i] = index & 0x80 ? 0 : ((uint8_t *)&table)[i / 16 * 16 + index % 16];
    }
    return result;
}

typedef uint16_t EmulatedHalves __attribute__((vector_size(64)));
typedef uint8_t EmulatedBytes __attribute__((vector_size(64)));

EMULATED __m512i _mm512_permutex2var_epi16(__m512i low, __m512i indexes, __m512i high) {
    EmulatedHalves result = (EmulatedHalves)indexes;
    for (int i = 0; i < 32; i++)
        result[i] = ((EmulatedHalves)(result[i] & 32 ? high : low))[result[i] % 32];
    return (__m512i)result;
}

EMULATED __mmask32 _mm512_test_epi16_mask(__m512i a, __m512i b) {
    __mmask32 mask = 0;
    for (int i = 0; i < 32; i++) mask |= (__mmask32)(((EmulatedHalves)(a & b))[i] != 0) << i;
    return mask;
}

EMULATED __m512i _mm512_mask_blend_epi16(__mmask32 mask, __m512i clear, __m512i set) {
    EmulatedHalves result;
    for (int i = 0; i < 32; i++) result[i] = ((EmulatedHalves)(mask >> i & 1 ? set : clear))[i];
    return (__m512i)result;
}

EMULATED __mmask64 _mm512_test_epi8_mask(__m512i a, __m512i b) {
    __mmask64 mask = 0;
    for (int i = 0; i < 64; i++) mask |= (__mmask64)(((EmulatedBytes)(a & b))[i] != 0) << i;
    return mask;
}

EMULATED __m512i _mm512_mask_sub_epi8(__m512i others, __mmask64 mask, __m512i a, __m512i b) {
    EmulatedBytes result = (EmulatedBytes)others;
    for (int i = 0; i < 64; i++)
        if (mask >> i & 1) result[i] = ((EmulatedBytes)a)[i] - ((EmulatedBytes)b)[i];
    return (__m512i)result;
}

EMULATED __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
    for (int i = 0; i < 64; i++) sum[i / 4] += ((uint8_t *)&a)[i] * ((int8_t *)&b)[i];
    return sum;
}

EMULATED __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
    int16_t x[32], y[32];
    memcpy(x, &a, sizeof(x));
    memcpy(y, &b, sizeof(y));
    for (int i = 0; i < 32; i++) sum[i / 2] = (int32_t)((uint32_t)sum[i / 2] + x[i] * y[i]);
    return sum;
}

typedef EmulatedHalves __m512bh;

static inline float flushed(float x) {
    return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x;
}

/* The upper half of a pair goes first, and subnormals count as zero, coming in and going out. */
EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
    for (int i = 31; i >= 0; i--) {
        const float x = flushed(bf16_to_f32(a[i])), y = flushed(bf16_to_f32(b[i]));
        sum[i / 2] = flushed(fmaf(x, y, flushed(sum[i / 2])));
    }
    return sum;
}
// NOLINTEND(bugprone-reserved-identifier)
