/* Fitting lines, weight = scale * code + min, to groups of weights. A lane of a vector holds one
 * group, so all the groups try a candidate at once and no sum crosses lanes. Each lane does the
 * same rounded operations whatever the vector's width, which is why results do not depend on the
 * CPU. */
#pragma once

#include <math.h>

#include "quant/codebook.h"
#include "quant/pairs.h"
#include "quant/search.h"

enum { MAX_LEVELS = 16 };

typedef enum Rounding { TO_RANGE, TO_LEVELS, TO_CODEBOOK } Rounding;

/* What loops are specialized on, as constants. */
typedef struct Kind {
    int group;
    bool has_min;
    Rounding rounding;
    bool coarse; /* fitted by coarse.h */
} Kind;

/* LANES groups side by side. */
typedef struct Tile {
    Floats x[SPAN], w[SPAN]; /* weights, and their importance as a share of `top` */
    Floats top, mass;        /* the greatest importance, and the sum of w */
    Floats least, most, mean;
    Floats lowest, highest; /* codes */
    Floats greatest_min;

    /* TO_LEVELS: a code rises by gap[k] where the steps pass middle[k]. */
    Floats middle[MAX_LEVELS - 1], gap[MAX_LEVELS - 1];

    const float *row_x; /* x in its first order */

    /* TO_CODEBOOK: the book, and w in its first order. */
    const Codebook *book;
    float row_w[LANES * SPAN];
} Tile;

typedef struct Line {
    Floats scale, min, error;
    Floats stiffness; /* after a refit: the error's growth with the square of a change of scale */
} Line;

static ALWAYS_INLINE void load_codes(Tile *t, Kind kind, const WeightType *type) {
    const Codes *codes = &qn_schemes[type->id].codes;
    t->lowest = splat(codes->lowest);
    t->highest = splat(codes->highest);
    for (int k = 0; kind.rounding == TO_LEVELS && k < MAX_LEVELS - 1; k++) {
        const float below = codes->levels[k];
        const float above = codes->levels[MIN(k + 1, codes->n_levels - 1)];
        t->middle[k] = splat((below + above) / 2);
        t->gap[k] = splat(above - below);
    }
    if (kind.rounding == TO_CODEBOOK) t->book = qn_codebook(type->id);
}

static ALWAYS_INLINE void load_importance(Tile *t, Kind kind, const float *importance,
                                          float peak_bonus) {
    t->top = splat(importance ? 0 : 1);
    if (importance) {
        load_columns(t->w, importance, kind.group);
        for (int i = 0; i < kind.group; i++) t->top = greater(t->w[i], t->top);
        const Floats per_top = inverse(t->top);
        const Floats least = choose(per_top > 0, splat(LEAST_IMPORTANCE), splat(1));
        for (int i = 0; i < kind.group; i++) t->w[i] = greater(t->w[i] * per_top, least);
    } else {
        Floats peak = {0};
        for (int i = 0; i < kind.group; i++) peak = greater(t->x[i] * t->x[i], peak);
        const Floats bonus = peak_bonus * inverse(peak), share = splat(1 / (1 + peak_bonus));
        for (int i = 0; i < kind.group; i++) t->w[i] = (1 + t->x[i] * t->x[i] * bonus) * share;
    }
    for (int l = 0; kind.rounding == TO_CODEBOOK && l < LANES; l++)
        for (int i = 0; i < kind.group; i++) t->row_w[l * kind.group + i] = t->w[i][l];
}

/* All that does not depend on importance. */
static ALWAYS_INLINE void load_weights(Tile *t, Kind kind, const WeightType *type,
                                       const float *weights) {
    load_codes(t, kind, type);
    load_columns(t->x, weights, kind.group);
    t->row_x = weights;

    /* A min that is stored as a factor cannot be positive. */
    const bool factors = qn_schemes[type->id].scaling == AS_FACTORS;
    t->greatest_min = splat(kind.has_min && factors ? 0 : INFINITY);

    Floats least = t->greatest_min, most = splat(-INFINITY);
    for (int i = 0; i < kind.group; i += 2) {
        least = lesser(least, lesser(t->x[i], t->x[i + 1]));
        most = greater(most, greater(t->x[i], t->x[i + 1]));
    }
    t->least = least;
    t->most = most;
}

static ALWAYS_INLINE void load_tile(Tile *t, Kind kind, const WeightType *type,
                                    const float *weights, const float *importance) {
    load_weights(t, kind, type, weights);
    load_importance(t, kind, importance, qn_schemes[type->id].peak_bonus);
    Floats sum = {0}, mass = {0};
    for (int i = 0; i < kind.group; i++) {
        sum += t->w[i] * t->x[i];
        mass += t->w[i];
    }
    t->mass = mass;
    t->mean = sum / mass;
}

/* Without a min, the largest weight goes to the lowest code, which lies furthest from zero. Where
 * the highest is as far, scales are kept positive. */
static ALWAYS_INLINE Floats anchor(const Tile *t) {
    const Floats peak = choose(t->most > -t->least, t->most, t->least);
    return choose(t->lowest == -t->highest, -magnitude(peak), peak);
}

/* A line's assignment of codes. Those from a codebook are found ahead, the others when asked for.
 */
typedef struct Coder {
    Floats min, per_step, lowest, highest;
    Floats ahead[SPAN];
} Coder;

static ALWAYS_INLINE void start_coder(Coder *c, const Tile *t, Kind kind, Floats scale,
                                      Floats min) {
    c->min = min;
    c->per_step = inverse(scale);
    c->lowest = t->lowest;
    c->highest = t->highest;
    if (kind.rounding != TO_CODEBOOK) return;
    float steps[LANES * SPAN], codes[LANES * SPAN];
    for (int l = 0; l < LANES; l++)
        for (int i = l * kind.group; i < (l + 1) * kind.group; i += LANES)
            store_floats(steps + i, load_floats(t->row_x + i) * c->per_step[l]);
    FOR_THIS_ISA(qn_round_runs)(t->book, codes, steps, t->row_w, LANES * kind.group);
    load_columns(c->ahead, codes, kind.group);
}

static ALWAYS_INLINE Floats above_min(const Coder *c, const Tile *t, Kind kind, int i) {
    return kind.has_min ? t->x[i] - c->min : t->x[i];
}

static ALWAYS_INLINE Floats code_of(const Coder *c, const Tile *t, Kind kind, int i) {
    if (kind.rounding == TO_CODEBOOK) return c->ahead[i];
    const Floats steps = above_min(c, t, kind, i) * c->per_step;
    if (kind.rounding == TO_RANGE) return nearest_quickly(clamp(steps, c->lowest, c->highest));
    Floats code = t->lowest;
    for (int k = 0; k < MAX_LEVELS - 1; k++)
        code += (Floats)((steps > t->middle[k]) & (Mask)t->gap[k]);
    return code;
}

/* A line with its error. */
static ALWAYS_INLINE Line measure(const Tile *t, Kind kind, Floats scale, Floats min) {
    Coder c;
    start_coder(&c, t, kind, scale, min);
    Floats error = {0};
    for (int i = 0; i < kind.group; i++) {
        const Floats e = above_min(&c, t, kind, i) - scale * code_of(&c, t, kind, i);
        error += t->w[i] * e * e;
    }
    return (Line){.scale = scale, .min = min, .error = error};
}

/* Where a line meets the group's mean. */
static ALWAYS_INLINE Floats mean_steps(const Tile *t, Floats scale, Floats min) {
    return clamp((t->mean - min) * inverse(scale), t->lowest, t->highest);
}

/* The scale makes up for what the min may not do. `line` is a free fit, whose stiffness is the
 * variance of its codes. */
static ALWAYS_INLINE Line limit_min(const Tile *t, Line line, Floats mean_code) {
    const Floats variance = line.stiffness;
    const Floats qq = variance + t->mass * mean_code * mean_code, share = t->mass * inverse(qq);
    const Floats excess = greater(line.min - t->greatest_min, splat(0));
    return (Line){line.scale + excess * mean_code * share, line.min - excess,
                  line.error + excess * excess * variance * share, variance + qq / 64};
}

/* The least-squares line through the codes that a given line assigns. It fits what the given line
 * leaves over, and counts codes from the mean's, since plain sums would cancel down to noise. */
static ALWAYS_INLINE Line refit(const Tile *t, Kind kind, Floats scale, Floats min) {
    const Floats centre = kind.has_min ? nearest(mean_steps(t, scale, min)) : splat(0);
    Coder c;
    start_coder(&c, t, kind, scale, min + scale * centre);
    c.lowest -= centre;
    c.highest -= centre;
    /* Weighted sums of products, where e is a residual and u a code less the centre. */
    Floats ee = {0}, eu = {0}, uu = {0}, sum_u = {0};
    for (int i = 0; i < kind.group; i++) {
        const Floats u = code_of(&c, t, kind, i), wu = t->w[i] * u;
        const Floats e = above_min(&c, t, kind, i) - scale * u;
        ee += t->w[i] * e * e;
        eu += wu * e;
        uu += wu * u;
        sum_u += wu;
    }
    if (!kind.has_min) {
        const Floats change = eu * inverse(uu);
        return (Line){scale + change, min, ee - change * eu, uu};
    }

    const Floats mean_u = sum_u / t->mass, mean_q = centre + mean_u;
    const Floats mean_e = t->mean - c.min - scale * mean_u;
    const Floats covariance = eu - sum_u * mean_e, variance = uu - sum_u * mean_u;
    const Floats change = covariance * inverse(variance);
    const Floats free_min = min + mean_e - change * mean_q;
    const Floats error = ee - mean_e * mean_e * t->mass - change * covariance;
    return limit_min(t, (Line){scale + change, free_min, error, variance}, mean_q);
}

static ALWAYS_INLINE void keep_better(Line *best, Line other) {
    const Mask better = other.error < best->error;
    best->scale = choose(better, other.scale, best->scale);
    best->min = choose(better, other.min, best->min);
    best->error = choose(better, other.error, best->error);
}

/* The min that keeps a line's middle where it is when its scale changes. */
static ALWAYS_INLINE Floats balanced_min(const Tile *t, Line line, Floats scale) {
    return line.min + (line.scale - scale) * mean_steps(t, line.scale, line.min);
}

/* From the weights in their first order, which saves turning the codes back. */
static ALWAYS_INLINE void store_range(int8_t *codes, const Coder *c, const Tile *t, Kind kind) {
    for (int l = 0; l < LANES; l++) {
        const float min = kind.has_min ? c->min[l] : 0, per_step = c->per_step[l];
        for (int i = l * kind.group; i < (l + 1) * kind.group; i += 16) {
            Floats steps[16 / LANES];
            for (int k = 0; k < 16 / LANES; k++)
                steps[k] = clamp((load_floats(t->row_x + i + k * LANES) - min) * per_step,
                                 c->lowest, c->highest);
            narrow_to_bytes(codes + i, steps);
        }
    }
}

static ALWAYS_INLINE void store_codes(int8_t *codes, const Tile *t, Kind kind, Line line) {
    Coder c;
    start_coder(&c, t, kind, line.scale, line.min);
    if (kind.rounding == TO_RANGE) {
        store_range(codes, &c, t, kind);
        return;
    }
    for (int i = 0; i < kind.group; i += 4) {
        Bits four = {0};
        for (int k = 0; k < 4; k++) {
            const Floats code = code_of(&c, t, kind, i + k);
            four |= ((Bits) __builtin_convertvector(code, Mask) & 255) << 8 * k;
        }
        for (int l = 0; l < LANES; l++) memcpy(codes + l * kind.group + i, &(uint32_t){four[l]}, 4);
    }
}
