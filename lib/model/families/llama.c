/* Llama, Mistral, SmolLM and their many kin. */
#include "model/builder.h"

ValueId qn_llama_forward(Builder *b) {
    Graph *g = b->g;
    const Rope rope = qn_build_rope(b);
    ValueId x = qn_embed(g, "embeddings", (Embed){.tokens = qn_weight(b, TOKEN_EMBD)});
    while (qn_next_layer(b, x)) {
        const Linear qkv = {.in = x,
                            .norm = qn_norm(b, ATTN_NORM),
                            .parts = {qn_part(b, ATTN_Q), qn_part(b, ATTN_K), qn_part(b, ATTN_V)}};
        const ValueId heads = qn_build_attention(b, qn_linear(g, "attn_qkv", qkv), rope);
        x = qn_linear(g, "attn_out",
                      (Linear){.in = heads, .parts = {qn_part(b, ATTN_OUTPUT)}, .residual = x});

        const Linear up = {.in = x,
                           .norm = qn_norm(b, FFN_NORM),
                           .parts = {qn_part(b, FFN_GATE), qn_part(b, FFN_UP)},
                           .activation = ACT_SILU,
                           .gated = true};
        const ValueId hidden = qn_linear(g, "ffn_hidden", up);
        x = qn_linear(g, "ffn_out",
                      (Linear){.in = hidden, .parts = {qn_part(b, FFN_DOWN)}, .residual = x});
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

/* Checkpoints relabelled from one type to another keep keys that transformers then ignores. */
static void never_slide(Hyper *h) {
    h->config.use_window = false;
}

static void always_slide(Hyper *h) {
    h->config.use_window = true;
    h->config.n_full_layers = 0;
}

const Family qn_llama = {
    .name = "llama",
    .types = {{"llama", llama_defaults, never_slide}, {"mistral", mistral_defaults, always_slide}},
    .prefix = "model.",
    .ignored = {".rotary_emb.inv_freq"},
    .traits = {&qn_decoder, &qn_llama_layers, &qn_windows, &qn_rope, &qn_llama3_rope},
    .adjacent_rope = true,
    .forward = qn_llama_forward,
};
