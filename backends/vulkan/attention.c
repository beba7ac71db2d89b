/* Records the rope_store and attend ops. */
#include "program.h"

enum { MAX_TILE_QUERIES = 16 };

static CacheArgs cache_args(const Recorder *r, int index) {
    const Capacity *c = &r->bound->plan->capacity;
    const Layer *layer = &r->bound->graph->layers[index];
    return (CacheArgs){cache_of(r, index), page_head_bytes(c->key_type, layer->heads.size),
                       page_head_bytes(c->value_type, layer->heads.size), layer->state,
                       layer->heads.n_kv};
}

static Kernel kernel_for(const Recorder *r, ShaderId shader, Heads heads) {
    const Capacity *c = &r->bound->plan->capacity;
    return (Kernel){shader, c->key_type->id, c->value_type->id, .size = ROUND_UP(heads.size, SPAN)};
}

static void store(Recorder *r) {
    const RopeStore *op = &r->op->rope_store;
    const Heads h = op->heads;
    const StoreArgs args = {
        .source = rows_of(r, op->in),
        .result = rows_of(r, r->op->out),
        .cache = h.n_kv ? cache_args(r, r->op->layer) : (CacheArgs){.n_heads = 0},
        .query_norm = norm_of(r, op->query_norm),
        .key_norm = norm_of(r, op->key_norm),
        .value_norm = norm_of(r, op->value_norm),
        .frequencies = vector_of(r, rope_frequencies(&op->rope, &r->bound->plan->capacity)),
        .n_queries = h.n_query,
        .size = h.size,
        .query_stride = h.size * (1 + op->gated),
        .n_pairs = r->bound->graph->weights[op->rope.frequencies].cols,
        .adjacent = op->rope.adjacent,
        .scale = op->rope.scale,
    };
    LAUNCH(r, kernel_for(r, SHADER_STORE, h), args, (size_t)r->n_rows * (h.n_query + 2 * h.n_kv));
}

static size_t attend_scratch(const Graph *g, const Op *op, size_t n_rows) {
    const Heads h = op->attend.heads;
    (void)g;
    return MAX(n_rows, MIN(n_rows, FEW_ROWS) * MAX_SPLIT) * h.n_query * sizeof(float) *
           (4 + ROUND_UP(h.size, SPAN));
}

/* As many as shared memory holds, with their scores and two vectors of bookkeeping. */
static uint32_t tile_queries(const Recorder *r, uint32_t padded_size, uint32_t useful) {
    const uint32_t fitting = r->gpu->limits.shared / (sizeof(float) * (padded_size + THREADS + 8));
    uint32_t n = 1;
    while (n < useful && 2 * n <= MIN(fitting, MAX_TILE_QUERIES)) n *= 2;
    return n;
}

/* Few rows have their histories shared out, to fill the device. Many go in tiles of several rows,
 * unless most neighbours are of different sequences. */
static void attend(Recorder *r) {
    const Attend *op = &r->op->attend;
    const Heads h = op->heads;
    const uint32_t group = h.n_query / h.n_kv, n_blocks = r->shape.n_blocks;
    const uint32_t seen = op->window ? MIN(n_blocks, op->window / THREADS + 2u) : n_blocks;
    const bool split = r->n_rows <= FEW_ROWS,
               by_row = split || 4 * r->shape.n_sequences > r->n_rows;
    Kernel kernel = kernel_for(r, SHADER_ATTEND, h);
    kernel.count = tile_queries(r, kernel.size, by_row ? group : MAX_TILE_QUERIES);
    AttendArgs args = {
        .source = rows_of(r, op->in),
        .gates = rows_of(r, op->gates),
        .result = rows_of(r, r->op->out),
        .cache = cache_args(r, r->op->layer - op->layers_back),
        .parts = r->scratch,
        .sinks = vector_of(r, op->sinks),
        .n_rows = r->n_rows,
        .n_queries = h.n_query,
        .size = h.size,
        .window = op->window,
        .bidirectional = op->bidirectional,
        .n_tiles = by_row ? r->n_rows * DIV_UP(group, kernel.count)
                          : DIV_UP(r->n_rows * group, kernel.count),
        .by_row = by_row,
        .n_parts = split ? MIN(seen, MAX_SPLIT) : 1,
        .scale = op->scale,
    };
    for (; args.end_block < n_blocks; args.first_block = args.end_block) {
        args.end_block = split ? n_blocks : args.first_block + BLOCKS_AT_ONCE;
        LAUNCH(r, kernel, args, (size_t)h.n_kv * args.n_tiles * args.n_parts);
        qn_vk_barrier(r->commands);
    }
    const Kernel merge = {SHADER_MERGE, .size = kernel.size};
    LAUNCH(r, merge, args, (size_t)r->n_rows * h.n_query);
}

const GpuOp qn_vk_store = {.record = store}, qn_vk_attend = {attend, attend_scratch};
