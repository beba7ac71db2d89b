/* Llama, Mistral, Mixtral, SmolLM and their many kin. */
#include "model/builder.h"

ValueId qn_llama_forward(Builder *b) {
    const Rope rope = qn_build_rope(b);
    ValueId x = qn_build_embeddings(b);
    while (qn_next_layer(b, x)) {
        x = qn_attention_block(b, x, rope, x);
        x = qn_feed_forward(b, x, x);
    }
    return qn_build_logits(b, x);
}

static const ClassDefault llama_defaults[] = {
    {FIELD(n_layers), 32},     {FIELD(context), 2048}, {FIELD(vocab), 32000},  {FIELD(width), 4096},
    {FIELD(ffn_width), 11008}, {FIELD(n_heads), 32},   {FIELD(epsilon), 1e-6}, {0},
};

static const ClassDefault mistral_defaults[] = {
    {FIELD(n_layers), 32},     {FIELD(context), 131072},
    {FIELD(vocab), 32000},     {FIELD(width), 4096},
    {FIELD(ffn_width), 14336}, {FIELD(n_heads), 32},
    {FIELD(n_kv_heads), 8},    {FIELD(epsilon), 1e-6},
    {FIELD(window), 4096},     {0},
};

static const ClassDefault mixtral_defaults[] = {
    {FIELD(n_layers), 32},     {FIELD(context), 131072},     {FIELD(vocab), 32000},
    {FIELD(width), 4096},      {FIELD(ffn_width), 14336},    {FIELD(n_heads), 32},
    {FIELD(n_kv_heads), 8},    {FIELD(epsilon), 1e-5},       {FIELD(rope.base), 1e6},
    {FIELD(experts.count), 8}, {FIELD(experts.n_chosen), 2}, {0},
};

/* Checkpoints relabelled from one type to another keep keys that transformers then ignores. */
static void adjust_llama(Hyper *h) {
    h->config.use_window = false;
    h->experts.count = 0;
}

/* Given layer_types, transformers runs it as a Ministral, which follows them. */
static void adjust_mistral(Hyper *h) {
    h->config.use_window = true;
    h->config.n_full_layers = 0;
    h->experts.count = 0;
}

static bool wraps_llama(const json_t *config) {
    const json_t *type = json_object_get(json_object_get(config, "text_config"), "model_type");
    return !json_is_string(type) || !strcmp(json_string_value(type), "llama");
}

const Family qn_llama = {
    .name = "llama",
    .types = {{"llama", llama_defaults, .adjust = adjust_llama},
              {"mistral", mistral_defaults, .adjust = adjust_mistral},
              {"mixtral", mixtral_defaults, .adjust = qn_always_slide},
              {"idefics3|smolvlm", llama_defaults, .adjust = adjust_llama, .fits = wraps_llama}},
    .prefix = "model.|model.text_model.",
    .ignored = {".rotary_emb.inv_freq", "model.vision_model.*", "model.connector.*"},
    .traits = {&qn_decoder, &qn_attention, &qn_silu_ffn, &qn_mixture, &qn_windows, &qn_rope,
               &qn_llama3_rope},
    .adjacent_rope = true,
    .forward = qn_llama_forward,
};
