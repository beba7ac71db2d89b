/* Gemma 3: a norm after each block as well as before it, and a window in five layers of six. */
#include <math.h>

#include "model/pooling.h"

ValueId qn_gemma_forward(Builder *b) {
    const Hyper *h = b->h;
    const Rope rope = qn_build_rope(b);
    const Rope ropes[] = {rope, h->local.rope_base ? qn_build_local_rope(b) : rope};
    ValueId x = qn_build_scaled_embeddings(b, sqrtf((float)h->width));
    while (qn_next_layer(b, x)) {
        const ValueId attended = qn_attention_block(b, x, ropes[h->slides[b->layer]], 0);
        x = qn_add_normed(b, "attn_sum", attended, ATTN_POST_NORM, x);
        x = qn_add_normed(b, "ffn_sum", qn_ffn_block(b, x, 0), FFN_POST_NORM, x);
    }
    return qn_build_logits(b, x);
}

/* What Gemma 4 has too. */

static const Param layer_params[] = {
    {PARAM(window), "attention.sliding_window", "sliding_window", 0, 0, MAX_TRAINED_CONTEXT},
    {PARAM(local.rope_base), "rope.freq_base_swa|rope.local.freq_base",
     "sliding_attention.rope_theta|rope_local_base_freq", 1e4, 2, 1e30, KEY_USUAL},
    {ONLY(CHOICE), NULL, "sliding_attention.rope_type|sliding_attention.type",
     .choices = "default"},
    {PARAM(logit_limit), "final_logit_softcapping", "final_logit_softcapping", 0, 0, 1e30},
    {ONLY(GIVEN), NULL, "attn_logit_softcapping"},
    {ONLY(CHOICE), NULL, "hidden_activation", .choices = "gelu_pytorch_tanh|gelu_new"},
    {0},
};

const TensorRow qn_gemma_norms[] = {
    {ATTN_POST_NORM, "blk.#.post_attention_norm", "layers.#.post_attention_layernorm",
     VECTOR(width), GAIN},
    {FFN_NORM, "blk.#.ffn_norm", "layers.#.pre_feedforward_layernorm", VECTOR(width), GAIN},
    {FFN_POST_NORM, "blk.#.post_ffw_norm", "layers.#.post_feedforward_layernorm", VECTOR(width),
     GAIN},
    {0},
};

const Trait qn_gemma_layers = {.params = layer_params, .tensors = qn_gemma_norms};
const Trait qn_gemma_ffn = {.tensors = qn_ffn_tensors};

/* Gemma 3's own. */

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 26},
    {FIELD(context), 131072},
    {FIELD(vocab), 262208},
    {FIELD(width), 2304},
    {FIELD(ffn_width), 9216},
    {FIELD(n_heads), 8},
    {FIELD(n_kv_heads), 4},
    {FIELD(head_size), 256},
    {FIELD(epsilon), 1e-6},
    {FIELD(window), 4096},
    {FIELD(rope.base), 1e6},
    {FIELD(config.tied), true},
    {0},
};

static const Param params[] = {
    {PARAM(slides), "attention.sliding_window_pattern", "layer_types|sliding_window_pattern", 6,
     .choices = "full_attention|sliding_attention"},
    {PARAM(config.query_scalar), NULL, "query_pre_attn_scalar", 256, 1e-3, 1e9},
    {ONLY(BOOL), NULL, "use_bidirectional_attention", 0, 0, 0},
    {0},
};

/* llama.cpp's files have no key for it, and the 27B model is known by its depth. */
void qn_settle_gemma_scale(Hyper *h, int layers_of_27b) {
    const int usual = h->n_layers == layers_of_27b ? MAX(h->width / h->n_heads, 1) : h->head_size;
    const double scalar = h->config.given ? h->config.query_scalar : (double)usual;
    if (!h->attention_scale) h->attention_scale = (float)(1 / sqrt(scalar));
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    qn_settle_gemma_scale(h, 62);
    h->pictures.two_way = TWO_WAY_ALL;

    bool any = false;
    for (int i = 0; i < h->n_layers; i++) {
        if (!h->window) h->slides[i] = false;
        any |= h->slides[i];
    }
    if (!any) h->window = 0;
    return QUERN_OK;
}

static const Trait own = {.params = params, .settle = settle};

const Family qn_gemma3 = {
    .name = "gemma3",
    .types = {{.name = "gemma3|gemma3_text", .defaults = defaults}},
    .prefix = TEXT_PREFIXES,
    .ignored = {"vision_tower.*", "multi_modal_projector.*"},
    .gains_from_zero = true,
    .respell = qn_split_rope,
    .traits = {&qn_decoder, &qn_attention, &qn_unbiased, &qn_head_norms, &qn_gemma_ffn, &qn_rope,
               &qn_gemma_layers, &own},
    .activation = ACT_GELU_TANH,
    .forward = qn_gemma_forward,
};

/* EmbeddingGemma: the same layers, in which a token sees later ones too. */

static const Param embedding_params[] = {
    {ONLY(BOOL), NULL, "use_bidirectional_attention", 1, 1, 1},
    {ONLY(BOOL), "attention.causal", "is_causal", 0, 0, 0},
    {PARAM(window), "attention.sliding_window", "sliding_window", 0, 1, MAX_VOCAB, KEY_REQUIRED},
    {PARAM(embedding.matryoshka), "embedding.matryoshka", NULL, true},
    {0},
};

static QuernStatus settle_embedding(Hyper *h, QuernError *err) {
    Embedding *e = &h->embedding;
    if (!e->dense[0].out && e->pooling != POOLING_NONE)
        e->caveat = "has no Dense modules, which llama.cpp's converter drops by default, so its "
                    "vectors are not EmbeddingGemma's; quern-convert keeps them";
    return qn_settle_pooling(h, err);
}

static bool sees_both_ways(const json_t *config) {
    return json_is_true(json_object_get(config, "use_bidirectional_attention"));
}

static const Trait embedding = {.params = embedding_params, .settle = settle_embedding};

const Family qn_gemma_embedding = {
    .name = "gemma-embedding",
    .types = {{"gemma3_text", defaults, .fits = sees_both_ways}},
    .prefix = "model.",
    .gains_from_zero = true,
    .encoder = true,
    .gather = qn_embedding_gather,
    .respell = qn_split_rope,
    .traits = {&qn_decoder, &qn_attention, &qn_unbiased, &qn_head_norms, &qn_gemma_ffn, &qn_rope,
               &qn_gemma_layers, &own, &qn_dense_modules, &embedding},
    .activation = ACT_GELU_TANH,
    .forward = qn_gemma_forward,
};
