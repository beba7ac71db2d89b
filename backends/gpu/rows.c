/* Records the ops that take a row at a time: embed, norm, route, gather, clamp and pool. */
#include "record.h"

void qn_gpu_embed(Recorder *r) {
    const Embed *op = &r->op->embed;
    const EmbedArgs args = {spread_of(r, op->tokens),   spread_of(r, op->positions),
                            spread_of(r, op->segments), rows_of(r, r->op->out),
                            width_of(r, r->op->out),    op->scale};
    const Kernel kernel = {KERNEL_EMBED, type_of(r, op->tokens), type_of(r, op->positions),
                           .count = type_of(r, op->segments)};
    LAUNCH(r, kernel, args, (size_t)r->n_rows * DIV_UP(args.width, SPAN * THREADS));
}

void qn_gpu_norm(Recorder *r) {
    const Normalize *op = &r->op->norm;
    const uint32_t group = r->bound->graph->weights[op->norm.weight].cols;
    const NormOpArgs args = {
        .source = rows_of(r, op->in),
        .gate = rows_of(r, op->gate),
        .residual = rows_of(r, op->residual),
        .result = rows_of(r, r->op->out),
        .norm = norm_of(r, op->norm),
        .group = group,
        .n_groups = width_of(r, op->in) / group,
        .scale = op->scale,
    };
    LAUNCH(r, (Kernel){.id = KERNEL_NORM}, args, (size_t)r->n_rows * args.n_groups);
}

void qn_gpu_route(Recorder *r) {
    const Route *op = &r->op->route;
    const RouteArgs args = {
        .source = rows_of(r, op->in),
        .result = rows_of(r, r->op->out),
        .selection_bias = vector_of(r, op->selection_bias),
        .expert_scales = vector_of(r, op->expert_scales),
        .n_experts = width_of(r, op->in),
        .n_chosen = op->n_chosen,
        .scoring = op->scoring,
        .normalized = op->normalized,
        .scale = op->scale,
    };
    LAUNCH(r, (Kernel){.id = KERNEL_ROUTE}, args, r->n_rows);
}

void qn_gpu_gather(Recorder *r) {
    const Gather *op = &r->op->gather;
    const GatherArgs args = {rows_of(r, op->in), rows_of(r, r->op->out), vector_of(r, op->order),
                             width_of(r, r->op->out), op->size};
    LAUNCH(r, (Kernel){.id = KERNEL_GATHER}, args, (size_t)r->n_rows * DIV_UP(args.width, THREADS));
}

void qn_gpu_clamp(Recorder *r) {
    const Clamp *op = &r->op->clamp;
    const struct ClampPart times = op->gated ? op->parts[1] : (struct ClampPart){0};
    uint32_t first = 0;
    for (int i = 0; i < (op->gated ? 1 : MAX_PARTS); i++) {
        const struct ClampPart *part = &op->parts[i];
        if (!part->in) continue;
        const ClampArgs args = {
            .source = rows_of(r, part->in),
            .times = rows_of(r, times.in),
            .result = rows_of(r, r->op->out),
            .low = part->low,
            .high = part->high,
            .times_low = times.low,
            .times_high = times.high,
            .width = width_of(r, part->in),
            .first = first,
        };
        LAUNCH(r, (Kernel){.id = KERNEL_CLAMP}, args,
               (size_t)r->n_rows * DIV_UP(args.width, THREADS));
        first += args.width;
    }
}

void qn_gpu_pool(Recorder *r) {
    PoolArgs args = {rows_of(r, r->op->pool.in), rows_of(r, r->op->out), width_of(r, r->op->out),
                     r->op->pool.pooling};
    args.source.picked = false; /* it reads the whole sequence */
    LAUNCH(r, (Kernel){.id = KERNEL_POOL}, args, (size_t)r->n_rows * DIV_UP(args.width, THREADS));
}
