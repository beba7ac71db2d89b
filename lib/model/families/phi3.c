/* Phi-3 and Phi-4: Llama with joined weights, and LongRoPE. */
#include "model/builder.h"

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 32},    {FIELD(context), 4096}, {FIELD(vocab), 32064},  {FIELD(width), 3072},
    {FIELD(ffn_width), 8192}, {FIELD(n_heads), 32},   {FIELD(epsilon), 1e-5}, {0},
};

static const Param params[] = {
    {ONLY(CHOICE), NULL, "hidden_act", .choices = "silu|swish"},
    {CHOICE(config.rope_type), NULL, "rope_parameters.rope_type|rope_parameters.type", ROPE_NONE,
     .choices = "default|longrope|su|yarn"},
    {PARAM(config.original_context), NULL, "original_max_position_embeddings", 4096, 1,
     MAX_TRAINED_CONTEXT},
    {0},
};

static const TensorRow tensors[] = {
    {ATTN_QKV, "blk.#.attn_qkv", "layers.#.self_attn.qkv_proj", MATRIX(width, qkv_width)},
    {ATTN_OUTPUT, "blk.#.attn_output", "layers.#.self_attn.o_proj", MATRIX(q_width, width)},
    {FFN_UP, "blk.#.ffn_up", "layers.#.mlp.gate_up_proj", MATRIX(width, double_ffn_width)},
    {FFN_DOWN, "blk.#.ffn_down", "layers.#.mlp.down_proj", MATRIX(ffn_width, width)},
    {0},
};

static void adjust(Hyper *h) {
    qn_always_slide(h);
    if (h->config.rope_type != ROPE_NONE) h->config.rope_type = ROPE_LONG; /* by any of its names */
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    h->double_ffn_width = 2 * h->ffn_width;
    return QUERN_OK;
}

static const Trait own = {params, tensors, .settle = settle};

const Family qn_phi3 = {
    .name = "phi3",
    .types = {{"phi3", defaults, .adjust = adjust}},
    .prefix = "model.",
    .ignored = {".rotary_emb.inv_freq"},
    .traits = {&qn_decoder, &qn_windows, &qn_rope, &qn_partial_rope, &qn_long_rope, &own},
    .forward = qn_llama_forward,
};
