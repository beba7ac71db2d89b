#include "run/context_internal.h"

#include <assert.h>
#include <stdlib.h>

#include "run/head.h"

static QuernStatus find_pools(QuernContext *ctx, const QuernContextParams *params,
                              const QuernContext *other, QuernError *err) {
    Affinity single, batch;
    TRY(qn_context_affinities(&single, &batch, params, err));
    ctx->borrows_pools |= other &&
                          qn_same_affinity(qn_pool_affinity(other->pools.single), &single) &&
                          qn_same_affinity(qn_pool_affinity(other->pools.batch), &batch);
    if (other && ctx->borrows_pools) {
        ctx->pools = other->pools;
        return QUERN_OK;
    }
    TRY(qn_model_take_pool(ctx->model, &ctx->pools.batch, &batch, err));
    if (!qn_same_affinity(&single, &batch))
        return qn_model_take_pool(ctx->model, &ctx->pools.single, &single, err);
    ctx->pools.single = ctx->pools.batch;
    return QUERN_OK;
}

static void return_pools(QuernContext *ctx) {
    if (ctx->pools.single != ctx->pools.batch) qn_model_return_pool(ctx->model, ctx->pools.single);
    qn_model_return_pool(ctx->model, ctx->pools.batch);
}

static QuernStatus build(QuernContext *ctx, const QuernContextParams *params,
                         const QuernContext *other, QuernError *err) {
    Capacity capacity;
    TRY(qn_capacity_for(&capacity, ctx->model, params, err));
    TRY(qn_placement_check_cache(qn_model_placement(ctx->model), ctx->graph, &capacity, err));
    TRY(qn_plan_init(&ctx->plan, ctx->graph, capacity, err));
    TRY(qn_cache_init(&ctx->cache, ctx->graph, &capacity, err));
    ctx->step = malloc(ctx->plan.step_bytes);
    ctx->per_sequence = calloc(capacity.sequences, sizeof(int32_t));
    if (!ctx->step || !ctx->per_sequence) return FAIL_MEMORY(err);
    TRY(find_pools(ctx, params, other, err));
    const QuernStatus status =
        qn_executor_init(&ctx->executor, ctx->model, &ctx->plan, ctx->pools, err);
    if (status == QUERN_ERR_MEMORY && err && !*err->hint)
        qn_error_hint(err, "the context is of %d tokens; a shorter one (-c) takes less",
                      capacity.tokens);
    return status;
}

static QuernStatus new_context(QuernContext **out, QuernModel *model,
                               const QuernContextParams *params, const QuernContext *other,
                               bool borrows_pools, QuernError *err) {
    *out = NULL;
    QuernContext *ctx = calloc(1, sizeof(*ctx));
    if (!ctx) return FAIL_MEMORY(err);
    ctx->model = qn_model_retain(model);
    ctx->borrows_pools = borrows_pools;
    ctx->graph = qn_model_graph(model);
    ctx->entry = &ctx->graph->entries[ENTRY_MAIN];
    const QuernStatus status = build(ctx, params, other, err);
    if (status)
        quern_context_free(ctx);
    else
        *out = ctx;
    return status;
}

QuernStatus qn_context_beside(QuernContext **out, QuernModel *model,
                              const QuernContextParams *params, const QuernContext *other,
                              QuernError *err) {
    return new_context(out, model, params, other, false, err);
}

QuernStatus qn_context_within(QuernContext **out, QuernModel *model,
                              const QuernContextParams *params, const QuernContext *other,
                              QuernError *err) {
    return new_context(out, model, params, other, true, err);
}

QuernStatus quern_context_new(QuernContext **out, QuernModel *model,
                              const QuernContextParams *params, QuernError *err) {
    return qn_context_beside(out, model, params, NULL, err);
}

void quern_context_free(QuernContext *ctx) {
    if (!ctx) return;
    qn_executor_free(&ctx->executor);
    if (!ctx->borrows_pools) return_pools(ctx);
    qn_cache_free(&ctx->cache);
    qn_plan_free(&ctx->plan);
    free(ctx->step);
    free(ctx->per_sequence);
    free(ctx->answers.data);
    free(ctx->encoding.data);
    free(ctx->patched.data);
    free(ctx->output_rows.data);
    for (int i = 0; i < MAX_PORTS; i++) free(ctx->outputs[i].data);
    quern_model_close(ctx->model);
    free(ctx);
}

int32_t quern_context_length(const QuernContext *ctx) {
    return ctx->plan.capacity.positions;
}

QuernModel *qn_context_model(const QuernContext *ctx) {
    return ctx->model;
}

const Graph *qn_context_graph(const QuernContext *ctx) {
    return ctx->graph;
}

const Capacity *qn_context_capacity(const QuernContext *ctx) {
    return &ctx->plan.capacity;
}

Pool *qn_context_pool(const QuernContext *ctx) {
    return ctx->pools.batch;
}

size_t qn_context_cache_bytes(const QuernContext *ctx, int layer) {
    const Layer *l = &ctx->graph->layers[layer];
    size_t bytes = 0;
    for (CacheId id = l->first_cache; id < l->end_cache; id++)
        bytes += cache_bytes(&ctx->plan, ctx->graph, id);
    return bytes;
}

int32_t qn_context_batch_rows(const QuernContext *ctx) {
    return ctx->n_rows;
}

bool qn_context_is_healthy(QuernContext *ctx) {
    return qn_executor_is_healthy(&ctx->executor);
}

int qn_context_spare_pages(const QuernContext *ctx) {
    return ctx->cache.pages[STATE_FULL].n_spare;
}

bool qn_context_has_room(QuernContext *ctx, const int32_t *growth) {
    return qn_cache_has_room(&ctx->cache, growth, ctx->plan.capacity.sequences);
}

bool qn_text_is_long(const QuernContext *ctx, int32_t length) {
    return is_long_text(&ctx->cache, length);
}

/* Sequences */

static bool has_sequence(const QuernContext *ctx, int32_t seq) {
    return seq >= 0 && seq < ctx->plan.capacity.sequences;
}

int32_t quern_sequence_length(const QuernContext *ctx, int32_t seq) {
    return has_sequence(ctx, seq) ? ctx->cache.lengths[seq] : 0;
}

const int32_t *qn_sequence_pages(const QuernContext *ctx, int32_t seq) {
    assert(has_sequence(ctx, seq));
    return cache_table(&ctx->cache, STATE_FULL, seq);
}

int32_t qn_sequence_floor(const QuernContext *ctx, int32_t seq) {
    assert(has_sequence(ctx, seq));
    return ctx->cache.floors[seq];
}

bool qn_sequence_is_long(const QuernContext *ctx, int32_t seq) {
    assert(has_sequence(ctx, seq));
    return is_long_sequence(&ctx->cache, seq);
}

QuernStatus quern_sequence_copy(QuernContext *ctx, int32_t to, int32_t from, QuernError *err) {
    if (!has_sequence(ctx, to) || !has_sequence(ctx, from))
        return FAIL(err, QUERN_ERR_ARGUMENT, "copying sequence %d to %d: the context has 0 to %d",
                    from, to, ctx->plan.capacity.sequences - 1);
    if (to == from) return QUERN_OK;
    qn_cache_share(&ctx->cache, to, from);
    if (ctx->head) qn_head_copy_sequence(ctx->head, to, from);
    if (ctx->cache.lengths[from]) qn_executor_copy(&ctx->executor, STATE_RECURRENT, to, from);
    return QUERN_OK;
}

int32_t quern_sequence_cut(QuernContext *ctx, int32_t seq, int32_t length) {
    if (MAX(length, 0) < quern_sequence_length(ctx, seq))
        qn_cache_cut(&ctx->cache, seq, MAX(length, 0));
    if (length <= 0) qn_sequence_set_rope_offset(ctx, seq, 0);
    qn_sequence_expect(ctx, seq, 0);
    return quern_sequence_length(ctx, seq);
}

void qn_sequence_expect(QuernContext *ctx, int32_t seq, int32_t length) {
    if (ctx->graph->short_context && has_sequence(ctx, seq)) ctx->cache.rope.expected[seq] = length;
}

void qn_sequence_set_rope_offset(QuernContext *ctx, int32_t seq, int32_t offset) {
    if (has_sequence(ctx, seq))
        ctx->cache.rope_offsets[seq] = MIN(MAX(offset, -MAX_CONTEXT), MAX_CONTEXT);
}

int32_t qn_sequence_rope_offset(const QuernContext *ctx, int32_t seq) {
    return has_sequence(ctx, seq) ? ctx->cache.rope_offsets[seq] : 0;
}

void quern_sequence_drop(QuernContext *ctx, int32_t seq) {
    quern_sequence_cut(ctx, seq, 0);
}
