/* The search of search.h, compiled once for each instruction set.
 *
 * First each group finds its best line as if any float could be stored: a sweep of candidates
 * assigns codes, and least squares refits each. Then the line moves to the best one nearby that the
 * format can store. Lines are fitted in floats (tile.h), or where they suffice in integers
 * (coarse.h). */
#include "quant/search.h"

#include <stdlib.h>

#include "quant/coarse.h"

enum { MAX_TILES = MAX_GROUPS / LANES, MAX_UNIT_TRIES = 16 };

static inline float sweep_at(Sweep sweep, int i) {
    return sweep.first + sweep.step * i;
}

static ALWAYS_INLINE Line best_line(const Tile *t, Kind kind, const Effort *effort) {
    const Floats peak = anchor(t);
    const int others = kind.has_min ? effort->overhang.count : 1 + effort->flip;
    Line best = {.error = splat(INFINITY)};
    for (int i = 0; i < effort->overhang.count; i++) {
        const float below = sweep_at(effort->overhang, i);
        for (int j = 0; j < others; j++) {
            const Floats scale =
                kind.has_min
                    ? (t->most - t->least) / (t->highest + below + sweep_at(effort->overhang, j))
                    : peak / (j ? t->highest + below : t->lowest - below);
            const Floats min = kind.has_min ? t->least + below * scale : best.min;
            keep_better(&best, refit(t, kind, scale, min));
        }
    }
    return refit(t, kind, best.scale, best.min);
}

/* The same, without the candidates whose two overhangs lie far apart, which seldom win. In a
 * group's own units, candidates are alike for all groups. */
static ALWAYS_INLINE Line best_coarse_line(const Coarse *c, const Tile *t, Kind kind,
                                           const Effort *effort) {
    const int others = kind.has_min ? effort->overhang.count : 1 + effort->flip;
    const Floats plain = (t->most - t->least) / t->highest;
    Line best = {.error = splat(INFINITY)};
    for (int i = 0; i < effort->overhang.count; i++) {
        const float below = sweep_at(effort->overhang, i);
        for (int j = 0; j < others; j++) {
            if (kind.has_min && abs(i - j) > 1) continue;
            const Floats at_full = kind.has_min
                                       ? (t->highest + below + sweep_at(effort->overhang, j)) * 0.5f
                                   : j ? -t->highest - below
                                       : below - t->lowest;
            const Floats at_origin = kind.has_min ? at_full - below - c->centre : splat(0);
            const Line line = fit_tally(c, t, kind, tally(c, kind, at_origin, at_full), plain);
            best.stiffness = choose(line.error < best.error, line.stiffness, best.stiffness);
            keep_better(&best, line);
        }
    }
    /* A second fit of 16 weights with no min gains a thousandth. */
    return kind.has_min || kind.group == SPAN ? refit_coarse(c, t, kind, best) : best;
}

/* Scales that stand alone */

static inline Floats round_to_halves(uint16_t *halves, Floats values) {
    for (int l = 0; l < LANES; l++) {
        halves[l] = finite_half(values[l]);
        values[l] = f16_to_f32(halves[l]);
    }
    return values;
}

static ALWAYS_INLINE Line store_halves(Found *found, int first, const Tile *t, Kind kind,
                                       Line line) {
    const Floats scale = round_to_halves(found->d + first, line.scale);
    if (kind.has_min) line.min = round_to_halves(found->m + first, balanced_min(t, line, scale));
    line.scale = scale;
    return line;
}

static ALWAYS_INLINE Floats power_below(Floats x) {
    return (Floats)((Mask)x & 0x7f800000);
}

/* MXFP4's codes reach 12, so the largest weight is tried at 4 to 8 steps, 8 to 16 and 16 to 32. */
static ALWAYS_INLINE Line store_power(Found *found, int first, const Tile *t, Kind kind) {
    const Floats power = power_below(greater(greater(t->most, -t->least), splat(0x1p-100f)));
    Line best = {.error = splat(INFINITY)};
    for (int steps = 4; steps <= 16; steps *= 2)
        keep_better(&best, measure(t, kind, power / (float)steps, best.min));
    for (int l = 0; l < LANES; l++) found->d[first + l] = (f32_bits(best.scale[l]) >> 23) + 1;
    return best;
}

/* Scales that are multiples of a unit */

/* The multiples that can be stored: whole numbers within bounds, plus a bias. */
typedef struct Factors {
    float lowest, highest, bias;
} Factors;

/* Try i of `tries` around `exact`. */
static ALWAYS_INLINE Floats factor_near(Factors f, Floats exact, int i, int tries) {
    const Floats factor = exact + (i - 0.5f * (tries - 1) - f.bias);
    return nearest(clamp(factor, splat(f.lowest), splat(f.highest))) + f.bias;
}

/* Rounds to a half that is finite and not zero. */
static ALWAYS_INLINE Floats usable_half(Floats x) {
    const Floats size = clamp(magnitude(x), splat(0x1p-24f), splat(F16_MAX));
    const Floats spacing = greater(power_below(size) * 0x1p-10f, splat(0x1p-24f));
    const Floats half = nearest(size / spacing) * spacing;
    return choose(x < 0, -half, half);
}

/* Least squares on the factors that a unit assigns. */
static ALWAYS_INLINE Floats refit_unit(Factors f, Floats unit, const float *values,
                                       const float *costs, int n) {
    const Floats per_unit = inverse(unit);
    Floats along = {0}, squares = {0};
    for (int g = 0; g < n; g++) {
        const Floats factor = factor_near(f, values[g] * per_unit, 0, 1);
        along += costs[g] * factor * (values[g] - unit * factor);
        squares += costs[g] * factor * factor;
    }
    return unit + along * inverse(squares);
}

/* The half whose multiples come closest to n values, given the cost of missing each. The largest
 * value passes the outermost factor by each overhang. Here a lane holds a candidate. */
static ALWAYS_INLINE float best_unit(Factors f, Sweep overhang, const float *values,
                                     const float *costs, int n) {
    Floats above = {0}, below = {0};
    for (int g = 0; g < n; g += LANES) {
        above = greater(load_floats(values + g), above);
        below = greater(-load_floats(values + g), below);
    }
    const float most = greatest_lane(above), least = f.lowest < 0 ? -greatest_lane(below) : 0;
    const float peak = most > -least ? most : least;
    if (peak == 0) return 0;

    const float outermost = f.lowest < 0 ? f.lowest : f.highest + f.bias;
    float units[MAX_UNIT_TRIES];
    for (int k = 0; k < overhang.count; k++)
        units[k] = peak / (outermost + copysignf(1, outermost) * sweep_at(overhang, k));
    Floats best = splat(INFINITY);
    for (int k = 0; k < overhang.count; k += LANES) {
        const Floats unit = usable_half(refit_unit(f, load_floats(units + k), values, costs, n));
        const Floats per_unit = 1 / unit;
        Floats error = {0};
        for (int g = 0; g < n; g++) {
            const Floats e = values[g] - unit * factor_near(f, values[g] * per_unit, 0, 1);
            error += costs[g] * e * e;
        }
        store_floats(units + k, unit);
        best = lesser(tagged(error, k), best);
    }
    return units[least_tag(best)];
}

typedef struct Units {
    Factors factors;
    Floats scale, min; /* what a factor of one stands for */
} Units;

static ALWAYS_INLINE Units choose_units(Found *found, const Scheme *scheme, Kind kind,
                                        const Tile *tiles, const Line *lines) {
    const int n = MAX_BLOCK_VALUES / kind.group;
    const float multiplier = scheme->odd_unit ? 2 * scheme->odd_unit : 1;
    Units units = {
        .factors = {scheme->lowest_factor, scheme->highest_factor, scheme->odd_unit ? 0.5f : 0}};

    const Sweep overhang =
        kind.coarse ? (Sweep){0, -0.6f, 8} : (Sweep){0.75f, -0.25f, MAX_UNIT_TRIES};

    Floats top = {0}, shares[MAX_TILES];
    for (int k = 0; k < n / LANES; k++) top = greater(tiles[k].top, top);
    const Floats per_top = inverse(splat(greatest_lane(top)));

    float values[MAX_GROUPS], costs[MAX_GROUPS];
    for (int k = 0; k < n / LANES; k++) {
        shares[k] = greater(tiles[k].top * per_top, splat(LEAST_IMPORTANCE));
        store_floats(values + k * LANES, lines[k].scale / multiplier);
        store_floats(costs + k * LANES, lines[k].stiffness * shares[k]);
    }
    const float d = best_unit(units.factors, overhang, values, costs, n);
    found->d[0] = f32_to_f16(d);
    units.scale = splat(d * multiplier);
    if (!kind.has_min) return units;

    for (int k = 0; k < n / LANES; k++) {
        const Floats factor =
            factor_near(units.factors, lines[k].scale * inverse(units.scale), 0, 1);
        store_floats(values + k * LANES, -balanced_min(&tiles[k], lines[k], d * factor));
        store_floats(costs + k * LANES, tiles[k].mass * shares[k]);
    }
    const float m = best_unit(units.factors, overhang, values, costs, n);
    found->m[0] = f32_to_f16(m);
    units.min = splat(-m);
    return units;
}

static ALWAYS_INLINE Line store_factors(Found *found, int first, const Coarse *c, const Tile *t,
                                        Kind kind, Line line, const Units *units,
                                        const Effort *effort) {
    const Factors f = units->factors;
    const Floats per_scale = inverse(units->scale), per_min = inverse(units->min);
    const int min_tries = kind.has_min ? effort->min_tries : 1;
    Line best = {.error = splat(INFINITY)};
    for (int i = 0; i < effort->scale_tries; i++) {
        const Floats scale =
            units->scale * factor_near(f, line.scale * per_scale, i, effort->scale_tries);
        const Floats exact = kind.has_min ? balanced_min(t, line, scale) * per_min : splat(0);
        for (int j = 0; j < min_tries; j++) {
            const Floats min =
                kind.has_min ? units->min * factor_near(f, exact, j, min_tries) : splat(0);
            if (effort->scale_tries * min_tries == 1)
                best = (Line){.scale = scale, .min = min};
            else if (kind.coarse)
                keep_better(&best, measure_coarse(c, t, kind, scale, min));
            else
                keep_better(&best, measure(t, kind, scale, min));
        }
    }
    const Floats scales = nearest(best.scale * per_scale - f.bias);
    const Floats mins = nearest(best.min * per_min);
    for (int l = 0; l < LANES; l++) {
        found->scale_factor[first + l] = (int8_t)scales[l];
        found->min_factor[first + l] = (int8_t)mins[l];
    }
    return best;
}

static ALWAYS_INLINE void search(Kind kind, const WeightType *type, Found *found,
                                 const float *weights, const float *importance) {
    const Scheme *scheme = &qn_schemes[type->id];
    const Effort *effort = &scheme->effort[importance != NULL];
    const bool as_power = kind.rounding == TO_LEVELS && scheme->scaling == AS_POWER;
    const bool as_factors = scheme->scaling == AS_FACTORS || kind.group < SPAN;
    const int tile_values = LANES * kind.group, n_tiles = MAX_BLOCK_VALUES / tile_values;
    Tile tiles[MAX_TILES];
    Coarse coarse[MAX_TILES];
    Line lines[MAX_TILES] = {0};
    for (int k = 0, at = 0; k < n_tiles; k++, at += tile_values) {
        if (kind.coarse) {
            load_coarse(&coarse[k], &tiles[k], kind, type, weights + at);
            lines[k] = best_coarse_line(&coarse[k], &tiles[k], kind, effort);
        } else {
            load_tile(&tiles[k], kind, type, weights + at, importance ? importance + at : NULL);
            if (!as_power) lines[k] = best_line(&tiles[k], kind, effort);
        }
    }
    const Units units = as_factors ? choose_units(found, scheme, kind, tiles, lines) : (Units){0};
    for (int k = 0, first = 0; k < n_tiles; k++, first += LANES) {
        const Tile *t = &tiles[k];
        Line line;
        if (as_factors)
            line = store_factors(found, first, &coarse[k], t, kind, lines[k], &units, effort);
        else if (as_power)
            line = store_power(found, first, t, kind);
        else
            line = store_halves(found, first, t, kind, lines[k]);
        store_floats(found->scale + first, line.scale);
        store_floats(found->min + first, line.min);
        store_codes(found->code + k * tile_values, t, kind, line);
    }
}

void FOR_THIS_ISA(qn_search)(const WeightType *type, Found *found, const float *weights,
                             const float *importance) {
#define SEARCH(...) search((Kind){__VA_ARGS__}, type, found, weights, importance)
    const Scheme *scheme = &qn_schemes[type->id];
    const bool wide = type->group == 32;
    if (scheme->scaling == AS_BLOCK_HALF)
        FOR_THIS_ISA(qn_search_ternary)(type, found, weights, importance);
    else if (scheme->scaling == AS_E4M3)
        FOR_THIS_ISA(qn_search_nvfp4)(type, found, weights, importance);
    else if (is_iq1(type->id))
        FOR_THIS_ISA(qn_search_iq1)(type, found, weights, importance);
    else if (scheme->codes.unit > 1)
        wide ? SEARCH(32, false, TO_CODEBOOK, false) : SEARCH(16, false, TO_CODEBOOK, false);
    else if (scheme->codes.levels)
        SEARCH(32, false, TO_LEVELS, false);
    else if (!importance && !type->has_min)
        wide ? SEARCH(32, false, TO_RANGE, true) : SEARCH(16, false, TO_RANGE, true);
    else if (!importance && scheme->scaling == AS_FACTORS) /* a half holds a finer min */
        wide ? SEARCH(32, true, TO_RANGE, true) : SEARCH(16, true, TO_RANGE, true);
    else if (type->has_min)
        wide ? SEARCH(32, true, TO_RANGE, false) : SEARCH(16, true, TO_RANGE, false);
    else
        wide ? SEARCH(32, false, TO_RANGE, false) : SEARCH(16, false, TO_RANGE, false);
#undef SEARCH
}
