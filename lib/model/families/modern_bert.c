/* ModernBERT: an encoder with norms before its blocks, gated feed-forward blocks, and a window and
 * a rope of its own in two layers of three. */
#include "model/pooling.h"

#define ACTIVATIONS "gelu|gelu_new|gelu_pytorch_tanh|silu|swish"
static const Activation activations[] = {ACT_GELU, ACT_GELU_TANH, ACT_GELU_TANH, ACT_SILU,
                                         ACT_SILU};

static ValueId classify(Builder *b, ValueId x) {
    const Pooling pooling = b->h->embedding.head_pools_first ? POOL_FIRST : POOL_MEAN;
    x = qn_normalize(b->g, "states", (Normalize){.in = x, .norm = qn_norm(b, OUTPUT_NORM)});
    x = qn_pool(b->g, "pooled", (Pooler){x, pooling});
    x = qn_linear(b->g, "pooler",
                  (Linear){.in = x, .parts = {qn_part(b, POOLER)}, .activation = ACT_GELU});
    const Linear scores = {
        .in = x, .norm = qn_norm(b, POOLER_NORM), .parts = {qn_part(b, CLASSIFIER)}};
    return qn_linear(b->g, "scores", scores);
}

static ValueId forward(Builder *b) {
    Graph *g = b->g;
    const Hyper *h = b->h;
    const Rope ropes[] = {qn_build_rope(b), qn_build_local_rope(b)};
    ValueId x = qn_embed(g, "embedding_sum", (Embed){.tokens = qn_weight(b, TOKEN_EMBD)});
    x = qn_normalize(g, "embeddings", (Normalize){.in = x, .norm = qn_norm(b, EMBD_NORM)});
    while (qn_next_layer(b, x)) {
        x = qn_attention_block(b, x, ropes[h->slides[b->layer]], x);
        const Linear up = {.in = x,
                           .norm = qn_norm(b, FFN_NORM),
                           .parts = {qn_part(b, FFN_UP)},
                           .activation = activations[h->embedding.activation],
                           .gated = true};
        const ValueId hidden = qn_linear(g, "ffn_hidden", up);
        x = qn_linear(g, "ffn_out",
                      (Linear){.in = hidden, .parts = {qn_part(b, FFN_DOWN)}, .residual = x});
    }
    return h->embedding.pooling == POOLING_RANK ? classify(b, x) : qn_build_vectors(b, x);
}

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 22},
    {FIELD(context), 8192},
    {FIELD(vocab), 50368},
    {FIELD(width), 768},
    {FIELD(ffn_width), 1152},
    {FIELD(n_heads), 12},
    {FIELD(epsilon), 1e-5},
    {FIELD(window), 128},
    {FIELD(rope.base), 160000},
    {FIELD(embedding.head_pools_first), 1},
    {0},
};

static const Param params[] = {
    {PARAM(epsilon), "attention.layer_norm_epsilon", "norm_eps", 0, 0, 1, KEY_REQUIRED},
    {PARAM(window), "attention.sliding_window", "local_attention", 0, 1, MAX_VOCAB},
    {PARAM(embedding.global_every), "attention.sliding_window_pattern",
     "global_attn_every_n_layers", 3, 1, MAX_VOCAB, KEY_USUAL},
    {PARAM(slides), NULL, "layer_types", .choices = "full_attention|sliding_attention"},
    {GIVEN(config.has_layer_types), NULL, "layer_types"},
    {PARAM(rope.base), "rope.freq_base", "rope_parameters.rope_theta|global_rope_theta", 1e4, 2,
     1e30, KEY_USUAL},
    {PARAM(local.rope_base), "rope.freq_base_swa", "sliding_attention.rope_theta|local_rope_theta",
     1e4, 2, 1e30, KEY_USUAL},
    {ONLY(CHOICE), NULL, "sliding_attention.rope_type|sliding_attention.type",
     .choices = "default"},
    {CHOICE(embedding.activation), "hidden_activation", "hidden_activation",
     .choices = ACTIVATIONS},
    {CHOICE(embedding.head_pools_first), "embedding.classifier_pooling", "classifier_pooling",
     .choices = "mean|cls"},
    {ONLY(CHOICE), NULL, "classifier_activation", .choices = "gelu"},
    /* llama.cpp could not load these. */
    {ONLY(BOOL), NULL, "attention_bias", 0, 0, 0},
    {ONLY(BOOL), NULL, "mlp_bias", 0, 0, 0},
    {ONLY(BOOL), NULL, "norm_bias", 0, 0, 0},
    {ONLY(BOOL), NULL, "classifier_bias", 0, 0, 0},
    {0},
};

static QuernStatus respell(json_t *config, QuernError *err) {
    if (qn_config_get(config, "rope_scaling"))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "rope_scaling: the key is not supported");
    /* A null gives the sliding layers the base of the others. */
    json_t *global = qn_config_get(config, "global_rope_theta");
    if (global && json_is_null(json_object_get(config, "local_rope_theta")) &&
        json_object_set(config, "local_rope_theta", global))
        return FAIL_MEMORY(err);
    return qn_split_rope(config, err);
}

/* A GGUF has only the distance between the layers that see everything. */
static QuernStatus convert(Hyper *h, QuernError *err) {
    if (!h->config.has_layer_types) return QUERN_OK;
    int every = 1;
    while (every < h->n_layers && h->slides[every]) every++;
    h->embedding.global_every = every;
    for (int i = 0; i < h->n_layers; i++)
        if (h->slides[i] != (i % every != 0))
            return FAIL(err, QUERN_ERR_UNSUPPORTED,
                        "layer_types: full_attention must come first, and then at even steps");
    return QUERN_OK;
}

#define LAYER(name, stored) "blk.#." name, "layers.#." stored

static const TensorRow tensors[] = {
    {TOKEN_EMBD, "token_embd", "embeddings.tok_embeddings", MATRIX(width, vocab)},
    {EMBD_NORM, "token_embd_norm", "embeddings.norm", VECTOR(width)},
    {OUTPUT_NORM, "output_norm", "final_norm", VECTOR(width)},
    {POOLER, "cls", "head.dense", MATRIX(width, width)},
    {POOLER_NORM, "cls.norm", "head.norm", VECTOR(width)},
    {CLASSIFIER, "cls.output", "classifier", MATRIX(width, embedding.n_labels), BIAS | KEEP_F32},
    {ATTN_NORM, LAYER("attn_norm", "attn_norm"), VECTOR(width)},
    {ATTN_QKV, LAYER("attn_qkv", "attn.Wqkv"), MATRIX(width, qkv_width)},
    {ATTN_OUTPUT, LAYER("attn_output", "attn.Wo"), MATRIX(width, width)},
    {FFN_NORM, LAYER("ffn_norm", "mlp_norm"), VECTOR(width)},
    {FFN_UP, LAYER("ffn_up", "mlp.Wi"), MATRIX(width, double_ffn_width)},
    {FFN_DOWN, LAYER("ffn_down", "mlp.Wo"), MATRIX(ffn_width, width)},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    if (role == ATTN_NORM) return layer ? NEEDED : ABSENT;
    if (h->embedding.n_labels || (role != POOLER && role != POOLER_NORM && role != CLASSIFIER))
        return NEEDED;
    /* llama.cpp's converter keeps the start of the head that was used in pretraining. */
    return role == CLASSIFIER || h->config.given ? ABSENT : ALLOWED;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    h->double_ffn_width = 2 * h->ffn_width;
    for (int i = 0; i < h->n_layers; i++) h->slides[i] = h->window && i % h->embedding.global_every;
    if (!h->embedding.n_labels) h->embedding.head_pools_first = 0;
    return QUERN_OK;
}

static const Trait own = {params, tensors, presence, convert, qn_inspect_classifier, settle};

const Family qn_modern_bert = {
    .name = "modern-bert",
    .types = {{.name = "modernbert", .defaults = defaults}},
    .prefix = "model.",
    .ignored = {"head.dense.*", "head.norm.*", "decoder.weight", "decoder.bias"},
    .encoder = true,
    .gather = qn_embedding_gather,
    .respell = respell,
    .traits = {&qn_encoder, &qn_rope, &own},
    .forward = forward,
};
