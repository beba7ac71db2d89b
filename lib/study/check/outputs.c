/* Compares the outputs of the file and of a fresh rounding with the right ones at each position. */
#include "study/check/outputs.h"

#include <math.h>
#include <stdlib.h>

#include "study/divergence.h"

/* Rows whose variance is under this are as good as zero, such as those of untrained tokens. */
#define LEAST_VARIANCE 1e-8

typedef struct Position {
    bool compared;
    Spread spread;
    double error, own_error, fresh_error, shift, divergence, fresh_divergence;
    int same_top, shared;
} Position;

double qn_mean_square_error(const float *wanted, const float *found, double scale, int32_t width) {
    double sum = 0;
    for (int32_t i = 0; i < width; i++) {
        const double difference = scale * found[i] - wanted[i];
        sum += difference * difference;
    }
    return isnan(sum) ? INFINITY : sum / width;
}

Spread qn_spread(const float *row, int32_t width) {
    double sum = 0, squares = 0;
    for (int32_t i = 0; i < width; i++) {
        const double x = (double)row[i] - row[0];
        sum += x;
        squares += x * x;
    }
    return (Spread){row[0] + sum / width, MAX(squares - sum * sum / width, 0) / width};
}

double qn_row_variance(const float *row, int32_t width) {
    const double variance = qn_spread(row, width).variance;
    return (variance >= 0 ? variance : 0) + LEAST_VARIANCE;
}

static double length_of(const float *row, int32_t width) {
    const Spread s = qn_spread(row, width);
    return sqrt((s.variance + s.mean * s.mean) * width);
}

/* Best first, with ties going to the lower id. */
static void find_likeliest(int32_t *top, int k, const float *logits, int32_t width) {
    for (int32_t id = 0; id < width; id++) {
        if (id >= k && !(logits[id] > logits[top[k - 1]])) continue;
        int at = MIN(id, k - 1);
        for (; at && logits[id] > logits[top[at - 1]]; at--) top[at] = top[at - 1];
        top[at] = id;
    }
}

static double divergence_from(const Softmax *base, const float *logits, int32_t width) {
    const Softmax tested = qn_softmax(logits, width);
    const double divergence = qn_kl_divergence(base, &tested, -INFINITY);
    return isnan(divergence) ? INFINITY : MAX(divergence, 0);
}

static void compare_distributions(Position *p, const float *wanted, const float *found,
                                  const float *fresh, int32_t width) {
    const Softmax base = qn_softmax(wanted, width);
    const int k = MIN(TOP_K, width);
    int32_t a[TOP_K] = {0}, b[TOP_K] = {0};
    find_likeliest(a, k, wanted, width);
    find_likeliest(b, k, found, width);
    p->divergence = divergence_from(&base, found, width);
    p->fresh_divergence = divergence_from(&base, fresh, width);
    p->shift = qn_spread(found, width).mean - p->spread.mean;
    p->same_top = a[0] == b[0];
    for (int i = 0; i < k; i++)
        for (int j = 0; j < k; j++) p->shared += a[i] == b[j];
}

static double output_error(const float *wanted, const float *found, bool unit, int32_t width) {
    return qn_mean_square_error(wanted, found, unit ? 1 / length_of(found, width) : 1, width);
}

static void compare_position(void *arg, int row, int thread) {
    const Outputs *o = arg;
    if (o->first + row < o->reference->n_input) return;
    const Rows *stored = &o->reference->logits;
    const float *own = quern_logits(o->checkpoint, row), *found = quern_logits(o->file, row);
    const float *fresh = quern_logits(o->fresh, row);
    float *reference = o->rows + (size_t)thread * stored->width;
    if (stored->data && !qn_reference_logits(o->reference, o->first + row, reference)) return;
    const float *wanted = stored->data ? reference : own;

    /* Scripts often save an embedding after scaling it to unit length. */
    const bool unit = stored->data && !o->are_distributions && o->width > 1 &&
                      fabs(length_of(wanted, o->width) - 1) < 1e-3;
    Position *p = &o->positions[o->first + row];
    p->compared = true;
    p->spread = qn_spread(wanted, o->width);
    p->error = output_error(wanted, found, unit, o->width);
    p->fresh_error = output_error(wanted, fresh, unit, o->width);
    if (stored->data) p->own_error = output_error(wanted, own, unit, o->width);
    if (o->are_distributions) compare_distributions(p, wanted, found, fresh, o->width);
}

QuernStatus qn_outputs_start(Outputs *o, QuernError *err) {
    o->positions = calloc(o->reference->n_tokens, sizeof(Position));
    o->rows = calloc(qn_pool_threads(o->pool), (o->reference->logits.width + 1) * sizeof(float));
    return o->positions && o->rows ? QUERN_OK : FAIL_MEMORY(err);
}

void qn_outputs_close(Outputs *o) {
    free(o->positions);
    free(o->rows);
}

void qn_outputs_add(Outputs *o, const QuernContext *checkpoint, const QuernContext *file,
                    const QuernContext *fresh, int32_t first, int32_t count) {
    o->checkpoint = checkpoint;
    o->file = file;
    o->fresh = fresh;
    o->first = first;
    qn_pool_run(o->pool, count, compare_position, o);
}

/* Of all the compared values together. A classifier's few scores have none to speak of, so they are
 * measured against their size. */
static double variance_of(const Outputs *o, const Position *first, const Position *end) {
    const double count = (double)(end - first);
    double mean = 0, variance = 0;
    for (const Position *p = first; p < end; p++) mean += p->spread.mean / count;
    for (const Position *p = first; p < end; p++)
        variance +=
            (p->spread.variance + (p->spread.mean - mean) * (p->spread.mean - mean)) / count;
    if (!o->are_distributions && o->width < 16) return MAX(variance + mean * mean, 1);
    return MAX(variance, 1e-30);
}

size_t qn_outputs_sum_up(const Outputs *o, LogitsResult *r) {
    const Position *first = o->positions, *end = first + o->reference->n_tokens;
    while (!first->compared) first++;
    const double count = (double)(end - first), variance = variance_of(o, first, end);
    *r = (LogitsResult){.agreement.with_reference = o->reference->logits.data,
                        .worst_position = (int32_t)(first - o->positions),
                        .are_distributions = o->are_distributions};
    int64_t same_top = 0, shared = 0;
    for (const Position *p = first; p < end; p++) {
        r->agreement.nmse += p->error / variance / count;
        r->agreement.own_nmse += p->own_error / variance / count;
        r->agreement.fresh_nmse += p->fresh_error / variance / count;
        r->shift_nmse += p->shift * p->shift / variance / count;
        r->fresh_divergence += p->fresh_divergence / count;
        r->divergence += p->divergence / count;
        r->max_divergence = MAX(r->max_divergence, p->divergence);
        same_top += p->same_top;
        shared += p->shared;
        if (p->error / variance <= r->worst_nmse) continue;
        r->worst_nmse = p->error / variance;
        r->worst_position = (int32_t)(p - o->positions);
    }
    r->shift = sqrt(r->shift_nmse * variance);
    r->same_top = (double)same_top / count;
    r->shared_top_k = (double)shared / count / MIN(TOP_K, o->width);
    return end - first;
}
