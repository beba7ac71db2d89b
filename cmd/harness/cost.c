#include "cost.h"

#include <math.h>

#include "graph/plan.h"

/* Each row takes `share` of every matrix: all of it, or its chosen experts, spread evenly. */
static void add_linear(Cost *pass, const Graph *g, const Linear *op, int rows, double share) {
    const double read = 1 - pow(1 - share, rows);
    for (int i = 0; i < linear_parts(op); i++) {
        const Weight *w = &g->weights[op->parts[i].weight];
        pass->bytes += (double)type_bytes(w->type, (size_t)w->cols) * w->rows * read;
        double *macs = w->type->block_values > 1 ? &pass->int8_macs : &pass->f32_macs;
        *macs += (double)w->cols * w->rows * rows * share;
    }
}

/* The positions that the first `n` queries of a sequence see, added up. */
static double positions_seen(double n, double window) {
    const double growing = window ? MIN(n, window) : n;
    return growing * (growing + 1) / 2 + (n - growing) * window;
}

/* The queries are the last `rows` of `length` positions. They share one read of the cache. */
static void add_attend(Cost *pass, const Attend *op, double pair_bytes, int length, int rows) {
    const double pairs = op->bidirectional ? (double)rows * length
                                           : positions_seen(length, op->window) -
                                                 positions_seen(length - rows, op->window);
    pass->f32_macs += 2 * pairs * op->heads.n_query * op->heads.size;
    pass->bytes += pair_bytes * op->heads.n_kv * op->heads.size *
                   (op->window ? MIN(length, op->window - 1.0 + rows) : length);
}

static void add_recurrence(Cost *pass, const Graph *g, const Op *op, int rows) {
    const Recurrence r = qn_recurrence(g, op);
    const double state = (double)r.units * (double)r.state;
    pass->bytes += state * sizeof(float);
    pass->f32_macs += state * rows * (op->kind == OP_DELTA ? 3 : 2);
}

void cost_add_pass(Cost *cost, const CostModel *model, int depth, int rows, bool wanted) {
    const Graph *g = model->graph;
    Cost pass = {0};
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++) {
        const int n = g->values[op->out].wanted_only ? wanted : rows;
        if (!n) continue;
        if (op->kind == OP_LINEAR) add_linear(&pass, g, &op->linear, n, 1);
        if (op->kind == OP_EXPERTS)
            add_linear(&pass, g, &op->linear, n,
                       (double)op->experts.n_chosen / op->experts.n_experts);
        if (op->kind == OP_ATTEND)
            add_attend(&pass, &op->attend, model->pair_bytes, depth + rows, n);
        if (op->kind == OP_SCAN || op->kind == OP_DELTA) add_recurrence(&pass, g, op, n);
    }

    const DeviceLimits *limits = &model->limits;
    const double reading = pass.bytes / limits->bytes_per_second;
    const double computing =
        pass.int8_macs / limits->int8_macs_per_second + pass.f32_macs / limits->f32_macs_per_second;
    *(reading > computing ? &cost->memory_seconds : &cost->compute_seconds) +=
        MAX(reading, computing);
    cost->bytes += pass.bytes;
    cost->int8_macs += pass.int8_macs;
    cost->f32_macs += pass.f32_macs;
}
