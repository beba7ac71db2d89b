/* Vectors of 16-bit integers, two in each lane of lanes.h. All of this is exact. */
#pragma once

#include "quant/lanes.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#ifdef QN_FOR_AVX2
#define X86_WHOLE(operation, a, b) _mm256_##operation((__m256i)(a), (__m256i)(b))
#else
#define X86_WHOLE(operation, a, b) _mm_##operation((__m128i)(a), (__m128i)(b))
#endif

typedef int16_t Pairs __attribute__((vector_size(4 * LANES)));

/* The nearest whole numbers, which must fit. They are the low bits of these sums. */
static ALWAYS_INLINE Pairs pair_up(Floats first, Floats second) {
    return (Pairs)(((Bits)(first + 0x1.8p23f) & 0xffff) | (Bits)(second + 0x1.8p23f) << 16);
}

static ALWAYS_INLINE Pairs twice(Floats x) {
    return pair_up(x, x);
}

/* a * b >> 16 */
static ALWAYS_INLINE Pairs high_product(Pairs a, Pairs b) {
#ifdef __SSE2__
    return (Pairs)X86_WHOLE(mulhi_epi16, a, b);
#elif defined(__aarch64__)
    return vuzp2q_s16((Pairs)vmull_s16(vget_low_s16(a), vget_low_s16(b)),
                      (Pairs)vmull_high_s16(a, b));
#else
    for (int i = 0; i < 2 * LANES; i++) a[i] = (int16_t)(a[i] * b[i] >> 16);
    return a;
#endif
}

/* The sum of each lane's two products. */
static ALWAYS_INLINE Mask dot_pairs(Pairs a, Pairs b) {
#ifdef __SSE2__
    return (Mask)X86_WHOLE(madd_epi16, a, b);
#elif defined(__aarch64__)
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
    Mask sums;
    for (int l = 0; l < LANES; l++) sums[l] = a[2 * l] * b[2 * l] + a[2 * l + 1] * b[2 * l + 1];
    return sums;
#endif
}

static ALWAYS_INLINE Pairs clamp_pairs(Pairs x, Pairs least, Pairs most) {
#ifdef __SSE2__
    return (Pairs)X86_WHOLE(min_epi16, X86_WHOLE(max_epi16, x, least), most);
#elif defined(__aarch64__)
    return vminq_s16(vmaxq_s16(x, least), most);
#else
    for (int i = 0; i < 2 * LANES; i++) x[i] = MIN(MAX(x[i], least[i]), most[i]);
    return x;
#endif
}

/* The whole numbers nearest to 16 floats, which must fit. */
static ALWAYS_INLINE void narrow_to_bytes(int8_t *bytes, const Floats *x) {
#ifdef QN_FOR_AVX2
    const __m256i mixed = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
    const __m128i packed =
        _mm_packs_epi16(_mm256_castsi256_si128(mixed), _mm256_extracti128_si256(mixed, 1));
    _mm_storeu_si128((void *)bytes, _mm_shuffle_epi32(packed, 0xd8));
#else
    Floats sums[16 / LANES];
    int32_t whole[16];
    for (int k = 0; k < 16 / LANES; k++) sums[k] = x[k] + 0x1.8p23f;
    memcpy(whole, sums, sizeof(whole));
    for (int i = 0; i < 16; i++) bytes[i] = (int8_t)whole[i];
#endif
}
