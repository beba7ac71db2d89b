/* The traits and the last ops of models that give vectors or scores. */
#include "model/pooling.h"

#include "model/source/maker.h"

QuernStatus qn_settle_pooling(Hyper *h, QuernError *err) {
    Embedding *e = &h->embedding;
    if (e->pooling == POOLING_DECLARED) e->pooling = e->n_labels ? POOLING_RANK : POOLING_MEAN;
    if (e->pooling != POOLING_RANK || e->n_labels) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "rank pooling: the model has no classifier");
}

QuernStatus qn_inspect_classifier(Hyper *h, const Gguf *gguf, QuernError *err) {
    const GgufTensor *classifier = qn_gguf_tensor(gguf, "cls.output.weight");
    (void)err;
    /* A count out of range then shows as a wrong shape. */
    h->embedding.n_labels = classifier ? (int)MAX(1, MIN(classifier->dims[1], MAX_WIDTH)) : 0;
    h->embedding.has_pooler = qn_gguf_tensor(gguf, "cls.weight");
    return QUERN_OK;
}

static const Param encoder_params[] = {
    {PARAM(n_layers), "block_count", "num_hidden_layers", 0, 1, MAX_LAYERS, KEY_REQUIRED},
    {PARAM(context), "context_length", "max_position_embeddings", 0, 1, MAX_VOCAB, KEY_REQUIRED},
    {PARAM(vocab), "vocab_size", "vocab_size", 0, 1, MAX_VOCAB},
    {PARAM(width), "embedding_length", "hidden_size", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(ffn_width), "feed_forward_length", "intermediate_size", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(n_heads), "attention.head_count", "num_attention_heads", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(epsilon), "attention.layer_norm_epsilon", "layer_norm_eps", 0, 0, 1, KEY_REQUIRED},
    {PARAM(embedding.causal), "attention.causal", "is_decoder", .need = KEY_USUAL},
    {ONLY(BOOL), NULL, "is_causal", 0, 0, 0},
    {0},
};

static QuernStatus settle_encoder(Hyper *h, QuernError *err) {
    h->centered_norms = true;
    TRY(qn_settle_pooling(h, err));
    if (h->embedding.causal && h->config.given)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "is_decoder: true is not supported");
    if (h->embedding.causal)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s.attention.causal: true is not supported",
                    h->family->name);
    if (h->width % h->n_heads)
        return FAIL(err, QUERN_ERR_FORMAT, "%d heads do not divide a width of %d", h->n_heads,
                    h->width);
    return qn_settle_heads(h, err);
}

const Trait qn_encoder = {.params = encoder_params, .settle = settle_encoder};

/* The modules are numbered by their places in modules.json. */
#define FEATURES(index, number, side)                                                              \
    PARAM(embedding.dense[index].side), "dense_" #number "_feat_" #side,                           \
        "embedding.dense_" #number "." #side "_features", 0, 1, MAX_WIDTH

static const Param dense_params[] = {
    {FEATURES(0, 2, in)}, {FEATURES(0, 2, out)}, {FEATURES(1, 3, in)}, {FEATURES(1, 3, out)}, {0},
};

static const TensorRow dense_tensors[] = {
    {DENSE_FIRST, "dense_2", "2_Dense/linear",
     MATRIX(embedding.dense[0].in, embedding.dense[0].out)},
    {DENSE_SECOND, "dense_3", "3_Dense/linear",
     MATRIX(embedding.dense[1].in, embedding.dense[1].out)},
    {0},
};

static Presence dense_presence(const Hyper *h, int layer, Role role) {
    (void)layer;
    return h->embedding.dense[role - DENSE_FIRST].out ? NEEDED : ABSENT;
}

static QuernStatus settle_dense(Hyper *h, QuernError *err) {
    int width = h->width;
    for (int i = 0; i < MAX_DENSE; i++) {
        const int in = h->embedding.dense[i].in, out = h->embedding.dense[i].out;
        if (!in && !out) continue;
        if (in != width || !out)
            return FAIL(err, QUERN_ERR_FORMAT,
                        "Dense module %d: turns %d values into %d, but gets %d", i + 2, in, out,
                        width);
        width = out;
    }
    return QUERN_OK;
}

const Trait qn_dense_modules = {dense_params, dense_tensors, dense_presence,
                                .settle = settle_dense};

ValueId qn_build_pooled(Builder *b, ValueId x) {
    static const Pooling kinds[] = {
        [POOLING_MEAN] = POOL_MEAN, [POOLING_CLS] = POOL_FIRST, [POOLING_LAST] = POOL_LAST};
    static const char *const names[MAX_DENSE] = {"dense_2", "dense_3"};
    const PoolingType pooling = b->h->embedding.pooling;
    if (pooling == POOLING_NONE) return x;
    x = qn_pool(b->g, "pooled", (Pooler){x, kinds[pooling]});
    for (int i = 0; i < MAX_DENSE; i++)
        if (qn_has(b, DENSE_FIRST + i))
            x = qn_linear(b->g, names[i],
                          (Linear){.in = x, .parts = {qn_part(b, DENSE_FIRST + i)}});
    return x;
}

ValueId qn_build_vectors(Builder *b, ValueId x) {
    x = qn_normalize(b->g, "states", (Normalize){.in = x, .norm = qn_norm(b, OUTPUT_NORM)});
    if (b->h->family->encoder) return qn_build_pooled(b, x);
    /* Only an embedder takes a text in pieces. To other tools these rows are an encoder's. */
    if (!b->source->embeds) b->g->kind = MODEL_ENCODER;
    if (b->h->embedding.pooling != POOLING_RANK) return x;
    return qn_linear(b->g, "scores", (Linear){.in = x, .parts = {qn_part(b, CLASSIFIER)}});
}
