#include "cost.h"

static void add_linear(Cost *pass, const Graph *g, const Linear *op, int rows) {
    for (int i = 0; i < linear_parts(op); i++) {
        const Weight *w = &g->weights[op->parts[i].weight];
        pass->bytes += (double)type_bytes(w->type, (size_t)w->cols) * w->rows;
        double *macs = w->type->block_values > 1 ? &pass->int8_macs : &pass->f32_macs;
        *macs += (double)w->cols * w->rows * rows;
    }
}

/* The positions that the first `n` queries of a sequence see, added up. */
static double positions_seen(double n, double window) {
    const double growing = window ? MIN(n, window) : n;
    return growing * (growing + 1) / 2 + (n - growing) * window;
}

/* The queries are the last `rows` of `length` positions. They share one read of the cache. */
static void add_attend(Cost *pass, const Attend *op, double layer_bytes, int length, int rows) {
    const double pairs =
        positions_seen(length, op->window) - positions_seen(length - rows, op->window);
    pass->f32_macs += 2 * pairs * op->heads.n_query * op->heads.size;
    pass->bytes += layer_bytes * (op->window ? MIN(length, op->window - 1.0 + rows) : length);
}

void cost_add_pass(Cost *cost, const CostModel *model, int depth, int rows, bool wanted) {
    const Graph *g = model->graph;
    int caches = 0;
    for (int i = 0; i < g->n_ops; i++) caches += g->ops[i].kind == OP_ATTEND;

    Cost pass = {0};
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++) {
        const int n = g->values[op->out].wanted_only ? wanted : rows;
        if (n && op->kind == OP_LINEAR) add_linear(&pass, g, &op->linear, n);
        if (n && op->kind == OP_ATTEND)
            add_attend(&pass, &op->attend, (double)model->cache_bytes / caches, depth + rows, n);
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
