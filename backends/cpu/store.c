/* The rope_store op, and with it the layout of the cache. */
#include <string.h>

#include "cpu.h"

History qn_cpu_history(const CpuProgram *p, CacheId id, int head, const StepRow *row) {
    const Capacity *c = &p->bound.plan->capacity;
    const GraphCache *cache = &p->bound.graph->caches[id];
    const size_t page = page_bytes(c, cache);
    uint8_t *keys = ((CpuBuffer *)p->bound.caches[id])->data + head * (page / cache->heads.n_kv);
    return (History){
        .keys = keys,
        .values = keys + page_head_bytes(c->key_type, cache->heads.size),
        .key_type = c->key_type->id,
        .value_type = c->value_type->id,
        .page_bytes = page,
        .pages = step_pages(p->step) + row->tables[cache->kind],
        .key_size = cache->heads.size,
        .value_size = cache->heads.value_size,
    };
}

/* Keys go down a column of their tile, and values along a row. */
static ALWAYS_INLINE void put(uint8_t *tile, int slot, bool is_key, const void *items,
                              size_t size) {
    if (!is_key) memcpy(tile + slot * SPAN * size, items, SPAN * size);
    for (int i = 0; is_key && i < SPAN; i++)
        memcpy(tile + (i * PAGE + slot) * size, (const uint8_t *)items + i * size, size);
}

static void store_span(const Kernels *k, uint8_t *tile, TypeId type, int slot, bool is_key,
                       const float x[SPAN]) {
    if (type == TYPE_F32) {
        put(tile, slot, is_key, x, sizeof(float));
    } else if (type == TYPE_F16) {
        uint16_t halves[SPAN];
        k->narrow(halves, x);
        put(tile, slot, is_key, halves, sizeof(uint16_t));
    } else {
        int8_t codes[SPAN];
        const uint16_t scale = f32_to_f16(quantize_span(codes, x));
        put(tile, slot, is_key, codes, sizeof(int8_t));
        memcpy(tile + PAGE * SPAN + slot * sizeof(scale), &scale, sizeof(scale));
    }
}

/* `head` must have room for its padding. */
static void store_head(const Kernels *k, const History *h, int position, bool is_key, float *head) {
    const TypeId type = is_key ? h->key_type : h->value_type;
    uint8_t *tile = (is_key ? h->keys : h->values) + h->pages[position / PAGE] * h->page_bytes;
    const int size = is_key ? h->key_size : h->value_size;
    for (int i = size; i % SPAN; i++) head[i] = 0;
    for (int d = 0; d < size; d += SPAN, tile += tile_bytes(type))
        store_span(k, tile, type, position % PAGE, is_key, head + d);
}

typedef struct RopeStoreJob {
    const CpuProgram *program;
    const Op *op;
    NormArgs query_norm, key_norm, value_norm;
    int n_groups;                /* of query heads: one for each key head, or one in all */
    const float *frequencies[2]; /* by a row's long_rope */
    int n_pairs;
} RopeStoreJob;

typedef struct Angles {
    float cosines[MAX_HEAD_SIZE / 2], sines[MAX_HEAD_SIZE / 2];
} Angles;

static void place_head(const RopeStoreJob *job, float *out, const float *in, int size,
                       const NormArgs *norm, const Angles *angles) {
    const Kernels *k = job->program->kernels;
    const RopeStore *op = &job->op->rope_store;
    if (norm->weight)
        k->norm(out, in, size, norm);
    else
        memcpy(out, in, size * sizeof(float));
    if (angles) k->rotate(out, angles->cosines, angles->sines, job->n_pairs, op->rope.adjacent);
}

/* A key head, its values and the query heads that share it. */
static void store_group(const RopeStoreJob *job, int row, int head) {
    const CpuProgram *p = job->program;
    const RopeStore *op = &job->op->rope_store;
    const int size = op->heads.size, group = op->heads.n_query / job->n_groups;
    const int query_stride = size * (1 + op->gated);
    const StepRow *token = &p->step->rows[step_row(p, job->op, row)];
    const float *in = value_row(p, job->op, op->in, row);
    float *out = value_row(p, job->op, job->op->out, row);

    Angles angles;
    p->kernels->angles(angles.cosines, angles.sines, job->frequencies[token->long_rope],
                       job->n_pairs, token->rope_position, op->rope.scale);
    for (int q = head * group; q < (head + 1) * group; q++)
        place_head(job, out + q * size, in + q * query_stride, size, &job->query_norm, &angles);
    if (!op->heads.n_kv) return;

    const History history = qn_cpu_history(p, job->op->cache, head, token);
    const float *keys = in + op->heads.n_query * query_stride;
    const float *values = keys + op->heads.n_kv * size;
    const int value_size = op->heads.value_size;
    float staged[MAX_HEAD_SIZE];
    place_head(job, staged, keys + head * size, size, &job->key_norm, &angles);
    store_head(p->kernels, &history, token->position, true, staged);
    place_head(job, staged, values + head * value_size, value_size, &job->value_norm, NULL);
    store_head(p->kernels, &history, token->position, false, staged);
}

/* A page's worth of rows, since their keys share cache lines. */
static void run_task(void *arg, int task, int thread) {
    const RopeStoreJob *job = arg;
    const int first = task / job->n_groups * PAGE;
    (void)thread;
    for (int row = first; row < MIN(first + PAGE, op_rows(job->program, job->op)); row++)
        store_group(job, row, task % job->n_groups);
}

static void run(CpuProgram *p, const Op *op) {
    const RopeStore *store = &op->rope_store;
    const Rope *rope = &store->rope;
    RopeStoreJob job = {
        .program = p,
        .op = op,
        .query_norm = norm_args(p, store->query_norm),
        .key_norm = norm_args(p, store->key_norm),
        .value_norm = norm_args(p, store->value_norm),
        .n_groups = MAX(store->heads.n_kv, 1),
        .frequencies = {vector_of(p, rope_frequencies(rope, false)),
                        vector_of(p, rope_frequencies(rope, true))},
        .n_pairs = p->bound.graph->weights[rope->frequencies].cols,
    };
    qn_pool_run(p->bound.pool, DIV_UP(op_rows(p, op), PAGE) * job.n_groups, run_task, &job);
}

const CpuOp qn_cpu_rope_store = {.run = run};
