/* BERT, RoBERTa and XLM-RoBERTa: every token sees every other, and norms follow the residuals. */
#include "format/json.h"
#include "model/pooling.h"

static ValueId classify(Builder *b, ValueId x) {
    x = qn_pool(b->g, "pooled", (Pooler){x, POOL_FIRST});
    const Linear pooler = {
        .in = x, .parts = {qn_part(b, POOLER)}, .activation = ACT_TANH, .curve.limit = 1};
    if (pooler.parts[0].weight) x = qn_linear(b->g, "pooler", pooler);
    return qn_linear(b->g, "scores", (Linear){.in = x, .parts = {qn_part(b, CLASSIFIER)}});
}

static ValueId attend(Builder *b, ValueId x, Rope rope) {
    const Linear qkv = {.in = x,
                        .parts = {qn_part(b, qn_has(b, ATTN_Q) ? ATTN_Q : ATTN_QKV),
                                  qn_part(b, ATTN_K), qn_part(b, ATTN_V)}};
    const ValueId heads = qn_build_attention(b, qn_linear(b->g, "attn_qkv", qkv), rope);
    return qn_linear(b->g, "attn_sum",
                     (Linear){.in = heads, .parts = {qn_part(b, ATTN_OUTPUT)}, .residual = x});
}

static ValueId feed_forward(Builder *b, ValueId x) {
    const Linear up = {.in = x,
                       .parts = {qn_part(b, FFN_UP)},
                       .activation = b->h->embedding.activation ? ACT_GELU_TANH : ACT_GELU};
    const ValueId hidden =
        qn_has(b, FFN_GATE) ? qn_ffn_hidden(b, x) : qn_linear(b->g, "ffn_hidden", up);
    return qn_linear(b->g, "ffn_sum",
                     (Linear){.in = hidden, .parts = {qn_part(b, FFN_DOWN)}, .residual = x});
}

/* Nomic's, which have no gates. */
static ValueId experts(Builder *b, ValueId x) {
    Graph *g = b->g;
    const ValueId logits =
        qn_linear(g, "ffn_router", (Linear){.in = x, .parts = {qn_part(b, ROUTER)}});
    const ValueId routes =
        qn_route(g, "ffn_routes", (Route){.in = logits, .n_chosen = b->h->experts.n_chosen});
    const Linear up = {.in = x, .parts = {qn_part(b, EXPERTS_UP)}, .activation = ACT_GELU};
    const ValueId hidden =
        qn_experts(g, "experts_hidden", (Experts){.linear = up, .routes = routes});
    const Linear down = {.in = hidden, .parts = {qn_part(b, EXPERTS_DOWN)}, .residual = x};
    return qn_experts(g, "ffn_sum", (Experts){.linear = down, .routes = routes, .combined = true});
}

ValueId qn_bert_forward(Builder *b) {
    const Rope rope = b->h->rope.pairs ? qn_build_rope(b) : (Rope){0};
    const Embed tables = {.tokens = qn_weight(b, TOKEN_EMBD),
                          .positions = qn_weight(b, POSITION_EMBD),
                          .segments = qn_weight(b, SEGMENT_EMBD)};
    ValueId x =
        qn_add_normed(b, "embeddings", qn_embed(b->g, "embedding_sum", tables), EMBD_NORM, 0);
    while (qn_next_layer(b, x)) {
        x = qn_add_normed(b, "attn_out", attend(b, x, rope), ATTN_POST_NORM, 0);
        x = qn_has(b, ROUTER) ? experts(b, x) : feed_forward(b, x);
        x = qn_add_normed(b, "ffn_out", x, FFN_POST_NORM, 0);
    }
    return b->h->embedding.pooling == POOLING_RANK ? classify(b, x) : qn_build_pooled(b, x);
}

static const Param params[] = {
    {PARAM(embedding.n_segments), "/tokenizer.ggml.token_type_count", "type_vocab_size", 0, 1, 256,
     KEY_REQUIRED},
    {CHOICE(embedding.activation), "embedding.activation", "hidden_act",
     .choices = "gelu|gelu_new|gelu_fast|gelu_pytorch_tanh"},
    {PARAM(embedding.padding), NULL, "pad_token_id", 0, 0, MAX_VOCAB},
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

static QuernStatus settle(Hyper *h, QuernError *err) {
    Embedding *e = &h->embedding;
    (void)err;
    if (e->pooling == POOLING_RANK && !e->has_pooler)
        e->caveat = "has no pooler, which llama.cpp's converter drops, so its scores are not the "
                    "checkpoint's; quern-convert keeps it";
    return QUERN_OK;
}

static const Trait own = {.params = params,
                          .tensors = tensors,
                          .presence = presence,
                          .convert = convert,
                          .inspect = qn_inspect_classifier,
                          .settle = settle};

const Family qn_bert = {
    .name = "bert",
    .types = {{.name = "bert", .defaults = bert_defaults},
              {"roberta", roberta_defaults, .adjust = skip_padding},
              {"xlm-roberta", xlm_defaults, .adjust = skip_padding}},
    .prefix = "bert.|roberta.",
    .ignored = {"embeddings.position_ids", "embeddings.token_type_ids", "pooler.dense.*",
                "cls.predictions.*", "cls.seq_relationship.*", "lm_head.*"},
    .encoder = true,
    .gather = qn_embedding_gather,
    .respell = respell,
    .traits = {&qn_encoder, &own},
    .forward = qn_bert_forward,
};
