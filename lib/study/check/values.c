/* Both sides stream through a band of rows at a time. A tensor is judged whole, by its scale, and
 * by its worst stretch, so that two swapped rows show among a hundred thousand. */
#include "study/check/values.h"

#include <math.h>
#include <stdlib.h>

#include "quant/lanes.h"

enum { BAND_VALUES = 1 << 18, STRETCH = 256 };

typedef struct Sums {
    double error, energy, shift, along; /* of d * d, w * w, d and d * w, where d is found - w */
} Sums;

typedef struct Tally {
    Sums sums;
    double worst;
    int64_t n_bad_rows, first_bad_row; /* counted through all the matrices */
} Tally;

typedef struct Comparer {
    Check *check;
    Pair pair;
    int64_t band_rows, bands; /* in each matrix */
    size_t band_values;
    float *space; /* for each thread, a band of each side and one of stored bytes */
    Tally *tallies;
} Comparer;

static void add_sums(Sums *to, Sums s) {
    *to = (Sums){to->error + s.error, to->energy + s.energy, to->shift + s.shift,
                 to->along + s.along};
}

static Sums sum_up(const float *wanted, const float *found, int64_t n) {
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

/* Infinite where something is not a number. */
static double relative_error(const Pair *p, double error, double energy, double count) {
    const double counted = error - p->limits.floor * count;
    return counted <= 0 ? 0 : counted > 0 && energy > 0 ? counted / energy : INFINITY;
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

/* A stretch is measured against the row's usual size if that is more than its own, since some
 * quantizers move error from the columns that matter to those that do not. */
static double worst_stretch(const Pair *p, const float *wanted, const float *found, Sums *total) {
    const int64_t cols = p->wanted->dims[0], n_stretches = MAX(cols / STRETCH, 1);
    const double usual = sum_up(wanted, wanted, cols).energy / (double)cols;
    double worst = 0;
    for (int64_t i = 0; i < n_stretches; i++) {
        const int64_t first = i * STRETCH, n = i + 1 < n_stretches ? STRETCH : cols - first;
        Sums s = sum_up(wanted + first, found + first, n);
        const double energy = MAX(s.energy, usual * (double)n);
        const bool emptied = s.energy + 2 * s.along + s.error < s.energy / 100;
        if (s.error > p->limits.tensor * energy && !emptied)
            forgive(&s, wanted + first, found + first, n, &p->limits);
        const double error = relative_error(p, s.error, energy, (double)n);
        worst = MAX(worst, error);
        add_sums(total, s);
    }
    return worst;
}

static float *band_of(const Comparer *c, int thread, int index) {
    return c->space + (4 * (size_t)thread + index) * c->band_values;
}

/* Rows are counted through the matrices, and must lie in one of them. */
static const float *read_rows(const Comparer *c, int thread, bool of_file, int64_t first,
                              int64_t count) {
    const Pair *p = &c->pair;
    const GgufTensor *t = of_file ? p->found : p->wanted;
    const int64_t row = first / p->rows * t->dims[1] + first % p->rows + of_file * p->first_row;
    float *values = band_of(c, thread, of_file), *stored = band_of(c, thread, 2);
    qn_source_read(of_file ? c->check->file : c->check->checkpoint, t, row, count, stored);
    qn_decode(t->type, values, stored, count * t->dims[0]);
    if (!of_file) qn_trade_apply(p->trade, p->found, values, count);
    return values;
}

static void compare_band(void *arg, int task, int thread) {
    const Comparer *c = arg;
    const Pair *p = &c->pair;
    const int64_t cols = p->wanted->dims[0], start = task % c->bands * c->band_rows;
    const int64_t first = task / c->bands * p->rows + start;
    const int64_t count = MIN(c->band_rows, p->rows - start);
    const float *wanted = read_rows(c, thread, false, first, count);
    const float *found = read_rows(c, thread, true, first, count);
    Tally tally = {0};
    for (int64_t i = 0; i < count; i++) {
        const double worst = worst_stretch(p, wanted + i * cols, found + i * cols, &tally.sums);
        tally.worst = MAX(tally.worst, worst);
        if (worst > p->limits.stretch && !tally.n_bad_rows++) tally.first_bad_row = first + i;
    }
    c->tallies[task] = tally;
}

/* Saying what went wrong */

/* The row of the same matrix of the checkpoint that a row of the file is nearest to, if it is near
 * enough to be that row; otherwise -1. */
static int64_t find_row(const Comparer *c, int64_t row) {
    const Pair *p = &c->pair;
    const int64_t cols = p->wanted->dims[0], base = row - row % p->rows;
    const float *found = read_rows(c, 0, true, row, 1);
    double least = MIN(p->limits.stretch, 0.6);
    int64_t nearest = -1;
    for (int64_t start = 0; start < p->rows; start += c->band_rows) {
        const int64_t count = MIN(c->band_rows, p->rows - start);
        const float *wanted = read_rows(c, 0, false, base + start, count);
        for (int64_t i = 0; i < count; i++) {
            const Sums s = sum_up(wanted + i * cols, found, cols);
            const double error = relative_error(p, s.error, s.energy, (double)cols);
            if (error >= least) continue;
            least = error;
            nearest = base + start + i;
        }
    }
    return nearest == row ? -1 : nearest;
}

static void explain(const Comparer *c, const Tally *t, const TensorResult *r, double count) {
    const Pair *p = &c->pair;
    const Sums *s = &t->sums;
    const long long n_rows = (long long)count / p->wanted->dims[0], row = t->first_bad_row;
    /* One number explains a fault if it accounts for most of the error. */
    const double unexplained = MAX(s->error / 4, p->limits.typical * 2 * s->energy);
    if (!isfinite(s->error)) {
        qn_fault(c->check, r->name, "row %lld has values that are not finite", row);
        return;
    }
    if (s->shift * s->shift / count > 0.75 * s->error) {
        qn_fault(c->check, r->name, "its values are the checkpoint's %s %.4g",
                 s->shift < 0 ? "minus" : "plus", fabs(s->shift / count));
        return;
    }
    if (fabs(r->scale - 1) > qn_scale_limit(&p->limits, count) &&
        s->error - s->along * s->along / s->energy < unexplained) {
        qn_fault(c->check, r->name, "its values are the checkpoint's times %.4g", r->scale);
        return;
    }
    const long long source = t->n_bad_rows ? find_row(c, row) : -1;
    if (source >= 0)
        qn_fault(c->check, r->name,
                 "row %lld holds what belongs in row %lld; %lld of %lld rows differ", row, source,
                 (long long)t->n_bad_rows, n_rows);
    else if (t->n_bad_rows)
        qn_fault(c->check, r->name,
                 "%lld of %lld rows differ, first row %lld; the worst error is %.2g, and %s allows "
                 "%.2g",
                 (long long)t->n_bad_rows, n_rows, row, r->worst, r->type->name, r->worst_limit);
    else
        qn_fault(c->check, r->name, "its error is %.2g, at %.4g times the scale; %s allows %.2g",
                 r->error, r->scale, r->type->name, r->limit);
}

static void judge(const Comparer *c, size_t n_tasks) {
    const Pair *p = &c->pair;
    Tally all = {0};
    for (const Tally *t = c->tallies; t < c->tallies + n_tasks; t++) {
        add_sums(&all.sums, t->sums);
        all.worst = MAX(all.worst, t->worst);
        if (!all.n_bad_rows) all.first_bad_row = t->first_bad_row;
        all.n_bad_rows += t->n_bad_rows;
    }
    const double count =
        (double)(p->wanted->dims[0] * p->rows * p->wanted->dims[2] * p->wanted->dims[3]);
    CheckResult *result = c->check->result;
    TensorResult *r = &result->tensors[result->n_tensors++];
    *r = (TensorResult){
        .type = p->found->type,
        .error = relative_error(p, all.sums.error, all.sums.energy, count),
        .limit = count < 16 * STRETCH ? p->limits.stretch : p->limits.tensor,
        .worst = all.worst,
        .worst_limit = p->limits.stretch,
        .scale = all.sums.energy > 0 ? 1 + all.sums.along / all.sums.energy : 1,
        .source_is_quantized = p->wanted->type->unpack,
    };
    memcpy(r->name, p->found->name, sizeof(r->name));
    const bool scaled = r->error > 0 && fabs(r->scale - 1) > qn_scale_limit(&p->limits, count);
    if (r->error > r->limit || all.n_bad_rows || scaled) explain(c, &all, r, count);
}

QuernStatus qn_compare_values(Check *check, Pool *pool, const Pair *pair, QuernError *err) {
    const GgufTensor *t = pair->wanted;
    Comparer c = {check, *pair, .band_rows = MIN(MAX(BAND_VALUES / t->dims[0], 1), pair->rows)};
    c.bands = DIV_UP(pair->rows, c.band_rows);
    c.band_values = c.band_rows * t->dims[0];
    const size_t n_tasks = c.bands * t->dims[2] * t->dims[3];
    c.space = malloc(4 * c.band_values * qn_pool_threads(pool) * sizeof(float));
    c.tallies = calloc(n_tasks, sizeof(Tally));
    const bool room = c.space && c.tallies && n_tasks <= INT32_MAX;
    if (room) {
        qn_pool_run(pool, (int)n_tasks, compare_band, &c);
        judge(&c, n_tasks);
    }
    free(c.space);
    free(c.tallies);
    return room ? QUERN_OK : FAIL_MEMORY(err);
}
