/* Supplied rows, such as a picture's. A pass that has some stops after each op whose output they
 * replace or add to, and the host changes it. So no kernel knows of them, and text pays nothing. */
#include "run/pass.h"

int qn_supplied_width(const Graph *g) {
    if (!g->supply.n_parts || g->short_context) return 0;
    return g->supply.n_parts * g->values[g->supply.values[0]].width;
}

static bool pass_is_supplied(const QuernContext *ctx, const Batch *batch, int first) {
    for (int i = 0; batch->supplied && i < ctx->step->n_rows; i++)
        if (batch->supplied[first + i]) return true;
    return false;
}

/* The part of a supplied row that goes into an op's output, or -1. */
static int part_for(const Graph *g, int op) {
    for (int part = 0; part < g->supply.n_parts; part++)
        if (g->supply.values[part] == g->ops[op].out) return part;
    return -1;
}

int qn_supply_stop(const QuernContext *ctx, const Batch *batch, int first, int first_op,
                   int end_op) {
    if (!pass_is_supplied(ctx, batch, first)) return end_op;
    int last = first_op;
    while (last < end_op - 1 && part_for(ctx->graph, last) < 0) last++;
    return last + 1;
}

QuernStatus qn_supply(QuernContext *ctx, const Batch *batch, int first, int op, QuernError *err) {
    const Graph *g = ctx->graph;
    const int part = pass_is_supplied(ctx, batch, first) ? part_for(g, op) : -1;
    if (part < 0) return QUERN_OK;
    const ValueId id = g->ops[op].out;
    const bool wanted_only = g->values[id].wanted_only;
    const int n_rows = wanted_only ? ctx->step->n_wanted : ctx->step->n_rows;
    const size_t width = g->values[id].width, size = n_rows * width * sizeof(float);
    if (!n_rows) return QUERN_OK;

    /* The whole value goes there and back, since a write makes every device one that holds it. */
    if (!reserve(&ctx->patched, size)) return FAIL_MEMORY(err);
    float *rows = ctx->patched.data;
    TRY(qn_executor_read(&ctx->executor, id, 0, rows, size, err));
    const float scale = g->supply.scale ? g->supply.scale : 1;
    for (int i = 0; i < n_rows; i++) {
        const float *given = batch->supplied[first + (wanted_only ? step_wanted(ctx->step)[i] : i)];
        if (!given) continue;
        float *row = rows + i * width;
        for (size_t d = 0; d < width; d++)
            row[d] = part ? row[d] + given[part * width + d] : given[d] * scale;
    }
    qn_executor_write(&ctx->executor, id, 0, rows, size);
    return QUERN_OK;
}
