/* What ties a saved cache to its model: contents, and never names, paths or times. */
#include <stdlib.h>
#include <zlib.h>

#include "base/buffer.h"
#include "base/math.h"
#include "run/context_internal.h"
#include "run/state_file.h"
#include "tokenizer/tokens.h"

enum { CHUNK_BYTES = 1 << 20 };

static void add(uint32_t *sum, const void *data, size_t size) {
    if (size) *sum = (uint32_t)crc32_z(*sum, data, size);
}

static void add_number(uint32_t *sum, int64_t number) {
    add(sum, &number, sizeof(number));
}

static QuernStatus add_weight(uint32_t *sum, const Source *source, const Weight *w, Buffer *chunk,
                              QuernError *err) {
    const int64_t shape[] = {w->type->id, w->cols, w->rows};
    const size_t row_bytes = type_bytes(w->type, w->cols);
    add(sum, shape, sizeof(shape));
    if (w->constant) add(sum, w->constant, w->rows * row_bytes);
    if (w->constant || !source) return QUERN_OK;

    const int64_t step = (int64_t)DIV_UP(CHUNK_BYTES, row_bytes);
    void *rows = buffer_reuse(chunk, step * row_bytes);
    if (!rows) return FAIL_MEMORY(err);
    for (int64_t first = 0; first < w->rows; first += step) {
        const int64_t n = MIN(step, w->rows - first);
        qn_source_read(source, w->origin, first, n, rows);
        add(sum, rows, n * row_bytes);
    }
    return QUERN_OK;
}

/* Each has a sum of its own, and their order does not count: adapters renumber the weights. */
static QuernStatus add_weights(StateIdentity *id, const QuernModel *model, Buffer *chunk,
                               QuernError *err) {
    const Graph *g = qn_model_graph(model);
    for (WeightId w = 1; w < g->n_weights; w++) {
        uint32_t sum = 0, *total = &id->weights;
        add(&sum, g->weights[w].name, strlen(g->weights[w].name));
        for (int i = 0; i < g->n_adapters; i++) {
            const Adapter *a = &g->adapters[i];
            if (a->a != w && a->b != w) continue;
            total = &id->adapters;
            add_number(&sum, i);
            add(&sum, &a->scale, sizeof(a->scale));
        }
        TRY(add_weight(&sum, qn_model_source(model), &g->weights[w], chunk, err));
        *total += (uint32_t)hash64(sum);
    }
    return QUERN_OK;
}

static void add_cache(uint32_t *sum, const char *backend, StateKind kind, size_t unit) {
    add(sum, backend, strlen(backend));
    add_number(sum, kind);
    add_number(sum, (int64_t)unit);
}

/* A layer without a cache counts as having an empty one. */
static void add_layer(uint32_t *sum, const QuernContext *ctx, int index) {
    const Graph *g = ctx->graph;
    const Placement *placement = qn_model_placement(ctx->model);
    const Layer *layer = &g->layers[index];
    if (layer->first_cache == layer->end_cache)
        add_cache(sum, op_backend_name(placement, layer->first_op), STATE_NONE, 0);
    for (CacheId id = layer->first_cache; id < layer->end_cache; id++)
        add_cache(sum, op_backend_name(placement, g->caches[id].writer), g->caches[id].kind,
                  cache_unit(&ctx->plan, g, id));
}

static bool has_bf16_products(const Graph *g) {
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++) {
        if (op->kind != OP_LINEAR && op->kind != OP_EXPERTS) continue;
        for (int i = 0; i < linear_parts(&op->linear); i++)
            if (g->weights[op->linear.parts[i].weight].type->id == TYPE_BF16) return true;
    }
    return false;
}

QuernStatus qn_state_identify(const QuernContext *ctx, StateIdentity *id, QuernError *err) {
    const Capacity *c = &ctx->plan.capacity;
    const Source *source = qn_model_source(ctx->model);
    *id = (StateIdentity){.key_type = c->key_type->id, .value_type = c->value_type->id};
    id->bf16_inputs = c->bf16_inputs && has_bf16_products(ctx->graph);
    if (source) id->weights = qn_source_keys_sum(source);
    for (int i = 0; i < ctx->graph->n_layers; i++) add_layer(&id->layout, ctx, i);

    Buffer chunk = {0};
    const QuernStatus status = add_weights(id, ctx->model, &chunk, err);
    free(chunk.data);
    return status;
}
