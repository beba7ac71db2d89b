/* Matrix products as they are defined, from the rows as the file has them. */
#include <math.h>

#include "matrix.h"

static float fold_span(float total, const WeightType *type, const Span *w, const InputSpan *in) {
    for (int g = 0; g < SPAN / type->group; g++) {
        int dot = 0;
        for (int i = g * type->group; i < (g + 1) * type->group; i++)
            dot += w->code[i] * in->code[i];
        const float term = type->has_min ? fmaf((float)dot, w->scale[g], w->min[g] * in->sum[g])
                                         : (float)dot * w->scale[g];
        total = fmaf(term, in->scale, total);
    }
    return total;
}

static float quantized_dot(const Product *p, const Span *weights, int row) {
    const WeightType *type = p->matrix->type;
    float total = 0;
    for (int s = 0; s < p->matrix->cols / SPAN; s++) {
        const InputTile *tile = input_tile(&p->in, row, s);
        total = fold_span(total, type, &weights[s], input_span(&p->in, row, s, false));
        if (tile->remainders[row % TILE_ROWS] >> s % CHUNK & 1)
            total = fold_span(total, type, &weights[s], input_span(&p->in, row, s, true));
    }
    return total + 0.0f; /* see tile_end_quantized() */
}

static float float_dot(const Product *p, const float *weights, int row) {
    float total = 0;
    for (int i = 0; i < p->matrix->cols; i++)
        total = fmaf(weights[i], input_floats(&p->in, row, i / SPAN)[i % SPAN], total);
    return total;
}

/* Replaces each weight with its code, and gives each group's scale. */
static void round_weights(float *weights, float *scales, int cols) {
    for (int first = 0; first < cols; first += FIXED_GROUP) {
        const int end = MIN(first + FIXED_GROUP, cols);
        float squares = 0, largest = 0;
        for (int i = first; i < end; i++) {
            squares = fmaf(weights[i], weights[i], squares);
            largest = MAX(fabsf(weights[i]), largest);
        }
        *scales = fixed_column_scale(squares, largest);
        const float inverse = fixed_inverse(*scales++);
        for (int i = first; i < end; i++) weights[i] = fixed_code(weights[i], inverse);
    }
}

static float fixed_dot(const Product *p, const float *codes, const float *scales, int row) {
    float total = 0;
    for (int first = 0; first < p->matrix->cols; first += FIXED_GROUP) {
        const FixedTile *in = input_group(&p->in, row, first / FIXED_GROUP);
        int64_t dot = 0;
        for (int i = 0; i < MIN(FIXED_GROUP, p->matrix->cols - first); i++)
            dot += (int64_t)codes[first + i] * in->codes[row % TILE_ROWS][i];
        total = fmaf((float)dot * *scales++, in->scales[row % TILE_ROWS], total);
    }
    return total;
}

static void multiply(const Product *p) {
    const bool is_fixed = p->in.form.floats == FIXED_POINT;
    const Matrix *m = p->matrix;
    void *weights = p->scratch;
    for (int i = 0; i < p->n_strips * STRIP; i++) {
        const int output = MIN(p->first_strip * STRIP + i, m->rows - 1);
        const uint8_t *blocks = m->plain + output * type_bytes(m->type, m->cols);
        if (m->type->unpack && !is_fixed)
            m->type->unpack(weights, blocks, m->cols);
        else
            qn_decode(m->type, weights, blocks, m->cols);
        float *out = p->out + (size_t)(i / STRIP) * p->n_rows * STRIP + i % STRIP;
        if (is_fixed) {
            float *scales = (float *)weights + m->cols;
            round_weights(weights, scales, m->cols);
            for (int row = 0; row < p->n_rows; row++)
                out[row * STRIP] = fixed_dot(p, weights, scales, row);
            continue;
        }
        for (int row = 0; row < p->n_rows; row++)
            out[row * STRIP] =
                m->type->unpack ? quantized_dot(p, weights, row) : float_dot(p, weights, row);
    }
}

void qn_cpu_product_scalar(MatrixKernels *k) {
    k->multiply = multiply;
}
