/* Gemma 4's assistant: a prediction head of a few narrow layers, which have queries alone and read
 * the target's KV caches. Its own embeddings serve only as its output matrix. */
#include "model/families/gemma4.h"

static ValueId forward(Builder *b) {
    const Rope ropes[] = {qn_build_rope(b), qn_build_local_rope(b)};
    const ValueId x = qn_gemma4_layers(b, qn_build_head_input(b), ropes);
    const ValueId normed = qn_add_normed(b, "mtp_normed", x, OUTPUT_NORM, 0);
    const Linear state = {.in = normed, .parts = {qn_part(b, MTP_NEXT_STATE)}};
    const WeightId output = qn_weight(b, qn_has(b, OUTPUT) ? OUTPUT : TOKEN_EMBD);
    return qn_build_head_logits(b, normed, qn_linear(b->g, "mtp_out", state), output);
}

static const ClassDefault defaults[] = {
    {FIELD(context), 131072}, {FIELD(window), 512}, {FIELD(mtp.width), 1536}, {0}};
static const ClassDefault unified_defaults[] = {
    {FIELD(context), 262144}, {FIELD(window), 1024}, {FIELD(mtp.width), 3840}, {0}};

static const Param params[] = {
    {PARAM(mtp.width), "embedding_length_out", "backbone_hidden_size", 0, 1, MAX_WIDTH,
     KEY_REQUIRED},
    {PARAM(mtp.n_layers), MTP_LAYERS_KEY, NULL, 0, 0, MAX_LAYERS, KEY_USUAL},
    {0},
};

static const TensorRow tensors[] = {
    {MTP_IN, "nextn.pre_projection", "pre_projection", MATRIX(mtp.joined_width, width)},
    {MTP_NEXT_STATE, "nextn.post_projection", "post_projection", MATRIX(width, mtp.width)},
    {0},
};

static QuernStatus settle(Hyper *h, QuernError *err) {
    if (h->layer_input.width || h->experts.count)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "an assistant has no %s",
                    h->experts.count ? "experts" : "embeddings for each layer");
    h->n_kv_shared = h->mtp.n_layers = h->n_layers;
    h->mtp.joined_width = 2 * h->mtp.width;
    return QUERN_OK;
}

static const Trait own = {params, tensors, .settle = settle};

const Family qn_gemma4_assistant = {
    .name = "gemma4-assistant",
    .types = {{"gemma4_assistant", defaults, qn_gemma4_adjust, .rope = qn_gemma4_rope},
              {"gemma4_unified_assistant", unified_defaults, qn_gemma4_adjust,
               .rope = qn_gemma4_rope}},
    .defaults = qn_gemma4_defaults,
    .prefix = "model.",
    .ignored = {"masked_emb*"}, /* clusters of tokens, which only spare some of the logits */
    .respell = qn_gemma4_respell,
    .traits = {GEMMA4_TRAITS, &own},
    .vary = qn_gemma4_vary,
    .activation = ACT_GELU_TANH,
    .forward = forward,
    .assists = "gemma4",
};
