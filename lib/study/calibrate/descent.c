/* The search of descent.h, compiled once for each instruction set, with a row in each lane.
 *
 * Which scale suits a group is largely luck: its weights happen to lie near the steps. Feedback
 * moves the weights, so a scale found beforehand loses that luck. Here each candidate is instead
 * rounded with feedback from end to end, and the one that really costs least is kept. */
#include "study/calibrate/descent.h"

#include <math.h>

#include "quant/e4m3.h"
#include "quant/lanes.h"
#include "quant/search.h"

/* Candidates go through together, since each is one long chain of dependent steps. */
enum { TOGETHER = 4 };

/* Three times as many gain about 2%. */
enum { N_SCALES = 12, N_SCALES_WITH_MIN = 10, N_MINS = 2 * TOGETHER };

typedef struct Line {
    Floats scale, min;
} Line;

typedef struct Lanes {
    const Descent *d;
    const Scheme *scheme;
    Floats aims[SPAN], least, most, scale_unit, min_unit;
    float bounds[16], rises[16]; /* between the levels, if the type has any */
    Line best;
    Floats best_cost;
} Lanes;

static ALWAYS_INLINE Floats nearest_code(const Lanes *l, Floats steps) {
    const Codes *codes = &l->scheme->codes;
    Floats code = splat(codes->lowest);
    if (!codes->levels) return nearest(clamp(steps, code, splat(codes->highest)));
    for (int k = 1; k < codes->n_levels; k++)
        code += (Floats)((steps > l->bounds[k]) & (Mask)splat(l->rises[k]));
    return code;
}

/* Rounds the group to each of n lines. `codes`, unless NULL, gets those of the last. */
static ALWAYS_INLINE void descend(const Lanes *l, const Line *lines, int n, Floats *costs,
                                  float *codes) {
    const int size = l->d->type->group;
    Floats errors[SPAN][TOGETHER], per_step[TOGETHER];
    for (int c = 0; c < n; c++) {
        per_step[c] = inverse(lines[c].scale);
        costs[c] = splat(0);
    }
    for (int j = size - 1; j >= 0; j--) {
        Floats wanted[TOGETHER];
        for (int c = 0; c < n; c++) wanted[c] = l->aims[j] - lines[c].min;
        for (int i = size - 1; i > j; i--)
            for (int c = 0; c < n; c++) wanted[c] += l->d->feeds[j][i] * errors[i][c];
        for (int c = 0; c < n; c++) {
            const Floats code = nearest_code(l, wanted[c] * per_step[c]);
            const Floats stored = code * lines[c].scale, miss = wanted[c] - stored;
            errors[j][c] = l->aims[j] - lines[c].min - stored;
            costs[c] += l->d->pivots[j] * miss * miss;
            if (codes) store_floats(codes + j * TILE_WIDTH, code);
        }
    }
}

static void try_lines(Lanes *l, const Line *lines) {
    Floats costs[TOGETHER];
    descend(l, lines, TOGETHER, costs, NULL);
    for (int c = 0; c < TOGETHER; c++) {
        const Mask better = costs[c] < l->best_cost;
        l->best.scale = choose(better, lines[c].scale, l->best.scale);
        l->best.min = choose(better, lines[c].min, l->best.min);
        l->best_cost = choose(better, costs[c], l->best_cost);
    }
}

static Floats nearest_half(Floats x) {
    x = clamp(x, splat(-F16_MAX), splat(F16_MAX));
    const Floats normal = (Floats)(((Mask)x + 0x1000) & ~0x1fff);
    return choose(magnitude(x) < 0x1p-14f, nearest(x * 0x1p24f) * 0x1p-24f, normal);
}

/* Number i of n values that the type can store, spread over at least `width` around `middle`. */
static Floats storable(const Lanes *l, Floats unit, Floats middle, Floats width, int i, int n) {
    const Floats apart = greater(magnitude(width) / (float)n, magnitude(unit));
    const Floats value = middle + ((float)i - 0.5f * (float)(n - 1)) * apart;
    if (l->scheme->scaling == AS_HALVES) return nearest_half(value);
    const Floats lowest = splat(l->scheme->lowest_factor),
                 highest = splat(l->scheme->highest_factor);
    return unit * nearest(clamp(value * inverse(unit), lowest, highest));
}

/* Scales run from one at which the outermost weights overhang by about a step, to a little beyond
 * `fitting`, at which they just fit. */
static Floats scale_near(const Lanes *l, Floats fitting, int i, int n) {
    const Codes *codes = &l->scheme->codes;
    const float half =
        0.5f * (float)(codes->levels ? codes->n_levels - 1 : codes->highest - codes->lowest);
    const float low = half / (half + 1.1f), high = 1.08f;
    return storable(l, l->scale_unit, fitting * (0.5f * (low + high)), fitting * (high - low), i,
                    n);
}

/* Codes reach further on one side of zero, so each sign of the scale gives other candidates. */
static void search_scales(Lanes *l) {
    const float lowest = (float)l->scheme->codes.lowest, highest = (float)l->scheme->codes.highest;
    const Floats fitting[2] = {greater(l->most / highest, l->least / lowest),
                               lesser(l->most / lowest, l->least / highest)};
    for (int sign = 0; sign < (lowest == -highest ? 1 : 2); sign++) {
        for (int i = 0; i < N_SCALES; i += TOGETHER) {
            Line lines[TOGETHER];
            for (int c = 0; c < TOGETHER; c++)
                lines[c] = (Line){scale_near(l, fitting[sign], i + c, N_SCALES), splat(0)};
            try_lines(l, lines);
        }
    }
}

/* NVFP4 has few scales, and its largest weight may do as well at the code 8 as at 12. So these are
 * the neighbours of the one that just fits, most of them above it. */
static void search_e4m3(Lanes *l) {
    const Floats fitting = greater(l->most, -l->least) / (float)l->scheme->codes.highest;
    int first[LANES];
    for (int k = 0; k < LANES; k++)
        first[k] = MIN(MAX(e4m3_nearest(fitting[k]) - 3, 0), E4M3_HIGHEST + 1 - N_SCALES);
    for (int i = 0; i < N_SCALES; i += TOGETHER) {
        Line lines[TOGETHER] = {0};
        for (int c = 0; c < TOGETHER; c++)
            for (int k = 0; k < LANES; k++) lines[c].scale[k] = e4m3_scale(first[k] + i + c);
        try_lines(l, lines);
    }
}

static void search_scales_and_mins(Lanes *l) {
    const float highest = (float)l->scheme->codes.highest;
    /* A min that is stored as a factor cannot be positive. */
    const Floats least = l->scheme->scaling == AS_FACTORS ? lesser(l->least, splat(0)) : l->least;
    for (int i = 0; i < N_SCALES_WITH_MIN; i++) {
        const Floats scale = scale_near(l, (l->most - least) / highest, i, N_SCALES_WITH_MIN);
        const Floats centered = 0.5f * (l->most + least - scale * highest);
        Line lines[N_MINS];
        for (int k = 0; k < N_MINS; k++)
            lines[k] = (Line){scale, storable(l, l->min_unit, centered, scale, k, N_MINS)};
        for (int k = 0; k < N_MINS; k += TOGETHER) try_lines(l, lines + k);
    }
}

static void load_lanes(Lanes *l, int row) {
    const Descent *d = l->d;
    l->least = splat(INFINITY);
    l->most = splat(-INFINITY);
    for (int j = 0; j < d->type->group; j++) {
        l->aims[j] = load_floats(d->aims[j] + row);
        l->least = lesser(l->aims[j], l->least);
        l->most = greater(l->aims[j], l->most);
    }
    l->scale_unit = load_floats(d->scale_unit + row);
    l->min_unit = load_floats(d->min_unit + row);
    l->best = (Line){splat(0), splat(0)};
    l->best_cost = splat(INFINITY);
}

void FOR_THIS_ISA(qn_descend)(Descent *d) {
    Lanes l = {.d = d, .scheme = &qn_schemes[d->type->id]};
    const int8_t *levels = l.scheme->codes.levels;
    for (int k = 1; k < l.scheme->codes.n_levels; k++) {
        l.bounds[k] = 0.5f * (float)(levels[k - 1] + levels[k]);
        l.rises[k] = (float)(levels[k] - levels[k - 1]);
    }
    for (int row = 0; row < d->n_rows; row += LANES) {
        Floats cost;
        load_lanes(&l, row);
        if (d->type->has_min)
            search_scales_and_mins(&l);
        else if (l.scheme->scaling == AS_E4M3)
            search_e4m3(&l);
        else
            search_scales(&l);
        descend(&l, &l.best, 1, &cost, d->codes[0] + row);
        store_floats(d->scale + row, l.best.scale);
        store_floats(d->min + row, l.best.min);
    }
}
