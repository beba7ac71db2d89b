/* SmolLM3: Llama with no rope in every fourth layer. */
#include "model/builder.h"

static ValueId forward(Builder *b) {
    const Rope ropes[] = {{.scale = 1}, qn_build_rope(b)};
    ValueId x = qn_build_embeddings(b);
    while (qn_next_layer(b, x)) {
        x = qn_attention_block(b, x, ropes[b->h->has_rope[b->layer]], x);
        x = qn_ffn_block(b, x, x);
    }
    return qn_build_logits(b, x);
}

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 36},
    {FIELD(context), 32768},
    {FIELD(vocab), 128256},
    {FIELD(width), 2048},
    {FIELD(ffn_width), 11008},
    {FIELD(n_heads), 16},
    {FIELD(n_kv_heads), 4},
    {FIELD(epsilon), 1e-6},
    {FIELD(rope.base), 2e6},
    {FIELD(config.tied), true},
    {0},
};

/* Despite its name, no_rope_layers has a 1 for a layer with rope. */
static const Param params[] = {
    {PARAM(has_rope), "rope.layer_pattern", "no_rope_layers|no_rope_layer_interval", 4,
     .choices = "0|1"},
    {ONLY(BOOL), NULL, "mlp_bias", 0, 0, 0}, /* llama.cpp could not load them */
    {0},
};

/* Its masks follow layer_types. Without those, the layers that have no rope may slide. */
static void adjust(Hyper *h) {
    h->config.use_window |= h->config.has_layer_types;
    for (int i = 0; !h->config.has_layer_types && i < h->n_layers; i++)
        h->slides[i] = !h->has_rope[i];
    h->config.has_layer_types = true;
}

static const Trait own = {.params = params};

const Family qn_smollm3 = {
    .name = "smollm3",
    .types = {{"smollm3", defaults, .adjust = adjust}},
    .prefix = "model.",
    .traits = {&qn_decoder, &qn_attention, &qn_unbiased, &qn_silu_ffn, &qn_windows, &qn_rope, &own},
    .adjacent_rope = true,
    .forward = forward,
};
