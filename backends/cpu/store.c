/* The rope_store op, and with it the layout of the cache. */
#include <string.h>

#include "cpu.h"
#include "hadamard.h"

History qn_cpu_history(const CpuProgram *p, CacheId id, int head, const StepRow *row) {
    const Capacity *c = &p->bound.plan->capacity;
    const GraphCache *cache = &p->bound.graph->caches[id];
    const size_t page = page_bytes(c, cache);
    uint8_t *keys = ((CpuBuffer *)p->bound.caches[id])->data + head * (page / cache->heads.n_kv);
    return (History){
        .keys = keys,
        .values = cache->latent ? keys : keys + page_head_bytes(c->key_type, cache->heads.size),
        .key_type = c->key_type->id,
        .value_type = (cache->latent ? c->key_type : c->value_type)->id,
        .page_bytes = page,
        .pages = step_pages(p->step) + row->tables[cache->kind],
        .key_size = cache->heads.size,
        .value_size = cache->heads.value_size,
        .latent = cache->latent,
    };
}

/* Keys go down a column of their tile, and values along a row. */
static ALWAYS_INLINE void put(uint8_t *tile, int slot, bool is_key, const void *items,
                              size_t size) {
    if (!is_key) memcpy(tile + slot * SPAN * size, items, SPAN * size);
    for (int i = 0; is_key && i < SPAN; i++)
        memcpy(tile + (i * PAGE + slot) * size, (const uint8_t *)items + i * size, size);
}

/* Clamps as an integer, since the compiler makes no vectors of a comparison of floats. */
static int nearest_nibble(float x) {
    const int nearest = (int)(x + ROUNDER - ROUNDER);
    return MIN(MAX(nearest, -8), 7);
}

/* Rounds a span to codes from -8 to 7, and returns their scale. It tries several places for the
 * largest value, and keeps the codes that leave the least squared error under their best scale. */
static float round_to_nibbles(int8_t codes[SPAN], const float x[SPAN]) {
    static const float places[] = {-8, -6.8f, -7.2f, -7.5f, -7.75f, -8.3f, -8.6f, -9};
    enum { N = COUNT(places) };
    /* Compared as integers, a NaN is the largest. */
    uint32_t largest = 0;
    for (int i = 0; i < SPAN; i++) {
        const uint32_t bits = f32_bits(x[i]);
        largest = bits << 1 > largest << 1 ? bits : largest;
    }
    const float top = f32_from_bits(largest);
    memset(codes, 0, SPAN);
    if (!isfinite(top) || fabsf(top) < 0x1p-100f) return top;

    float products[N] = {0}, squares[N] = {0}, unit[SPAN];
    for (int i = 0; i < SPAN; i++) unit[i] = x[i] / top;
    for (int i = 0; i < SPAN; i++) {
#pragma GCC unroll 1
        for (int p = 0; p < N; p++) {
            const float code = (float)nearest_nibble(unit[i] * places[p]);
            products[p] += code * unit[i];
            squares[p] += code * code;
        }
    }
    int best = 0;
    for (int p = 1; p < N; p++)
        if (products[p] * products[p] * squares[best] >
            products[best] * products[best] * squares[p])
            best = p;
    for (int i = 0; i < SPAN; i++) codes[i] = (int8_t)nearest_nibble(unit[i] * places[best]);
    return top * (products[best] / squares[best]);
}

static void put_nibbles(uint8_t *tile, int slot, bool is_key, const int8_t codes[SPAN]) {
    const int group = is_key ? cache_types[TYPE_Q4_0].key_group : SPAN, bytes = group / 2;
    for (int g = 0; g < SPAN / group; g++, codes += group) {
        uint8_t *out = tile + (g * PAGE + slot) * bytes;
        for (int i = 0; i < bytes; i++) out[i] = (codes[i] & 15) | (codes[bytes + i] & 15) << 4;
    }
}

static void put_scale(uint8_t *tile, TypeId type, int slot, float scale) {
    const uint16_t half = f32_to_f16(scale);
    memcpy(tile + tile_scales_at(type) + slot * sizeof(half), &half, sizeof(half));
}

static void store_span(const Kernels *k, uint8_t *tile, TypeId type, int slot, bool is_key,
                       const float x[SPAN]) {
    uint16_t halves[SPAN];
    int8_t codes[SPAN];
    if (type == TYPE_F32) {
        put(tile, slot, is_key, x, sizeof(float));
    } else if (type == TYPE_F16) {
        k->narrow(halves, x);
        put(tile, slot, is_key, halves, sizeof(uint16_t));
    } else if (type == TYPE_Q8_0) {
        put_scale(tile, type, slot, quantize_span(codes, x));
        put(tile, slot, is_key, codes, sizeof(int8_t));
    } else {
        put_scale(tile, type, slot, round_to_nibbles(codes, x));
        put_nibbles(tile, slot, is_key, codes);
    }
}

/* Stores some spans of `head`, which must have room for its padding. */
static void store_head(const Kernels *k, const History *h, int position, bool is_key, float *head,
                       Range spans) {
    const TypeId type = is_key ? h->key_type : h->value_type;
    uint8_t *tiles = (is_key ? h->keys : h->values) + h->pages[position / PAGE] * h->page_bytes;
    const int size = is_key ? h->key_size : h->value_size;
    for (int i = size; i % SPAN; i++) head[i] = 0;
    const int rotation = rotation_size(type, size, is_key && !h->latent);
    if (rotation) hadamard(head, ROUND_UP(size, SPAN), rotation);
    for (int s = spans.first; s < spans.end; s++)
        store_span(k, tiles + s * tile_bytes(type), type, position % PAGE, is_key, head + s * SPAN);
}

/* A group is a key head, its values and the query heads that share it. Its pieces are each query,
 * each span of the key, and the value. A key's spans are apart because storing one touches up to 32
 * cache lines. */
typedef struct RopeStoreJob {
    const CpuProgram *program;
    const Op *op;
    NormArgs query_norm, key_norm, value_norm;
    int n_groups;                /* of query heads: one for each key head, or one in all */
    const float *frequencies[2]; /* by a row's long_rope */
    int n_pairs;
    int n_pieces, n_cuts; /* of a group; the tasks that share them */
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
    if (!angles) return;
    const int n = job->n_pairs >> op->rope.by_halves;
    for (int i = 0; i < job->n_pairs; i += n)
        k->rotate(out + 2 * i, angles->cosines + i, angles->sines + i, n, op->rope.adjacent);
}

static void turn_pairs(float *radians, const float *frequencies, RopePairs pairs, int position) {
    for (int i = pairs.first; i < pairs.end; i += pairs.step)
        radians[i] = (float)position * frequencies[i];
}

static void find_angles(const RopeStoreJob *job, Angles *angles, const StepRow *token) {
    const Kernels *k = job->program->kernels;
    const Rope *rope = &job->op->rope_store.rope;
    const float *frequencies = job->frequencies[token->long_rope];
    const int t = token->rope_position, n = job->n_pairs;
    if (!token->rope_dy && !token->rope_dx) {
        k->angles(angles->cosines, angles->sines, frequencies, n, t, rope->scale);
        return;
    }
    float radians[MAX_HEAD_SIZE / 2];
    turn_pairs(radians, frequencies, (RopePairs){0, n, 1}, t);
    turn_pairs(radians, frequencies, rope->y, t + token->rope_dy);
    turn_pairs(radians, frequencies, rope->x, t + token->rope_dx);
    k->angles(angles->cosines, angles->sines, radians, n, 1, rope->scale);
}

static void store_pieces(const RopeStoreJob *job, int row, int head, Range pieces) {
    const CpuProgram *p = job->program;
    const RopeStore *op = &job->op->rope_store;
    const int size = op->heads.size, group = op->heads.n_query / job->n_groups;
    const int query_stride = size * (1 + op->gated);
    const StepRow *token = &p->step->rows[step_row(p, job->op, row)];
    const float *in = value_row(p, job->op, op->in, row);
    float *out = value_row(p, job->op, job->op->out, row);

    Angles angles;
    find_angles(job, &angles, token);
    for (int q = head * group + pieces.first; q < head * group + MIN(pieces.end, group); q++)
        place_head(job, out + q * size, in + q * query_stride, size, &job->query_norm, &angles);
    if (pieces.end <= group) return;

    const History history = qn_cpu_history(p, job->op->cache, head, token);
    const float *keys = in + op->heads.n_query * query_stride;
    const float *values = keys + op->heads.n_kv * size;
    const int value_size = op->heads.value_size;
    float staged[MAX_HEAD_SIZE];
    const Range spans = {MAX(pieces.first - group, 0), MIN(pieces.end - group, DIV_UP(size, SPAN))};
    if (spans.first < spans.end) {
        place_head(job, staged, keys + head * size, size, &job->key_norm, &angles);
        store_head(p->kernels, &history, token->position, true, staged, spans);
    }
    if (pieces.end < job->n_pieces) return;
    place_head(job, staged, values + head * value_size, value_size, &job->value_norm, NULL);
    store_head(p->kernels, &history, token->position, false, staged,
               (Range){0, DIV_UP(value_size, SPAN)});
}

/* A page's worth of rows, since their keys share cache lines. */
static void run_task(void *arg, int task, int thread) {
    const RopeStoreJob *job = arg;
    const int cut = task % job->n_cuts, head = task / job->n_cuts % job->n_groups;
    const int first = task / job->n_cuts / job->n_groups * PAGE;
    const Range pieces = {cut * job->n_pieces / job->n_cuts,
                          (cut + 1) * job->n_pieces / job->n_cuts};
    (void)thread;
    for (int row = first; row < MIN(first + PAGE, op_rows(job->program, job->op)); row++)
        store_pieces(job, row, head, pieces);
}

static void store_latent(const RopeStoreJob *job, int row) {
    const CpuProgram *p = job->program;
    const RopeStore *op = &job->op->rope_store;
    const Heads h = op->heads;
    const int turned = h.size - h.value_size;
    const int plain = value_of(p, op->in)->width / h.n_query - turned;
    const StepRow *token = &p->step->rows[step_row(p, job->op, row)];
    const NormArgs no_norm = {0};
    Angles angles;
    find_angles(job, &angles, token);

    const float *query = value_row(p, job->op, op->in, row);
    float *starts = value_row(p, job->op, job->op->out, row), *ends = starts + h.n_query * plain;
    for (int q = 0; q < h.n_query; q++, query += plain + turned) {
        memcpy(starts + q * plain, query, plain * sizeof(float));
        place_head(job, ends + q * turned, query + plain, turned, &no_norm, &angles);
    }

    const History history = qn_cpu_history(p, job->op->cache, 0, token);
    const float *key = value_row(p, job->op, op->latent, row);
    float staged[MAX_LATENT_SIZE];
    place_head(job, staged, key, h.value_size, &job->key_norm, NULL);
    place_head(job, staged + h.value_size, key + h.value_size, turned, &no_norm, &angles);
    store_head(p->kernels, &history, token->position, true, staged,
               (Range){0, DIV_UP(h.size, SPAN)});
}

static void latent_task(void *arg, int task, int thread) {
    const RopeStoreJob *job = arg;
    (void)thread;
    for (int row = task * PAGE; row < MIN((task + 1) * PAGE, op_rows(job->program, job->op)); row++)
        store_latent(job, row);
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
    const Heads h = store->heads;
    const int n_tasks = DIV_UP(op_rows(p, op), PAGE) * job.n_groups;
    if (store->latent) {
        qn_pool_run(p->bound.pool, n_tasks, latent_task, &job);
        return;
    }
    job.n_pieces = h.n_query / job.n_groups + (h.n_kv ? DIV_UP(h.size, SPAN) + 1 : 0);
    job.n_cuts = MIN(DIV_UP(qn_pool_threads(p->bound.pool), n_tasks), job.n_pieces);
    qn_pool_run(p->bound.pool, n_tasks * job.n_cuts, run_task, &job);
}

const CpuOp qn_cpu_rope_store = {.run = run};
