/* Nomic's BERT: rope in place of a table of positions, and a gated feed-forward block; or, in its
 * second version, experts in some layers and BERT's own block in the rest. */
#include "model/pooling.h"
#include "tokenizer/fields.h"

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 12},
    {FIELD(context), 2048},
    {FIELD(vocab), 30528},
    {FIELD(width), 768},
    {FIELD(ffn_width), 3072},
    {FIELD(n_heads), 12},
    {FIELD(epsilon), 1e-12},
    {FIELD(rope.base), 1000},
    {FIELD(embedding.n_segments), 2},
    {0},
};

/* Published files have the names of Nomic's own code, and some those of transformers too. */
static const Param params[] = {
    {PARAM(n_layers), "block_count", "num_hidden_layers|n_layer", 0, 1, MAX_LAYERS, KEY_REQUIRED},
    {PARAM(context), "context_length", "max_trained_positions|max_position_embeddings", 0, 1,
     MAX_VOCAB, KEY_REQUIRED},
    {PARAM(width), "embedding_length", "hidden_size|n_embd", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(ffn_width), "feed_forward_length", "intermediate_size|n_inner", 0, 1, MAX_WIDTH,
     KEY_REQUIRED},
    {PARAM(n_heads), "attention.head_count", "num_attention_heads|n_head", 0, 1, MAX_WIDTH,
     KEY_REQUIRED},
    {PARAM(epsilon), "attention.layer_norm_epsilon", "layer_norm_eps|layer_norm_epsilon", 0, 0, 1,
     KEY_REQUIRED},
    {PARAM(rope.base), "rope.freq_base", "rope_parameters.rope_theta|rope_theta|rotary_emb_base",
     1e4, 2, 1e30, KEY_USUAL},
    {PARAM(embedding.n_segments), "/tokenizer.ggml.token_type_count", "type_vocab_size", 0, 1, 256,
     KEY_REQUIRED},
    {ONLY(INT), NULL, "moe_every_n_layers", 0, 0, 0},
    {ONLY(CHOICE), NULL, "activation_function", .choices = "swiglu"},
    {ONLY(CHOICE), NULL, "hidden_act", .choices = "silu|swish"},
    {ONLY(BOOL), NULL, "causal", 0, 0, 0},
    {ONLY(BOOL), NULL, "prenorm", 0, 0, 0},
    {ONLY(BOOL), NULL, "parallel_block", 0, 0, 0},
    {ONLY(BOOL), NULL, "use_rms_norm", 0, 0, 0},
    {ONLY(BOOL), NULL, "rotary_emb_interleaved", 0, 0, 0},
    {ONLY(REAL), NULL, "rotary_emb_fraction", 1, 1, 1},
    {ONLY(GIVEN), NULL, "rotary_emb_scale_base"},
    {0},
};

/* Dynamic scaling starts only past the context, which is as far as we go. */
static QuernStatus respell(json_t *config, QuernError *err) {
    json_t *rope = qn_config_get(config, "rope_parameters");
    (void)err;
    if (text_equal(field_text(rope, "rope_type"), TEXT("dynamic")))
        json_object_del(rope, "rope_type");
    return QUERN_OK;
}

#define LAYER(name, stored) "blk.#." name, "encoder.layers.#." stored

static const TensorRow tensors[] = {
    {TOKEN_EMBD, "token_embd", "embeddings.word_embeddings", MATRIX(width, vocab)},
    {SEGMENT_EMBD, "token_types", "embeddings.token_type_embeddings",
     MATRIX(width, embedding.n_segments), KEEP_F32},
    {EMBD_NORM, "token_embd_norm", "emb_ln", VECTOR(width), BIAS},
    {ATTN_QKV, LAYER("attn_qkv", "attn.Wqkv"), MATRIX(width, qkv_width), MAYBE_BIAS},
    {ATTN_OUTPUT, LAYER("attn_output", "attn.out_proj"), MATRIX(width, width), MAYBE_BIAS},
    {ATTN_POST_NORM, LAYER("attn_output_norm", "norm1"), VECTOR(width), BIAS},
    {FFN_GATE, LAYER("ffn_gate", "mlp.fc12"), MATRIX(width, ffn_width)},
    {FFN_UP, LAYER("ffn_up", "mlp.fc11"), MATRIX(width, ffn_width), MAYBE_BIAS},
    {FFN_DOWN, LAYER("ffn_down", "mlp.fc2"), MATRIX(ffn_width, width), MAYBE_BIAS},
    {ROUTER, "blk.#.ffn_gate_inp", NULL, MATRIX(width, experts.count)},
    {EXPERTS_UP, "blk.#.ffn_up_exps", NULL, STACK(width, ffn_width)},
    {EXPERTS_DOWN, "blk.#.ffn_down_exps", NULL, STACK(ffn_width, width)},
    {FFN_POST_NORM, LAYER("layer_output_norm", "norm2"), VECTOR(width), BIAS},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    const int every = h->embedding.experts_every;
    const bool routes = every && layer % every == 1;
    switch (role) {
    case FFN_GATE: return every ? ABSENT : NEEDED;
    case FFN_UP:
    case FFN_DOWN: return routes ? ABSENT : NEEDED;
    case ROUTER:
    case EXPERTS_UP:
    case EXPERTS_DOWN: return routes ? NEEDED : ABSENT;
    default: return NEEDED;
    }
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    h->embedding.centers = !h->embedding.experts_every;
    return QUERN_OK;
}

static const Trait own = {params, tensors, presence, .settle = settle};

const Family qn_nomic_bert = {
    .name = "nomic-bert",
    .types = {{.name = "nomic_bert", .defaults = defaults}},
    .prefix = "nomic_bert.|bert.",
    .ignored = {"pooler.dense.*", "cls.predictions.*", "rotary_emb.inv_freq"},
    .encoder = true,
    .gather = qn_embedding_gather,
    .respell = respell,
    .traits = {&qn_encoder, &qn_rope, &own},
    .forward = qn_bert_forward,
};

static const Param moe_params[] = {
    {PARAM(embedding.experts_every), "moe_every_n_layers", NULL, 0, 1, MAX_LAYERS, KEY_REQUIRED},
    {PARAM(experts.count), "expert_count", NULL, 0, 1, MAX_EXPERTS, KEY_REQUIRED},
    {PARAM(experts.n_chosen), "expert_used_count", NULL, 0, 1, MAX_EXPERTS, KEY_REQUIRED},
    {PARAM(embedding.matryoshka), "embedding.matryoshka", NULL, true},
    {0},
};

static const Trait moe = {.params = moe_params};

/* From GGUF files only: its checkpoints are defined by code that comes with them. */
const Family qn_nomic_bert_moe = {
    .name = "nomic-bert-moe",
    .encoder = true,
    .traits = {&qn_encoder, &qn_rope, &own, &moe},
    .forward = qn_bert_forward,
};
