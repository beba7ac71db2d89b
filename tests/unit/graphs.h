/* Small models of seeded random weights. */
#pragma once

#include <stdlib.h>

#include "check.h"
#include "run/context_internal.h"

enum { MAX_WEIGHTS = 64 };

typedef struct Maker {
    Graph g;
    uint64_t seed;
    void *data[MAX_WEIGHTS];
    int n_data;
} Maker;

static inline void *random_rows(uint64_t *seed, TypeId id, int cols, int rows, float spread) {
    const size_t n = (size_t)cols * rows;
    float *values = malloc(n * sizeof(float));
    void *blocks = malloc(type_bytes(qn_type(id), n));
    for (size_t i = 0; i < n; i++) values[i] = spread * random_float(seed);
    qn_type(id)->encode(blocks, values, n);
    free(values);
    return blocks;
}

static inline WeightId weight(Maker *m, TypeId id, int cols, int rows) {
    void *data = m->data[m->n_data++] = random_rows(&m->seed, id, cols, rows, rows > 1 ? 0.2f : 1);
    return qn_graph_weight(&m->g, "weight", qn_type(id), cols, rows, data);
}

/* NULL if this CPU lacks the instruction set. */
static inline QuernModel *finish_model(Maker *m, ValueId logits, const char *isa) {
    QuernModel *model = NULL;
    assert_ok(qn_graph_finish(&m->g, logits, &err));
    const QuernStatus status =
        qn_model_from_graph(&model, &m->g, &(QuernModelParams){.isa = isa}, NULL);
    assert_true(status == QUERN_OK || status == QUERN_ERR_UNSUPPORTED);
    for (int i = 0; i < m->n_data; i++) free(m->data[i]);
    return model;
}

/* The model is closed at once, so every test also shows that a context keeps it alive. */
static inline QuernContext *context_for(QuernModel *model, QuernContextParams params) {
    QuernContext *ctx = NULL;
    if (model) assert_ok(quern_context_new(&ctx, model, &params, &err));
    quern_model_close(model);
    return ctx;
}
