/* Gemma 2: Gemma 3's layers with one rope, a window in every other, and limits on the scores. */
#include "model/builder.h"

enum { USUAL_WINDOW = 4096, USUAL_SCORE_LIMIT = 50, USUAL_LOGIT_LIMIT = 30 };

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 26},
    {FIELD(context), 8192},
    {FIELD(vocab), 256000},
    {FIELD(width), 2304},
    {FIELD(ffn_width), 9216},
    {FIELD(n_heads), 8},
    {FIELD(n_kv_heads), 4},
    {FIELD(head_size), 256},
    {FIELD(epsilon), 1e-6},
    {FIELD(score_limit), USUAL_SCORE_LIMIT},
    {FIELD(logit_limit), USUAL_LOGIT_LIMIT},
    {FIELD(config.tied), true},
    {0},
};

static const Param params[] = {
    {PARAM(window), "attention.sliding_window", "sliding_window", USUAL_WINDOW, 1,
     MAX_TRAINED_CONTEXT, KEY_USUAL},
    {PARAM(slides), "attention.sliding_window_pattern", "layer_types", 2,
     .choices = "full_attention|sliding_attention"},
    {PARAM(score_limit), "attn_logit_softcapping", "attn_logit_softcapping", 0, 0, 1e30, KEY_USUAL},
    {PARAM(logit_limit), "final_logit_softcapping", "final_logit_softcapping", 0, 0, 1e30,
     KEY_USUAL},
    {PARAM(config.query_scalar), NULL, "query_pre_attn_scalar", 256, 1e-3, 1e9},
    {ONLY(CHOICE), NULL, "hidden_activation", .choices = "gelu_pytorch_tanh|gelu_new"},
    {ONLY(BOOL), NULL, "use_bidirectional_attention", 0, 0, 0},
    {0},
};

/* The first files that were published have no keys for the limits. */
static QuernStatus inspect(Hyper *h, const Gguf *gguf, QuernError *err) {
    (void)err;
    if (!qn_gguf_key(gguf, "gemma2.attn_logit_softcapping")) h->score_limit = USUAL_SCORE_LIMIT;
    if (!qn_gguf_key(gguf, "gemma2.final_logit_softcapping")) h->logit_limit = USUAL_LOGIT_LIMIT;
    return QUERN_OK;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    qn_settle_gemma_scale(h, 46);
    return QUERN_OK;
}

static const Trait own = {params, qn_gemma_norms, .inspect = inspect, .settle = settle};

const Family qn_gemma2 = {
    .name = "gemma2",
    .types = {{.name = "gemma2", .defaults = defaults}},
    .prefix = "model.",
    .gains_from_zero = true,
    .traits = {&qn_decoder, &qn_attention, &qn_unbiased, &qn_gemma_ffn, &qn_rope, &own},
    .activation = ACT_GELU_TANH,
    .forward = qn_gemma_forward,
};
