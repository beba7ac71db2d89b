/* AVX2 with FMA and F16C. It has no byte dot product, only one that sums pairs into 16 bits, so
 * sums stay in 16 bits for as long as their Reach allows. They may wrap on the way: what counts is
 * that the result fits once dot_start() has cancelled the offset. */
#pragma once

#include <immintrin.h>

#define LANES 8
#define PERMUTED_ENTRIES 0
#include "types.h"

enum { PANEL_VECTORS = 2, WIDE_OFFSET = 0, QUERY_TILE = 6, QUERY_ACCUMULATORS = 12 };

SIMD vfloat fused(vfloat a, vfloat b, vfloat c) {
    return _mm256_fmadd_ps(a, b, c);
}

SIMD vfloat maximum(vfloat a, vfloat b) {
    return _mm256_max_ps(a, b);
}

SIMD vfloat load_f16(const void *halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128(halves));
}

SIMD void store_f16(uint16_t *halves, vfloat x) {
    _mm_storeu_si128((void *)halves, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

SIMD vint load_i8(const void *bytes) {
    return (vint)_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes));
}

SIMD vword load_u16(const void *halves) {
    return (vword)_mm256_cvtepu16_epi32(_mm_loadu_si128(halves));
}

SIMD vword look_up(const int8_t table[16], vword indexes) {
    const __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (vword)_mm256_shuffle_epi8(both, (__m256i)indexes);
}

/* By the low half of each byte, whose top bit must be clear. */
SIMD vword look_up_low(const int8_t table[16], vword indexes) {
    return look_up(table, indexes);
}

SIMD void insert_quads(__m128i out[2], const uint32_t *table, const uint8_t *fields, int size) {
    uint32_t e[2][2];
    four_entries(e, table, fields, size);
    UNROLLED for (int i = 0; i < 2; i++) {
        out[i] = _mm_insert_epi32(_mm_cvtsi32_si128((int)e[0][i]), (int)e[1][i], 1);
        /* Left alone, the compiler builds two pairs and joins them, which takes a shuffle more. */
        __asm__("" : "+x"(out[i]));
    }
    four_entries(e, table, fields + 8, size);
    UNROLLED for (int i = 0; i < 2; i++) {
        out[i] = _mm_insert_epi32(_mm_insert_epi32(out[i], (int)e[0][i], 2), (int)e[1][i], 3);
    }
}

/* The gather instruction is slower than this on AMD, and on Intel with the fix for Downfall. */
SIMD TwoVectors gather_two(const uint32_t *table, const uint8_t *fields, int size) {
    __m128i low[2], high[2];
    insert_quads(low, table, fields, size);
    insert_quads(high, table, fields + 16, size);
    return (TwoVectors){
        {(vword)_mm256_set_m128i(high[0], low[0]), (vword)_mm256_set_m128i(high[1], low[1])}};
}

/* offset + magnitude in each byte, or offset - magnitude where `signs` has this bit set. */
SIMD vword add_signed(int offset, vword magnitudes, vword signs, int bit) {
    /* The low ones keep a byte from being zero, which would clear its magnitude. */
    const vword nibble = (bit < 4 ? signs << 4 : signs) | 0x01010101;
    const __m256i codes = _mm256_sign_epi8((__m256i)magnitudes, (__m256i)(nibble << (3 - bit % 4)));
    return (vword)_mm256_add_epi8(codes, _mm256_set1_epi8((char)offset));
}

SIMD int32_t dot_start(int low_pairs, int high_pairs) {
    return (int32_t)((uint16_t)low_pairs | (uint32_t)high_pairs << 16);
}

SIMD int dot_steps(Reach reach) {
    return reach == MEDIUM ? 4 : 8;
}

SIMD vint widen_pairs(__m256i pairs) {
    return (vint)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

SIMD vint dot_add(Reach reach, vint sum, vword codes, const int8_t *inputs, int step) {
    const __m256i w = (__m256i)codes, x = _mm256_set1_epi32(load_four(inputs + 4 * step));
    if (reach == WIDE) /* moving the weight's sign to the input keeps a pair from saturating */
        sum += widen_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)));
    else if (reach == PAIRED)
        sum += widen_pairs(_mm256_maddubs_epi16(w, x));
    else
        sum = (vint)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16(w, x));
    /* Left alone, the compiler reorders the additions and runs out of registers. */
    __asm__("" : "+x"(sum));
    return sum;
}

SIMD vint dot_finish(Reach reach, vint sum) {
    return reach >= PAIRED ? sum : widen_pairs((__m256i)sum);
}

SIMD vword pair_up(vword first, vword second) {
    return (first & 0xffff) | second << 16;
}

SIMD vint pair_add(vint sum, vword pairs, const int16_t inputs[2]) {
    const __m256i x = _mm256_set1_epi32(load_four((const int8_t *)inputs));
    sum = (vint)((vword)sum + (vword)_mm256_madd_epi16((__m256i)pairs, x));
    __asm__("" : "+x"(sum)); /* as in dot_add() */
    return sum;
}
