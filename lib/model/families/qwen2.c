/* Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and rope over half heads. */
#include "model/builder.h"

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 32},
    {FIELD(context), 32768},
    {FIELD(vocab), 151936},
    {FIELD(width), 4096},
    {FIELD(ffn_width), 22016},
    {FIELD(n_heads), 32},
    {FIELD(n_kv_heads), 32},
    {FIELD(epsilon), 1e-6},
    {FIELD(window), 4096},
    {FIELD(config.n_full_layers), 28},
    {0},
};

const Family qn_qwen2 = {
    .name = "qwen2",
    .types = {{.name = "qwen2", .defaults = defaults}},
    .prefix = "model.",
    .ignored = {".rotary_emb.inv_freq"},
    .traits = {&qn_decoder, &qn_attention, &qn_silu_ffn, &qn_windows, &qn_rope},
    .forward = qn_llama_forward,
};
