/* Small models with sliding windows, recurrent layers or both; the windows may have LongRoPE. */
#pragma once

#include <math.h>

#include "graphs.h"

enum { VOCAB = 20, WIDTH = 96, WINDOW = 40, STATE = 5 };
enum { SLIDING = 1, RECURRENT = 2, MIXED = 3, LONG_ROPE = 4, SHORT_CONTEXT = 70 };
static const Heads HEADS = {.n_query = 1, .n_kv = 1, .size = WIDTH / 3};

static WeightId vector(Maker *m, int n) {
    return weight(m, TYPE_F32, n, 1);
}

/* Slow rates of decay, so that a state remembers a wrong token for long. */
static WeightId rates(Maker *m, int n) {
    const WeightId id = vector(m, n);
    float *values = m->data[m->n_data - 1];
    for (int i = 0; i < n; i++) values[i] = -0.05f * fabsf(values[i]);
    return id;
}

static Linear product(Maker *m, ValueId in, int outputs) {
    const int cols = m->g.values[in].width;
    Linear op = {.in = in, .norm = {.weight = vector(m, cols), .epsilon = 1e-5f}};
    op.parts[0].weight = weight(m, TYPE_Q8_0, cols, outputs);
    return op;
}

static ValueId end_layer(Maker *m, ValueId branch, ValueId x) {
    Linear out = product(m, branch, WIDTH);
    out.residual = x;
    x = qn_linear(&m->g, "out", out);
    qn_graph_end_layer(&m->g, x);
    return x;
}

static ValueId attention_layer(Maker *m, ValueId x, int kinds, int window, CacheId shared) {
    qn_graph_begin_layer(&m->g, x);
    RopeStore store = {.in = x, .heads = HEADS, .rope = {.frequencies = vector(m, 4)}};
    if (kinds & LONG_ROPE) {
        store.rope.long_frequencies = vector(m, 4);
        store.rope.short_context = SHORT_CONTEXT;
    }
    if (shared) {
        store.in = qn_slice(&m->g, x, 3, HEADS.size);
        store.heads.n_kv = 0;
    }
    const Attend attend = {.in = qn_rope_store(&m->g, "queries", store),
                           .heads = HEADS,
                           .scale = 0.1f,
                           .window = window};
    const CacheId cache = shared ? shared : qn_cache_of(&m->g, attend.in);
    return end_layer(m, qn_attend(&m->g, "heads", cache, attend), x);
}

static ValueId delta_layer(Maker *m, ValueId x) {
    Graph *g = &m->g;
    qn_graph_begin_layer(g, x);
    Delta op = {.n_keys = 1, .n_values = 1, .size = HEADS.size, .epsilon = 1e-6f};
    op.in = qn_conv(g, "conv", (Conv){.in = x, .taps = vector(m, 4 * WIDTH)});
    op.alpha = qn_slice(g, x, 0, 1);
    op.beta = qn_slice(g, x, 1, 1);
    op.a = rates(m, 1);
    op.alpha_bias = vector(m, 1);
    return end_layer(m, qn_delta(g, "delta", op), x);
}

static ValueId scan_layer(Maker *m, ValueId x) {
    Graph *g = &m->g;
    qn_graph_begin_layer(g, x);
    Linear step = product(m, x, WIDTH);
    step.activation = ACT_SOFTPLUS;
    Scan op = {.x = x, .gate = x, .step = qn_linear(g, "step", step)};
    op.b = qn_slice(g, x, 0, STATE);
    op.c = qn_slice(g, x, STATE, STATE);
    op.a = rates(m, STATE * WIDTH);
    op.d = vector(m, WIDTH);
    return end_layer(m, qn_scan(g, "scan", op), x);
}

static ValueId stateful_graph(Maker *m, int kinds) {
    ValueId x = qn_embed(&m->g, "embeddings", (Embed){.tokens = weight(m, TYPE_F32, WIDTH, VOCAB)});
    if (kinds & RECURRENT) x = scan_layer(m, delta_layer(m, x));
    if (kinds & SLIDING) {
        x = attention_layer(m, x, kinds, WINDOW, 0);
        const CacheId windowed = m->g.n_caches - 1;
        x = attention_layer(m, x, kinds, 0, 0);
        x = attention_layer(m, x, kinds, WINDOW, windowed);
    }
    return qn_linear(&m->g, "logits", product(m, x, VOCAB));
}

static QuernModel *stateful_model(int kinds, const char *isa) {
    Maker m = {0};
    return finish_model(&m, stateful_graph(&m, kinds), isa);
}
