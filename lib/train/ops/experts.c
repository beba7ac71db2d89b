/* The experts op. Its buffers have a row for each choice of each token, sorted by expert. */
#include "train/ops/projection.h"

typedef struct ExpertsJob {
    LinearSizes sizes;
    int starts[MAX_EXPERTS + 1]; /* of each expert's rows */
} ExpertsJob;

static OpNeeds needs(const Pass *p, const Op *op) {
    OpNeeds n = qn_projection_needs(p, op);
    n.rows = p->max_rows * op->experts.n_chosen;
    n.reads[1] = op->experts.routes;
    return n;
}

static int expert_of(const Pass *p, int row, int choice) {
    const Experts *e = &p->op->experts;
    return (int)row_of(values_of(p, e->routes), row)[e->n_chosen + choice];
}

/* Leaves the place of each choice in p->indexes. */
static void sort_choices(const Pass *p, ExpertsJob *job) {
    const Experts *e = &p->op->experts;
    const int n = p->batch->n_rows * e->n_chosen;
    *job = (ExpertsJob){.sizes = qn_linear_sizes(p, p->op)};
    for (int i = 0; i < n; i++) job->starts[expert_of(p, i / e->n_chosen, i % e->n_chosen)]++;
    for (int expert = 0; expert < e->n_experts; expert++)
        job->starts[expert + 1] += job->starts[expert];
    for (int i = n; i--;)
        p->indexes[i] = --job->starts[expert_of(p, i / e->n_chosen, i % e->n_chosen)];
}

/* A token's row in the sorted buffers. */
static PassRow sorted(PassRow r, int choice) {
    r.index = r.p->indexes[r.index * r.p->op->experts.n_chosen + choice];
    return r;
}

/* The input is one for all choices, or theirs side by side. */
static int input_start(const Pass *p, const LinearSizes *sizes, int choice) {
    return width_of(p, p->op->linear.in) > sizes->cols ? choice * sizes->cols : 0;
}

static QuernStatus each_expert(const Pass *p, const ExpertsJob *job,
                               QuernStatus (*project)(const Pass *p, const Projection *x)) {
    for (int expert = 0; expert < p->op->experts.n_experts; expert++) {
        const int first = job->starts[expert];
        const Projection x = {.expert = expert,
                              .n_rows = job->starts[expert + 1] - first,
                              .in = rows_from(temp_rows(p, TEMP_IN), first, 0),
                              .low = rows_from(saved_rows(p, SAVED_LOW), first, 0),
                              .sums = rows_from(saved_rows(p, SAVED_SUMS), first, 0),
                              .d_in = rows_from(temp_rows(p, TEMP_D_IN), first, 0),
                              .d_low = rows_from(temp_rows(p, TEMP_D_LOW), first, 0)};
        if (x.n_rows) TRY(project(p, &x));
    }
    return QUERN_OK;
}

static void input_row(PassRow r) {
    const Experts *e = &r.p->op->experts;
    const LinearSizes *sizes = r.job;
    for (int i = 0; i < e->n_chosen; i++)
        qn_norm_forward(r.p, e->linear.norm, temp(sorted(r, i), TEMP_IN),
                        value(r, e->linear.in) + input_start(r.p, sizes, i), sizes->cols);
}

static void output_row(PassRow r) {
    const Experts *e = &r.p->op->experts;
    const LinearSizes *sizes = r.job;
    const int width = width_of(r.p, r.p->op->out);
    float *out = value(r, r.p->op->out);
    if (e->combined) clear(out, width);
    for (int i = 0; i < e->n_chosen; i++) {
        float *sums = saved(sorted(r, i), SAVED_SUMS);
        qn_bias_sums(r.p, sums, expert_of(r.p, r.index, i));
        qn_activate_sums(r.p, sizes, e->combined ? r.space : out + i * sizes->out, sums);
        if (e->combined) add_scaled(out, r.space, value(r, e->routes)[i], width);
    }
    add(out, value(r, e->linear.residual), width);
}

static QuernStatus forward(Pass *p) {
    ExpertsJob job;
    sort_choices(p, &job);
    qn_each_row(p, p->batch->n_rows, input_row, &job.sizes);
    TRY(each_expert(p, &job, qn_project_forward));
    qn_each_row(p, p->batch->n_rows, output_row, &job.sizes);
    return QUERN_OK;
}

static void output_backward_row(PassRow r) {
    const Experts *e = &r.p->op->experts;
    const LinearSizes *sizes = r.job;
    const int width = width_of(r.p, r.p->op->out);
    const float *d_out = gradient(r, r.p->op->out);
    float *d_weights = gradient(r, e->routes), *spare = spare_row(r.space, sizes);
    add(gradient(r, e->linear.residual), d_out, width);
    for (int i = 0; i < e->n_chosen; i++) {
        float *sums = saved(sorted(r, i), SAVED_SUMS);
        if (e->combined && d_weights) {
            qn_activate_sums(r.p, sizes, spare, sums);
            d_weights[i] += dot(d_out, spare, width);
        }
        if (e->combined) set_scaled(spare, d_out, value(r, e->routes)[i], width);
        qn_sums_backward(r.p, sizes, sums, e->combined ? spare : d_out + i * sizes->out, r.space);
        clear(temp(sorted(r, i), TEMP_D_IN), sizes->cols);
    }
    if (reads_input(r.p, sizes)) input_row(r);
}

static void input_backward_row(PassRow r) {
    const Experts *e = &r.p->op->experts;
    const LinearSizes *sizes = r.job;
    for (int i = 0; i < e->n_chosen; i++) {
        const int start = input_start(r.p, sizes, i);
        qn_norm_backward(r.p, e->linear.norm, gradient(r, e->linear.in) + start,
                         temp(sorted(r, i), TEMP_D_IN), value(r, e->linear.in) + start,
                         sizes->cols);
    }
}

static QuernStatus backward(Pass *p) {
    ExpertsJob job;
    sort_choices(p, &job);
    qn_each_row(p, p->batch->n_rows, output_backward_row, &job.sizes);
    TRY(each_expert(p, &job, qn_project_backward));
    if (has_gradient(p, p->op->linear.in))
        qn_each_row(p, p->batch->n_rows, input_backward_row, &job.sizes);
    return QUERN_OK;
}

const TrainOp qn_experts_steps = {.needs = needs, .forward = forward, .backward = backward};
