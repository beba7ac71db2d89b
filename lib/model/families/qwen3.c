/* Qwen3: Llama with a norm on each query and key head, and rope over half heads. */
#include "model/builder.h"

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 32},   {FIELD(context), 32768},           {FIELD(vocab), 151936},
    {FIELD(width), 4096},    {FIELD(ffn_width), 22016},         {FIELD(n_heads), 32},
    {FIELD(n_kv_heads), 32}, {FIELD(head_size), 128},           {FIELD(epsilon), 1e-6},
    {FIELD(window), 4096},   {FIELD(config.n_full_layers), 28}, {0},
};

const Family qn_qwen3 = {
    .name = "qwen3",
    .types = {{.name = "qwen3", .defaults = defaults}},
    .prefix = "model.",
    .traits = {&qn_decoder, &qn_attention, &qn_unbiased, &qn_head_norms, &qn_silu_ffn, &qn_windows,
               &qn_rope},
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
