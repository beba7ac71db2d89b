/* Both sides stream through a band of rows at a time, beside a fresh rounding of the checkpoint's.
 * A tensor is judged whole, by its scale, block by block and value by value, so that one wrong
 * weight shows among a hundred million. */
#include "study/check/values.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "quant/lanes.h"
#include "study/check/fresh.h"

enum { BAND_VALUES = 1 << 18 };

/* The largest error of a tensor that undoes a rescale. */
#define MOST_UNDOING 0.35

/* A thread's bands. Stored values may be twice as wide as floats, so they come last. */
enum { WANTED, FOUND, FRESH, STORED, N_BANDS = STORED + 2 };

/* One row of each side. */
typedef struct Row {
    int64_t index;
    const float *wanted, *found;
    const float *fresh;         /* NULL if the type's typical error stands in */
    double energy, fresh_error; /* for each value, on average */
} Row;

static void add_sums(Sums *to, Sums s) {
    *to = (Sums){to->error + s.error, to->energy + s.energy, to->shift + s.shift,
                 to->along + s.along};
}

Sums qn_sum_up(const float *wanted, const float *found, int64_t n) {
    Floats error = {0}, energy = {0}, shift = {0}, along = {0};
    for (int64_t i = 0; i < n; i += LANES) {
        Floats w = {0}, d = {0};
        if (i + LANES <= n) {
            memcpy(&w, wanted + i, sizeof(w));
            memcpy(&d, found + i, sizeof(d));
        } else {
            memcpy(&w, wanted + i, (n - i) * sizeof(float));
            memcpy(&d, found + i, (n - i) * sizeof(float));
        }
        d -= w;
        error += d * d;
        energy += w * w;
        shift += d;
        along += d * w;
    }
    Sums sums = {0};
    for (int l = 0; l < LANES; l++)
        add_sums(&sums, (Sums){error[l], energy[l], shift[l], along[l]});
    return sums;
}

/* Given importances, a quantizer will cut short a large weight whose input is never large, and the
 * IQ types will flip its sign. This takes the worst such errors out of the sums. */
static void forgive(Sums *s, const float *wanted, const float *found, int64_t n,
                    const TypeLimits *limits) {
    int count = limits->n_forgiven;
    float peak = 0;
    for (float above = INFINITY; count--;) {
        float most = 0, weight = 0;
        for (int64_t i = 0; i < n; i++) {
            const float lost = wanted[i] < 0 ? found[i] - wanted[i] : wanted[i] - found[i];
            peak = MAX(peak, fabsf(wanted[i]));
            if (!(lost > most && lost < above && lost < 2.5f * fabsf(wanted[i]))) continue;
            most = lost;
            weight = fabsf(wanted[i]);
        }
        s->error -= most * most;
        s->along += most * weight;
        above = most;
    }
    s->error -= MIN(limits->spill * peak * peak, s->error);
}

/* Whether a value that is far off may only have been clipped, or is left to the test of order. A
 * group whose values are all of one size shows neither. */
static bool is_excused(const TypeLimits *limits, const Row *row, int64_t at) {
    const float *group = row->found + at / limits->group * limits->group;
    float least = INFINITY, most = 0;
    for (int i = 0; i < limits->group; i++) {
        least = MIN(least, fabsf(group[i]));
        most = MAX(most, fabsf(group[i]));
    }
    if (least == most) return false;
    if (limits->keeps == KEEPS_ORDER) return true;
    const float wanted = row->wanted[at], found = row->found[at];
    const bool clipped = 2 * fabsf(found) >= most && fabsf(found) < fabsf(wanted);
    return clipped && limits->n_forgiven && (found * wanted > 0 || limits->spill);
}

/* Whether another value of its run of eight is nearly as large. A codebook has few entries with two
 * large levels, so one of them may have to go. */
static bool has_rival(const float *wanted, int64_t at) {
    for (int64_t i = at / 8 * 8; i < at / 8 * 8 + 8; i++)
        if (i != at && fabsf(wanted[i]) > 0.45f * fabsf(wanted[at])) return true;
    return false;
}

/* How many times the usual limit a value may be off by; infinite unless it is lost. It is lost if
 * it was large in its block and is gone or has the wrong sign, or if it has far outgrown the block.
 */
static double room_for(const TypeLimits *limits, const Row *row, int64_t at, float peak) {
    const float wanted = fabsf(row->wanted[at]), found = fabsf(row->found[at]);
    const bool opposite = row->found[at] * row->wanted[at] < 0;
    const bool gone = wanted > peak / 4 && found < wanted / 4;
    const bool flipped = wanted > peak / 2 && opposite && !limits->spill;
    const bool grown = found > MAX(4 * wanted, 2 * peak);
    if (!(gone || flipped || grown) || is_excused(limits, row, at)) return INFINITY;

    /* Calibration may need a large new weight, but not the loss of one. */
    if (!gone) return limits->upstream > 0 ? 8 : 1;
    if (limits->spill && has_rival(row->wanted, at)) return 4;

    /* A search that has to flip one of eight signs takes the least important, and shrinks it. */
    return opposite && limits->n_forgiven && limits->keeps == KEEPS_SEVEN_SIGNS ? 3 : 1;
}

static void find_lost_values(const TypeLimits *limits, const Row *row, int64_t first, int64_t n,
                             double allowed, Tally *t) {
    float peak = 0;
    for (int64_t i = first; i < first + n; i++) peak = MAX(peak, fabsf(row->wanted[i]));
    for (int64_t i = first; i < first + n; i++) {
        const double error = row->found[i] - row->wanted[i];
        if (error * error <= t->loss * allowed) continue;
        const double fresh = row->fresh ? row->fresh[i] - row->wanted[i] : 0;
        const double limit = MAX(allowed * room_for(limits, row, i, peak), 4 * fresh * fresh);
        if (!(error * error > t->loss * limit)) continue;
        t->loss = error * error / limit;
        t->lost = (Spot){row->index, i, row->wanted[i], row->found[i]};
    }
}

/* A block is measured against the row's average where that is more than its own, since some
 * quantizers move error from the columns that matter to those that do not. Returns whether it
 * passes. */
static bool judge_block(const TypeLimits *limits, const Row *row, int64_t first, int64_t n,
                        Tally *t) {
    const float *wanted = row->wanted + first, *found = row->found + first;
    Sums s = qn_sum_up(wanted, found, n);
    const double own_fresh =
        row->fresh ? qn_sum_up(wanted, row->fresh + first, n).error : limits->typical * s.energy;
    const double energy = MAX(s.energy, row->energy * (double)n);
    const double fresh = MAX(own_fresh, row->fresh_error * (double)n);
    const double floor = limits->floor * (double)n;

    /* Few blocks can hold a value that is anywhere near its limit. */
    const double allowed = qn_value_limit(limits, row->fresh_error, row->energy);
    if (s.error > MAX(t->loss, 0.1) * allowed) find_lost_values(limits, row, first, n, allowed, t);

    /* Two faults have a shape that noise does not, and so tighter limits: a block of zeros, and one
     * that is a larger copy of the checkpoint's. The second could pass for a repair. */
    double limit = qn_block_limit(limits, fresh, energy) + floor;
    const double product = s.energy + s.along, found_energy = product + s.along + s.error;
    const bool enlarged = s.along > 0 && product * product > 0.9 * s.energy * found_energy;
    if (enlarged && limits->upstream > 0)
        limit = MIN(limit, s.energy + 2 * (fresh + limits->upstream * energy) + floor);
    if (found_energy < s.energy * 1e-4)
        limit = MIN(limit, 0.5 * s.energy + own_fresh + floor);
    else if (limits->n_forgiven && s.error > MIN(limit, 4 * (fresh + limits->upstream * energy)))
        forgive(&s, wanted, found, n, limits);
    add_sums(&t->sums, s);
    t->fresh_error += own_fresh;

    /* Keep the block that is nearest to its limit, or furthest past it. */
    if (s.error > 0 && s.error * t->block_limit >= t->block_error * limit) {
        t->block_error = s.error / energy;
        t->block_limit = limit / energy;
    }
    return s.error <= limit;
}

static void judge_row(const TensorPair *p, Row *row, Tally *t) {
    const TypeLimits *limits = &p->limits;
    const int64_t cols = p->wanted->dims[0], n_blocks = MAX(cols / limits->block_values, 1);
    const Sums fresh = qn_sum_up(row->wanted, row->fresh ? row->fresh : row->wanted, cols);
    row->energy = MAX(fresh.energy / (double)cols, row->energy);
    row->fresh_error = row->fresh ? fresh.error / (double)cols : limits->typical * row->energy;

    bool passes = true;
    for (int64_t i = 0; i < n_blocks; i++) {
        const int64_t first = i * limits->block_values;
        const int64_t n = i + 1 < n_blocks ? limits->block_values : cols - first;
        passes &= judge_block(limits, row, first, n, t);
    }
    if (!passes) {
        if (!t->n_bad_rows) t->first_bad_row = row->index;
        t->n_bad_rows++;
    }

    if (limits->keeps == KEEPS_NOTHING) return;
    int64_t at = 0;
    const int64_t count = qn_count_misplaced(p->found->type, row->wanted, row->found, cols, &at);
    if (count && !t->n_misplaced)
        t->misplaced = (Spot){row->index, at, row->wanted[at], row->found[at]};
    t->n_misplaced += count;
}

static float *band_of(const Comparer *c, int thread, int index) {
    return c->space + (N_BANDS * (size_t)thread + index) * c->band_values;
}

static float *read_rounded(const Comparer *c, int thread, bool of_file, int64_t first,
                           int64_t count) {
    const RoundedRows *r = c->rounded;
    const int64_t cols = r->tensor->dims[0], row = r->first + first;
    float *values = band_of(c, thread, of_file ? FOUND : WANTED);
    float *stored = band_of(c, thread, STORED);
    if (of_file) {
        qn_decode(r->type, values, r->bytes + type_bytes(r->type, row * cols), count * cols);
    } else {
        qn_source_read(r->source, r->tensor, row, count, stored);
        qn_decode(r->tensor->type, values, stored, count * cols);
    }
    return values;
}

float *qn_read_rows(const Comparer *c, int thread, bool of_file, int64_t first, int64_t count) {
    if (c->rounded) return read_rounded(c, thread, of_file, first, count);
    const TensorPair *p = &c->pair;
    const GgufTensor *t = of_file ? p->found : p->wanted;
    const int64_t matrix = first / p->rows, within = first % p->rows;
    const int64_t row = matrix * t->dims[1] + within + (of_file ? p->first_row : 0);
    assert(count <= c->band_rows && within + count <= p->rows);
    float *values = band_of(c, thread, of_file ? FOUND : WANTED);
    float *stored = band_of(c, thread, STORED);
    qn_source_read(of_file ? c->check->file : c->check->checkpoint, t, row, count, stored);
    qn_decode(t->type, values, stored, count * t->dims[0]);
    if (!of_file) qn_rescale_apply(p->rescale, p->found, values, count);
    return values;
}

/* NULL for floats, whose error is known. */
static const float *round_rows(const Comparer *c, int thread, const float *wanted, size_t n) {
    const WeightType *type = c->pair.found->type;
    if (!type->unpack) return NULL;
    float *fresh = band_of(c, thread, FRESH), *stored = band_of(c, thread, STORED);
    memcpy(fresh, wanted, n * sizeof(float));
    qn_round_afresh(type, stored, fresh, n);
    qn_decode(type, fresh, stored, n);
    return fresh;
}

static void compare_band(void *arg, int task, int thread) {
    const Comparer *c = arg;
    const TensorPair *p = &c->pair;
    const int64_t cols = p->wanted->dims[0], start = task % c->bands * c->band_rows;
    const int64_t first = task / c->bands * p->rows + start;
    const int64_t count = MIN(c->band_rows, p->rows - start);
    const float *wanted = qn_read_rows(c, thread, false, first, count);
    const float *found = qn_read_rows(c, thread, true, first, count);
    const float *fresh = round_rows(c, thread, wanted, count * cols);

    /* The repairs of calibration are no smaller in a row of small weights. */
    const double least_energy =
        p->limits.upstream > 0
            ? qn_sum_up(wanted, wanted, count * cols).energy / (double)(count * cols)
            : 0;
    Tally tally = {0};
    for (int64_t i = 0; i < count; i++) {
        Row row = {first + i, wanted + i * cols, found + i * cols,
                   .fresh = fresh ? fresh + i * cols : NULL, .energy = least_energy};
        judge_row(p, &row, &tally);
    }
    c->tallies[task] = tally;
}

static void add_tally(Tally *all, const Tally *t) {
    add_sums(&all->sums, t->sums);
    all->fresh_error += t->fresh_error;
    if (t->block_error > 0 &&
        !(t->block_error * all->block_limit < all->block_error * t->block_limit)) {
        all->block_error = t->block_error;
        all->block_limit = t->block_limit;
    }
    if (!all->n_bad_rows) all->first_bad_row = t->first_bad_row;
    all->n_bad_rows += t->n_bad_rows;
    if (t->loss > all->loss) all->lost = t->lost;
    all->loss = MAX(all->loss, t->loss);
    if (!all->n_misplaced) all->misplaced = t->misplaced;
    all->n_misplaced += t->n_misplaced;
}

/* Infinite where something is not a number. */
static double relative(double error, double energy) {
    if (error <= 0) return 0;
    return error > 0 && energy > 0 ? error / energy : INFINITY;
}

/* Compares `n_matrices` of the pair's, and sums up. Free c->space even on failure. */
static QuernStatus compare(Comparer *c, int64_t n_matrices, Pool *pool, Tally *all,
                           QuernError *err) {
    const int64_t cols = c->pair.wanted->dims[0];
    c->band_rows = MIN(MAX(BAND_VALUES / cols, 1), c->pair.rows);
    c->bands = DIV_UP(c->pair.rows, c->band_rows);
    c->band_values = c->band_rows * cols;
    const size_t n_tasks = c->bands * n_matrices;
    c->space = malloc(N_BANDS * c->band_values * qn_pool_threads(pool) * sizeof(float));
    c->tallies = calloc(n_tasks, sizeof(Tally));
    const bool room = c->space && c->tallies && n_tasks <= INT32_MAX;
    if (room) qn_pool_deal(pool, (int)n_tasks, compare_band, c);
    for (size_t i = 0; room && i < n_tasks; i++) add_tally(all, &c->tallies[i]);
    free(c->tallies);
    return room ? QUERN_OK : FAIL_MEMORY(err);
}

/* The tally is of `count` values, which stand for `total`. */
static void judge(TensorResult *r, const TensorPair *p, const Tally *all, double count,
                  double total) {
    const double energy = all->sums.energy, fresh = relative(all->fresh_error, energy);
    const double floor = qn_tensor_floor(&p->limits, energy / count);
    const bool small = total < 16 * MAX_BLOCK_VALUES;
    *r = (TensorResult){
        .source = p->wanted,
        .type = p->found->type,
        .error = relative(all->sums.error - floor * count, energy),
        .fresh_error = fresh,
        .limit = (small ? qn_block_limit : qn_tensor_limit)(&p->limits, fresh, 1),
        .worst = isnan(all->sums.error) ? INFINITY : all->block_error,
        .worst_limit = all->block_limit,
        .loss = all->loss,
        .n_misplaced = all->n_misplaced,
        .scale = energy > 0 ? 1 + all->sums.along / energy : 1,
        .source_is_quantized = p->wanted->type->unpack,
    };
    memcpy(r->name, p->found->name, sizeof(r->name));
    qn_scale_limits(&p->limits, fresh, total, &r->least_scale, &r->most_scale);
    r->failed =
        r->error > r->limit || all->n_bad_rows || all->loss > 1 || all->n_misplaced || is_scaled(r);
}

static void report(const Comparer *c, const Tally *all) {
    const TensorPair *p = &c->pair;
    const int64_t *dims = p->wanted->dims;
    const double count = (double)(dims[0] * p->rows * dims[2] * dims[3]);
    TensorResult *r = &c->check->result->tensors[c->check->result->n_tensors++];
    judge(r, p, all, count, count);
    if (r->failed && p->undoes_rescale && r->error < MOST_UNDOING) {
        qn_note(c->check, r->name,
                "it makes up for the rescaled embeddings, so its layer's output judges it");
        r->failed = false;
    }
    if (r->failed) qn_diagnose(c, all, r, count);
}

QuernStatus qn_compare_values(Check *check, const TensorPair *pair, QuernError *err) {
    const int64_t *dims = pair->wanted->dims;
    Comparer c = {.check = check, .pair = *pair};
    Tally all = {0};
    const QuernStatus status = compare(&c, dims[2] * dims[3], check->pool, &all, err);
    if (!status) report(&c, &all);
    free(c.space);
    return status;
}

QuernStatus qn_vet_rows(TensorResult *result, const RoundedRows *rows, Pool *pool,
                        QuernError *err) {
    const GgufTensor *t = rows->tensor;
    GgufTensor found = *t;
    found.type = rows->type;
    const TypeLimits limits =
        qn_type_limits(rows->type, METHOD_CALIBRATED, upstream_of(t, rows->coarsest));
    Comparer c = {.rounded = rows, .pair = {t, &found, rows->count, .limits = limits}};
    Tally all = {0};
    const QuernStatus status = compare(&c, 1, pool, &all, err);
    const double cols = (double)t->dims[0];
    if (!status)
        judge(result, &c.pair, &all, cols * (double)rows->count, cols * (double)tensor_rows(t));
    free(c.space);
    return status;
}
