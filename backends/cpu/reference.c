/* Matrix products as they are defined, from the rows as the file has them. */
#include <math.h>

#include "kernels.h"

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
    const InputSpan *in = (const InputSpan *)p->in.data;
    float total = 0;
    for (int s = 0; s < p->matrix->cols / SPAN; s++)
        total = fold_span(total, p->matrix->type, &weights[s], &in[input_index(&p->in, row, s)]);
    return total;
}

static float float_dot(const Product *p, const float *weights, int row) {
    const float *in = (const float *)p->in.data;
    float total = 0;
    for (int i = 0; i < p->matrix->cols; i++)
        total = fmaf(weights[i], in[input_index(&p->in, row, i / SPAN) * SPAN + i % SPAN], total);
    return total;
}

static void multiply(const Product *p) {
    const Matrix *m = p->matrix;
    void *weights = p->scratch;
    for (int i = 0; i < p->n_strips * STRIP; i++) {
        const int output = MIN(p->first_strip * STRIP + i, m->rows - 1);
        const uint8_t *blocks = m->plain + output * type_bytes(m->type, m->cols);
        if (m->type->unpack)
            m->type->unpack(weights, blocks, m->cols);
        else
            qn_decode(m->type, weights, blocks, m->cols);
        float *out = p->out + (size_t)(i / STRIP) * p->n_rows * STRIP + i % STRIP;
        for (int row = 0; row < p->n_rows; row++)
            out[row * STRIP] =
                m->type->unpack ? quantized_dot(p, weights, row) : float_dot(p, weights, row);
    }
}

void qn_cpu_product_scalar(Kernels *k) {
    k->multiply = multiply;
}
