/* gpt-oss: experts with biases and a clamped gate, sinks, and a window in every other layer. */
#include <string.h>

#include "model/builder.h"

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 36},        {FIELD(context), 131072},     {FIELD(vocab), 201088},
    {FIELD(width), 2880},         {FIELD(ffn_width), 2880},     {FIELD(n_heads), 64},
    {FIELD(n_kv_heads), 8},       {FIELD(head_size), 64},       {FIELD(epsilon), 1e-5},
    {FIELD(window), 128},         {FIELD(rope.base), 150000},   {FIELD(experts.count), 128},
    {FIELD(experts.n_chosen), 4}, {FIELD(rope.truncate), true}, {0},
};

static const char default_rope[] =
    "{\"rope_type\": \"yarn\", \"factor\": 32, \"beta_fast\": 32, \"beta_slow\": 1,"
    "\"truncate\": false, \"original_max_position_embeddings\": 4096}";

static const Param params[] = {
    {PARAM(window), "attention.sliding_window", "sliding_window", 0, 1, MAX_TRAINED_CONTEXT,
     KEY_REQUIRED},
    {PARAM(slides), "attention.sliding_window_pattern", "layer_types", 2,
     .choices = "full_attention|sliding_attention"},
    {PARAM(experts.count), "expert_count", "num_local_experts|num_experts", 0, 1, MAX_EXPERTS,
     KEY_REQUIRED},
    /* llama.cpp's files lack the key that says so, but the model never rounds YaRN's ramp. */
    {PARAM(rope.truncate), "rope.scaling.yarn_truncate", "rope_parameters.truncate", false},
    {ONLY(BOOL), NULL, "attention_bias", 1, 1, 1}, /* llama.cpp needs them */
    {0},
};

#define GATE_UP "layers.#.mlp.experts.gate_up_proj$", STACK(width, experts.width)

static const TensorRow tensors[] = {
    {ATTN_SINKS, "blk.#.attn_sinks", "layers.#.self_attn.sinks$", VECTOR(n_heads)},
    {FFN_NORM, "blk.#.post_attention_norm", "layers.#.post_attention_layernorm", VECTOR(width)},
    {ROUTER, "blk.#.ffn_gate_inp", "layers.#.mlp.router", MATRIX(width, experts.count),
     BIAS | KEEP_F32},
    {EXPERTS_GATE, "blk.#.ffn_gate_exps", GATE_UP, BIAS | TRANSPOSED | FIRST_OF_TWO | BY_TURNS},
    {EXPERTS_UP, "blk.#.ffn_up_exps", GATE_UP, BIAS | TRANSPOSED | SECOND_OF_TWO | BY_TURNS},
    {EXPERTS_DOWN, "blk.#.ffn_down_exps", "layers.#.mlp.experts.down_proj$",
     STACK(experts.width, width), BIAS | TRANSPOSED},
    {0},
};

/* The tensors show whether they are MXFP4. */
static QuernStatus respell(json_t *config, QuernError *err) {
    (void)err;
    const json_t *quantization = json_object_get(config, "quantization_config");
    const char *method = json_string_value(json_object_get(quantization, "quant_method"));
    if (method && !strcmp(method, "mxfp4")) json_object_del(config, "quantization_config");
    return QUERN_OK;
}

static const Trait own = {.params = params, .tensors = tensors};

const Family qn_gpt_oss = {
    .name = "gpt-oss",
    .types = {{"gpt_oss", defaults, .rope = default_rope}},
    .prefix = "model.",
    .respell = respell,
    .traits = {&qn_decoder, &qn_own_output, &qn_attention, &qn_mixture, &qn_rope, &own},
    .activation = ACT_CLAMPED_SILU,
    .curve = {.limit = 7, .linear = 1.702f},
    .forward = qn_llama_forward,
};
