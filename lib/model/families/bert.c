/* BERT, RoBERTa and XLM-RoBERTa: every token sees every other, and norms follow the residuals. */
#include <math.h>

#include "format/json.h"
#include "model/builder.h"

static ValueId summarize(Builder *b, ValueId x) {
    static const Pooling kinds[] = {[POOLING_MEAN] = POOL_MEAN,
                                    [POOLING_CLS] = POOL_FIRST,
                                    [POOLING_LAST] = POOL_LAST,
                                    [POOLING_RANK] = POOL_FIRST};
    const PoolingType pooling = b->h->embedding.pooling;
    if (pooling != POOLING_NONE) x = qn_pool(b->g, "pooled", (Pooler){x, kinds[pooling]});
    if (pooling != POOLING_RANK) return x;
    const Linear pooler = {
        .in = x, .parts = {qn_part(b, POOLER)}, .activation = ACT_TANH, .curve.limit = 1};
    if (pooler.parts[0].weight) x = qn_linear(b->g, "pooler", pooler);
    return qn_linear(b->g, "scores", (Linear){.in = x, .parts = {qn_part(b, CLASSIFIER)}});
}

static ValueId add_and_norm(Builder *b, const char *name, const char *norm_name, Linear op,
                            Role norm) {
    const ValueId sum = qn_linear(b->g, name, op);
    return qn_normalize(b->g, norm_name, (Normalize){.in = sum, .norm = qn_norm(b, norm)});
}

static ValueId forward(Builder *b) {
    Graph *g = b->g;
    const Hyper *h = b->h;
    const Heads heads = {.n_query = h->n_heads, .n_kv = h->n_kv_heads, .size = h->head_size};
    const Embed tables = {.tokens = qn_weight(b, TOKEN_EMBD),
                          .positions = qn_weight(b, POSITION_EMBD),
                          .segments = qn_weight(b, SEGMENT_EMBD)};
    g->kind = MODEL_ENCODER;
    ValueId x = qn_embed(g, "embedding_sum", tables);
    x = qn_normalize(g, "embeddings", (Normalize){.in = x, .norm = qn_norm(b, EMBD_NORM)});
    while (qn_next_layer(b, x)) {
        const Linear qkv = {.in = x,
                            .parts = {qn_part(b, ATTN_Q), qn_part(b, ATTN_K), qn_part(b, ATTN_V)}};
        const RopeStore store = {.in = qn_linear(g, "attn_qkv", qkv), .heads = heads};
        const Attend attend = {.in = qn_rope_store(g, "attn_query", store),
                               .heads = heads,
                               .scale = (float)(1 / sqrt(h->head_size)),
                               .bidirectional = true};
        const ValueId joined = qn_attend(g, "attn_heads", qn_cache_of(g, attend.in), attend);
        x = add_and_norm(b, "attn_sum", "attn_out",
                         (Linear){.in = joined, .parts = {qn_part(b, ATTN_OUTPUT)}, .residual = x},
                         ATTN_POST_NORM);

        const Linear up = {.in = x,
                           .parts = {qn_part(b, FFN_UP)},
                           .activation = h->embedding.gelu ? ACT_GELU_TANH : ACT_GELU};
        const ValueId hidden = qn_linear(g, "ffn_hidden", up);
        x = add_and_norm(b, "ffn_sum", "ffn_out",
                         (Linear){.in = hidden, .parts = {qn_part(b, FFN_DOWN)}, .residual = x},
                         FFN_POST_NORM);
    }
    return summarize(b, x);
}

/* qn_embedding_gather() makes config.json's "embedding". llama.cpp ignores the keys of that name.
 */
static const Param params[] = {
    {PARAM(n_layers), "block_count", "num_hidden_layers", 0, 1, MAX_LAYERS, KEY_REQUIRED},
    {PARAM(context), "context_length", "max_position_embeddings", 0, 1, MAX_VOCAB, KEY_REQUIRED},
    {PARAM(vocab), "vocab_size", "vocab_size", 0, 1, MAX_VOCAB},
    {PARAM(width), "embedding_length", "hidden_size", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(ffn_width), "feed_forward_length", "intermediate_size", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(n_heads), "attention.head_count", "num_attention_heads", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(epsilon), "attention.layer_norm_epsilon", "layer_norm_eps", 0, 0, 1, KEY_REQUIRED},
    {PARAM(embedding.causal), "attention.causal", "is_decoder", .need = KEY_USUAL},
    {PARAM(embedding.n_segments), "/tokenizer.ggml.token_type_count", "type_vocab_size", 0, 1, 256,
     KEY_REQUIRED},
    {CHOICE(embedding.gelu), "embedding.activation", "hidden_act",
     .choices = "gelu|gelu_new|gelu_fast|gelu_pytorch_tanh"},
    {PARAM(embedding.pooling), "pooling_type", "embedding.pooling", POOLING_DECLARED, POOLING_NONE,
     POOLING_RANK},
    {PARAM(embedding.unit_length), "embedding.unit_length|normalize_embeddings",
     "embedding.unit_length", true},
    {PARAM(embedding.sigmoid), "embedding.sigmoid", "embedding.sigmoid"},
    {PARAM(embedding.lowercase), "embedding.lowercase", "embedding.lowercase"},
    {PARAM(embedding.max_tokens), "embedding.max_tokens", "embedding.max_tokens", 0, 1, MAX_VOCAB},
    {PARAM(embedding.n_labels), NULL, "embedding.n_labels", 0, 0, MAX_WIDTH},
    {PARAM(embedding.padding), NULL, "pad_token_id", 0, 0, MAX_VOCAB},
    {ONLY(BOOL), NULL, "is_causal", 0, 0, 0},
    {ONLY(CHOICE), NULL, "position_embedding_type", .choices = "absolute"},
    {0},
};

#define SIZES                                                                                      \
    {FIELD(n_layers), 12}, {FIELD(context), 512}, {FIELD(width), 768}, {FIELD(ffn_width), 3072},   \
        {FIELD(n_heads), 12}, {FIELD(epsilon), 1e-12}, {                                           \
        FIELD(embedding.n_segments), 2                                                             \
    }

static const ClassDefault bert_defaults[] = {SIZES, {FIELD(vocab), 30522}, {0}};
static const ClassDefault roberta_defaults[] = {
    SIZES, {FIELD(vocab), 50265}, {FIELD(embedding.padding), 1}, {0}};
static const ClassDefault xlm_defaults[] = {
    SIZES, {FIELD(vocab), 30522}, {FIELD(embedding.padding), 1}, {0}};

/* RoBERTa numbers its positions from just after the padding token's id. */
static void skip_padding(Hyper *h) {
    h->embedding.first_position = h->embedding.padding + 1;
}

static QuernStatus respell(json_t *config, QuernError *err) {
    int64_t id;
    if (!qn_json_digits(json_object_get(config, "pad_token_id"), &id)) return QUERN_OK;
    return json_object_set_new(config, "pad_token_id", json_real((double)id)) ? FAIL_MEMORY(err)
                                                                              : QUERN_OK;
}

static int64_t position_row(const Hyper *h, int64_t row) {
    return row + h->embedding.first_position;
}

static QuernStatus convert(Hyper *h, QuernError *err) {
    h->embedding.stored_positions = h->context;
    h->context -= h->embedding.first_position;
    if (h->embedding.max_tokens >= h->context) h->embedding.max_tokens = 0;
    if (h->context > 0) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "pad_token_id: %d leaves none of the %d positions",
                h->embedding.padding, h->embedding.stored_positions);
}

#define LAYER(name, stored) "blk.#." name, "encoder.layer.#." stored

static const TensorRow tensors[] = {
    {TOKEN_EMBD, "token_embd", "embeddings.word_embeddings", MATRIX(width, vocab)},
    {POSITION_EMBD, "position_embd", "embeddings.position_embeddings", MATRIX(width, context),
     KEEP_F32, position_row, FIELD(embedding.stored_positions)},
    {SEGMENT_EMBD, "token_types", "embeddings.token_type_embeddings",
     MATRIX(width, embedding.n_segments), KEEP_F32},
    {EMBD_NORM, "token_embd_norm", "embeddings.LayerNorm", VECTOR(width), BIAS},
    /* BERT's pooler does what the first half of RoBERTa's classifier does, and llama.cpp runs it
     * under that name. */
    {POOLER, "cls", "classifier.dense|pooler.dense", MATRIX(width, width), BIAS},
    {CLASSIFIER, "cls.output", "classifier.out_proj|classifier", MATRIX(width, embedding.n_labels),
     BIAS | KEEP_F32},
    {ATTN_Q, LAYER("attn_q", "attention.self.query"), MATRIX(width, width), BIAS},
    {ATTN_K, LAYER("attn_k", "attention.self.key"), MATRIX(width, width), BIAS},
    {ATTN_V, LAYER("attn_v", "attention.self.value"), MATRIX(width, width), BIAS},
    {ATTN_OUTPUT, LAYER("attn_output", "attention.output.dense"), MATRIX(width, width), BIAS},
    {ATTN_POST_NORM, LAYER("attn_output_norm", "attention.output.LayerNorm"), VECTOR(width), BIAS},
    {FFN_UP, LAYER("ffn_up", "intermediate.dense"), MATRIX(width, ffn_width), BIAS},
    {FFN_DOWN, LAYER("ffn_down", "output.dense"), MATRIX(ffn_width, width), BIAS},
    {FFN_POST_NORM, LAYER("layer_output_norm", "output.LayerNorm"), VECTOR(width), BIAS},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    (void)layer;
    if (role != POOLER && role != CLASSIFIER) return NEEDED;
    if (!h->embedding.n_labels) return ABSENT;
    return role == CLASSIFIER || h->config.given || h->embedding.has_pooler ? NEEDED : ABSENT;
}

static QuernStatus inspect(Hyper *h, const Gguf *gguf, QuernError *err) {
    const GgufTensor *classifier = qn_gguf_tensor(gguf, "cls.output.weight");
    (void)err;
    /* A count out of range then shows as a wrong shape. */
    h->embedding.n_labels = classifier ? (int)MAX(1, MIN(classifier->dims[1], MAX_WIDTH)) : 0;
    h->embedding.has_pooler = qn_gguf_tensor(gguf, "cls.weight");
    return QUERN_OK;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    Embedding *e = &h->embedding;
    h->centered_norms = true;
    if (e->pooling == POOLING_DECLARED) e->pooling = e->n_labels ? POOLING_RANK : POOLING_MEAN;
    if (e->pooling == POOLING_RANK && !e->n_labels)
        return FAIL(err, QUERN_ERR_FORMAT, "rank pooling: the model has no classifier");
    if (e->causal)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: true is not supported",
                    h->config.given ? "is_decoder" : "bert.attention.causal");
    if (h->width % h->n_heads)
        return FAIL(err, QUERN_ERR_FORMAT, "%d heads do not divide a width of %d", h->n_heads,
                    h->width);
    return qn_settle_heads(h, err);
}

static const Trait own = {.params = params,
                          .tensors = tensors,
                          .presence = presence,
                          .convert = convert,
                          .inspect = inspect,
                          .settle = settle};

const Family qn_bert = {
    .name = "bert",
    .types = {{.name = "bert", .defaults = bert_defaults},
              {"roberta", roberta_defaults, .adjust = skip_padding},
              {"xlm-roberta", xlm_defaults, .adjust = skip_padding}},
    .prefix = "bert.|roberta.",
    .ignored = {"embeddings.position_ids", "embeddings.token_type_ids", "pooler.dense.*",
                "cls.predictions.*", "cls.seq_relationship.*", "lm_head.*"},
    .gather = qn_embedding_gather,
    .respell = respell,
    .traits = {&own},
    .forward = forward,
};
