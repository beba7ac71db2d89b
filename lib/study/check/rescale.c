/* Finds which channels calibration rescaled, by fitting the file's columns to the checkpoint's. */
#include "study/check/rescale.h"

#include <math.h>
#include <stdlib.h>

#define LEAST_FACTOR 1.25f

enum { SAMPLE_ROWS = 2048 };

/* Of a column of the checkpoint, and the same one of the file. */
typedef struct Column {
    double wanted, found, squares, products;
} Column;

static const GgufTensor *output_matrix(const Gguf *gguf) {
    const GgufTensor *own = qn_gguf_tensor(gguf, "output.weight");
    return own ? own : qn_gguf_tensor(gguf, "token_embd.weight");
}

/* Reads a row of each side into the first two quarters of `space`. */
static void read_both(const Check *c, const GgufTensor *wanted, const GgufTensor *found,
                      int64_t row, float *space) {
    const int64_t cols = wanted->dims[0];
    qn_source_read(c->checkpoint, wanted, row, 1, space + 2 * cols);
    qn_decode(wanted->type, space, space + 2 * cols, cols);
    qn_source_read(c->file, found, row, 1, space + 2 * cols);
    qn_decode(found->type, space + cols, space + 2 * cols, cols);
}

static void fit_columns(NormRescale *t, const Check *c, const GgufTensor *norm,
                        const GgufTensor *matrix, Column *columns, float *space) {
    const int64_t cols = norm->dims[0], rows = MIN(matrix->dims[1], t->matrix->dims[1]);
    const int64_t n = MIN(rows, SAMPLE_ROWS);
    for (int64_t i = 0; i < n; i++) {
        read_both(c, matrix, t->matrix, i * rows / n, space);
        for (int64_t j = 0; j < cols; j++) {
            const double w = space[j], f = space[cols + j];
            Column *sums = &columns[j];
            *sums = (Column){sums->wanted + w, sums->found + f, sums->squares + w * w,
                             sums->products + w * f};
        }
    }
    read_both(c, norm, t->norm, 0, space);
    for (int64_t j = 0; j < cols; j++) {
        const Column *s = &columns[j];
        const double mean = s->wanted / (double)n, factor = space[j] / space[cols + j];
        const double slope = (s->products - mean * s->found) / (s->squares - mean * s->wanted);
        const bool rescaled = factor >= LEAST_FACTOR && fabs(slope - factor) < fabs(slope - 1);
        t->factors[j] = rescaled ? (float)factor : 1;
        t->offsets[j] = rescaled ? (float)(s->found / (double)n - factor * mean) : 0;
        if (rescaled) t->count++;
    }
}

QuernStatus qn_rescale_find(NormRescale *t, const Check *c, QuernError *err) {
    const Gguf *wanted = qn_source_gguf(c->checkpoint), *file = qn_source_gguf(c->file);
    const GgufTensor *norm = qn_gguf_tensor(wanted, "output_norm.weight");
    const GgufTensor *matrix = output_matrix(wanted);
    *t = (NormRescale){qn_gguf_tensor(file, "output_norm.weight"),
                       qn_gguf_tensor(file, "output_norm.bias"), .matrix = output_matrix(file)};
    if (c->result->method != METHOD_CALIBRATED || !norm || !matrix || !t->norm || !t->matrix)
        return QUERN_OK;
    const int64_t cols = norm->dims[0];
    if (matrix->dims[0] != cols || t->matrix->dims[0] != cols || t->norm->dims[0] != cols ||
        !tensor_rows(t->norm) || !tensor_rows(t->matrix))
        return QUERN_OK;

    Column *columns = calloc(cols, sizeof(Column));
    float *space = calloc(cols, 4 * sizeof(float));
    t->factors = calloc(cols, 2 * sizeof(float));
    const bool room = columns && space && t->factors;
    if (room) {
        t->offsets = t->factors + cols;
        fit_columns(t, c, norm, matrix, columns, space);
    }
    free(columns);
    free(space);
    return room ? QUERN_OK : FAIL_MEMORY(err);
}

void qn_rescale_apply(const NormRescale *t, const GgufTensor *tensor, float *rows, int64_t n_rows) {
    if (!t->count || (tensor != t->norm && tensor != t->bias && tensor != t->matrix)) return;
    const int64_t cols = tensor->dims[0];
    for (int64_t i = 0; i < n_rows; i++, rows += cols)
        for (int64_t j = 0; j < cols; j++)
            rows[j] = tensor == t->matrix ? rows[j] * t->factors[j] + t->offsets[j]
                                          : rows[j] / t->factors[j];
}
