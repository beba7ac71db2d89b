/* The ops whose tasks are single rows. */
#include <math.h>
#include <string.h>

#include "cpu.h"

typedef struct RowwiseJob {
    const CpuProgram *program;
    const Op *op;
    RowFunction *function;
} RowwiseJob;

static void run_tile(void *arg, int tile, int thread) {
    const RowwiseJob *job = arg;
    const CpuProgram *p = job->program;
    for (int row = tile * TILE_ROWS; row < MIN((tile + 1) * TILE_ROWS, op_rows(p, job->op)); row++)
        job->function(p, job->op, row, value_row(p, job->op, job->op->out, row),
                      thread_scratch(p, thread));
}

void qn_cpu_run_rows(CpuProgram *p, const Op *op, RowFunction *function) {
    qn_pool_run(p->bound.pool, DIV_UP(op_rows(p, op), TILE_ROWS), run_tile,
                &(RowwiseJob){p, op, function});
}

static int out_width(const CpuProgram *p, const Op *op) {
    return value_of(p, op->out)->width;
}

static void add(float *restrict out, const float *restrict in, int n) {
    for (int i = 0; i < n; i++) out[i] += in[i];
}

static void scale_by(float *out, float scale, int n) {
    if (scale == 1) return;
    for (int i = 0; i < n; i++) out[i] *= scale;
}

/* A table that also serves as the output matrix exists only as panels. */
static const float *look_up(const CpuProgram *p, float *out, WeightId table, int row) {
    const Matrix *m = matrix_of(p, table);
    if (m->plain)
        qn_decode(m->type, out, m->plain + row * type_bytes(m->type, m->cols), m->cols);
    else
        p->kernels->matrix.decode_row(out, &m->panels, row);
    return out;
}

static void embed_row(const CpuProgram *p, const Op *op, int row, float *out, float *space) {
    const Embed *e = &op->embed;
    const StepRow *token = &p->step->rows[step_row(p, op, row)];
    const int width = out_width(p, op);
    look_up(p, out, e->tokens, token->token);
    scale_by(out, e->scale, width);
    if (e->segments) add(out, look_up(p, space, e->segments, token->segment), width);
    if (e->positions) add(out, look_up(p, space, e->positions, token->position), width);
}

static void norm_row(const CpuProgram *p, const Op *op, int row, float *out, float *space) {
    const Normalize *n = &op->norm;
    NormArgs args = norm_args(p, n->norm);
    const int width = out_width(p, op);
    const int group = n->group ? n->group : matrix_of(p, n->norm.weight)->cols;
    const float *in = value_row(p, op, n->in, row);
    for (int i = 0; i < width; i += group) {
        p->kernels->norm(out + i, in + i, group, &args);
        args.weight += n->group;
        if (args.bias) args.bias += n->group;
    }
    if (n->gate) {
        memcpy(space, value_row(p, op, n->gate, row), width * sizeof(float));
        p->kernels->activate(space, NULL, ROUND_UP(width, SPAN), ACT_SILU, (Curve){0});
        for (int i = 0; i < width; i++) out[i] *= space[i];
    }
    if (n->residual) add(out, value_row(p, op, n->residual, row), width);
    scale_by(out, n->scale, width);
}

static void join_row(const CpuProgram *p, const Op *op, int row, float *out, float *space) {
    const int n_first = value_of(p, op->join.first)->width, n_second = out_width(p, op) - n_first;
    (void)space;
    memcpy(out, value_row(p, op, op->join.first, row), n_first * sizeof(float));
    memcpy(out + n_first, value_row(p, op, op->join.second, row), n_second * sizeof(float));
}

/* An insertion sort that keeps the best. Even NaNs leave it with distinct indexes. Both outputs
 * need room for one more. */
static void choose_best(int *chosen, float *best, int n_chosen, const float *keys, int n) {
    for (int i = 0; i < n; i++) {
        int at = MIN(i, n_chosen);
        for (; at && keys[i] > best[at - 1]; at--) {
            best[at] = best[at - 1];
            chosen[at] = chosen[at - 1];
        }
        best[at] = keys[i];
        chosen[at] = i;
    }
}

/* Puts the experts outside the best groups last. */
static void close_groups(float *keys, int n, const Route *r) {
    const int size = n / r->n_groups;
    float sums[MAX_EXPERTS] = {0}, best[MAX_EXPERTS + 1] = {0};
    int chosen[MAX_EXPERTS + 1] = {0};
    bool open[MAX_EXPERTS] = {0};
    for (int group = 0; group < r->n_groups; group++) {
        choose_best(chosen, best, r->n_summed, keys + group * size, size);
        for (int i = 0; i < r->n_summed; i++) sums[group] += best[i];
    }
    choose_best(chosen, best, r->n_open_groups, sums, r->n_groups);
    for (int i = 0; i < r->n_open_groups; i++) open[chosen[i]] = true;
    for (int expert = 0; expert < n; expert++)
        if (!open[expert / size]) keys[expert] = -INFINITY;
}

static void route_row(const CpuProgram *p, const Op *op, int row, float *out, float *scores) {
    const Route *r = &op->route;
    const int n = value_of(p, r->in)->width;
    const float *expert_scales = vector_of(p, r->expert_scales);
    float weights[MAX_EXPERTS + 1], sum = 0;
    int chosen[MAX_EXPERTS + 1];
    memset(chosen, 0, r->n_chosen * sizeof(*chosen));

    memcpy(scores, value_row(p, op, r->in, row), n * sizeof(float));
    if (r->scoring == SCORE_SOFTMAX) p->kernels->softmax(scores, n);
    if (r->scoring == SCORE_SIGMOID)
        p->kernels->activate(scores, NULL, ROUND_UP(n, SPAN), ACT_SIGMOID, (Curve){0});

    float *keys = scores + MAX_EXPERTS;
    memcpy(keys, scores, n * sizeof(float));
    if (r->selection_bias) add(keys, vector_of(p, r->selection_bias), n);
    if (r->n_groups) close_groups(keys, n, r);
    choose_best(chosen, weights, r->n_chosen, keys, n);

    for (int i = 0; i < r->n_chosen; i++) weights[i] = scores[chosen[i]];
    if (r->scoring == SCORE_SOFTMAX_CHOSEN) p->kernels->softmax(weights, r->n_chosen);
    for (int i = 0; i < r->n_chosen; i++) sum += weights[i];
    for (int i = 0; i < r->n_chosen; i++) {
        const float weight = r->normalized && sum ? weights[i] / sum : weights[i];
        out[i] = weight * (expert_scales ? expert_scales[chosen[i]] : 1) * r->scale;
        out[r->n_chosen + i] = (float)chosen[i];
    }
}

/* An encoder's sequence lies whole and in order in the pass. */
static void pool_row(const CpuProgram *p, const Op *op, int row, float *out, float *space) {
    const int at = step_row(p, op, row), width = out_width(p, op);
    const StepRow *token = &p->step->rows[at];
    const int first = at - token->position, end = first + token->length;
    const int start = op->pool.pooling == POOL_LAST ? end - 1 : first;
    (void)space;
    memcpy(out, stored_row(p, op->pool.in, start), width * sizeof(float));
    if (op->pool.pooling != POOL_MEAN) return;
    for (int i = first + 1; i < end; i++) add(out, stored_row(p, op->pool.in, i), width);
    scale_by(out, 1 / (float)token->length, width);
}

static ScratchSize one_row(const CpuProgram *p, const Op *op) {
    return (ScratchSize){.thread = sizeof(float) * ROUND_UP(out_width(p, op), SPAN)};
}

static ScratchSize scores_and_keys(const CpuProgram *p, const Op *op) {
    (void)p, (void)op;
    return (ScratchSize){.thread = 2 * sizeof(float) * MAX_EXPERTS};
}

const CpuOp qn_cpu_embed = {.scratch = one_row, .row = embed_row};
const CpuOp qn_cpu_norm = {.scratch = one_row, .row = norm_row};
const CpuOp qn_cpu_join = {.row = join_row};
const CpuOp qn_cpu_route = {.scratch = scores_and_keys, .row = route_row};
const CpuOp qn_cpu_pool = {.row = pool_row};
