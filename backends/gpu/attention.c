/* The rope_store op, and what the attend op needs on any device. */
#include "record.h"

static CacheArgs cache_args(const Recorder *r, CacheId id) {
    const Capacity *c = &r->bound->plan->capacity;
    const GraphCache *cache = &r->bound->graph->caches[id];
    return (CacheArgs){cache_of(r, id), page_head_bytes(c->key_type, cache->heads.size),
                       page_head_bytes(c->value_type, cache->heads.value_size), cache->kind,
                       cache->heads.n_kv};
}

Kernel qn_gpu_cache_kernel(const Recorder *r, uint32_t id, Heads heads) {
    const Capacity *c = &r->bound->plan->capacity;
    return (Kernel){id, c->key_type->id, c->value_type->id, .size = ROUND_UP(heads.size, SPAN)};
}

static AxisArgs axis_args(RopePairs pairs) {
    return (AxisArgs){.first = pairs.first, .end = pairs.end, .step = pairs.step};
}

StoreArgs qn_gpu_store_args(const Recorder *r, const Op *store) {
    const RopeStore *op = &store->rope_store;
    const Heads h = op->heads;
    const int n_pairs = r->bound->graph->weights[op->rope.frequencies].cols;
    return (StoreArgs){
        .source = rows_of(r, op->in),
        .result = rows_of(r, store->out),
        .cache = h.n_kv ? cache_args(r, store->cache) : (CacheArgs){.n_heads = 0},
        .query_norm = norm_of(r, op->query_norm),
        .key_norm = norm_of(r, op->key_norm),
        .value_norm = norm_of(r, op->value_norm),
        .frequencies = vector_of(r, rope_frequencies(&op->rope, false)),
        .long_frequencies = vector_of(r, rope_frequencies(&op->rope, true)),
        .n_queries = h.n_query,
        .size = h.size,
        .query_stride = h.size * (1 + op->gated),
        .n_pairs = n_pairs,
        .pair_distance = pair_distance(&op->rope, n_pairs),
        .y = axis_args(op->rope.y),
        .x = axis_args(op->rope.x),
        .scale = op->rope.scale,
    };
}

void qn_gpu_store(Recorder *r) {
    const Heads h = r->op->rope_store.heads;
    const StoreArgs args = qn_gpu_store_args(r, r->op);
    LAUNCH(r, qn_gpu_cache_kernel(r, KERNEL_STORE, h), args,
           (size_t)r->n_rows * (h.n_query + 2 * h.n_kv));
}

size_t qn_gpu_attend_scratch(const Op *op, size_t n_rows) {
    const Heads h = op->attend.heads;
    return MAX(n_rows, MIN(n_rows, FEW_ROWS) * MAX_SPLIT) * h.n_query * sizeof(float) *
           (4 + ROUND_UP(h.size, SPAN));
}

/* Few rows have their histories shared out, to fill the device. */
AttendArgs qn_gpu_attend_args(const Recorder *r) {
    const Attend *op = &r->op->attend;
    const Heads h = op->heads;
    const uint32_t n_blocks = r->shape.n_blocks;
    const uint32_t ahead = op->sees_joined ? r->shape.n_rows - 1 : 0;
    const uint32_t seen = op->window ? MIN(n_blocks, (op->window + ahead) / THREADS + 2) : n_blocks;
    const bool split = r->n_rows <= FEW_ROWS;
    return (AttendArgs){
        .source = rows_of(r, op->in),
        .gates = rows_of(r, op->gates),
        .result = rows_of(r, r->op->out),
        .cache = cache_args(r, r->op->cache),
        .parts = r->scratch,
        .sinks = vector_of(r, op->sinks),
        .n_rows = r->n_rows,
        .n_queries = h.n_query,
        .size = h.size,
        .window = op->window,
        .bidirectional = op->bidirectional || op->sees_joined,
        .by_row = attends_by_row(r->n_rows, r->shape.n_sequences),
        .n_parts = split ? MIN(seen, MAX_SPLIT) : 1,
        .end_block = n_blocks,
        .scale = op->scale,
    };
}

void qn_gpu_attend_tiles(AttendArgs *args, uint32_t tile_queries) {
    const uint32_t group = args->n_queries / args->cache.n_heads;
    args->n_tiles = args->by_row ? args->n_rows * DIV_UP(group, tile_queries)
                                 : DIV_UP(args->n_rows * group, tile_queries);
}

void qn_gpu_merge(Recorder *r, const AttendArgs *args) {
    const Kernel merge = {KERNEL_MERGE, .size = ROUND_UP(args->size, SPAN)};
    LAUNCH(r, merge, *args, (size_t)args->n_rows * args->n_queries);
}
