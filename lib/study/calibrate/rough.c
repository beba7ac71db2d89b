/* Rounding a bare model's matrices, one after the other. */
#include "study/calibrate/rough.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "quant/encode.h"
#include "study/inputs.h"

/* Four bits would spoil the text of a smaller model, and save little in a smaller matrix. */
enum { LARGE_MODEL = 500 << 20, LARGE_MATRIX = 1 << 20 };

enum { TASK_VALUES = 1 << 16 };

static size_t count_values(const Weight *w) {
    return (size_t)w->rows * w->cols;
}

static bool is_large(const Graph *g) {
    size_t total = 0;
    for (WeightId id = 1; id < g->n_weights; id++) total += count_values(&g->weights[id]);
    return total >= LARGE_MODEL;
}

/* NULL for a weight that stays as it is. */
static const WeightType *rough_type(const Graph *g, const Weight *w, bool large_model) {
    if (!(w->uses & USE_MATRIX) || w->type->unpack || w->cols % SPAN) return NULL;
    const bool is_coarse =
        large_model && count_values(w) >= LARGE_MATRIX && w->rows != g->vocab_size;
    return qn_type(is_coarse ? TYPE_Q4_0 : TYPE_Q8_0);
}

size_t qn_rough_bytes(const Graph *g) {
    const bool large_model = is_large(g);
    size_t total = 0, largest = 0;
    for (const Weight *w = g->weights + 1; w < g->weights + g->n_weights; w++) {
        const WeightType *type = rough_type(g, w, large_model);
        const size_t size = type ? type_bytes(type, count_values(w)) : weight_bytes(w);
        total += size;
        if (type) largest = MAX(largest, size);
    }
    return total + largest;
}

typedef struct Rounding {
    const QuernModel *model;
    WeightId id;
    const WeightType *type;
    const float *importance;
    int task_rows;
    float *values; /* task_rows for each thread */
    uint8_t *blocks;
    atomic_bool failed;
} Rounding;

static void round_rows(void *arg, int task, int thread) {
    Rounding *r = arg;
    const Weight *w = &qn_model_graph(r->model)->weights[r->id];
    const int first = task * r->task_rows, n_rows = MIN(r->task_rows, w->rows - first);
    const size_t n = (size_t)n_rows * w->cols;
    const float limit = r->type->limit;
    float *values = r->values + (size_t)thread * r->task_rows * w->cols;
    if (qn_weight_rows(r->model, r->id, first, n_rows, values, NULL)) {
        r->failed = true;
        return;
    }
    for (size_t i = 0; i < n; i++) values[i] = MIN(MAX(values[i], -limit), limit);
    const size_t row_bytes = type_bytes(r->type, w->cols);
    uint8_t *blocks = r->blocks + first * row_bytes;
    if (!r->importance) r->type->encode(blocks, values, n);
    for (size_t i = 0; r->importance && i < (size_t)n_rows; i++)
        qn_encode_weighted(r->type, blocks + i * row_bytes, values + i * w->cols, r->importance,
                           w->cols);
}

QuernStatus qn_round_roughly(uint8_t **blocks, const QuernModel *model, WeightId id,
                             const WeightType *type, const float *importance, Pool *pool,
                             QuernError *err) {
    const Weight *w = &qn_model_graph(model)->weights[id];
    Rounding r = {.model = model,
                  .id = id,
                  .type = type,
                  .importance = importance,
                  .task_rows = DIV_UP(TASK_VALUES, w->cols)};
    r.values = calloc((size_t)qn_pool_threads(pool) * r.task_rows * w->cols, sizeof(float));
    *blocks = r.blocks = malloc(type_bytes(type, count_values(w)));
    r.failed = !r.values || !r.blocks;
    if (!r.failed) qn_pool_deal(pool, DIV_UP(w->rows, r.task_rows), round_rows, &r);
    free(r.values);
    return r.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

QuernStatus qn_load_roughly(QuernModel *model, WeightId id, const WeightType *type, Pool *pool,
                            QuernError *err) {
    uint8_t *blocks;
    QuernStatus status = qn_round_roughly(&blocks, model, id, type, NULL, pool, err);
    if (!status) status = qn_model_replace_weight(model, id, type, blocks, err);
    free(blocks);
    return status;
}

static QuernStatus load_weights(QuernModel *model, Pool *pool, QuernError *err) {
    const Graph *g = qn_model_graph(model);
    const bool large_model = is_large(g);
    for (WeightId id = 1; id < g->n_weights; id++) {
        if (qn_model_holds_weight(model, id)) continue;
        const WeightType *type = rough_type(g, &g->weights[id], large_model);
        TRY(type ? qn_load_roughly(model, id, type, pool, err)
                 : qn_model_load_weight(model, id, err));
    }
    return QUERN_OK;
}

QuernStatus qn_rough_model(QuernModel **out, const Source *source, Pool *pool, int threads,
                           QuernError *err) {
    QuernModel *model;
    TRY(qn_model_bare(&model, source, &(QuernModelParams){.threads = threads}, err));
    const QuernStatus status = load_weights(model, pool, err);
    if (status)
        quern_model_close(model);
    else
        *out = model;
    return status;
}
