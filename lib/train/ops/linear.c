/* The linear op. */
#include "train/ops/projection.h"

/* Such an op's backward step needs nothing of its products, so they go straight to the output. */
static bool is_plain(const Linear *l) {
    return !l->activation && !l->gated && !l->times;
}

static OpNeeds needs(const Pass *p, const Op *op) {
    OpNeeds n = qn_projection_needs(p, op);
    if (is_plain(&op->linear)) n.saved[SAVED_SUMS] = 0;
    if (!op->linear.norm.weight) n.temps[TEMP_IN] = n.temps[TEMP_D_IN] = 0;
    n.reads[1] = op->linear.times;
    return n;
}

/* `out` is the output, or its gradient. */
static Projection projection_of(const Pass *p, FloatRows out) {
    const Linear *l = &p->op->linear;
    return (Projection){.n_rows = p->batch->n_rows,
                        .in = l->norm.weight ? temp_rows(p, TEMP_IN) : values_of(p, l->in),
                        .low = saved_rows(p, SAVED_LOW),
                        .sums = is_plain(l) ? out : saved_rows(p, SAVED_SUMS),
                        .d_in = l->norm.weight ? temp_rows(p, TEMP_D_IN) : gradients_of(p, l->in),
                        .d_low = temp_rows(p, TEMP_D_LOW)};
}

static void norm_row(PassRow r) {
    const Linear *l = &r.p->op->linear;
    qn_norm_forward(r.p, l->norm, temp(r, TEMP_IN), value(r, l->in), width_of(r.p, l->in));
}

static void apply_times(PassRow r, float *x, int n) {
    const ValueId times = r.p->op->linear.times;
    if (width_of(r.p, times) == 1)
        scale_by(x, *value(r, times), n);
    else
        multiply(x, value(r, times), n);
}

static void output_row(PassRow r) {
    const Linear *l = &r.p->op->linear;
    const LinearSizes *sizes = r.job;
    float *out = value(r, r.p->op->out), *sums = is_plain(l) ? out : saved(r, SAVED_SUMS);
    qn_bias_sums(r.p, sums, 0);
    if (!r.p->wants_out) return;
    qn_activate_sums(r.p, sizes, out, sums);
    if (l->times) apply_times(r, out, sizes->out);
    add(out, value(r, l->residual), sizes->out);
}

static QuernStatus forward(Pass *p) {
    const LinearSizes sizes = qn_linear_sizes(p, p->op);
    const Projection x = projection_of(p, values_of(p, p->op->out));
    if (p->op->linear.norm.weight) qn_each_row(p, x.n_rows, norm_row, NULL);
    if (!p->wants_out && is_plain(&p->op->linear)) return qn_project_low(p, &x);
    TRY(qn_project_forward(p, &x));
    qn_each_row(p, x.n_rows, output_row, &sizes);
    return QUERN_OK;
}

static void output_backward_row(PassRow r) {
    const Linear *l = &r.p->op->linear;
    const LinearSizes *sizes = r.job;
    float *d_out = gradient(r, r.p->op->out), *sums = is_plain(l) ? d_out : saved(r, SAVED_SUMS);
    float *d_times = gradient(r, l->times);
    add(gradient(r, l->residual), d_out, sizes->out);
    if (d_times) {
        qn_activate_sums(r.p, sizes, r.space, sums);
        if (width_of(r.p, l->times) == 1)
            *d_times += dot(d_out, r.space, sizes->out);
        else
            add_product(d_times, d_out, r.space, sizes->out);
    }
    if (l->times) apply_times(r, d_out, sizes->out);
    qn_sums_backward(r.p, sizes, sums, d_out, r.space);

    if (l->norm.weight && reads_input(r.p, sizes)) norm_row(r);
    clear(temp(r, TEMP_D_IN), sizes->cols);
}

static void norm_backward_row(PassRow r) {
    const Linear *l = &r.p->op->linear;
    qn_norm_backward(r.p, l->norm, gradient(r, l->in), temp(r, TEMP_D_IN), value(r, l->in),
                     width_of(r.p, l->in));
}

static QuernStatus backward(Pass *p) {
    const LinearSizes sizes = qn_linear_sizes(p, p->op);
    const Projection x = projection_of(p, gradients_of(p, p->op->out));
    qn_each_row(p, x.n_rows, output_backward_row, &sizes);
    TRY(qn_project_backward(p, &x));
    if (p->op->linear.norm.weight && x.d_in.data) qn_each_row(p, x.n_rows, norm_backward_row, NULL);
    return QUERN_OK;
}

const TrainOp qn_linear_steps = {.needs = needs, .forward = forward, .backward = backward};
