/* Norms: those inside other ops, and the norm op. */
#include <math.h>

#include "graph/row_kernels.h"
#include "train/ops/ops.h"

/* Normalizing discards the input's length and, if centered, its mean. So the gradient loses its
 * share along the input, and its own mean. */
static void normalize_backward(const Pass *p, Norm norm, float *restrict d_in,
                               float *restrict d_out, const float *restrict in, int n) {
    multiply(d_out, vector_of(p, norm.weight), n);
    const float mean = norm.centered ? mean_of(in, n) : 0;
    const float d_mean = norm.centered ? mean_of(d_out, n) : 0;
    const float variance = centered_dot(in, mean, in, mean, n) / (float)n + norm.epsilon;
    const float along = centered_dot(d_out, 0, in, mean, n) / (float)n / variance;
    const float scale = 1 / sqrtf(variance);
    for (int i = 0; i < n; i++) d_in[i] += (d_out[i] - d_mean - (in[i] - mean) * along) * scale;
}

void qn_norm_forward(const Pass *p, Norm norm, float *out, const float *in, int n) {
    if (norm.weight)
        qn_train_norm(p->trainer, out, in, n, norm, vector_of(p, norm.weight),
                      vector_of(p, norm.bias));
    else
        copy(out, in, n);
}

void qn_norm_backward(const Pass *p, Norm norm, float *d_in, float *d_out, const float *in, int n) {
    if (norm.weight)
        normalize_backward(p, norm, d_in, d_out, in, n);
    else
        add(d_in, d_out, n);
}

/* The op */

static OpNeeds needs(const Pass *p, const Op *op) {
    return (OpNeeds){.space = 3 * (size_t)width_of(p, op->out),
                     .reads = {op->norm.in, op->norm.gate}};
}

static int group_size(const Pass *p) {
    return p->g->weights[p->op->norm.norm.weight].cols;
}

static void normalize_groups(PassRow r, float *out) {
    const Normalize *n = &r.p->op->norm;
    const int size = group_size(r.p);
    const float *in = value(r, n->in);
    for (int at = 0; at < width_of(r.p, n->in); at += size)
        qn_norm_forward(r.p, n->norm, out + at, in + at, size);
}

static void forward_row(PassRow r) {
    const Normalize *n = &r.p->op->norm;
    const int width = width_of(r.p, n->in);
    float *out = value(r, r.p->op->out);
    normalize_groups(r, out);
    if (n->gate) {
        qn_train_activate(r.p->trainer, r.space, NULL, value(r, n->gate), width, ACT_SILU,
                          (Curve){0});
        multiply(out, r.space, width);
    }
    add(out, value(r, n->residual), width);
    scale_by(out, n->scale, width);
}

static void backward_row(PassRow r) {
    const Normalize *n = &r.p->op->norm;
    const int width = width_of(r.p, n->in), size = group_size(r.p);
    float *d_out = gradient(r, r.p->op->out), *d_in = gradient(r, n->in);
    scale_by(d_out, n->scale, width);
    add(gradient(r, n->residual), d_out, width);
    if (n->gate) {
        float *gates = r.space, *slopes = gates + width, *normed = slopes + width;
        float *d_gate = gradient(r, n->gate);
        qn_train_activate(r.p->trainer, gates, slopes, value(r, n->gate), width, ACT_SILU,
                          (Curve){0});
        normalize_groups(r, normed);
        multiply(slopes, normed, width);
        if (d_gate) add_product(d_gate, d_out, slopes, width);
        multiply(d_out, gates, width);
    }
    const float *in = value(r, n->in);
    for (int at = 0; d_in && at < width; at += size)
        normalize_backward(r.p, n->norm, d_in + at, d_out + at, in + at, size);
}

const TrainOp qn_norm_steps = {
    .needs = needs, .forward_row = forward_row, .backward_row = backward_row};
