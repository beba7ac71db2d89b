/* Qwen3: Llama with a norm on each query and key head, and rope over half heads. */
#include "model/pooling.h"

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 32},   {FIELD(context), 32768},           {FIELD(vocab), 151936},
    {FIELD(width), 4096},    {FIELD(ffn_width), 22016},         {FIELD(n_heads), 32},
    {FIELD(n_kv_heads), 32}, {FIELD(head_size), 128},           {FIELD(epsilon), 1e-6},
    {FIELD(window), 4096},   {FIELD(config.n_full_layers), 28}, {0},
};

/* A reranker's. llama.cpp takes a softmax of two outputs, for "yes" and "no", so a classifier with
 * one gets a second of zeros. */
static const Param scored_params[] = {
    {PARAM(embedding.sigmoid), "embedding.sigmoid", "embedding.sigmoid", true},
    {PARAM(embedding.yes_token), "embedding.yes_token", "embedding.yes_token", -1, 0, MAX_VOCAB},
    {PARAM(embedding.no_token), NULL, "embedding.no_token", -1, 0, MAX_VOCAB},
    {0},
};

static int64_t label_row(const Hyper *h, int64_t row) {
    const Embedding *e = &h->embedding;
    if (e->yes_token >= 0) return row ? e->no_token : e->yes_token;
    return row < e->stored_labels ? row : -1;
}

static const TensorRow scored_tensors[] = {
    {CLASSIFIER, "cls.output", "score|lm_head|embed_tokens", MATRIX(width, embedding.n_labels),
     KEEP_F32, label_row, FIELD(embedding.stored_labels)},
    {0},
};

static Presence if_scored(const Hyper *h, int layer, Role role) {
    (void)layer, (void)role;
    return h->embedding.n_labels ? NEEDED : ABSENT;
}

static QuernStatus convert_scored(Hyper *h, QuernError *err) {
    Embedding *e = &h->embedding;
    e->stored_labels = e->yes_token >= 0 ? h->vocab : e->n_labels;
    if (e->n_labels == 1) e->n_labels = 2;
    const int last = MAX(e->yes_token, e->no_token);
    if (last < h->vocab || last < 0) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "vocab_size: %d leaves out the reranker's token %d",
                h->vocab, last);
}

static QuernStatus settle_scored(Hyper *h, QuernError *err) {
    return h->embedding.n_labels ? qn_settle_pooling(h, err) : QUERN_OK;
}

static const Trait scored = {scored_params,  scored_tensors,        if_scored,
                             convert_scored, qn_inspect_classifier, settle_scored};

const Family qn_qwen3 = {
    .name = "qwen3",
    .types = {{.name = "qwen3", .defaults = defaults}},
    .prefix = "model.",
    .gather = qn_gather_reranker,
    .traits = {&qn_decoder, &qn_attention, &qn_unbiased, &qn_head_norms, &qn_silu_ffn, &qn_windows,
               &qn_rope, &scored},
    .forward = qn_llama_forward,
};

static const ClassDefault moe_defaults[] = {
    {FIELD(n_layers), 24},
    {FIELD(context), 32768},
    {FIELD(vocab), 151936},
    {FIELD(width), 2048},
    {FIELD(ffn_width), 6144},
    {FIELD(n_heads), 32},
    {FIELD(n_kv_heads), 4},
    {FIELD(epsilon), 1e-6},
    {FIELD(window), 4096},
    {FIELD(experts.count), 128},
    {FIELD(experts.n_chosen), 8},
    {FIELD(experts.width), 768},
    {FIELD(experts.normalized), false},
    {0},
};

static const Param moe_params[] = {
    {PARAM(experts.normalized), "expert_weights_norm|norm_top_k_prob", "norm_topk_prob", true},
    /* llama.cpp needs experts in every layer. */
    {ONLY(INT), NULL, "decoder_sparse_step", 1, 1, 1},
    {ONLY(GIVEN), NULL, "mlp_only_layers"},
    {0},
};

const Trait qn_qwen_routing = {.params = moe_params};

/* Its layers all slide, or none does. */
static void adjust_moe(Hyper *h) {
    h->config.has_layer_types = false;
    h->config.n_full_layers = 0;
}

const Family qn_qwen3moe = {
    .name = "qwen3moe",
    .types = {{"qwen3_moe", moe_defaults, .adjust = adjust_moe}},
    .prefix = "model.",
    .traits = {&qn_decoder, &qn_attention, &qn_unbiased, &qn_head_norms, &qn_silu_ffn, &qn_mixture,
               &qn_windows, &qn_rope, &qn_qwen_routing},
    .forward = qn_llama_forward,
};
