/* The fitting of tile.h in 16-bit integers, for evenly spaced codes and no importance. A vector
 * then holds twice the weights, and sums are exact, so three plain ones tell any line's error.
 * Importance spans too many powers of two for this. */
#pragma once

#include "quant/pairs.h"
#include "quant/tile.h"

enum {
    FULL = INT16_MAX, /* the outermost weight of a group */
    STEP_BITS = 6,    /* codes are assigned to within a 64th of a step */
    MAX_TERM = 2047,  /* of w * u: 16 of them fit 16 bits, and 32 times FULL fit 32 */
};

/* A tile's weights as origin + unit * x. Codes are counted from `centre`, and then called u. */
typedef struct Coarse {
    Pairs x[SPAN / 2], w[SPAN / 2];
    Pairs lowest, highest; /* of u */
    Floats origin, unit, centre;
    Floats per_mass, mean; /* the mean is counted from the origin */
} Coarse;

/* Weighted sums over the codes that some line assigns, with x in the weights' own units. */
typedef struct Tally {
    Floats u, uu, ux;
} Tally;

static ALWAYS_INLINE Floats to_floats(Mask whole) {
    return __builtin_convertvector(whole, Floats);
}

/* As load_importance() without importance, and the sums that depend on it. */
static ALWAYS_INLINE void weigh_coarse(Coarse *c, Tile *t, Kind kind, const Scheme *scheme) {
    const int reach = kind.has_min ? (scheme->codes.highest + 1) / 2
                                   : MAX(scheme->codes.highest, -scheme->codes.lowest);
    const int top = MAX_TERM / reach, least = (int)((float)top / (1 + scheme->peak_bonus));
    const Floats per_peak = inverse(greater(t->most, -t->least));
    const Pairs slope = twice(magnitude(c->unit) * per_peak * ((float)FULL * FULL));
    const Pairs offset = twice(c->origin * per_peak * (FULL / 2.0f));
    const Pairs bonus = (Pairs){0} + (int16_t)(16 * (top - least));
    Pairs mass = {0};
    Mask sum = {0};
    for (int i = 0; i < kind.group / 2; i++) {
        /* The weight over the peak, in 14 bits. */
        const Pairs share = kind.has_min ? high_product(c->x[i], slope) + offset : c->x[i] >> 1;
        c->w[i] = high_product(high_product(share, share), bonus) + (int16_t)least;
        mass += c->w[i];
        sum += dot_pairs(c->w[i], c->x[i]);
    }
    t->top = splat(1);
    if (!kind.has_min) return;
    t->mass = to_floats(dot_pairs(mass, twice(splat(1))));
    c->per_mass = 1 / t->mass;
    c->mean = to_floats(sum) * c->unit * c->per_mass;
    t->mean = c->origin + c->mean;
}

/* In the place of load_tile(). Without a min, x is -FULL for the weight that anchor() gives. */
static ALWAYS_INLINE void load_coarse(Coarse *c, Tile *t, Kind kind, const WeightType *type,
                                      const float *weights) {
    const Scheme *scheme = &qn_schemes[type->id];
    load_weights(t, kind, type, weights);
    c->origin = kind.has_min ? (t->least + t->most) * 0.5f : splat(0);
    c->centre = kind.has_min ? (t->highest + 1) * 0.5f : splat(0);
    c->lowest = twice(t->lowest - c->centre);
    c->highest = twice(t->highest - c->centre);
    const Floats radius =
        kind.has_min ? greater(t->most - c->origin, c->origin - t->least) : -anchor(t);
    const Floats per_unit = inverse(radius) * (float)FULL;
    c->unit = radius * (1.0f / FULL);
    for (int i = 0; i < kind.group; i += 2)
        c->x[i / 2] =
            pair_up((t->x[i] - c->origin) * per_unit, (t->x[i + 1] - c->origin) * per_unit);
    weigh_coarse(c, t, kind, scheme);
}

/* For the codes nearest to at_origin + at_full * x / FULL. A line that is too steep or too far off
 * gets other allowed codes, so its error comes out too high and never too low. */
static ALWAYS_INLINE Tally tally(const Coarse *c, Kind kind, Floats at_origin, Floats at_full) {
    const Floats most = splat(255), step = splat(1 << STEP_BITS);
    const Pairs slope = twice(clamp(at_full, -most, most) * (2 * step));
    const Pairs offset = twice((clamp(at_origin, -most, most) + 0.5f) * step);
    Pairs sum_u = {0};
    Mask uu = {0}, ux = {0};
    const int n = kind.group / 2;
#pragma GCC unroll 4
    for (int i = 0; i < n; i++) {
        const Pairs steps = high_product(c->x[i], slope) + offset;
        const Pairs u = clamp_pairs(steps >> STEP_BITS, c->lowest, c->highest), wu = c->w[i] * u;
        sum_u += wu;
        uu += dot_pairs(wu, u);
        ux += dot_pairs(wu, c->x[i]);
    }
    return (Tally){to_floats(dot_pairs(sum_u, twice(splat(1)))), to_floats(uu),
                   to_floats(ux) * c->unit};
}

static ALWAYS_INLINE Tally tally_line(const Coarse *c, Kind kind, Floats scale, Floats min) {
    const Floats per_step = inverse(scale);
    const Floats at_origin = kind.has_min ? (c->origin - min) * per_step - c->centre : splat(0);
    return tally(c, kind, at_origin, c->unit * (float)FULL * per_step);
}

/* The least-squares line through tallied codes. If they are all the same, it has `scale`. Errors
 * here lack a term that is the same for all of a group's lines. */
static ALWAYS_INLINE Line fit_tally(const Coarse *c, const Tile *t, Kind kind, Tally sums,
                                    Floats scale) {
    if (!kind.has_min) {
        const Floats fitted = sums.ux / greater(sums.uu, splat(1));
        return (Line){fitted, splat(0), -fitted * sums.ux, sums.uu};
    }
    const Floats mean_u = sums.u * c->per_mass, mean_q = c->centre + mean_u;
    const Floats covariance = sums.ux - sums.u * c->mean, variance = sums.uu - sums.u * mean_u;
    const Floats fitted = choose(variance > 1, covariance / greater(variance, splat(1)), scale);
    const Line line = {fitted, t->mean - fitted * mean_q, -fitted * covariance, variance};
    return limit_min(t, line, mean_q);
}

static ALWAYS_INLINE Line refit_coarse(const Coarse *c, const Tile *t, Kind kind, Line line) {
    return fit_tally(c, t, kind, tally_line(c, kind, line.scale, line.min), line.scale);
}

static ALWAYS_INLINE Line measure_coarse(const Coarse *c, const Tile *t, Kind kind, Floats scale,
                                         Floats min) {
    const Tally sums = tally_line(c, kind, scale, min);
    Floats error = scale * (scale * sums.uu - 2 * sums.ux);
    if (kind.has_min) {
        const Floats lift = min + scale * c->centre - c->origin;
        error += lift * (t->mass * (lift - 2 * c->mean) + 2 * scale * sums.u);
    }
    return (Line){.scale = scale, .min = min, .error = error};
}
