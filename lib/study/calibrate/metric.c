/* Damping the Hessian H, ordering its columns, and its Cholesky factorization. */
#include "study/calibrate/metric.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "study/calibrate/blas.h"

enum { MAX_ATTEMPTS = 4, DAMPING_GROWTH = 8 };

QuernStatus qn_metric_init(Metric *m, int cols, Pool *pool, QuernError *err) {
    *m = (Metric){
        .cols = cols,
        .pool = pool,
        .added = calloc(cols, sizeof(float)),
        .importance = calloc(cols, sizeof(float)),
        .columns = calloc(cols, sizeof(int)),
        .pivots = calloc(cols, sizeof(float)),
        .lower = calloc((size_t)cols * cols, sizeof(float)),
    };
    return m->added && m->importance && m->columns && m->pivots && m->lower ? QUERN_OK
                                                                            : FAIL_MEMORY(err);
}

void qn_metric_free(Metric *m) {
    free(m->added);
    free(m->importance);
    free(m->columns);
    free(m->pivots);
    free(m->lower);
    *m = (Metric){0};
}

static int compare_floats(const void *a, const void *b) {
    const float x = *(const float *)a, y = *(const float *)b;
    return (x > y) - (x < y);
}

/* A few outlying channels would rule a mean. Returns 0 if the diagonal is of no use. */
static float typical_entry(Metric *m, const float *square) {
    float *sorted = m->pivots, sum = 0;
    for (size_t j = 0; j < (size_t)m->cols; j++) {
        sorted[j] = square[j * m->cols + j];
        sum += sorted[j];
    }
    if (!(sum > 0x1p-80f && sum < 0x1p100f)) return 0;
    qsort(sorted, m->cols, sizeof(float), compare_floats);
    return MAX(sorted[m->cols / 2], 1e-4f * sum / (float)m->cols);
}

typedef struct Runs {
    const float *importance;
    int length;
} Runs;

static int compare_runs(const void *a, const void *b, void *arg) {
    const Runs *runs = arg;
    const int *x = a, *y = b;
    float difference = 0;
    for (int i = 0; i < runs->length; i++)
        difference += runs->importance[x[i]] - runs->importance[y[i]];
    if (difference == 0) return *x - *y;
    return (difference > 0) - (difference < 0);
}

/* Sorts the runs of `length` places inside each stretch of places. */
static void sort_runs(Metric *m, int length, int stretch) {
    for (int first = 0; first < m->cols; first += stretch)
        qn_os_sort(m->columns + first, stretch / length, length * sizeof(int), compare_runs,
                   &(Runs){m->importance, length});
}

static void order_columns(Metric *m) {
    for (int j = 0; j < m->cols; j++) m->columns[j] = j;
    sort_runs(m, SPAN, m->cols);
    sort_runs(m, m->grain.group, SPAN);
    sort_runs(m, m->grain.unit, m->grain.group);
}

typedef struct Factoring {
    const Metric *metric;
    const float *square;
} Factoring;

/* A span's columns stay together, so two spans of places read one small block of H. */
static void permute_span(void *arg, int span, int thread) {
    const Factoring *f = arg;
    const Metric *m = f->metric;
    const size_t n = m->cols, top = (size_t)span * SPAN;
    (void)thread;
    for (size_t left = 0; left <= top; left += SPAN)
        for (size_t i = top; i < top + SPAN; i++)
            for (size_t j = left; j < left + SPAN && j < i; j++) {
                const size_t a = m->columns[i], b = m->columns[j];
                m->lower[i * n + j] = f->square[MAX(a, b) * n + MIN(a, b)];
            }
    for (size_t i = top; i < top + SPAN; i++) m->lower[i * n + i] = m->importance[m->columns[i]];
}

static void divide_by_pivots(void *arg, int span, int thread) {
    const Metric *m = arg;
    (void)thread;
    for (size_t i = (size_t)span * SPAN; i < (size_t)(span + 1) * SPAN; i++)
        for (size_t j = 0; j < i; j++) m->lower[i * m->cols + j] /= m->pivots[j];
}

static bool factor(Metric *m, const float *square) {
    const size_t n = m->cols;
    qn_pool_deal(m->pool, m->cols / SPAN, permute_span, &(Factoring){m, square});
    if (!qn_cholesky(m->lower, m->cols, m->pool)) return false;
    for (size_t i = 0; i < n; i++) m->pivots[i] = m->lower[i * n + i];
    qn_pool_deal(m->pool, m->cols / SPAN, divide_by_pivots, m);
    for (size_t i = 0; i < n; i++) m->pivots[i] *= m->pivots[i];
    return isfinite(m->pivots[n - 1]);
}

void qn_metric_factor(Metric *m, const float *square, Damping damping, Grain grain) {
    const float typical = typical_entry(m, square);
    m->grain = grain;
    m->usable = false;
    for (int attempt = 0; typical > 0 && !m->usable && attempt < MAX_ATTEMPTS; attempt++) {
        for (size_t j = 0; j < (size_t)m->cols; j++) {
            const float entry = square[j * m->cols + j];
            m->added[j] = damping.own * entry + damping.shared * typical + damping.extra;
            m->importance[j] = entry + m->added[j];
        }
        order_columns(m);
        m->usable = factor(m, square);
        damping.own *= DAMPING_GROWTH;
        damping.shared *= DAMPING_GROWTH;
    }
}

/* Transposing goes a span at a time, so that both sides stay in the cache. */
void qn_metric_load(const Metric *m, float *tile, const float *rows, int n_rows) {
    if (n_rows < TILE_WIDTH) memset(tile, 0, (size_t)m->cols * TILE_WIDTH * sizeof(float));
    for (size_t first = 0; first < (size_t)m->cols; first += SPAN)
        for (size_t r = 0; r < (size_t)n_rows; r++)
            for (size_t j = first; j < first + SPAN; j++)
                tile[j * TILE_WIDTH + r] = rows[r * m->cols + m->columns[j]];
}

void qn_metric_solve(const Metric *m, float *rows, int n_rows, float *tile) {
    qn_metric_load(m, tile, rows, n_rows);
    qn_solve_lower(m->lower, m->cols, false, tile, TILE_WIDTH, n_rows);
    for (size_t j = 0; j < (size_t)m->cols; j++)
        for (int r = 0; r < n_rows; r++) tile[j * TILE_WIDTH + r] /= m->pivots[j];
    qn_solve_lower(m->lower, m->cols, true, tile, TILE_WIDTH, n_rows);
    for (size_t first = 0; first < (size_t)m->cols; first += SPAN)
        for (size_t r = 0; r < (size_t)n_rows; r++)
            for (size_t j = first; j < first + SPAN; j++)
                rows[r * m->cols + m->columns[j]] = tile[j * TILE_WIDTH + r];
}
