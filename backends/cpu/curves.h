/* The functions that activations and softmaxes are made of, a vector at a time. */
#pragma once

#include "kernels.h"
#include "vector.h"

SIMD vfloat minus_abs(vfloat x) {
    return (vfloat)((vword)x | 0x80000000);
}

SIMD vfloat at_most(vfloat x, float limit) {
    return choose(x > limit, splat(limit), x);
}

/* x / (1 + e^-t), arranged so that the exponential cannot overflow. */
SIMD vfloat times_sigmoid(vfloat x, vfloat t) {
    const vfloat e = exp_negative(minus_abs(t));
    return choose(t < 0, x * e, x) / (e + 1);
}

/* (1 + tanh u) / 2 is the sigmoid of 2u. */
SIMD vfloat gelu_tanh(vfloat x) {
    const float root = 1.5957691216f; /* 2 sqrt(2 / pi) */
    return times_sigmoid(x, x * fused(x * x, splat(0.044715f * root), splat(root)));
}

/* With formula 7.1.26 of Abramowitz and Stegun, which has erf within 1.5e-7. */
SIMD vfloat gelu(vfloat x) {
    const vfloat z = minus_abs(x) * 0.70710678f, t = 1 / fused(z, splat(-0.3275911f), splat(1));
    vfloat p = fused(t, splat(1.061405429f), splat(-1.453152027f));
    p = fused(p, t, splat(1.421413741f));
    p = fused(p, t, splat(-0.284496736f));
    p = fused(p, t, splat(0.254829592f));
    const vfloat tail = 0.5f * p * t * exp_negative(-z * z);
    return x * choose(x < 0, tail, 1 - tail);
}

/* e^x - 1 for x up to 0. Near 0 the subtraction would cancel, so the series takes over. */
SIMD vfloat expm1_negative(vfloat x) {
    vfloat p = splat(1);
    UNROLLED for (int n = 7; n > 1; n--) p = fused(p, x * (1.0f / (float)n), splat(1));
    return choose(x > -0.35f, p * x, exp_negative(x) - 1);
}

SIMD vfloat tanh_of(vfloat x) {
    const vfloat e = expm1_negative(2 * minus_abs(x)), below_zero = e / (e + 2);
    return choose(x < 0, below_zero, -below_zero);
}

/* max(x, 0) + ln(1 + e) with e = e^-|x|, where the logarithm is 2 atanh(e / (e + 2)). */
SIMD vfloat softplus(vfloat x) {
    const vfloat e = exp_negative(minus_abs(x)), s = e / (e + 2);
    vfloat p = splat(2.0f / 15);
    UNROLLED for (int n = 13; n > 0; n -= 2) p = fused(p, s * s, splat(2 / (float)n));
    return fused(p, s, choose(x > 0, x, splat(0)));
}

SIMD vfloat xielu(vfloat x, Curve c) {
    const vfloat below = c.below * (expm1_negative(at_most(x, MIN(c.limit, 0))) - x);
    return fused(x, splat(c.linear), choose(x > 0, c.above * x * x, below));
}

SIMD float largest(const float *x, Range r) {
    vfloat top = splat(-INFINITY), other = top;
    for (int i = r.first; i < r.end; i += 2 * LANES) {
        top = maximum(load(x + i), top);
        other = maximum(load(x + i + LANES), other);
    }
    top = maximum(top, other);
    float max = top[0];
    UNROLLED for (int i = 1; i < LANES; i++) max = MAX(top[i], max);
    return max;
}

/* Replaces whole spans of scores with e^(score - the largest). */
SIMD Softmax exponentiate(float *scores, Range whole) {
    const float max = largest(scores, whole);
    PartialSums s = {0};
    for (int i = whole.first; i < whole.end; i += SUM_LANES) {
        UNROLLED for (int v = 0; v < SUM_LANES / LANES; v++) {
            const vfloat weight = exp_negative(load(scores + i + v * LANES) - max);
            store(scores + i + v * LANES, weight);
            s.vectors[v] += weight;
        }
    }
    return (Softmax){.max = max, .sum = sum_of(s)};
}
