/* A head's metric G is the sum of v v' over what its vectors are multiplied by: for a key the
 * queries, and for a query the differences between keys, since a softmax sees only those. It is
 * factored as metric.h factors H. */
#include "study/calibrate/heads.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/math.h"
#include "base/os.h"
#include "study/calibrate/blas.h"
#include "study/inputs.h"

enum { SAMPLES = 1024 };

/* Of the mean diagonal entry. */
#define HEAD_DAMPING 0.1f

/* From a query back to a key that it attends to. The last few stand for the text's first token. */
static const int distances[] = {0, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233, 377};
enum { N_DISTANCES = COUNT(distances), N_FAR = 4 };

/* The queries, or the keys. */
typedef struct Side {
    int first, stride; /* of its heads among the op's outputs */
    int turn;          /* the sign of RoPE's angle, as the other side sees it */
    bool is_normed;
    float weights[MAX_HEAD_SIZE]; /* of its norm, or ones */
} Side;

typedef struct Attention {
    const RopeStore *store;
    const float *outputs;
    size_t width, n_tokens, length;
    int size, n_pairs;
    Side queries, keys;
    float cosines[N_DISTANCES][MAX_HEAD_SIZE / 2], sines[N_DISTANCES][MAX_HEAD_SIZE / 2];

    /* For the head in hand. */
    float vectors[SAMPLES * MAX_HEAD_SIZE];
    float square[MAX_HEAD_SIZE * MAX_HEAD_SIZE], lower[MAX_HEAD_SIZE * MAX_HEAD_SIZE];
} Attention;

static const RopeStore *find_store(const Graph *g, const Op *op) {
    for (const Op *next = op + 1; next < g->ops + g->n_ops && next->layer == op->layer; next++)
        if (next->kind == OP_ROPE_STORE && next->rope_store.in == op->out) return &next->rope_store;
    return NULL;
}

bool qn_gives_heads(const Graph *g, const Op *op) {
    const Linear *l = &op->linear;
    if (op->kind != OP_LINEAR || l->n_heads || l->gated || l->activation || l->times) return false;
    const RopeStore *s = find_store(g, op);
    return s && !s->latent && s->heads.n_query && s->heads.n_kv && s->heads.size % N_WAVES == 0;
}

int qn_head_outputs(const Graph *g, const Op *op) {
    if (!qn_gives_heads(g, op)) return 0;
    const RopeStore *s = find_store(g, op);
    const Linear *l = &op->linear;
    const bool keys_are_values = linear_parts(l) == 3 && l->parts[1].weight == l->parts[2].weight;
    const int n_keys = keys_are_values ? 0 : s->heads.n_kv;
    return (s->heads.n_query * (s->gated ? 2 : 1) + n_keys) * s->heads.size;
}

/* A norm over all heads at once is left out, which only makes the metric rougher. */
static QuernStatus read_norm(Side *side, const OpRunner *runner, Norm norm, int size,
                             QuernError *err) {
    side->is_normed = norm.weight && runner->graph->weights[norm.weight].cols == size;
    if (side->is_normed)
        return qn_weight_rows(runner->model, norm.weight, 0, 1, side->weights, err);
    for (int i = 0; i < size; i++) side->weights[i] = 1;
    return QUERN_OK;
}

static QuernStatus read_rope(Attention *a, const OpRunner *runner, QuernError *err) {
    const WeightId id = a->store->rope.frequencies;
    if (!id) return QUERN_OK;
    float frequencies[MAX_HEAD_SIZE / 2];
    a->n_pairs = runner->graph->weights[id].cols;
    TRY(qn_weight_rows(runner->model, id, 0, 1, frequencies, err));
    for (int d = 0; d < N_DISTANCES; d++) {
        for (int p = 0; p < a->n_pairs; p++) {
            a->cosines[d][p] = cosf(frequencies[p] * (float)distances[d]);
            a->sines[d][p] = sinf(frequencies[p] * (float)distances[d]);
        }
    }
    return QUERN_OK;
}

/* One token's query or key, as the other side sees it from one of the distances. */
static void read_vector(const Attention *a, float *v, const Side *side, int head, size_t token,
                        int distance) {
    const float *x = a->outputs + token * a->width + side->first + (size_t)head * side->stride;
    float squares = 0x1p-60f;
    for (int i = 0; i < a->size; i++) squares += x[i] * x[i];
    const float scale = side->is_normed ? sqrtf((float)a->size / squares) : 1;
    for (int i = 0; i < a->size; i++) v[i] = x[i] * scale * side->weights[i];

    const int apart = pair_distance(&a->store->rope, a->n_pairs);
    for (int p = 0; p < a->n_pairs; p++) {
        float *pair = v + p / apart * 2 * apart + p % apart;
        const float cosine = a->cosines[distance][p];
        const float sine = a->sines[distance][p] * (float)side->turn;
        const float first = pair[0], second = pair[apart];
        pair[0] = first * cosine - second * sine;
        pair[apart] = first * sine + second * cosine;
    }
}

static void draw_vector(const Attention *a, float *v, const Side *side, int head, uint64_t draw) {
    read_vector(a, v, side, head, hash64(draw) % a->n_tokens, (int)(hash64(~draw) % N_DISTANCES));
}

static void sum_vectors(Attention *a, const Side *own) {
    for (int i = 0; i < SAMPLES * a->size; i++) a->vectors[i] *= own->weights[i % a->size];
    memset(a->square, 0, sizeof(float) * a->size * a->size);
    qn_add_square(a->square, a->size, a->size, SAMPLES, a->vectors, a->size);
}

static void find_key_metric(Attention *a, int head, int group) {
    for (int i = 0; i < SAMPLES; i++)
        draw_vector(a, a->vectors + i * a->size, &a->queries, head * group + i % group, i);
    sum_vectors(a, &a->keys);
}

/* A key's rival is as often the first token's, which takes the attention that has no other use. */
static void find_query_metric(Attention *a, int key_head) {
    for (int i = 0; i < SAMPLES; i++) {
        float *v = a->vectors + i * a->size, rival[MAX_HEAD_SIZE];
        const size_t start = hash64(i) % a->n_tokens / a->length * a->length;
        draw_vector(a, v, &a->keys, key_head, i);
        if (i % 2)
            draw_vector(a, rival, &a->keys, key_head, SAMPLES + i);
        else
            read_vector(a, rival, &a->keys, key_head, start, N_DISTANCES - 1 - i / 2 % N_FAR);
        for (int k = 0; k < a->size; k++) v[k] -= rival[k];
    }
    sum_vectors(a, &a->queries);
}

static int compare_rows(const void *left, const void *right, void *arg) {
    const Attention *a = arg;
    const int i = *(const int *)left, j = *(const int *)right;
    const float x = a->square[i * a->size + i], y = a->square[j * a->size + j];
    return x == y ? i - j : (x > y) - (x < y);
}

/* Orders the head's rows, the most important last, and leaves M in `lower`. */
static bool factor(Attention *a, int *order, Pool *pool) {
    const int n = a->size;
    float mean = 0;
    for (int i = 0; i < n; i++) mean += a->square[i * n + i] / (float)n;
    if (!isnormal(mean)) return false;
    for (int i = 0; i < n; i++) order[i] = i;
    qn_os_sort(order, n, sizeof(int), compare_rows, a);
    for (int i = 0; i < n; i++) {
        for (int j = 0; j <= i; j++) {
            const int top = MAX(order[i], order[j]), left = MIN(order[i], order[j]);
            a->lower[i * n + j] = a->square[top * n + left] / mean + (i == j ? HEAD_DAMPING : 0);
        }
    }
    if (!qn_cholesky(a->lower, n, pool)) return false;
    for (int i = 0; i < n; i++)
        for (int j = 0; j < i; j++) a->lower[i * n + j] /= a->lower[j * n + j];
    return true;
}

/* A row takes the pull of the earlier waves, less what the rest of its own wave will cancel. */
static void set_feeds(HeadFeeds *h, const Attention *a, const int *order, int first) {
    const int n = a->size, per_wave = n / N_WAVES;
    float *feeds = h->feeds + (size_t)first * n;
    for (int j = n - 1; j >= 0; j--) {
        const int end = (j / per_wave + 1) * per_wave;
        h->rows[first + order[j]] = (HeadRow){(n - end) / per_wave, -order[j]};
        for (int i = end; i < n; i++) {
            float feed = a->lower[i * n + j];
            for (int k = j + 1; k < end; k++)
                feed -= a->lower[k * n + j] * feeds[order[k] * n + order[i]];
            feeds[order[j] * n + order[i]] = feed;
        }
    }
}

static void couple_heads(HeadFeeds *h, Attention *a, Pool *pool) {
    const int group = a->store->heads.n_query / a->store->heads.n_kv;
    int order[MAX_HEAD_SIZE];
    for (int head = 0; head < a->store->heads.n_kv; head++) {
        find_key_metric(a, head, group);
        if (factor(a, order, pool)) set_feeds(h, a, order, a->keys.first + head * a->keys.stride);
        find_query_metric(a, head);
        if (!factor(a, order, pool)) continue;
        for (int i = head * group; i < (head + 1) * group; i++)
            set_feeds(h, a, order, i * a->queries.stride);
    }
}

static QuernStatus read_attention(Attention *a, const Op *op, const Tape *tape, QuernError *err) {
    const OpRunner *runner = tape->runner;
    const RopeStore *s = a->store;
    a->outputs = tape->values[op->out];
    a->width = runner->graph->values[op->out].width;
    a->n_tokens = tape_rows(tape);
    a->length = tape->length;
    a->size = s->heads.size;
    a->queries = (Side){.stride = a->size * (s->gated ? 2 : 1), .turn = 1};
    a->keys = (Side){.first = s->heads.n_query * a->queries.stride, .stride = a->size, .turn = -1};
    TRY(read_norm(&a->queries, runner, s->query_norm, a->size, err));
    TRY(read_norm(&a->keys, runner, s->key_norm, a->size, err));
    return read_rope(a, runner, err);
}

QuernStatus qn_head_feeds_init(HeadFeeds *h, const Op *op, const Tape *tape, QuernError *err) {
    const Graph *g = tape->runner->graph;
    const RopeStore *store = find_store(g, op);
    assert(store);
    const int width = g->values[op->out].width, size = store->heads.size;
    *h = (HeadFeeds){size, calloc(width, sizeof(HeadRow)), calloc(width, size * sizeof(float))};
    Attention *a = calloc(1, sizeof(*a));
    if (a) a->store = store;
    const QuernStatus status =
        a && h->rows && h->feeds ? read_attention(a, op, tape, err) : FAIL_MEMORY(err);
    if (!status) couple_heads(h, a, tape->runner->pool);
    free(a);
    return status;
}

void qn_head_feeds_free(HeadFeeds *h) {
    free(h->rows);
    free(h->feeds);
    *h = (HeadFeeds){0};
}

void qn_head_pull(const HeadFeeds *h, int output, float *row, const float *errors, int cols) {
    const float *feeds = h->feeds + (size_t)output * h->size;
    for (int i = 0; i < h->size; i++) {
        if (feeds[i] == 0) continue;
        const float *other = errors + (ptrdiff_t)(h->rows[output].first + i) * cols;
        for (int j = 0; j < cols; j++) row[j] += feeds[i] * other[j];
    }
}
