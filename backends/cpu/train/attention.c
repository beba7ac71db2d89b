/* Attention over whole texts, and its gradients. A pack of SPAN queries, one to a lane, goes over
 * the keys that it sees a tile at a time, so only one tile of scores is ever held. */
#include <float.h>

#include "base/math.h"
#include "graph/checks.h"
#include "train.h"

enum { KEY_TILE = 2 * SPAN };

/* Some of a text's rows, counted in the whole batch. */
typedef struct Pack {
    Range text;
    int first, n;
} Pack;

/* [head][row][stride], so that a head's rows lie together. */
typedef struct ByHead {
    float *data;
    size_t stride;
    int size;
} ByHead;

typedef struct AttentionJob {
    const Trainer *trainer;
    const TextAttention *a;
    const AttentionGradients *gradients; /* NULL in the forward pass */
    float scale;
    int n_rows, n_packs, group;
    Pack *packs;
    ByHead keys, values;
    ByHead key_gradients, value_gradients; /* each query head's share */
} AttentionJob;

typedef struct PackSpace {
    /* [dimension][query] */
    float queries[MAX_HEAD_SIZE * SPAN], given[MAX_HEAD_SIZE * SPAN], sums[MAX_HEAD_SIZE * SPAN];
    /* [query][dimension] */
    float query_rows[SPAN * (MAX_HEAD_SIZE + MAX_LANES)];
    float given_rows[SPAN * (MAX_HEAD_SIZE + MAX_LANES)];
    /* [key][query] */
    float scores[KEY_TILE * SPAN], score_gradients[KEY_TILE * SPAN];
} PackSpace;

static FloatRows head_rows(const AttentionJob *job, ByHead all, int head, int row) {
    return (FloatRows){all.data + ((size_t)head * job->n_rows + row) * all.stride, all.stride};
}

static FloatRows pack_of(FloatRows rows, const Pack *pack, int head, int size) {
    return rows_from(rows, pack->first, (size_t)head * size);
}

static Range keys_seen(const AttentionJob *job, const Pack *pack) {
    const int window = job->a->window;
    return (Range){window ? MAX(pack->first - window + 1, pack->text.first) : pack->text.first,
                   pack->first + pack->n};
}

static void to_lanes(const AttentionJob *job, float *out, FloatRows in, int n_rows, int size) {
    if (n_rows < SPAN) memset(out, 0, size * sizeof(float[SPAN]));
    job->trainer->kernels.transpose((FloatRows){out, SPAN}, in, n_rows, size);
}

static void scale_all(float *x, size_t n, float scale) {
    for (size_t i = 0; i < n; i++) x[i] *= scale;
}

static void load_queries(const AttentionJob *job, PackSpace *space, const Pack *pack, int head) {
    const int size = job->keys.size;
    to_lanes(job, space->queries, pack_of(job->a->queries, pack, head, size), pack->n, size);
    scale_all(space->queries, size * SPAN, job->scale);
}

/* out[key][query] = rows[key] . lanes[][query] */
static void dot_with(const AttentionJob *job, float *out, ByHead all, int head, Range keys,
                     const float *lanes) {
    job->trainer->kernels.multiply(&(FloatBlock){.a = head_rows(job, all, head, keys.first).data,
                                                 .a_row = all.stride,
                                                 .a_step = 1,
                                                 .b = lanes,
                                                 .b_stride = SPAN,
                                                 .c = out,
                                                 .c_stride = SPAN,
                                                 .m = keys.end - keys.first,
                                                 .n = SPAN,
                                                 .k = all.size,
                                                 .chains = CHAINS_START});
}

/* sums[][query] += weights[key][query] * rows[key] */
static void add_to_queries(const AttentionJob *job, float *sums, ByHead all, int head, Range keys,
                           const float *weights) {
    job->trainer->kernels.multiply(&(FloatBlock){.a = head_rows(job, all, head, keys.first).data,
                                                 .a_row = 1,
                                                 .a_step = all.stride,
                                                 .b = weights,
                                                 .b_stride = SPAN,
                                                 .c = sums,
                                                 .c_stride = SPAN,
                                                 .m = all.size,
                                                 .n = SPAN,
                                                 .k = keys.end - keys.first});
}

/* all[key] += weights[key][query] * rows[query] */
static void add_to_keys(const AttentionJob *job, ByHead all, int head, Range keys,
                        const float *weights, const float *rows, int n_queries) {
    job->trainer->kernels.multiply(&(FloatBlock){.a = weights,
                                                 .a_row = SPAN,
                                                 .a_step = 1,
                                                 .b = rows,
                                                 .b_stride = all.stride,
                                                 .c = head_rows(job, all, head, keys.first).data,
                                                 .c_stride = all.stride,
                                                 .m = keys.end - keys.first,
                                                 .n = all.size,
                                                 .k = n_queries});
}

static Scores score(const AttentionJob *job, PackSpace *space, const Pack *pack, int head,
                    Range keys) {
    dot_with(job, space->scores, job->keys, head / job->group, keys, space->queries);
    return (Scores){.scores = space->scores,
                    .first_key = keys.first - pack->first,
                    .n_keys = keys.end - keys.first,
                    .window = job->a->window,
                    .limit = job->a->score_limit};
}

static float *log_sum_of(const AttentionJob *job, int row, int head) {
    return &job->a->log_sums[(size_t)row * job->a->heads.n_query + head];
}

static void attend_pack(void *arg, int task, int thread) {
    const AttentionJob *job = arg;
    const TextAttention *a = job->a;
    const TrainKernels *k = &job->trainer->kernels;
    PackSpace *space = thread_space(job->trainer, thread);
    const Pack *pack = &job->packs[task % job->n_packs];
    const int head = task / job->n_packs, size = job->values.size;
    RunningSoftmax softmax;
    for (int q = 0; q < SPAN; q++) {
        softmax.max[q] = a->sinks ? a->sinks[head] : -FLT_MAX;
        softmax.sum[q] = a->sinks ? 1 : 0;
    }
    load_queries(job, space, pack, head);
    memset(space->sums, 0, size * sizeof(float[SPAN]));
    const Range seen = keys_seen(job, pack);
    for (int first = seen.first; first < seen.end; first += KEY_TILE) {
        const Range keys = {first, MIN(first + KEY_TILE, seen.end)};
        const Scores scores = score(job, space, pack, head, keys);
        k->weigh(&scores, &softmax, space->sums, size);
        add_to_queries(job, space->sums, job->values, head / job->group, keys, space->scores);
    }
    float inverse[SPAN] = {0};
    for (int q = 0; q < pack->n; q++) {
        inverse[q] = 1 / softmax.sum[q];
        *log_sum_of(job, pack->first + q, head) = softmax.max[q] + (float)qn_log(softmax.sum[q]);
    }
    for (int i = 0; i < size; i++)
        for (int q = 0; q < SPAN; q++) space->sums[i * SPAN + q] *= inverse[q];
    k->transpose(pack_of(a->out, pack, head, size), (FloatRows){space->sums, SPAN}, size, pack->n);
}

enum { FOR_QUERIES = 1, FOR_KEYS = 2 };

static void load_rows(float *out, ByHead like, FloatRows in, int n_rows) {
    if (like.size % MAX_LANES) memset(out, 0, n_rows * like.stride * sizeof(float));
    copy_rows((FloatRows){out, like.stride}, in, n_rows, like.size);
}

/* What a pack's attention to the keys `among` adds to the gradients of either side, or of both. */
static void backward_pack(const AttentionJob *job, PackSpace *space, const Pack *pack, int head,
                          Range among, int sides) {
    const TrainKernels *k = &job->trainer->kernels;
    const int size = job->keys.size, value_size = job->values.size, kv = head / job->group;
    const FloatRows given = pack_of(job->gradients->out, pack, head, value_size);
    const FloatRows out = pack_of(job->a->out, pack, head, value_size);
    float log_sums[SPAN] = {0}, means[SPAN] = {0};
    for (int q = 0; q < pack->n; q++) {
        log_sums[q] = *log_sum_of(job, pack->first + q, head);
        means[q] = k->dot(rows_from(given, q, 0).data, rows_from(out, q, 0).data, value_size);
    }
    load_queries(job, space, pack, head);
    to_lanes(job, space->given, given, pack->n, value_size);
    if (sides & FOR_QUERIES) memset(space->sums, 0, size * sizeof(float[SPAN]));
    if (sides & FOR_KEYS) {
        load_rows(space->query_rows, job->keys, pack_of(job->a->queries, pack, head, size),
                  pack->n);
        load_rows(space->given_rows, job->values, given, pack->n);
    }

    const Range seen = keys_seen(job, pack);
    const int end = MIN(seen.end, among.end);
    for (int first = MAX(seen.first, among.first); first < end; first += KEY_TILE) {
        const Range keys = {first, MIN(first + KEY_TILE, end)};
        const Scores scores = score(job, space, pack, head, keys);
        float *gradients = space->score_gradients;
        dot_with(job, gradients, job->values, kv, keys, space->given);
        k->weigh_backward(&scores, gradients, log_sums, means);
        if (sides & FOR_QUERIES) add_to_queries(job, space->sums, job->keys, kv, keys, gradients);
        if (!(sides & FOR_KEYS)) continue;
        add_to_keys(job, job->key_gradients, head, keys, gradients, space->query_rows, pack->n);
        add_to_keys(job, job->value_gradients, head, keys, space->scores, space->given_rows,
                    pack->n);
    }
    if (!(sides & FOR_QUERIES)) return;
    scale_all(space->sums, size * SPAN, job->scale);
    k->transpose(pack_of(job->gradients->queries, pack, head, size), (FloatRows){space->sums, SPAN},
                 size, pack->n);
}

static void clear_shares(const AttentionJob *job, int head, Range keys) {
    const ByHead both[] = {job->key_gradients, job->value_gradients};
    for (int i = 0; i < 2; i++)
        memset(head_rows(job, both[i], head, keys.first).data, 0,
               (keys.end - keys.first) * both[i].stride * sizeof(float));
}

/* Both sides of a whole head, which takes five products for each tile. */
static void backward_head(void *arg, int head, int thread) {
    const AttentionJob *job = arg;
    for (const Pack *pack = job->packs; pack < job->packs + job->n_packs; pack++) {
        clear_shares(job, head, (Range){pack->first, pack->first + pack->n});
        backward_pack(job, thread_space(job->trainer, thread), pack, head, pack->text,
                      FOR_QUERIES | FOR_KEYS);
    }
}

/* The queries of one pack, and the keys of a tile that starts there. That takes seven products in
 * all, but makes many tasks. Each sum has its terms in the same order as above. */
static void backward_sides(void *arg, int task, int thread) {
    const AttentionJob *job = arg;
    PackSpace *space = thread_space(job->trainer, thread);
    const Pack *pack = &job->packs[task % job->n_packs], *end = job->packs + job->n_packs;
    const int head = task / job->n_packs;
    backward_pack(job, space, pack, head, pack->text, FOR_QUERIES);
    if ((pack->first - pack->text.first) % KEY_TILE) return;
    const Range keys = {pack->first, MIN(pack->first + KEY_TILE, pack->text.end)};
    clear_shares(job, head, keys);
    for (; pack < end && keys_seen(job, pack).first < keys.end; pack++)
        backward_pack(job, space, pack, head, keys, FOR_KEYS);
}

static void sum_shares(const AttentionJob *job, FloatRows out, ByHead shares, const Pack *pack,
                       int kv, float scale) {
    out = pack_of(out, pack, kv, shares.size);
    for (int row = 0; row < pack->n; row++)
        memset(rows_from(out, row, 0).data, 0, shares.size * sizeof(float));
    for (int head = kv * job->group; head < (kv + 1) * job->group; head++)
        job->trainer->kernels.add_scaled(out, head_rows(job, shares, head, pack->first), pack->n,
                                         shares.size, scale);
}

static void finish_keys(void *arg, int index, int thread) {
    const AttentionJob *job = arg;
    const Pack *pack = &job->packs[index];
    (void)thread;
    for (int kv = 0; kv < job->a->heads.n_kv; kv++) {
        sum_shares(job, job->gradients->keys, job->key_gradients, pack, kv, job->scale);
        sum_shares(job, job->gradients->values, job->value_gradients, pack, kv, 1);
    }
}

static void gather_heads(void *arg, int index, int thread) {
    const AttentionJob *job = arg;
    const Pack *pack = &job->packs[index];
    const ByHead keys = job->keys, values = job->values;
    (void)thread;
    for (int kv = 0; kv < job->a->heads.n_kv; kv++) {
        copy_rows(head_rows(job, keys, kv, pack->first), pack_of(job->a->keys, pack, kv, keys.size),
                  pack->n, keys.size);
        copy_rows(head_rows(job, values, kv, pack->first),
                  pack_of(job->a->values, pack, kv, values.size), pack->n, values.size);
    }
}

static ByHead take_heads(float **next, const AttentionJob *job, int n_heads, int size) {
    const ByHead taken = {*next, odd_stride(size), size};
    *next += taken.stride * n_heads * job->n_rows;
    return taken;
}

static QuernStatus start(AttentionJob *job, Trainer *t, QuernError *err) {
    const TextAttention *a = job->a;
    const Heads h = a->heads;
    const int value_size = h.value_size ? h.value_size : h.size;
    const int n_shares = job->gradients ? h.n_query : 0;
    job->trainer = t;
    job->scale = scale_or_one(a->scale);
    job->group = h.n_query / h.n_kv;
    for (int i = 0; i < a->n_texts; i++) {
        job->n_rows += a->lengths[i];
        job->n_packs += DIV_UP(a->lengths[i], SPAN);
    }
    if (!job->n_rows) return QUERN_OK;
    const size_t floats =
        (odd_stride(h.size) + odd_stride(value_size)) * (h.n_kv + n_shares) * job->n_rows;
    TRY(qn_trainer_reserve(&t->shared, floats * sizeof(float) + job->n_packs * sizeof(Pack), err));
    TRY(qn_trainer_reserve_threads(t, sizeof(PackSpace), err));

    float *next = (float *)t->shared.data;
    job->keys = take_heads(&next, job, h.n_kv, h.size);
    job->values = take_heads(&next, job, h.n_kv, value_size);
    job->key_gradients = take_heads(&next, job, n_shares, h.size);
    job->value_gradients = take_heads(&next, job, n_shares, value_size);
    Pack *pack = job->packs = (Pack *)(t->shared.data + floats * sizeof(float));
    Range text = {0};
    for (int i = 0; i < a->n_texts; i++) {
        text = (Range){text.end, text.end + a->lengths[i]};
        for (int first = text.first; first < text.end; first += SPAN)
            *pack++ = (Pack){text, first, MIN(SPAN, text.end - first)};
    }
    qn_pool_run(t->pool, job->n_packs, gather_heads, job);
    return QUERN_OK;
}

QuernStatus qn_train_attend(Trainer *t, const TextAttention *attention, QuernError *err) {
    AttentionJob job = {.a = attention};
    TRY(start(&job, t, err));
    if (job.n_rows) qn_pool_run(t->pool, attention->heads.n_query * job.n_packs, attend_pack, &job);
    return QUERN_OK;
}

QuernStatus qn_train_attend_backward(Trainer *t, const TextAttention *attention,
                                     const AttentionGradients *gradients, QuernError *err) {
    AttentionJob job = {.a = attention, .gradients = gradients};
    TRY(start(&job, t, err));
    if (!job.n_rows) return QUERN_OK;
    const int n_heads = attention->heads.n_query;
    if (5 * ROUND_UP(n_heads, t->n_threads) <= 7 * n_heads)
        qn_pool_run(t->pool, n_heads, backward_head, &job);
    else
        qn_pool_run(t->pool, n_heads * job.n_packs, backward_sides, &job);
    qn_pool_run(t->pool, job.n_packs, finish_keys, &job);
    return QUERN_OK;
}
