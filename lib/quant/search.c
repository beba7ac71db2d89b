/* Compiled once for each instruction set. A lane of a vector holds one group of weights, so all the
 * groups try a candidate at once and no sum crosses lanes. Each lane does the same rounded
 * operations whatever the vector's width, which is why the result does not depend on the CPU.
 *
 * First each group finds its best line, weight = scale * code + min, as if any float could be
 * stored: a sweep of candidates assigns codes, and least squares refits each. Then the line moves
 * to the best one nearby that the format can store. */
#include "quant/search.h"

#include <math.h>

#include "base/half.h"
#include "quant/lanes.h"

enum { MAX_TILES = MAX_BLOCK_VALUES / 16 / LANES };

/* The two things that loops are specialized on, as constants. */
typedef struct Kind {
    int group;
    bool has_min;
} Kind;

/* LANES groups side by side. */
typedef struct Tile {
    Floats x[SPAN];
    Floats least, most, mean;
    Floats lowest, highest; /* codes */
    Floats greatest_min;
} Tile;

typedef struct Line {
    Floats scale, min, error;
} Line;

static ALWAYS_INLINE void load_tile(Tile *t, Kind kind, const float *weights,
                                    const SearchParams *p) {
    /* A min that is stored as a factor cannot be positive. */
    t->greatest_min = splat(kind.has_min && p->max_factor ? 0 : INFINITY);
    t->lowest = splat(p->lowest);
    t->highest = splat(p->highest);

    Floats least = t->greatest_min, most = splat(-INFINITY), sum = {0};
    for (int i = 0; i < kind.group; i += 4) load_columns(t->x + i, weights + i, kind.group);
    for (int i = 0; i < kind.group; i++) {
        least = lesser(least, t->x[i]);
        most = greater(most, t->x[i]);
        sum += t->x[i];
    }
    t->least = least;
    t->most = most;
    t->mean = sum / (float)kind.group;
}

static ALWAYS_INLINE Floats nearest_code(const Tile *t, Floats steps) {
    return nearest(lesser(greater(steps, t->lowest), t->highest));
}

/* A line with its error. */
static ALWAYS_INLINE Line measure(const Tile *t, Kind kind, Floats scale, Floats min) {
    const Floats per_step = inverse(scale);
    Floats error = {0};
    for (int i = 0; i < kind.group; i++) {
        const Floats x = kind.has_min ? t->x[i] - min : t->x[i];
        const Floats e = x - scale * nearest_code(t, x * per_step);
        error += e * e;
    }
    return (Line){scale, min, error};
}

/* The least-squares line through the codes that a given line assigns. It fits what the given line
 * leaves over, since sums of the weights themselves would cancel down to rounding noise. */
static ALWAYS_INLINE Line refit(const Tile *t, Kind kind, Floats scale, Floats min) {
    const Floats per_step = inverse(scale);
    Floats ee = {0}, eq = {0}, qq = {0}, sum_q = {0};
    for (int i = 0; i < kind.group; i++) {
        const Floats x = kind.has_min ? t->x[i] - min : t->x[i];
        const Floats q = nearest_code(t, x * per_step), e = x - scale * q;
        ee += e * e;
        eq += e * q;
        qq += q * q;
        sum_q += q;
    }
    const Floats per_qq = inverse(qq);
    if (!kind.has_min) return (Line){scale + eq * per_qq, min, ee - eq * per_qq * eq};

    const float n = kind.group;
    const Floats mean_q = sum_q / n, mean_e = t->mean - min - scale * mean_q;
    const Floats covariance = eq - sum_q * mean_e, variance = qq - sum_q * mean_q;
    const Floats change = covariance * inverse(variance);
    const Floats free_min = min + mean_e - change * mean_q;
    const Floats error = ee - mean_e * mean_e * n - change * covariance;

    /* The scale makes up for what the min may not do. */
    const Floats excess = greater(free_min - t->greatest_min, splat(0));
    return (Line){scale + change + excess * sum_q * per_qq, free_min - excess,
                  error + excess * excess * (n - sum_q * sum_q * per_qq)};
}

static ALWAYS_INLINE void keep_better(Line *best, Line other) {
    const Mask better = other.error < best->error;
    best->scale = choose(better, other.scale, best->scale);
    best->min = choose(better, other.min, best->min);
    best->error = choose(better, other.error, best->error);
}

static inline float sweep_at(Sweep sweep, int i) {
    return sweep.first + sweep.step * i;
}

/* Without a min, the largest weight goes to the lowest code, which lies furthest from zero. */
static ALWAYS_INLINE Line best_line(const Tile *t, Kind kind, const SearchParams *p) {
    const Floats peak = choose(t->most > -t->least, t->most, t->least);
    Line best = {.error = splat(INFINITY)};
    for (int i = 0; i < p->overhang.count; i++) {
        const float below = sweep_at(p->overhang, i);
        if (!kind.has_min) keep_better(&best, refit(t, kind, peak / (p->lowest - below), best.min));
        for (int j = 0; kind.has_min && j < p->overhang.count; j++) {
            const float steps = p->highest + below + sweep_at(p->overhang, j);
            const Floats scale = (t->most - t->least) / steps;
            keep_better(&best, refit(t, kind, scale, t->least + below * scale));
        }
    }
    return refit(t, kind, best.scale, best.min);
}

static inline uint16_t finite_half(float value) {
    return f32_to_f16(MAX(-F16_MAX, MIN(value, F16_MAX)));
}

static inline Floats round_to_halves(uint16_t *halves, Floats values) {
    for (int l = 0; l < LANES; l++) {
        halves[l] = finite_half(values[l]);
        values[l] = f16_to_f32(halves[l]);
    }
    return values;
}

/* The min that keeps a line's middle where it is when its scale changes. */
static ALWAYS_INLINE Floats balanced_min(const Tile *t, Line line, Floats scale) {
    const Floats mean_code = (t->mean - line.min) * inverse(line.scale);
    return line.min + (line.scale - scale) * lesser(greater(mean_code, t->lowest), t->highest);
}

static ALWAYS_INLINE Line store_halves(Found *found, int first, const Tile *t, Kind kind,
                                       Line line) {
    const Floats scale = round_to_halves(found->d + first, line.scale);
    if (kind.has_min) line.min = round_to_halves(found->m + first, balanced_min(t, line, scale));
    line.scale = scale;
    return line;
}

/* The half whose multiples reach `largest`. A subnormal one is coarse, so it is rounded up. */
static inline uint16_t unit_for(float largest, int max_factor) {
    const float unit = largest / max_factor;
    const uint16_t half = finite_half(unit);
    return half + (half < 0x400 && f16_to_f32(half) < unit);
}

static ALWAYS_INLINE void choose_units(Found *found, const Line *lines, int n_tiles,
                                       int max_factor) {
    Floats scales = {0}, mins = {0};
    for (int k = 0; k < n_tiles; k++) {
        scales = greater(greater(lines[k].scale, -lines[k].scale), scales);
        mins = greater(-lines[k].min, mins);
    }
    found->d[0] = unit_for(greatest_lane(scales), max_factor);
    found->m[0] = unit_for(greatest_lane(mins), max_factor);
}

/* Try i of `tries` whole numbers around `exact`, within bounds. */
static ALWAYS_INLINE Floats factor_near(Floats exact, int i, int tries, int least, int most) {
    const Floats factor = exact + (i - 0.5f * (tries - 1));
    return nearest(lesser(greater(factor, splat(least)), splat(most)));
}

static ALWAYS_INLINE Line store_factors(Found *found, int first, const Tile *t, Kind kind,
                                        Line line, const SearchParams *p) {
    const Floats d = splat(f16_to_f32(found->d[0])), per_d = inverse(d);
    const Floats m = splat(-f16_to_f32(found->m[0])), per_m = inverse(m);
    const int most = p->max_factor, least = kind.has_min ? 0 : -most;
    Line best = {.error = splat(INFINITY)};
    for (int i = 0; i < p->scale_tries; i++) {
        const Floats scale = d * factor_near(line.scale * per_d, i, p->scale_tries, least, most);
        if (!kind.has_min) keep_better(&best, measure(t, kind, scale, best.min));
        for (int j = 0; kind.has_min && j < p->min_tries; j++) {
            const Floats exact = balanced_min(t, line, scale) * per_m;
            keep_better(&best,
                        measure(t, kind, scale, m * factor_near(exact, j, p->min_tries, 0, most)));
        }
    }
    const Floats scales = nearest(best.scale * per_d), mins = nearest(best.min * per_m);
    for (int l = 0; l < LANES; l++) {
        found->scale[first + l] = (int8_t)scales[l];
        if (kind.has_min) found->min[first + l] = (int8_t)mins[l];
    }
    return best;
}

static ALWAYS_INLINE void store_codes(int8_t *codes, const Tile *t, Kind kind, Line line) {
    const Floats per_step = inverse(line.scale);
    for (int i = 0; i < kind.group; i += 4) {
        Bits four = {0};
        for (int k = 0; k < 4; k++) {
            const Floats code = nearest_code(t, (t->x[i + k] - line.min) * per_step);
            four |= ((Bits) __builtin_convertvector(code, Mask) & 255) << 8 * k;
        }
        for (int l = 0; l < LANES; l++) memcpy(codes + l * kind.group + i, &(uint32_t){four[l]}, 4);
    }
}

static ALWAYS_INLINE void search(Found *found, Kind kind, const float *weights,
                                 const SearchParams *p) {
    const int tile_values = LANES * kind.group, n_tiles = MAX_BLOCK_VALUES / tile_values;
    Tile tiles[MAX_TILES];
    Line lines[MAX_TILES];
    for (int k = 0; k < n_tiles; k++) {
        load_tile(&tiles[k], kind, weights + k * tile_values, p);
        lines[k] = best_line(&tiles[k], kind, p);
    }
    if (p->max_factor) choose_units(found, lines, n_tiles, p->max_factor);
    for (int k = 0; k < n_tiles; k++) {
        const Line stored = p->max_factor
                                ? store_factors(found, k * LANES, &tiles[k], kind, lines[k], p)
                                : store_halves(found, k * LANES, &tiles[k], kind, lines[k]);
        store_codes(found->code + k * tile_values, &tiles[k], kind, stored);
    }
}

void FOR_THIS_ISA(qn_search)(Found *found, const float *weights, const SearchParams *params) {
    if (params->has_min)
        search(found, (Kind){32, true}, weights, params);
    else if (params->group == 32)
        search(found, (Kind){32, false}, weights, params);
    else
        search(found, (Kind){16, false}, weights, params);
}
