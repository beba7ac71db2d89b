/* Rows are quantized in tiles, which do not depend on the threads. Those of query and key heads go
 * in waves (heads.h). */
#include "study/calibrate/tiles.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "quant/encode.h"
#include "study/calibrate/blas.h"
#include "study/inputs.h"

void qn_find_shifts(const Fit *f, Worker *w, const float *rows, int n, int first,
                    const int *indexes) {
    const Moments *m = &f->moments;
    const size_t cols = f->cols;
    if (m->aim == AIM_INPUT) {
        memset(w->shifts, 0, n * cols * sizeof(float));
        qn_add_product(w->shifts, f->cols, n, f->cols, f->cols, 1, (Operand){rows, f->cols, false},
                       (Operand){m->cross, f->cols, false});
    }
    for (int i = 0; m->aim == AIM_OUTPUT && i < n; i++) {
        const float *cross = m->cross + (first + (indexes ? indexes[i] : i)) * cols;
        for (size_t j = 0; j < cols; j++)
            w->shifts[i * cols + j] = cross[j] + rows[i * cols + j] * f->metric.added[j];
    }
    if (!f->cross_solved) qn_metric_solve(&f->metric, w->shifts, n, qn_rounder_tile(w->rounder));
    for (size_t i = 0; m->aim == AIM_OUTPUT && i < n * cols; i++) w->shifts[i] -= rows[i];
}

void qn_shift_rows(const Fit *f, float *rows, const float *shifts, int n) {
    for (size_t i = 0; f->shift_share > 0 && i < (size_t)n * f->cols; i++)
        if (isfinite(shifts[i])) rows[i] += f->shift_share * shifts[i];
}

void qn_encode_rows(const Fit *f, Worker *w, bool feedback, int n, uint8_t *out) {
    const WeightType *type = f->part->type;
    const size_t cols = f->cols;
    for (size_t i = 0; i < n * cols; i++)
        w->rows[i] = MAX(MIN(w->rows[i], type->limit), -type->limit);
    if (feedback) qn_round_rows(w->rounder, &f->metric, type, w->rows, n, out);
    for (int i = 0; !feedback && i < n; i++)
        qn_encode_weighted(type, out + type_bytes(type, i * cols), w->rows + i * cols,
                           f->metric.usable ? f->metric.importance : NULL, cols);
}

static void read_aimed(const Fit *f, Worker *w, float *rows, int first, int n) {
    if (qn_weight_rows(f->runner->model, f->id, f->first_row + first, n, rows, &w->failure)) return;
    qn_balance_rows(&f->balance, rows, n, f->cols);
    if (f->shift_share > 0) qn_find_shifts(f, w, rows, n, first, NULL);
    qn_shift_rows(f, rows, w->shifts, n);
}

static void quantize_tile(void *arg, int task, int thread) {
    const Fit *f = arg;
    Worker *w = &f->workers[thread];
    const int first = task * TILE_WIDTH, n = MIN(TILE_WIDTH, f->n_rows - first);
    read_aimed(f, w, w->rows, first, n);
    qn_encode_rows(f, w, f->feedback, n,
                   f->part->bytes +
                       type_bytes(f->part->type, (size_t)(f->first_row + first) * f->cols));
}

/* A wave has an eighth of the rows, so its tiles are narrower, to leave work for more threads. */
enum { WAVE_TILE = TILE_WIDTH / 2 };

typedef struct Wave {
    const Fit *fit;
    float *matrix; /* each row's aimed weights, and once it is rounded, its errors */
    int *rows, n_rows;
} Wave;

static void aim_tile(void *arg, int task, int thread) {
    const Wave *wave = arg;
    const Fit *f = wave->fit;
    const int first = task * TILE_WIDTH;
    read_aimed(f, &f->workers[thread], wave->matrix + (size_t)first * f->cols, first,
               MIN(TILE_WIDTH, f->n_rows - first));
}

static void quantize_wave_tile(void *arg, int task, int thread) {
    const Wave *wave = arg;
    const Fit *f = wave->fit;
    const WeightType *type = f->part->type;
    Worker *w = &f->workers[thread];
    const int *rows = wave->rows + task * WAVE_TILE;
    const size_t n = MIN(WAVE_TILE, wave->n_rows - task * WAVE_TILE), cols = f->cols;
    const size_t row_bytes = type_bytes(type, cols);
    uint8_t *blocks = (uint8_t *)w->shifts;
    for (size_t i = 0; i < n; i++) {
        const float *aimed = wave->matrix + rows[i] * cols;
        memcpy(w->rows + i * cols, aimed, cols * sizeof(float));
        qn_head_pull(&f->heads, f->first_output + rows[i], w->rows + i * cols, aimed, f->cols);
    }
    qn_encode_rows(f, w, true, (int)n, blocks);
    qn_decode(type, w->rows, blocks, n * cols);
    for (size_t i = 0; i < n; i++) {
        memcpy(f->part->bytes + rows[i] * row_bytes, blocks + i * row_bytes, row_bytes);
        for (size_t j = 0; j < cols; j++) wave->matrix[rows[i] * cols + j] -= w->rows[i * cols + j];
    }
}

static QuernStatus quantize_in_waves(const Fit *f, QuernError *err) {
    Pool *pool = f->runner->pool;
    Wave wave = {.fit = f,
                 .matrix = calloc(f->n_rows, f->cols * sizeof(float)),
                 .rows = calloc(f->n_rows, sizeof(int))};
    const bool allocated = wave.matrix && wave.rows;
    if (allocated) qn_pool_run(pool, DIV_UP(f->n_rows, TILE_WIDTH), aim_tile, &wave);
    for (int index = 0; allocated && index < N_WAVES; index++) {
        wave.n_rows = 0;
        for (int row = 0; row < f->n_rows; row++)
            if (f->heads.rows[f->first_output + row].wave == index) wave.rows[wave.n_rows++] = row;
        if (wave.n_rows)
            qn_pool_run(pool, DIV_UP(wave.n_rows, WAVE_TILE), quantize_wave_tile, &wave);
    }
    free(wave.matrix);
    free(wave.rows);
    return allocated ? QUERN_OK : FAIL_MEMORY(err);
}

QuernStatus qn_quantize_rows(Fit *f, QuernError *err) {
    if (f->feedback && f->heads.size)
        TRY(quantize_in_waves(f, err));
    else
        qn_pool_run(f->runner->pool, DIV_UP(f->n_rows, TILE_WIDTH), quantize_tile, f);
    for (int i = 0; i < qn_pool_threads(f->runner->pool); i++)
        if (f->workers[i].failure.status) return FAIL_MEMORY(err);
    return QUERN_OK;
}
