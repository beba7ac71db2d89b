/* Compiled once for each instruction set. */
#include "export/scan.h"

#include <assert.h>
#include <math.h>

#include "base/half.h"
#include "quant/lanes.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { STRIDE = 16 }; /* partial sums, whatever the vectors' width */

#ifdef QN_FOR_AVX2
static void decode_spans(const WeightType *type, float *out, const void *blocks, size_t n) {
    Span spans[MAX_SCANNED / SPAN];
    type->unpack(spans, blocks, n);
    for (const Span *s = spans; s < spans + n / SPAN; s++, out += SPAN) {
        for (int i = 0; i < SPAN; i += LANES) {
            const Floats scaled = widen_bytes(s->code + i) * s->scale[i / 16];
            store_floats(out + i, type->has_min ? scaled + s->min[i / 16] : scaled);
        }
    }
}
#endif

/* As qn_decode(), which is built for the oldest CPUs. */
static void decode(const WeightType *type, float *out, const uint8_t *blocks, size_t n) {
    assert(n <= MAX_SCANNED);
    size_t i = 0;
#ifdef QN_FOR_AVX2
    if (type->unpack) {
        decode_spans(type, out, blocks, n);
        return;
    }
    const TypeId id = type->id;
    for (; (id == TYPE_F16 || id == TYPE_BF16) && i + LANES <= n; i += LANES, blocks += 2 * LANES) {
        const __m128i halves = _mm_loadu_si128((const void *)blocks);
        store_floats(out + i, id == TYPE_F16 ? (Floats)_mm256_cvtph_ps(halves)
                                             : (Floats)((Bits)_mm256_cvtepu16_epi32(halves) << 16));
    }
#endif
    if (i < n) qn_decode(type, out + i, blocks, n - i);
}

/* As integers, NaNs lie beyond infinity. */
static size_t read_within(const WeightType *type, float *out, const void *blocks, size_t n,
                          float limit) {
    decode(type, out, blocks, n);
    const int32_t limit_bits = (int32_t)f32_bits(limit);
    int32_t any = 0;
    for (size_t i = 0; i < n; i++) any |= limit_bits - (int32_t)(f32_bits(out[i]) & INT32_MAX);
    if (any >= 0) return n;
    size_t i = 0;
    while (i < n && fabsf(out[i]) <= limit) i++;
    return i;
}

static ALWAYS_INLINE double total(const Floats *partial) {
    float sums[STRIDE];
    memcpy(sums, partial, sizeof(sums));
#pragma GCC unroll 4
    for (int half = STRIDE / 2; half; half /= 2)
        for (int i = 0; i < half; i++) sums[i] += sums[i + half];
    return sums[0];
}

/* Adds up x^2 and (x - y)^2, each times its importance if there is one, in a fixed order. */
static ALWAYS_INLINE void add_squares(double *weights, double *errors, const float *x,
                                      const float *y, const float *importance, size_t n) {
    Floats xx[STRIDE / LANES] = {0}, ee[STRIDE / LANES] = {0};
    size_t i = 0;
    while (i + STRIDE <= n) {
        for (int k = 0; k < STRIDE / LANES; k++, i += LANES) {
            const Floats w = importance ? load_floats(importance + i) : splat(1);
            const Floats value = load_floats(x + i), e = value - load_floats(y + i);
            xx[k] += w * value * value;
            ee[k] += w * e * e;
        }
    }
    *weights += total(xx);
    *errors += total(ee);
    for (; i < n; i++) {
        // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): n is whole blocks
        const float w = importance ? importance[i] : 1, e = x[i] - y[i];
        *weights += w * x[i] * x[i];
        *errors += w * e * e;
    }
}

static void measure(const WeightType *type, TensorError *sums, const void *blocks,
                    const float *values, const float *importance, size_t n) {
    _Alignas(Floats) float stored[MAX_SCANNED];
    decode(type, stored, blocks, n);
    add_squares(&sums->weights, &sums->errors, values, stored, NULL, n);
    if (importance)
        add_squares(&sums->important_weights, &sums->important_errors, values, stored, importance,
                    n);
}

const Scanner FOR_THIS_ISA(qn_scanner) = {.read = read_within, .measure = measure};

#ifndef QN_FOR_AVX2
const Scanner *qn_best_scanner(void) {
#ifdef __x86_64__
    unsigned a, b, c, d;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C)
        return &qn_scanner_avx2;
#endif
    return &qn_scanner_base;
}
#endif
