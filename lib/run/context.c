#include "run/context.h"

#include <stdlib.h>

/* Logits are wide, so a pass takes only so many wanted rows; it bounds the largest buffer. */
enum { DEFAULT_PASS_ROWS = 512, MAX_PASS_WANTED = 128 };

static QuernStatus cache_type(const WeightType **type, const char *name, QuernError *err) {
    *type = name ? qn_type_named(name) : qn_type(TYPE_F16);
    if (*type && ((*type)->id == TYPE_F32 || (*type)->id == TYPE_F16 || (*type)->id == TYPE_Q8_0))
        return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "cache type %s: not one of f32, f16 and q8_0", name);
}

static QuernStatus setting(int *value, int given, int fallback, int limit, const char *what,
                           QuernError *err) {
    *value = given ? given : MIN(fallback, limit);
    if (*value > 0 && *value <= limit) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "%d %s: the range is 1 to %d", *value, what, limit);
}

/* A further sequence wastes up to a page at its end, and copies one where it leaves another. A
 * window and its rollback may reach into a page at each end, and a pass adds its rows to them. */
static void count_pages(Capacity *c, int window) {
    c->pages[STATE_FULL] = DIV_UP(c->tokens, PAGE) + 2 * (c->sequences - 1);
    const int64_t sliding =
        c->sequences * (DIV_UP((int64_t)window + ROLLBACK, PAGE) + 2) + DIV_UP(c->rows, PAGE);
    c->pages[STATE_WINDOW] = window ? (int)MIN(sliding, c->pages[STATE_FULL]) : 0;
}

QuernStatus qn_context_capacity(Capacity *c, const QuernModel *model,
                                const QuernContextParams *params, QuernError *err) {
    const QuernContextParams p = params ? *params : (QuernContextParams){0};
    TRY(setting(&c->tokens, p.length, quern_model_context_length(model), MAX_CONTEXT,
                "tokens of context", err));
    TRY(setting(&c->sequences, p.sequences, 1, MAX_SEQUENCES, "sequences", err));
    TRY(setting(&c->rows, p.pass_rows, DEFAULT_PASS_ROWS, MAX_PASS_ROWS, "rows in a pass", err));
    TRY(cache_type(&c->key_type, p.key_type, err));
    TRY(cache_type(&c->value_type, p.value_type, err));

    const Graph *g = qn_model_graph(model);
    c->rollback = p.rollback;
    c->positions = g->max_positions ? MIN(g->max_positions, c->tokens) : c->tokens;
    c->rows = MIN(c->rows, c->tokens);
    c->wanted = MIN(c->rows, MAX_PASS_WANTED);
    if (g->bidirectional) { /* a sequence is one pass, and its outputs are narrow */
        c->positions = MIN(c->positions, MAX_PASS_ROWS);
        c->wanted = c->rows = MAX(c->rows, c->positions);
    }
    count_pages(c, g->window);
    return QUERN_OK;
}

size_t qn_model_cache_bytes(const QuernModel *model, const QuernContextParams *params, int tokens) {
    const Graph *g = qn_model_graph(model);
    Capacity c;
    size_t bytes = 0;
    if (qn_context_capacity(&c, model, params, NULL)) return 0;
    for (int i = 0; i < g->n_layers; i++)
        bytes += qn_layer_state_bytes(g, &c, i, tokens, c.sequences);
    return bytes;
}

static QuernStatus build(QuernContext *ctx, const QuernContextParams *params, QuernError *err) {
    Capacity capacity;
    TRY(qn_context_capacity(&capacity, ctx->model, params, err));
    TRY(qn_plan_init(&ctx->plan, ctx->graph, capacity, err));
    TRY(qn_cache_init(&ctx->cache, ctx->graph, &capacity, err));
    ctx->step = malloc(ctx->plan.step_bytes);
    ctx->per_sequence = calloc(capacity.sequences, sizeof(int32_t));
    if (!ctx->step || !ctx->per_sequence) return FAIL_MEMORY(err);
    return qn_executor_init(&ctx->executor, ctx->model, &ctx->plan, params ? params->threads : 0,
                            err);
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
