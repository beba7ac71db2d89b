/* The product that gives the logits, and their cross-entropy. It takes only the rows that have a
 * target, a piece at a time, and a piece's gradient takes the place of its logits. */
#include <math.h>

#include "base/math.h"
#include "train/ops/projection.h"

/* Each piece reads the whole matrix, which more rows than the most would hardly repay. */
enum { PIECE_LOGITS = 1 << 24, LEAST_ROWS = 16, MOST_ROWS = 256 };

enum { SEARCH = 128 }; /* elements that are looked through at once */
static const float LARGE_PROBABILITY = 1.0f / 512;

typedef struct LossJob {
    LinearSizes sizes;
    const int *rows; /* of the batch, for those of the piece */
} LossJob;

static int piece_rows(const Pass *p) {
    return MIN(MAX(PIECE_LOGITS / output_width(p->g), LEAST_ROWS), MOST_ROWS);
}

static OpNeeds needs(const Pass *p, const Op *op) {
    OpNeeds n = qn_projection_needs(p, op);
    n.rows = MIN(piece_rows(p), p->max_rows);
    n.space = MAX(n.space, (size_t)width_of(p, op->linear.in));
    n.reads[0] = op->linear.in;
    return n;
}

static PassRow in_batch(PassRow r) {
    r.index = ((const LossJob *)r.job)->rows[r.index];
    return r;
}

static void input_row(PassRow r) {
    const Linear *l = &r.p->op->linear;
    const int cols = width_of(r.p, l->in);
    qn_norm_forward(r.p, l->norm, temp(r, TEMP_IN), value(in_batch(r), l->in), cols);
    clear(temp(r, TEMP_D_IN), cols);
}

/* A token, with odds in proportion to `x`. */
static int draw(const float *x, int n, float total, uint64_t counter) {
    double left = (double)(hash64(counter) >> 11) * 0x1p-53 * total;
    int token = 0;
    for (int i = 0; i < n && left >= 0; i++) {
        if (x[i] > 0) token = i;
        left -= x[i];
    }
    return token;
}

static void cross_entropy_row(PassRow r) {
    const Pass *p = r.p;
    const LossJob *job = r.job;
    const int row = job->rows[r.index], n = job->sizes.out;
    int target = p->batch->targets[row];
    float *sums = saved(r, SAVED_SUMS);
    float *x = p->op->linear.activation ? spare_row(r.space, &job->sizes) : sums;
    qn_bias_sums(p, sums, 0);
    qn_activate_sums(p, &job->sizes, x, sums);
    const float top = largest(x, n), logit = x[target];
    const float total = qn_train_exp(p->trainer, x, n, top);
    p->losses[row] = qn_log(total) + top - logit;
    if (!p->for_gradient) return;

    /* The probabilities, less one at the target. */
    if (p->observer) target = draw(x, n, total, hash64(p->observer->seed) + row);
    x[target] -= total;
    scale_by(x, p->weight / total, n);
    qn_sums_backward(p, &job->sizes, sums, x, r.space);
}

/* A product with quantized weights rounds the gradient in groups, and a large element would turn
 * its neighbours to zeros. What they lose has one sign, and adds up over the rows. So the few large
 * ones are taken out, and go through their own rows of the matrix. */
static void large_backward_row(PassRow r) {
    const Pass *p = r.p;
    const Linear *l = &p->op->linear;
    const LinearSizes *sizes = &((const LossJob *)r.job)->sizes;
    const float large = fabsf(p->weight * l->scale) * LARGE_PROBABILITY;
    float *d_sums = saved(r, SAVED_SUMS);
    for (int first = 0; first < sizes->out; first += SEARCH) {
        const int end = MIN(first + SEARCH, sizes->out);
        int n_large = 0;
        for (int i = first; i < end; i++) n_large += fabsf(d_sums[i]) > large;
        for (int i = first; n_large && i < end; i++) {
            if (fabsf(d_sums[i]) <= large) continue;
            qn_train_lookup(p->trainer, p->weights[l->parts[0].weight], i, r.space);
            add_scaled(temp(r, TEMP_D_IN), r.space, d_sums[i], sizes->cols);
            d_sums[i] = 0;
        }
    }
}

static void input_backward_row(PassRow r) {
    const Linear *l = &r.p->op->linear;
    qn_norm_backward(r.p, l->norm, gradient(in_batch(r), l->in), temp(r, TEMP_D_IN),
                     value(in_batch(r), l->in), width_of(r.p, l->in));
}

static QuernStatus run_piece(const Pass *p, const LossJob *job, int n_rows) {
    const Projection x = {.n_rows = n_rows,
                          .in = temp_rows(p, TEMP_IN),
                          .low = saved_rows(p, SAVED_LOW),
                          .sums = saved_rows(p, SAVED_SUMS),
                          .d_in = temp_rows(p, TEMP_D_IN),
                          .d_low = temp_rows(p, TEMP_D_LOW)};
    qn_each_row(p, n_rows, input_row, job);
    TRY(qn_project_forward(p, &x));
    qn_each_row(p, n_rows, cross_entropy_row, job);
    if (!p->for_gradient) return QUERN_OK;
    TRY(qn_adapters_backward(p, &x));
    if (!x.d_in.data) return QUERN_OK;
    qn_each_row(p, n_rows, large_backward_row, job);
    TRY(qn_weights_backward(p, &x));
    qn_each_row(p, n_rows, input_backward_row, job);
    return QUERN_OK;
}

static QuernStatus run(Pass *p) {
    LossJob job = {.sizes = qn_linear_sizes(p, p->op), .rows = p->indexes};
    int left = 0;
    for (int row = 0; row < p->batch->n_rows; row++)
        if (p->batch->targets[row] >= 0) p->indexes[left++] = row;
    for (int n_pieces = DIV_UP(left, piece_rows(p)); n_pieces; n_pieces--) {
        const int n_rows = DIV_UP(left, n_pieces);
        TRY(run_piece(p, &job, n_rows));
        job.rows += n_rows;
        left -= n_rows;
    }
    return QUERN_OK;
}

const TrainOp qn_loss_steps = {.needs = needs, .forward = run, .backward = run};
