/* Rounding a checkpoint's weights to the file's types, a band of rows to a thread. */
#include "study/check/fresh.h"

#include <stdlib.h>

enum { BAND_VALUES = 1 << 16 };

void qn_round_afresh(const WeightType *type, void *blocks, float *values, size_t n) {
    const float limit = type->limit;
    for (size_t i = 0; i < n; i++) {
        const float below = values[i] < limit ? values[i] : limit; /* a NaN too */
        values[i] = below > -limit ? below : -limit;
    }
    type->encode(blocks, values, n);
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
