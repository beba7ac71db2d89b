/* What the ops share. Their loops are plain enough for the compiler to make vectors of, and fix the
 * order of each sum, so that the bits are the same however it does. */
#pragma once

#include <string.h>

#include "train/pass.h"

extern const TrainOp qn_embed_steps, qn_norm_steps, qn_linear_steps, qn_rope_steps, qn_attend_steps,
    qn_route_steps, qn_experts_steps, qn_conv_steps, qn_delta_steps, qn_gather_steps, qn_loss_steps;

/* Without a weight, the first copies and the second only adds. The second overwrites `d_out`. */
void qn_norm_forward(const Pass *p, Norm norm, float *out, const float *in, int n);
void qn_norm_backward(const Pass *p, Norm norm, float *d_in, float *d_out, const float *in, int n);

static inline void copy(float *out, const float *in, int n) {
    memcpy(out, in, n * sizeof(float));
}

static inline void clear(float *x, int n) {
    if (x) memset(x, 0, n * sizeof(float));
}

/* Does nothing if either is NULL, as an operand or a gradient that does not exist is. */
static inline void add(float *restrict out, const float *restrict in, int n) {
    if (!out || !in) return;
    for (int i = 0; i < n; i++) out[i] += in[i];
}

static inline void add_scaled(float *restrict out, const float *restrict in, float scale, int n) {
    for (int i = 0; i < n; i++) out[i] += in[i] * scale;
}

static inline void add_product(float *restrict out, const float *a, const float *b, int n) {
    for (int i = 0; i < n; i++) out[i] += a[i] * b[i];
}

static inline void multiply(float *restrict x, const float *restrict by, int n) {
    for (int i = 0; i < n; i++) x[i] *= by[i];
}

static inline void scale_by(float *x, float scale, int n) {
    if (scale == 1) return;
    for (int i = 0; i < n; i++) x[i] *= scale;
}

static inline void set_scaled(float *restrict out, const float *restrict in, float scale, int n) {
    for (int i = 0; i < n; i++) out[i] = in[i] * scale;
}

/* Sums keep sixteen partial sums, element i going to number i % 16, and add those by halves. */
enum { PARTIALS = 16 };

static inline float add_partials(float sums[PARTIALS]) {
    for (int half = PARTIALS / 2; half; half /= 2)
        for (int i = 0; i < half; i++) sums[i] += sums[i + half];
    return sums[0];
}

/* The sum of (a - a_center) * (b - b_center). */
static inline float centered_dot(const float *a, float a_center, const float *b, float b_center,
                                 int n) {
    float sums[PARTIALS] = {0};
    for (; n >= PARTIALS; n -= PARTIALS, a += PARTIALS, b += PARTIALS) {
#pragma GCC unroll 4
        for (int i = 0; i < PARTIALS; i++) sums[i] += (a[i] - a_center) * (b[i] - b_center);
    }
    for (int i = 0; i < n; i++) sums[i] += (a[i] - a_center) * (b[i] - b_center);
    return add_partials(sums);
}

static inline float dot(const float *a, const float *b, int n) {
    return centered_dot(a, 0, b, 0, n);
}

static inline float mean_of(const float *x, int n) {
    float sums[PARTIALS] = {0};
    int at = 0;
    for (; at + PARTIALS <= n; at += PARTIALS) {
#pragma GCC unroll 4
        for (int i = 0; i < PARTIALS; i++) sums[i] += x[at + i];
    }
    for (int i = 0; at + i < n; i++) sums[i] += x[at + i];
    return add_partials(sums) / (float)n;
}

static inline float largest(const float *x, int n) {
    float tops[PARTIALS], top = x[0];
    for (int i = 0; i < PARTIALS; i++) tops[i] = top;
    for (; n >= PARTIALS; n -= PARTIALS, x += PARTIALS) {
#pragma GCC unroll 4
        for (int i = 0; i < PARTIALS; i++) tops[i] = MAX(x[i], tops[i]);
    }
    for (int i = 0; i < n; i++) top = MAX(x[i], top);
    for (int i = 0; i < PARTIALS; i++) top = MAX(tops[i], top);
    return top;
}
