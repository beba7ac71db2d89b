/* T5, Flan-T5 and mT5: an encoder and a decoder, which know of positions only by biases. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/math.h"
#include "model/pooling.h"
#include "tokenizer/fields.h"

enum { MAX_HEADS = 256, MAX_BUCKETS = 1024, MAX_DISTANCE = 4096 };

#define ACTIVATIONS "relu|gelu|gelu_new|silu|gated-relu|gated-gelu|gated-gelu_new|gated-silu"
static const Activation activations[] = {ACT_RELU, ACT_GELU, ACT_GELU_TANH, ACT_SILU};
enum { RELU = 0, FIRST_GATED = COUNT(activations), GATED_GELU_NEW = FIRST_GATED + 2 };

typedef struct Stack {
    Role attn_norm, query, key, value, output, buckets, ffn_norm, gate, up, down;
    bool bidirectional;
} Stack;

#define ROLES(of)                                                                                  \
    of##ATTN_NORM, of##ATTN_Q, of##ATTN_K, of##ATTN_V, of##ATTN_OUTPUT, of##ATTN_BUCKETS,          \
        of##FFN_NORM, of##FFN_GATE, of##FFN_UP, of##FFN_DOWN
static const Stack encoder = {ROLES(), true}, decoder = {ROLES(DECODER_), false};

/* Half of the buckets are for one distance each, and the rest widen geometrically. Some edges fall
 * on whole distances, so this rounds where transformers does. */
static int bucket_of(int distance, int n_buckets, int max_distance) {
    const int n_exact = n_buckets / 2;
    if (distance < n_exact) return distance;
    const float share = (float)qn_log((float)distance / (float)n_exact) /
                        (float)qn_log((double)max_distance / n_exact);
    return MIN(n_exact + (int)(share * (float)(n_buckets - n_exact)), n_buckets - 1);
}

static WeightId build_biases(Builder *b, const Stack *stack) {
    const Hyper *h = b->h;
    const int reach = h->t5.max_distance, n = h->t5.n_buckets >> stack->bidirectional;
    const WeightId by_head = qn_transposed(b, stack->buckets);
    float *biases = malloc((size_t)h->n_heads * (2 * reach + 1) * sizeof(float));
    if (!biases && !b->g->failure.status) (void)FAIL_MEMORY(&b->g->failure);
    float *at = biases;
    for (int head = 0; biases && !b->g->failure.status && head < h->n_heads; head++) {
        const float *buckets = b->g->weights[by_head].constant + head * h->t5.n_buckets;
        for (int behind = reach; behind >= 0; behind--)
            *at++ = buckets[bucket_of(behind, n, reach)];
        for (int ahead = 1; ahead <= reach; ahead++)
            *at++ = stack->bidirectional ? buckets[n + bucket_of(ahead, n, reach)] : 0;
    }
    const WeightId id = qn_graph_constant(b->g, "position_biases", biases, (int)(at - biases));
    free(biases);
    return id;
}

static Heads heads_of(const Hyper *h) {
    return (Heads){.n_query = h->n_heads, .n_kv = h->n_heads, .size = h->head_size};
}

/* Sets `cache` if it is 0. A layer without `biases` of its own keeps those of the one before. */
static ValueId attend_to_self(Builder *b, const Stack *stack, ValueId x, CacheId *cache,
                              WeightId *biases) {
    Graph *g = b->g;
    if (qn_has(b, stack->buckets)) *biases = build_biases(b, stack);
    const Linear qkv = {
        .in = x,
        .norm = qn_norm(b, stack->attn_norm),
        .parts = {qn_part(b, stack->query), qn_part(b, stack->key), qn_part(b, stack->value)}};
    const RopeStore store = {.in = qn_linear(g, "attn_qkv", qkv), .heads = heads_of(b->h)};
    const Attend attend = {.in = qn_rope_store_in(g, "attn_query", *cache, store),
                           .heads = store.heads,
                           .bidirectional = stack->bidirectional,
                           .biases = *biases,
                           .scope = stack->bidirectional ? SEES_ALL : SEES_ANSWER};
    *cache = qn_cache_of(g, attend.in);
    const ValueId heads = qn_attend(g, "attn_heads", *cache, attend);
    return qn_linear(g, "attn_out",
                     (Linear){.in = heads, .parts = {qn_part(b, stack->output)}, .residual = x});
}

static ValueId attend_to_input(Builder *b, ValueId x, CacheId cache) {
    const Linear query = {.in = x, .norm = qn_norm(b, CROSS_NORM), .parts = {qn_part(b, CROSS_Q)}};
    const Attend attend = {
        .in = qn_linear(b->g, "cross_query", query), .heads = heads_of(b->h), .scope = SEES_INPUT};
    const ValueId heads = qn_attend(b->g, "cross_heads", cache, attend);
    return qn_linear(b->g, "cross_out",
                     (Linear){.in = heads, .parts = {qn_part(b, CROSS_OUTPUT)}, .residual = x});
}

static ValueId feed_forward(Builder *b, const Stack *stack, ValueId x) {
    const bool gated = qn_has(b, stack->gate);
    Linear up = {.in = x,
                 .norm = qn_norm(b, stack->ffn_norm),
                 .parts = {qn_part(b, stack->gate)},
                 .activation = activations[b->h->t5.activation % FIRST_GATED],
                 .gated = gated};
    up.parts[gated] = qn_part(b, stack->up);
    const ValueId hidden = qn_linear(b->g, "ffn_hidden", up);
    return qn_linear(b->g, "ffn_out",
                     (Linear){.in = hidden, .parts = {qn_part(b, stack->down)}, .residual = x});
}

/* Gives each of the decoder's layers a cache, with its keys and values for the input. The first
 * takes over `scratch`, which has served the encoder's layers in turn. */
static void store_input(Builder *b, ValueId x, CacheId scratch, CacheId *caches) {
    const Heads heads = {.n_kv = b->h->n_heads, .size = b->h->head_size};
    for (b->layer = 0; b->layer < b->h->t5.n_decoding; b->layer++) {
        const Linear kv = {.in = x,
                           .norm = qn_norm(b, OUTPUT_NORM),
                           .parts = {qn_part(b, CROSS_K), qn_part(b, CROSS_V)}};
        const RopeStore store = {.in = qn_linear(b->g, "cross_kv", kv), .heads = heads};
        const ValueId stored = qn_rope_store_in(b->g, "cross_store", b->layer ? 0 : scratch, store);
        caches[b->layer] = qn_cache_of(b->g, stored);
    }
}

/* `caches` are the decoder's, or NULL if there is none. */
static ValueId encode(Builder *b, CacheId *caches) {
    const int n_layers = b->h->t5.n_encoding;
    ValueId x = qn_embed(b->g, "embeddings", (Embed){.tokens = qn_weight(b, TOKEN_EMBD)});
    CacheId cache = 0;
    WeightId biases = 0;
    for (int layer = 0; layer < n_layers; layer++) {
        b->layer = layer;
        qn_graph_begin_layer(b->g, x);
        if (!caches) cache = 0;
        x = feed_forward(b, &encoder, attend_to_self(b, &encoder, x, &cache, &biases));
        if (caches && layer == n_layers - 1) store_input(b, x, cache, caches);
        qn_graph_end_layer(b->g, x);
    }
    b->layer = -1;
    return x;
}

static ValueId embed(Builder *b) {
    Hyper pooled = *b->h;
    if (qn_settle_pooling(&pooled, &b->g->failure)) return 0;
    b->g->kind = MODEL_ENCODER;
    b->h = &pooled;
    const ValueId x = encode(b, NULL);
    const Normalize last = {.in = x, .norm = qn_norm(b, OUTPUT_NORM)};
    const ValueId out = qn_build_pooled(b, qn_normalize(b->g, "states", last));
    b->h = b->whole;
    return out;
}

static ValueId forward(Builder *b) {
    if (!qn_source_predicts(b->source)) return embed(b);
    Graph *g = b->g;
    const Hyper *h = b->h;
    g->input_end = h->t5.input_end;
    g->answer_start = h->t5.answer_start;
    CacheId caches[MAX_LAYERS] = {0};
    qn_graph_next_entry(g, 0, ENTRY_ENCODER);
    encode(b, caches);

    qn_graph_next_entry(g, 0, ENTRY_MAIN);
    ValueId x = qn_embed(g, "answer_embeddings", (Embed){.tokens = qn_weight(b, TOKEN_EMBD)});
    WeightId biases = 0;
    for (b->layer = 0; b->layer < h->t5.n_decoding; b->layer++) {
        qn_graph_begin_layer(g, x);
        x = attend_to_self(b, &decoder, x, &caches[b->layer], &biases);
        x = feed_forward(b, &decoder, attend_to_input(b, x, caches[b->layer]));
        qn_graph_end_layer(g, x);
    }
    b->layer = -1;
    const Linear logits = {.in = x,
                           .norm = qn_norm(b, DECODER_OUTPUT_NORM),
                           .parts = {qn_part(b, qn_has(b, OUTPUT) ? OUTPUT : TOKEN_EMBD)},
                           .scale = h->t5.scaled ? (float)(1 / sqrt(h->width)) : 0};
    return qn_linear(g, "logits", logits);
}

/* Only quern reads the keys for the distance, the activation and the scale. */
#define ACTIVATION_KEY "feed_forward_activation"
#define SCALED_KEY "scale_decoder_outputs"

static const Param encoder_params[] = {
    {PARAM(t5.n_encoding), "block_count", "num_hidden_layers|num_layers", 0, 1, MAX_LAYERS,
     KEY_REQUIRED},
    {PARAM(context), "context_length", "n_positions", 512, 1, MAX_VOCAB, KEY_USUAL},
    {PARAM(vocab), "vocab_size", "vocab_size", 0, 1, MAX_VOCAB},
    {PARAM(width), "embedding_length", "hidden_size|d_model", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(ffn_width), "feed_forward_length", "d_ff", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(n_heads), "attention.head_count", "num_attention_heads|num_heads", 0, 1, MAX_HEADS,
     KEY_REQUIRED},
    {PARAM(head_size), "attention.key_length", "head_dim|d_kv", 0, 2, MAX_HEAD_SIZE},
    {PARAM(value_size), "attention.value_length", NULL, 0, 2, MAX_HEAD_SIZE},
    {PARAM(epsilon), "attention.layer_norm_rms_epsilon", "layer_norm_epsilon", 0, 0, 1,
     KEY_REQUIRED},
    {PARAM(t5.n_buckets), "attention.relative_buckets_count", "relative_attention_num_buckets", 0,
     4, MAX_BUCKETS, KEY_REQUIRED},
    {PARAM(t5.max_distance), "attention.relative_max_distance", "relative_attention_max_distance",
     128, 1, MAX_DISTANCE},
    {CHOICE(t5.activation), ACTIVATION_KEY, "feed_forward_proj", .need = KEY_USUAL,
     .choices = ACTIVATIONS},
    {0},
};

static const Param decoder_params[] = {
    {PARAM(t5.n_decoding), "decoder_block_count", "num_decoder_layers", 0, 1, MAX_LAYERS},
    {PARAM(t5.answer_start), "decoder_start_token_id", "decoder_start_token_id", 0, 0, MAX_VOCAB,
     KEY_USUAL},
    {PARAM(t5.input_end), "input_end_token_id", "eos_token_id", 1, 0, MAX_VOCAB},
    {PARAM(t5.scaled), SCALED_KEY, SCALED_KEY "|tie_word_embeddings", true, .need = KEY_USUAL},
    {0},
};

#define SIZES                                                                                      \
    {FIELD(width), 512}, {FIELD(head_size), 64}, {FIELD(epsilon), 1e-6}, {                         \
        FIELD(t5.n_buckets), 32                                                                    \
    }

static const ClassDefault t5_defaults[] = {SIZES,
                                           {FIELD(t5.n_encoding), 6},
                                           {FIELD(vocab), 32128},
                                           {FIELD(ffn_width), 2048},
                                           {FIELD(n_heads), 8},
                                           {0}};
static const ClassDefault mt5_defaults[] = {SIZES,
                                            {FIELD(t5.n_encoding), 8},
                                            {FIELD(vocab), 250112},
                                            {FIELD(ffn_width), 1024},
                                            {FIELD(n_heads), 6},
                                            {FIELD(t5.activation), GATED_GELU_NEW},
                                            {0}};

static void never_scale(Hyper *h) {
    h->t5.scaled = false;
}

/* transformers works two keys out from feed_forward_proj, but goes by them where they are given. */
static QuernStatus respell(json_t *config, QuernError *err) {
    json_t *ends = json_object_get(config, "eos_token_id");
    if (json_array_size(ends) && json_object_set(config, "eos_token_id", json_array_get(ends, 0)))
        return FAIL_MEMORY(err);
    const char *whole = json_string_value(json_object_get(config, "feed_forward_proj"));
    const char *given = json_string_value(json_object_get(config, "dense_act_fn"));
    if (!whole) return QUERN_OK;
    const bool has_gate = !strncmp(whole, "gated-", 6);
    const char *implied = strcmp(whole, "gated-gelu") ? whole + 6 * has_gate : "gelu_new";
    json_t *name =
        json_sprintf("%s%s", field_flag(config, "is_gated_act", has_gate) ? "gated-" : "",
                     given ? given : implied);
    return json_object_set_new(config, "feed_forward_proj", name) ? FAIL_MEMORY(err) : QUERN_OK;
}

// clang-format off
#define LAYER(side, stack, name, stored) side ".blk.#." name, stack ".block.#.layer." stored
#define ATTENTION(side, stack, norm, q, k, v, o, name, at, block)                                  \
    {norm, LAYER(side, stack, name "_norm", at ".layer_norm"), VECTOR(width)},                     \
    {q, LAYER(side, stack, name "_q", at "." block ".q"), MATRIX(width, q_width)},                 \
    {k, LAYER(side, stack, name "_k", at "." block ".k"), MATRIX(width, q_width)},                 \
    {v, LAYER(side, stack, name "_v", at "." block ".v"), MATRIX(width, q_width)},                 \
    {o, LAYER(side, stack, name "_o", at "." block ".o"), MATRIX(q_width, width)}
#define STACK_ROWS(of, side, stack, ffn)                                                           \
    {of##OUTPUT_NORM, side ".output_norm", stack ".final_layer_norm", VECTOR(width)},              \
    ATTENTION(side, stack, of##ATTN_NORM, of##ATTN_Q, of##ATTN_K, of##ATTN_V, of##ATTN_OUTPUT,     \
              "attn", "0", "SelfAttention"),                                                       \
    {of##ATTN_BUCKETS, LAYER(side, stack, "attn_rel_b", "0.SelfAttention.relative_attention_bias"),\
     MATRIX(n_heads, t5.n_buckets), KEEP_F32},                                                     \
    {of##FFN_NORM, LAYER(side, stack, "ffn_norm", ffn ".layer_norm"), VECTOR(width)},              \
    {of##FFN_GATE, LAYER(side, stack, "ffn_gate", ffn ".DenseReluDense.wi_0"),                     \
     MATRIX(width, ffn_width)},                                                                    \
    {of##FFN_UP, LAYER(side, stack, "ffn_up", ffn ".DenseReluDense.wi_1|")                         \
     stack ".block.#.layer." ffn ".DenseReluDense.wi", MATRIX(width, ffn_width)},                  \
    {of##FFN_DOWN, LAYER(side, stack, "ffn_down", ffn ".DenseReluDense.wo"),                       \
     MATRIX(ffn_width, width)}
// clang-format on

static const TensorRow encoder_tensors[] = {
    {TOKEN_EMBD, "token_embd", "shared|encoder.embed_tokens", MATRIX(width, vocab)},
    {OUTPUT, "output", "lm_head", MATRIX(width, vocab), OPTIONAL},
    STACK_ROWS(, "enc", "encoder", "1"),
    {0},
};

static const TensorRow decoder_tensors[] = {
    STACK_ROWS(DECODER_, "dec", "decoder", "2"),
    ATTENTION("dec", "decoder", CROSS_NORM, CROSS_Q, CROSS_K, CROSS_V, CROSS_OUTPUT, "cross_attn",
              "1", "EncDecAttention"),
    /* The first checkpoints have it, and nothing reads it. */
    {CROSS_BUCKETS,
     LAYER("dec", "decoder", "cross_attn_rel_b", "1.EncDecAttention.relative_attention_bias"),
     MATRIX(n_heads, t5.n_buckets), OPTIONAL | KEEP_F32},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role, const Stack *stack, int n_layers) {
    if (layer >= n_layers || (role == stack->gate && h->t5.activation < FIRST_GATED)) return ABSENT;
    return role == stack->buckets && layer ? ALLOWED : NEEDED;
}

static Presence in_encoder(const Hyper *h, int layer, Role role) {
    return presence(h, layer, role, &encoder, h->t5.n_encoding);
}

static Presence in_decoder(const Hyper *h, int layer, Role role) {
    return presence(h, layer, role, &decoder, h->t5.n_decoding);
}

/* tie_word_embeddings only says whether to scale: transformers keeps two tables if they differ. */
static QuernStatus convert(Hyper *h, QuernError *err) {
    (void)err;
    h->config.tied = true;
    return QUERN_OK;
}

static bool has_key(const Hyper *h, const Gguf *gguf, const char *key) {
    char name[KEY_SIZE];
    return qn_param_key(name, h, &(Param){.key = key}, 0) && qn_gguf_key(gguf, name);
}

/* Other writers' files tell the first T5 from the later ones by their tensors. */
static QuernStatus inspect(Hyper *h, const Gguf *gguf, QuernError *err) {
    const bool gated = qn_gguf_tensor(gguf, "enc.blk.0.ffn_gate.weight");
    if (!has_key(h, gguf, ACTIVATION_KEY)) h->t5.activation = gated ? GATED_GELU_NEW : RELU;
    if (!has_key(h, gguf, SCALED_KEY))
        h->t5.scaled = !gated || !qn_gguf_tensor(gguf, "output.weight");
    const GgufKey *end = qn_gguf_key(gguf, "tokenizer.ggml.eos_token_id");
    int64_t id;
    if (qn_gguf_int(end, 0, &id) && id >= 0 && id < h->vocab) h->t5.input_end = (int)id;
    (void)err;
    return QUERN_OK;
}

static QuernStatus settle_encoder(Hyper *h, QuernError *err) {
    h->n_layers = h->t5.n_encoding;
    if (h->t5.max_distance <= h->t5.n_buckets / 2)
        return FAIL(err, QUERN_ERR_FORMAT, "%d buckets of positions need a distance of over %d",
                    h->t5.n_buckets, h->t5.n_buckets / 2);
    return qn_settle_heads(h, err);
}

static QuernStatus settle_decoder(Hyper *h, QuernError *err) {
    if (!h->t5.n_decoding) h->t5.n_decoding = h->t5.n_encoding;
    h->n_layers = MAX(h->t5.n_encoding, h->t5.n_decoding);
    const int last = MAX(h->t5.input_end, h->t5.answer_start);
    if (last < h->vocab) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "end or decoder start token %d: the vocabulary has only %d",
                last, h->vocab);
}

static const Trait encoding = {encoder_params, encoder_tensors, in_encoder,
                               convert,        inspect,         settle_encoder};
static const Trait decoding = {decoder_params, decoder_tensors, in_decoder,
                               .settle = settle_decoder};

static bool is_encoder_alone(const json_t *config) {
    const json_t *name = json_array_get(json_object_get(config, "architectures"), 0);
    return text_ends(json_as_text(name), TEXT("EncoderModel"));
}

static bool has_decoder(const json_t *config) {
    return !is_encoder_alone(config);
}

const Family qn_t5 = {
    .name = "t5",
    .types = {{"t5", t5_defaults, .fits = has_decoder},
              {"mt5", mt5_defaults, never_scale, .fits = has_decoder}},
    .ignored = {"embed_tokens.weight"},
    .respell = respell,
    .traits = {&encoding, &decoding},
    .forward = forward,
};

static const Trait pooling = {.settle = qn_settle_pooling};

const Family qn_t5encoder = {
    .name = "t5encoder",
    .types = {{"t5", t5_defaults, .fits = is_encoder_alone},
              {"mt5", mt5_defaults, .fits = is_encoder_alone}},
    .ignored = {"embed_tokens.weight", "decoder.*"},
    .encoder = true,
    .gather = qn_embedding_gather,
    .respell = respell,
    .traits = {&encoding, &pooling, &qn_dense_modules},
    .forward = embed,
};
