#include "run/context.h"

#include <stdlib.h>

static QuernStatus build(QuernContext *ctx, const QuernContextParams *params, QuernError *err) {
    Capacity capacity;
    TRY(qn_context_capacity(&capacity, ctx->model, params, err));
    TRY(qn_plan_init(&ctx->plan, ctx->graph, capacity, err));
    TRY(qn_cache_init(&ctx->cache, ctx->graph, &capacity, err));
    ctx->step = malloc(ctx->plan.step_bytes);
    ctx->per_sequence = calloc(capacity.sequences, sizeof(int32_t));
    if (!ctx->step || !ctx->per_sequence) return FAIL_MEMORY(err);
    const int threads = params ? params->threads : 0;
    const QuernStatus status =
        qn_executor_init(&ctx->executor, ctx->model, &ctx->plan, threads, err);
    if (status == QUERN_ERR_MEMORY && err && !*err->hint)
        qn_error_hint(err, "the context is of %d tokens; a shorter one (-c) takes less",
                      capacity.tokens);
    return status;
}

QuernStatus quern_context_new(QuernContext **out, QuernModel *model,
                              const QuernContextParams *params, QuernError *err) {
    *out = NULL;
    QuernContext *ctx = calloc(1, sizeof(*ctx));
    if (!ctx) return FAIL_MEMORY(err);
    ctx->model = qn_model_retain(model);
    ctx->graph = qn_model_graph(model);
    const QuernStatus status = build(ctx, params, err);
    if (status)
        quern_context_free(ctx);
    else
        *out = ctx;
    return status;
}

void quern_context_free(QuernContext *ctx) {
    if (!ctx) return;
    qn_executor_free(&ctx->executor);
    qn_cache_free(&ctx->cache);
    qn_plan_free(&ctx->plan);
    free(ctx->step);
    free(ctx->per_sequence);
    free(ctx->outputs);
    free(ctx->logits);
    quern_model_close(ctx->model);
    free(ctx);
}

int32_t quern_context_length(const QuernContext *ctx) {
    return ctx->plan.capacity.positions;
}

static bool has_sequence(const QuernContext *ctx, int32_t seq) {
    return seq >= 0 && seq < ctx->plan.capacity.sequences;
}

int32_t quern_sequence_length(const QuernContext *ctx, int32_t seq) {
    return has_sequence(ctx, seq) ? ctx->cache.lengths[seq] : 0;
}

QuernStatus quern_sequence_copy(QuernContext *ctx, int32_t to, int32_t from, QuernError *err) {
    if (!has_sequence(ctx, to) || !has_sequence(ctx, from))
        return FAIL(err, QUERN_ERR_ARGUMENT, "copying sequence %d to %d: the context has 0 to %d",
                    from, to, ctx->plan.capacity.sequences - 1);
    if (to == from) return QUERN_OK;
    qn_cache_share(&ctx->cache, to, from);
    for (int i = 0; i < ctx->graph->n_layers && ctx->cache.lengths[from]; i++)
        if (ctx->plan.slot_bytes[i]) qn_executor_copy(&ctx->executor, i, to, from);
    return QUERN_OK;
}

int32_t quern_sequence_cut(QuernContext *ctx, int32_t seq, int32_t length) {
    if (MAX(length, 0) < quern_sequence_length(ctx, seq))
        qn_cache_cut(&ctx->cache, seq, MAX(length, 0));
    qn_sequence_expect(ctx, seq, 0);
    return quern_sequence_length(ctx, seq);
}

void qn_sequence_expect(QuernContext *ctx, int32_t seq, int32_t length) {
    if (ctx->graph->short_context && has_sequence(ctx, seq)) ctx->cache.rope.expected[seq] = length;
}

void quern_sequence_drop(QuernContext *ctx, int32_t seq) {
    quern_sequence_cut(ctx, seq, 0);
}
