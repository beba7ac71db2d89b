/* AVX-512 with VNNI, whose dot product takes unsigned weights and signed inputs. */
#pragma once

#include <immintrin.h>

#define LANES 16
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
