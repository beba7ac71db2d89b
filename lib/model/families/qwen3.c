/* Qwen3: Llama with a norm on each query and key head, and rope over half heads. */
#include "model/builder.h"

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 32},   {FIELD(context), 32768},           {FIELD(vocab), 151936},
    {FIELD(width), 4096},    {FIELD(ffn_width), 22016},         {FIELD(n_heads), 32},
    {FIELD(n_kv_heads), 32}, {FIELD(head_size), 128},           {FIELD(epsilon), 1e-6},
    {FIELD(window), 4096},   {FIELD(config.n_full_layers), 28}, {0},
};

static const Param params[] = {
    {ONLY(BOOL), NULL, "attention_bias", 0, 0, 0}, /* llama.cpp could not load the file */
    {0},
};

static const Trait own = {.params = params};

const Family qn_qwen3 = {
    .name = "qwen3",
    .types = {{.name = "qwen3", .defaults = defaults}},
    .prefix = "model.",
    .traits = {&qn_decoder, &qn_llama_layers, &qn_head_norms, &qn_windows, &qn_rope, &own},
    .forward = qn_llama_forward,
};
