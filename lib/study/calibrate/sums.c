/* Bytes multiply three times as fast as floats. A token with massive activations would coarsen the
 * others in its group, so such tokens are set aside, and summed in floats. */
#include "study/calibrate/sums.h"

#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "study/calibrate/blas.h"

enum { TILE = 384, MAX_ASIDE = 64 };

/* A float's bits are about its logarithm. A peak is massive at 8 times the geometric mean. */
enum { MASSIVE = 3 << 23 };

QuernStatus qn_summer_init(Summer *s, OuterSums sums, Device *cpu, Pool *pool, QuernError *err) {
    *s = (Summer){.sums = sums, .pool = pool};
    if (!cpu) return QUERN_OK;
    s->rows = calloc((size_t)sums.cols + sums.targets, MAX_ASIDE * sizeof(float));
    if (!s->rows) return FAIL_MEMORY(err);
    s->targets = s->rows + (size_t)sums.cols * MAX_ASIDE;
    return qn_outer_new(&s->outer, sums, cpu, pool, err);
}

void qn_summer_free(Summer *s) {
    qn_outer_free(s->outer);
    free(s->rows);
    *s = (Summer){0};
}

typedef struct SumJob {
    const OuterSums *sums;
    const float *rows, *targets;
    int n_rows;
    int32_t peaks[2][MAX_SUMMED_ROWS]; /* the bits of the rows', and of the targets' */
} SumJob;

/* Tasks number the tiles row by row: first those of `square`, and below them those of `cross`. */
static void sum_tile(void *arg, int task, int thread) {
    const SumJob *job = arg;
    const OuterSums *s = job->sums;
    const int across = DIV_UP(s->cols, TILE), left = task % across * TILE;
    const bool crossed = task / across >= across;
    const int top = (task / across - (crossed ? across : 0)) * TILE;
    const int side = crossed ? s->targets : s->cols;
    const int height = MIN(TILE, side - top), width = MIN(TILE, s->cols - left);
    float *out = (crossed ? s->cross : s->square) + (size_t)top * s->cols + left;
    (void)thread;
    if (crossed || top > left)
        qn_add_product(out, s->cols, height, width, job->n_rows, 1,
                       (Operand){(crossed ? job->targets : job->rows) + top, side, true},
                       (Operand){job->rows + left, s->cols, false});
    else if (top == left)
        qn_add_square(out, s->cols, width, job->n_rows, job->rows + left, s->cols);
}

static void sum_floats(const Summer *s, const float *rows, const float *targets, int n_rows) {
    const int across = DIV_UP(s->sums.cols, TILE), down = across + DIV_UP(s->sums.targets, TILE);
    SumJob job = {.sums = &s->sums, .rows = rows, .targets = targets, .n_rows = n_rows};
    if (n_rows) qn_pool_run(s->pool, across * down, sum_tile, &job);
}

static int32_t peak_bits(const float *x, size_t n) {
    int32_t peak = 0;
    for (size_t i = 0; i < n; i++) peak = MAX(peak, (int32_t)(f32_bits(x[i]) & 0x7fffffff));
    return peak;
}

static void find_peaks(void *arg, int row, int thread) {
    SumJob *job = arg;
    const size_t cols = job->sums->cols, targets = job->sums->targets;
    (void)thread;
    job->peaks[0][row] = peak_bits(job->rows + row * cols, cols);
    job->peaks[1][row] = peak_bits(job->targets + row * targets, targets);
}

static int64_t most_usual(const int32_t *peaks, int n) {
    int64_t sum = 0, count = 0;
    for (int i = 0; i < n; i++) {
        sum += peaks[i];
        count += peaks[i] != 0;
    }
    return sum / MAX(count, 1) + MASSIVE;
}

static void move_row(float *to, size_t to_row, float *from, size_t from_row, size_t width) {
    memcpy(to + to_row * width, from + from_row * width, width * sizeof(float));
    memset(from + from_row * width, 0, width * sizeof(float));
}

static void sum_aside(Summer *s) {
    sum_floats(s, s->rows, s->targets, s->n_aside);
    s->n_aside = 0;
}

static void set_massive_aside(Summer *s, float *rows, float *targets, int n_rows) {
    SumJob job = {.sums = &s->sums, .rows = rows, .targets = targets};
    qn_pool_run(s->pool, n_rows, find_peaks, &job);
    const int64_t limits[2] = {most_usual(job.peaks[0], n_rows), most_usual(job.peaks[1], n_rows)};
    for (int i = 0; i < n_rows; i++) {
        if (job.peaks[0][i] <= limits[0] && job.peaks[1][i] <= limits[1]) continue;
        move_row(s->rows, s->n_aside, rows, i, s->sums.cols);
        move_row(s->targets, s->n_aside, targets, i, s->sums.targets);
        if (++s->n_aside == MAX_ASIDE) sum_aside(s);
    }
}

void qn_summer_add(Summer *s, float *rows, float *targets, int n_rows) {
    if (!s->outer) {
        sum_floats(s, rows, targets, n_rows);
    } else if (n_rows) {
        set_massive_aside(s, rows, targets, n_rows);
        qn_outer_add(s->outer, rows, targets, n_rows);
    }
}

void qn_summer_flush(Summer *s) {
    sum_aside(s);
    if (s->outer) qn_outer_flush(s->outer);
}
