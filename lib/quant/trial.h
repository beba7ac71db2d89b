/* What the searches for ternary, NVFP4 and IQ1 weights share. These types have so few codes or
 * scales that eight trials cover them, so a lane mostly holds a candidate scale, and sees all the
 * weights in order. Other sums have eight parts. That is why results do not depend on the CPU. */
#pragma once

#include <math.h>

#include "quant/lanes.h"
#include "quant/search.h"

enum { N_TRIALS = 8 };

/* Importance as shares of its greatest. Here and below, n is a multiple of eight. */
static ALWAYS_INLINE void load_shares(float *shares, const float *importance, int n) {
    Floats top = {0};
    for (int i = 0; importance && i < n; i += LANES)
        top = greater(load_floats(importance + i), top);
    const Floats per_top = inverse(splat(greatest_lane(top))), least = splat(LEAST_IMPORTANCE);
    const bool even = !importance || per_top[0] == 0;
    for (int i = 0; i < n; i += LANES)
        store_floats(shares + i,
                     even ? splat(1) : greater(load_floats(importance + i) * per_top, least));
}

/* Returns the greatest. */
static ALWAYS_INLINE float load_magnitudes(float *sizes, const float *weights, int n) {
    Floats peak = {0};
    for (int i = 0; i < n; i += LANES) {
        const Floats size = magnitude(load_floats(weights + i));
        store_floats(sizes + i, size);
        peak = greater(size, peak);
    }
    return greatest_lane(peak);
}

/* In eight partial sums, whatever the vectors' width. */
static ALWAYS_INLINE float sum_of(const float *values, int n) {
    Floats sums[8 / LANES] = {0};
    for (int i = 0; i < n; i += 8)
        for (int k = 0; k < 8 / LANES; k++) sums[k] += load_floats(values + i + k * LANES);
    float s[8];
    memcpy(s, sums, sizeof(s));
    return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
}

/* Weights that share a scale. */
typedef struct Weighted {
    int n;
    const float *x;
    float size[MAX_BLOCK_VALUES], share[MAX_BLOCK_VALUES], product[MAX_BLOCK_VALUES];
    float peak, mean; /* of the sizes; the mean is weighted */
} Weighted;

static ALWAYS_INLINE void load_weighted(Weighted *b, const float *weights, const float *importance,
                                        int n) {
    b->n = n;
    b->x = weights;
    b->peak = load_magnitudes(b->size, weights, n);
    load_shares(b->share, importance, n);
    for (int i = 0; i < n; i += LANES)
        store_floats(b->product + i, load_floats(b->share + i) * load_floats(b->size + i));
    b->mean = sum_of(b->product, n) / sum_of(b->share, n);
}

/* For codes of -1, 0 and 1, and 2 if that is allowed: the weighted sums of weight * code and of
 * code * code. Their ratio is the least-squares scale. */
typedef struct CodeSums {
    Floats along, squares;
} CodeSums;

static ALWAYS_INLINE void add_codes(CodeSums *sums, Floats steps, Floats share, Floats product,
                                    bool has_two) {
    const Mask is_one = magnitude(steps) > 0.5f, is_two = steps > 1.5f;
    Floats along = (Floats)(is_one & (Mask)product), squares = (Floats)(is_one & (Mask)share);
    if (has_two) {
        along += (Floats)(is_two & (Mask)product);
        squares += 3 * (Floats)(is_two & (Mask)share);
    }
    sums->along += along;
    sums->squares += squares;
}

/* Each scale assigns codes and is refitted to them. Returns the best. */
static ALWAYS_INLINE float best_of_scales(const Weighted *b, const float *scales, bool has_two) {
    float refitted[N_TRIALS];
    Floats most = {0};
    for (int k = 0; k < N_TRIALS; k += LANES) {
        const Floats scale = load_floats(scales + k), per_step = inverse(scale);
        CodeSums sums[2] = {0}; /* two chains hide the latency */
        for (int at = 0; at < b->n; at += 2)
            for (int h = 0, i = at; h < 2; h++, i++)
                add_codes(&sums[h], b->x[i] * per_step, splat(b->share[i]), splat(b->product[i]),
                          has_two);
        const Floats along = sums[0].along + sums[1].along;
        const Floats size = along * inverse(sums[0].squares + sums[1].squares);
        store_floats(refitted + k, choose(scale < 0, -size, size));
        most = greater(tagged(size * along + 0x1p-120f, k), most); /* the fall in the error */
    }
    return refitted[f32_bits(greatest_lane(most)) & TAG_BITS];
}

/* The same for one scale, with a weight in each lane. */
static ALWAYS_INLINE float refit_scale(const Weighted *b, float scale, bool has_two) {
    const Floats per_step = inverse(splat(scale));
    float along[8], squares[8];
    for (int k = 0; k < 8; k += LANES) {
        CodeSums sums = {0};
        for (int i = k; i < b->n; i += 8)
            add_codes(&sums, load_floats(b->x + i) * per_step, load_floats(b->share + i),
                      load_floats(b->product + i), has_two);
        store_floats(along + k, sums.along);
        store_floats(squares + k, sums.squares);
    }
    const float sum = sum_of(squares, 8);
    return sum > 0 ? copysignf(sum_of(along, 8) / sum, scale) : 0;
}

/* The best scale lies between the mean and the peak: near the one for a bell, and near the other
 * with outliers. A negative scale lets the code 2 serve the negative weights. */
static ALWAYS_INLINE float ternary_scale(const Weighted *b, bool has_two) {
    static const float of_peak[2][N_TRIALS] = {{1, 0.6f, 0.35f}, {1, 0.5f, -1, -0.5f}};
    static const float of_mean[2][N_TRIALS] = {{0, 0, 0, 1, 1.35f, 1.55f, 1.75f, 2.1f},
                                               {0, 0, 0, 0, 1.1f, 1.4f, -1.1f, -1.4f}};
    float scales[N_TRIALS];
    for (int k = 0; k < N_TRIALS; k++)
        scales[k] = of_peak[has_two][k] * b->peak + of_mean[has_two][k] * b->mean;
    return refit_scale(b, best_of_scales(b, scales, has_two), has_two);
}
