/* AVX-512 with VNNI, whose dot product takes unsigned weights and signed inputs. */
#pragma once

#include <immintrin.h>

#define LANES 16
#define PERMUTED_ENTRIES 1024 /* beyond this, loads take fewer instructions */
#include "types.h"

enum { PANEL_VECTORS = 2, WIDE_OFFSET = 128, QUERY_TILE = 8, QUERY_ACCUMULATORS = 16 };

SIMD vfloat fused(vfloat a, vfloat b, vfloat c) {
    return _mm512_fmadd_ps(a, b, c);
}

SIMD vfloat maximum(vfloat a, vfloat b) {
    return _mm512_max_ps(a, b);
}

SIMD vfloat load_f16(const void *halves) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(halves));
}

SIMD void store_f16(uint16_t *halves, vfloat x) {
    _mm256_storeu_si256((void *)halves, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

SIMD vint load_i8(const void *bytes) {
    return (vint)_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes));
}

SIMD vword load_u16(const void *halves) {
    return (vword)_mm512_cvtepu16_epi32(_mm256_loadu_si256(halves));
}

SIMD vword look_up(const int8_t table[16], vword indexes) {
    const __m512i all = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (vword)_mm512_shuffle_epi8(all, (__m512i)indexes);
}

SIMD vword look_up_low(const int8_t table[16], vword indexes) {
    return look_up(table, indexes);
}

/* Looks up both 16-bit halves of each lane. A permutation reaches 64 entries, and each further bit
 * of an index chooses between two results. */
SIMD vword look_up_halves(const uint16_t *table, int size, vword indexes) {
    const __m512i *parts = (const __m512i *)table, all = (__m512i)indexes;
    __m512i found[PERMUTED_ENTRIES / 64];
    UNROLLED for (int i = 0; i < size / 64; i++) {
        found[i] = _mm512_permutex2var_epi16(parts[2 * i], all, parts[2 * i + 1]);
    }
    UNROLLED for (int level = 0; level < 4; level++) {
        const __mmask32 upper = _mm512_test_epi16_mask(all, _mm512_set1_epi32(0x00400040 << level));
        UNROLLED for (int i = 0; i < size / 128 >> level; i++) {
            found[i] = _mm512_mask_blend_epi16(upper, found[2 * i], found[2 * i + 1]);
        }
    }
    return (vword)found[0];
}

SIMD vword join_quads(Quad a, Quad b, Quad c, Quad d) {
    return __builtin_shufflevector(__builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7),
                                   __builtin_shufflevector(c, d, 0, 1, 2, 3, 4, 5, 6, 7), 0, 1, 2,
                                   3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
}

SIMD TwoVectors gather_two(const uint32_t *table, const uint8_t *fields, int size) {
    Quad q[4][2];
    UNROLLED for (int i = 0; i < 4; i++) gather_quads(q[i], table, fields + 16 * i, size);
    return (TwoVectors){{join_quads(q[0][0], q[1][0], q[2][0], q[3][0]),
                         join_quads(q[0][1], q[1][1], q[2][1], q[3][1])}};
}

SIMD vword add_signed(int offset, vword magnitudes, vword signs, int bit) {
    const __m512i center = _mm512_set1_epi32(offset * 0x01010101);
    const __mmask64 negative =
        _mm512_test_epi8_mask((__m512i)signs, _mm512_set1_epi32((int)(0x01010101u << bit)));
    /* No byte carries into the next. */
    const __m512i above = (__m512i)((vword)center + magnitudes);
    return (vword)_mm512_mask_sub_epi8(above, negative, center, (__m512i)magnitudes);
}

SIMD int32_t dot_start(int low_pairs, int high_pairs) {
    return low_pairs + high_pairs;
}

SIMD int dot_steps(Reach reach) {
    (void)reach;
    return 8;
}

SIMD vint dot_add(Reach reach, vint sum, vword codes, const int8_t *inputs, int step) {
    (void)reach;
    const __m512i x = _mm512_set1_epi32(load_four(inputs + 4 * step));
    return (vint)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, x);
}

SIMD vint dot_finish(Reach reach, vint sum) {
    (void)reach;
    return sum;
}

SIMD vword pair_up(vword first, vword second) {
    return (first & 0xffff) | second << 16;
}

SIMD vint pair_add(vint sum, vword pairs, const int16_t inputs[2]) {
    const __m512i x = _mm512_set1_epi32(load_four((const int8_t *)inputs));
    return (vint)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)pairs, x);
}
