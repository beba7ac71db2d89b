/* Rounding a checkpoint's weights to the file's types, a band of rows to a thread. */
#include "study/check/fresh.h"

#include <stdlib.h>

#include "model/source/maker.h"

enum { BAND_VALUES = 1 << 16 };

void qn_round_afresh(const WeightType *type, void *blocks, float *values, size_t n) {
    const float limit = type->limit;
    for (size_t i = 0; i < n; i++) {
        const float below = values[i] < limit ? values[i] : limit; /* a NaN too */
        values[i] = below > -limit ? below : -limit;
    }
    type->encode(blocks, values, n);
}

const WeightType *qn_type_in_file(const CheckResult *result, const GgufTensor *source,
                                  bool as_output) {
    const WeightType *type = NULL;
    for (const TensorResult *t = result->tensors; t < result->tensors + result->n_tensors; t++)
        if (t->source == source && (!type || as_output)) type = t->type;
    return type;
}

typedef struct FreshRounding {
    const Source *source;
    const Weight *weight;
    const WeightType *type;
    int band_rows;
    float *space; /* for each thread, a band of floats and room for it as it is stored */
    uint8_t *blocks;
} FreshRounding;

static void round_band(void *arg, int task, int thread) {
    const FreshRounding *r = arg;
    const GgufTensor *origin = r->weight->origin;
    const size_t cols = r->weight->cols, band_values = r->band_rows * cols;
    const int first = task * r->band_rows, count = MIN(r->band_rows, r->weight->rows - first);
    float *values = r->space + 3 * band_values * thread, *stored = values + band_values;
    qn_source_read(r->source, origin, first, count, stored);
    qn_decode(origin->type, values, stored, count * cols);
    qn_round_afresh(r->type, r->blocks + first * type_bytes(r->type, cols), values, count * cols);
}

QuernStatus qn_load_afresh(QuernModel *model, WeightId id, const WeightType *type, Pool *pool,
                           QuernError *err) {
    const Weight *w = &qn_model_graph(model)->weights[id];
    const GgufTensor *origin = w->origin;
    if (w->constant || !type || type == origin->type || !type->encode)
        return qn_model_load_weight(model, id, err);

    FreshRounding r = {qn_model_source(model), w, type, .band_rows = MAX(BAND_VALUES / w->cols, 1)};
    r.space = calloc((size_t)r.band_rows * w->cols * qn_pool_threads(pool), 3 * sizeof(float));
    r.blocks = malloc(w->rows * type_bytes(type, w->cols));
    QuernStatus status = r.space && r.blocks ? QUERN_OK : FAIL_MEMORY(err);
    if (!status) {
        qn_model_drop_weight(model, id);
        qn_pool_deal(pool, DIV_UP(w->rows, r.band_rows), round_band, &r);
        status = qn_model_replace_weight(model, id, type, r.blocks, err);
    }
    free(r.space);
    free(r.blocks);
    return status;
}

typedef struct FreshMaker {
    Maker maker;
    const Source *checkpoint;
    atomic_bool *lacked_memory;
} FreshMaker;

static void read_afresh(const Maker *maker, const GgufTensor *t, size_t index, int64_t first_row,
                        int64_t n_rows, uint8_t *out) {
    const FreshMaker *fresh = (const FreshMaker *)maker;
    const GgufTensor *origin = &qn_source_gguf(fresh->checkpoint)->tensors[index];
    if (t->type == origin->type) {
        qn_source_read(fresh->checkpoint, origin, first_row, n_rows, out);
        return;
    }
    const size_t cols = t->dims[0], row_bytes = type_bytes(t->type, cols);
    float *values = calloc(cols, 3 * sizeof(float)); /* and then the row as it is stored */
    if (!values) {
        memset(out, 0, n_rows * row_bytes);
        *fresh->lacked_memory = true;
        return;
    }
    for (int64_t i = 0; i < n_rows; i++) {
        qn_source_read(fresh->checkpoint, origin, first_row + i, 1, values + cols);
        qn_decode(origin->type, values, values + cols, cols);
        qn_round_afresh(t->type, out + i * row_bytes, values, cols);
    }
    free(values);
}

static void free_maker(Maker *maker) {
    free(maker);
}

static QuernStatus describe_afresh(Source *source, const Check *c, atomic_bool *lacked_memory,
                                   QuernError *err) {
    FreshMaker *fresh = malloc(sizeof(*fresh));
    if (!fresh) return FAIL_MEMORY(err);
    *fresh = (FreshMaker){{.read = read_afresh, .free = free_maker}, c->checkpoint, lacked_memory};
    source->maker = &fresh->maker;
    const Gguf *own = qn_source_gguf(c->checkpoint);
    TRY(qn_gguf_copy_keys(&source->gguf, own, err));
    for (const GgufTensor *t = own->tensors; t < own->tensors + own->n_tensors; t++) {
        const WeightType *type = qn_type_in_file(c->result, t, false);
        if (!type || !type->encode) type = t->type;
        TRY(qn_gguf_add_tensor(&source->gguf, t->name, type, t->n_dims, t->dims, err));
    }
    return QUERN_OK;
}

QuernStatus qn_source_afresh(Source **source, const Check *c, atomic_bool *lacked_memory,
                             QuernError *err) {
    TRY(qn_source_new(source, qn_source_name(c->checkpoint), err));
    return qn_source_finish(source, describe_afresh(*source, c, lacked_memory, err));
}
