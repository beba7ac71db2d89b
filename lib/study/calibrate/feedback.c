/* Error feedback, as in GPTQ. Groups are rounded from the metric's last place to its first. In the
 * tile, each finished place holds its errors, and their pull on the places still to come is a
 * matrix product. */
#include "study/calibrate/feedback.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "quant/e4m3.h"
#include "quant/search.h"
#include "study/calibrate/blas.h"
#include "study/calibrate/descent.h"

/* Places that take the pull of all the finished ones in one product. */
enum { BATCH = 128 };

/* The weights of a codebook's entry. IQ1_S has four in a unit, which may come in any order. */
enum { LONGEST_RUN = 8 };

struct Rounder {
    const Metric *metric;
    const Scheme *scheme;
    float *tile;
    Found *found; /* for each row, one for every MAX_BLOCK_VALUES columns */
    float pulls[BATCH][TILE_WIDTH];
    float costs[TILE_WIDTH]; /* of the rows so far, if their scales are fixed */
    Descent d;
};

Rounder *qn_rounder_new(int cols) {
    Rounder *r = calloc(1, sizeof(*r));
    if (!r) return NULL;
    r->tile = calloc(cols, TILE_WIDTH * sizeof(float));
    r->found = calloc(DIV_UP(cols, MAX_BLOCK_VALUES), TILE_WIDTH * sizeof(Found));
    if (r->tile && r->found) return r;
    qn_rounder_free(r);
    return NULL;
}

void qn_rounder_free(Rounder *r) {
    if (!r) return;
    free(r->tile);
    free(r->found);
    free(r);
}

float *qn_rounder_tile(Rounder *r) {
    return r->tile;
}

Grain qn_grain(const WeightType *type) {
    return (Grain){type->group, MIN(qn_codes(type)->unit, LONGEST_RUN)};
}

bool qn_is_trained_for(const WeightType *type, const float *weights, size_t n) {
    if (!qn_is_ternary(type)) return false;
    for (size_t at = 0; at < n; at += type->block_values) {
        uint8_t block[MAX_BLOCK_VALUES];
        float x[MAX_BLOCK_VALUES];
        for (int i = 0; i < type->block_values; i++)
            x[i] = MAX(MIN(weights[at + i], type->limit), -type->limit);
        type->encode(block, x, type->block_values);
        qn_decode(type, x, block, type->block_values);
        for (int i = 0; i < type->block_values; i++)
            if (x[i] != weights[at + i]) return false;
    }
    return true;
}

static Found *found_at(const Rounder *r, int row, int column) {
    return &r->found[(size_t)(column / MAX_BLOCK_VALUES) * TILE_WIDTH + row];
}

/* Powers of two leave few scales worth trying, and the spans of a block that has one scale are
 * rounded far apart. So those scales are found beforehand. */
static bool scales_are_fixed(const Scheme *scheme) {
    return scheme->scaling == AS_POWER || scheme->scaling == AS_BLOCK_HALF;
}

static void fix_scales(const Rounder *r, Found *found, const float *row, int first) {
    float weights[MAX_BLOCK_VALUES] = {0}, importance[MAX_BLOCK_VALUES] = {0};
    const size_t size = MIN(r->metric->cols - first, MAX_BLOCK_VALUES) * sizeof(float);
    qn_find_scales(r->d.type, found, memcpy(weights, row + first, size),
                   memcpy(importance, r->metric->importance + first, size));
}

static void stretch_scales(const Rounder *r, Found *found, float stretch) {
    const WeightType *type = r->d.type;
    for (int i = 0; i < MAX_BLOCK_VALUES / type->block_values; i++)
        found->d[i] = finite_half(f16_to_f32(found->d[i]) * stretch);
    for (int g = 0; g < MAX_BLOCK_VALUES / type->group; g++)
        found->scale[g] = f16_to_f32(found->d[g * type->group / type->block_values]);
}

/* Subnormal halves are coarse, so this rounds up. */
static uint16_t half_above(float value) {
    const uint16_t half = f32_to_f16(MIN(value, F16_MAX));
    return f16_to_f32(half) < MIN(value, F16_MAX) ? half + 1 : half;
}

/* A block's two halves, whose multiples have to reach its widest group, and a little further,
 * since feedback widens groups. */
static void fix_units(const Rounder *r, Found *found, const float *block) {
    const WeightType *type = r->d.type;
    const Codes *codes = &r->scheme->codes;
    float scale = 0, min = 0;
    for (int first = 0; first < MAX_BLOCK_VALUES; first += type->group) {
        float least = 0, most = 0;
        for (int i = first; i < first + type->group; i++) {
            least = MIN(block[i], least);
            most = MAX(block[i], most);
        }
        scale = MAX(scale, type->has_min ? (most - least) / (float)codes->highest
                                         : MAX(most, -least) / (float)-codes->lowest);
        min = MAX(min, -least);
    }
    const float per_factor = 1.03f / (float)r->scheme->highest_factor;
    found->d[0] = half_above(scale * per_factor);
    found->m[0] = half_above(min * per_factor);
}

static void prepare_blocks(const Rounder *r, const float *row, int index, float stretch) {
    for (int first = 0; first < r->metric->cols; first += MAX_BLOCK_VALUES) {
        Found *found = found_at(r, index, first);
        if (scales_are_fixed(r->scheme) || r->scheme->codes.unit > 1)
            fix_scales(r, found, row, first);
        else if (r->scheme->scaling == AS_FACTORS)
            fix_units(r, found, row + first);
        if (stretch != 1) stretch_scales(r, found, stretch);
    }
}

/* Adds what the finished places from `from` to `to` ask of the n places from `first` on. */
static void add_pull(const Rounder *r, float *pull, int first, int n, int from, int to) {
    const Metric *m = r->metric;
    if (from == to) return;
    qn_add_product(pull, TILE_WIDTH, n, r->d.n_rows, to - from, 1,
                   (Operand){m->lower + (size_t)from * m->cols + first, m->cols, true},
                   (Operand){r->tile + (size_t)from * TILE_WIDTH, TILE_WIDTH, false});
}

static void add_scaled(float *restrict to, const float *restrict from, float factor) {
    for (int row = 0; row < TILE_WIDTH; row++) to[row] += factor * from[row];
}

/* Turns the pull on places `first` to `end` of the group into the shifts that would cancel it. */
static void cancel_pull(const Descent *d, float (*pull)[TILE_WIDTH], int first, int end) {
    for (int j = end - 1; j >= first; j--)
        for (int i = j + 1; i < end; i++) add_scaled(pull[j], pull[i], -d->feeds[j][i]);
}

static int8_t factor_of(float value, float unit) {
    return (int8_t)(unit != 0 ? lrintf(value / unit) : 0);
}

static void search_group(Rounder *r, int column) {
    Descent *d = &r->d;
    const bool as_factors = r->scheme->scaling == AS_FACTORS;
    const int g = column % MAX_BLOCK_VALUES / d->type->group;
    for (int row = 0; row < d->n_rows; row++) {
        d->scale_unit[row] = as_factors ? f16_to_f32(found_at(r, row, column)->d[0]) : 0;
        d->min_unit[row] = as_factors ? -f16_to_f32(found_at(r, row, column)->m[0]) : 0;
    }
#ifdef __x86_64__
    (__builtin_cpu_supports("avx2") ? qn_descend_avx2 : qn_descend_base)(d);
#else
    qn_descend_base(d);
#endif
    for (int row = 0; row < d->n_rows; row++) {
        Found *found = found_at(r, row, column);
        if (as_factors) {
            found->scale_factor[g] = factor_of(d->scale[row], d->scale_unit[row]);
            found->min_factor[g] = factor_of(d->min[row], d->min_unit[row]);
        } else if (r->scheme->scaling == AS_E4M3) {
            found->scale_factor[g] = (int8_t)e4m3_nearest(d->scale[row]);
        } else {
            found->d[g] = f32_to_f16(d->scale[row]);
            found->m[g] = f32_to_f16(d->min[row]);
        }
    }
}

/* Rounds the unit that starts at place `first` of the group, and adds its pull on those before. */
static void round_unit(Descent *d, float (*pull)[TILE_WIDTH], float (*errors)[TILE_WIDTH],
                       int first, int unit) {
    float importance[SPAN] = {0};
    for (int i = 0; i < unit; i++)
        for (int j = first; j <= first + i; j++) {
            const float feed = j < first + i ? d->feeds[j][first + i] : 1;
            importance[i] += feed * feed * d->pivots[j];
        }
    cancel_pull(d, pull, first, first + unit);
    for (int row = 0; row < d->n_rows; row++) {
        const float per_step = fabsf(d->scale[row]) > 0x1p-100f ? 1 / d->scale[row] : 0;
        float steps[SPAN];
        int8_t codes[SPAN];
        for (int i = 0; i < unit; i++) {
            const float exact = (d->aims[first + i][row] + pull[first + i][row]) * per_step;
            steps[i] = MAX(MIN(exact, 256), -256);
        }
        qn_round_codes(d->type, codes, steps, importance, unit);
        for (int i = 0; i < unit; i++) {
            d->codes[first + i][row] = codes[i];
            errors[first + i][row] = d->aims[first + i][row] - d->scale[row] * (float)codes[i];
        }
    }
    for (int j = 0; j < first; j++)
        for (int i = first; i < first + unit; i++) add_scaled(pull[j], errors[i], d->feeds[j][i]);
}

/* Rounds the group to the scales in `d`, and adds what that costs each row. */
static void round_units(Descent *d, float *restrict costs) {
    const int size = d->type->group, unit = qn_codes(d->type)->unit;
    float pull[SPAN][TILE_WIDTH], errors[SPAN][TILE_WIDTH];
    memset(pull, 0, size * sizeof(pull[0]));
    memset(errors, 0, size * sizeof(errors[0]));
    memset(d->min, 0, sizeof(d->min));
    for (int first = size - unit; first >= 0; first -= unit)
        round_unit(d, pull, errors, first, unit);
    for (int j = 0; j < size; j++) {
        for (int i = j + 1; i < size; i++) add_scaled(errors[j], errors[i], d->feeds[j][i]);
        for (int row = 0; row < TILE_WIDTH; row++)
            costs[row] += d->pivots[j] * errors[j][row] * errors[j][row];
    }
}

static void round_to_fixed_scales(Rounder *r, int column) {
    Descent *d = &r->d;
    for (int row = 0; row < d->n_rows; row++)
        d->scale[row] = found_at(r, row, column)->scale[column % MAX_BLOCK_VALUES / d->type->group];
    round_units(d, r->costs);
}

/* For a codebook, what descent.c does for free codes: the factor that was found beforehand
 * and its neighbours are each rounded with feedback, and the one that really costs least is kept.
 * That lowers the cost by 6 to 8%; more neighbours gain another 1%. */
static void search_factors(Rounder *r, int column) {
    Descent *d = &r->d;
    const int size = d->type->group, g = column % MAX_BLOCK_VALUES / size;
    const int n_factors = r->scheme->highest_factor + 1, tries = n_factors > 8 ? 5 : 3;
    int first[TILE_WIDTH] = {0};
    float least[TILE_WIDTH] = {0}, kept[TILE_WIDTH][SPAN];
    for (int row = 0; row < d->n_rows; row++) {
        const int lowest = found_at(r, row, column)->scale_factor[g] - tries / 2;
        first[row] = MIN(MAX(lowest, 0), n_factors - tries);
    }
    for (int k = 0; k < tries; k++) {
        float costs[TILE_WIDTH] = {0};
        for (int row = 0; row < d->n_rows; row++)
            d->scale[row] =
                scale_of_factor(r->scheme, found_at(r, row, column)->d[0], first[row] + k);
        round_units(d, costs);
        for (int row = 0; row < d->n_rows; row++) {
            if (k > 0 && !(costs[row] < least[row])) continue;
            least[row] = costs[row];
            found_at(r, row, column)->scale_factor[g] = (int8_t)(first[row] + k);
            for (int j = 0; j < size; j++) kept[row][j] = d->codes[j][row];
        }
    }
    for (int row = 0; row < d->n_rows; row++) {
        const Found *found = found_at(r, row, column);
        d->scale[row] = scale_of_factor(r->scheme, found->d[0], found->scale_factor[g]);
        for (int j = 0; j < size; j++) d->codes[j][row] = kept[row][j];
    }
}

static void round_group(Rounder *r, int first, float (*pull)[TILE_WIDTH]) {
    const Metric *m = r->metric;
    Descent *d = &r->d;
    const int size = d->type->group, *columns = m->columns + first;
    float *weights = r->tile + (size_t)first * TILE_WIDTH;
    d->pivots = m->pivots + first;
    for (int i = 0; i < size; i++)
        for (int j = 0; j < i; j++)
            d->feeds[j][i] = m->lower[(size_t)(first + i) * m->cols + first + j];
    cancel_pull(d, pull, 0, size);
    for (int j = 0; j < size; j++)
        for (int row = 0; row < TILE_WIDTH; row++)
            d->aims[j][row] = weights[j * TILE_WIDTH + row] + pull[j][row];

    if (scales_are_fixed(r->scheme))
        round_to_fixed_scales(r, columns[0]);
    else if (r->scheme->codes.unit > 1)
        search_factors(r, columns[0]);
    else
        search_group(r, columns[0]);

    for (int row = 0; row < d->n_rows; row++) {
        int8_t *codes = found_at(r, row, columns[0])->code;
        for (int j = 0; j < size; j++) {
            codes[columns[j] % MAX_BLOCK_VALUES] = (int8_t)d->codes[j][row];
            weights[j * TILE_WIDTH + row] -= d->scale[row] * d->codes[j][row] + d->min[row];
        }
    }
}

static void round_tile(Rounder *r, const float *rows, float stretch) {
    const Metric *m = r->metric;
    const int size = r->d.type->group;
    for (int row = 0; row < r->d.n_rows; row++)
        prepare_blocks(r, rows + (size_t)row * m->cols, row, stretch);
    qn_metric_load(m, r->tile, rows, r->d.n_rows);
    memset(r->costs, 0, sizeof(r->costs));

    for (int end = m->cols; end > 0; end -= BATCH) {
        const int start = MAX(end - BATCH, 0);
        memset(r->pulls, 0, sizeof(r->pulls));
        add_pull(r, r->pulls[0], start, end - start, end, m->cols);
        for (int first = end - size; first >= start; first -= size) {
            add_pull(r, r->pulls[first - start], first, size, first + size, end);
            round_group(r, first, r->pulls + (first - start));
        }
    }
}

static void pack_row(const Rounder *r, int row, uint8_t *blocks) {
    const WeightType *type = r->d.type;
    for (int at = 0; at < r->metric->cols; at += type->block_values, blocks += type->block_bytes)
        qn_pack_block(type, blocks, found_at(r, row, at),
                      at % MAX_BLOCK_VALUES / type->block_values);
}

void qn_round_rows(Rounder *r, const Metric *m, const WeightType *type, const float *rows,
                   int n_rows, uint8_t *blocks) {
    assert(m->usable && n_rows <= TILE_WIDTH);
    r->metric = m;
    r->scheme = &qn_schemes[type->id];
    r->d.type = type;
    r->d.n_rows = n_rows;

    /* With two to four codes, errors are so large that their feedback calls for wider scales. How
     * much wider depends on the metric, so each row keeps the best of a few. */
    static const float stretches[] = {1, 1.08f, 1.18f};
    float least[TILE_WIDTH] = {0};
    for (size_t k = 0; k < (qn_is_ternary(type) ? COUNT(stretches) : 1); k++) {
        round_tile(r, rows, stretches[k]);
        for (int row = 0; row < n_rows; row++) {
            if (k > 0 && !(r->costs[row] < least[row])) continue;
            least[row] = r->costs[row];
            pack_row(r, row, blocks + type_bytes(type, (size_t)row * m->cols));
        }
    }
}
