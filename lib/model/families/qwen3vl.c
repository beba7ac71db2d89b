/* Qwen3-VL's text model: Qwen3 with rope on three axes, and with deepstack, which adds features
 * from inside the vision tower to a picture's rows after each of the first layers. */
#include "model/builder.h"

#define DEEPSTACK "n_deepstack_layers"

static const ClassDefault shared_defaults[] = {
    {FIELD(context), 128000},
    {FIELD(vocab), 151936},
    {FIELD(epsilon), 1e-6},
    {FIELD(rope.base), 5e5},
    {0},
};

static const ClassDefault dense_defaults[] = {
    {FIELD(n_layers), 32},
    {FIELD(width), 4096},
    {FIELD(ffn_width), 22016},
    {FIELD(n_heads), 32},
    {FIELD(n_kv_heads), 32},
    {FIELD(head_size), 128},
    {0},
};

static const ClassDefault moe_defaults[] = {
    {FIELD(n_layers), 24},        {FIELD(width), 2048},         {FIELD(ffn_width), 5632},
    {FIELD(n_heads), 16},         {FIELD(n_kv_heads), 16},      {FIELD(experts.count), 60},
    {FIELD(experts.n_chosen), 4}, {FIELD(experts.width), 1408}, {0},
};

static const Param params[] = {
    {PARAM(pictures.n_deepstack), DEEPSTACK, DEEPSTACK, 0, 0, MAX_SUPPLIED - 1, KEY_USUAL},
    {0},
};

/* Only the tower's settings say how many such layers there are. Its class has three. */
static QuernStatus count_deepstack(json_t *config, QuernError *err) {
    const json_t *tower = qn_config_get(config, "vision_config");
    const json_t *listed = qn_config_get(tower, "deepstack_visual_indexes");
    const json_int_t n = listed ? (json_int_t)json_array_size(listed) : 3;
    if (!tower || !json_object_set_new(config, DEEPSTACK, json_integer(n))) return QUERN_OK;
    return FAIL_MEMORY(err);
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    qn_default_sections(h, 24, 20, 20);
    return QUERN_OK;
}

static const Trait own = {.params = params, .settle = settle};

#define TRAITS                                                                                     \
    &qn_decoder, &qn_attention, &qn_unbiased, &qn_head_norms, &qn_silu_ffn, &qn_rope,              \
        &qn_rope_axes, &own

const Family qn_qwen3vl = {
    .name = "qwen3vl",
    .types = {{.name = "qwen3_vl|qwen3_vl_text", .defaults = dense_defaults}},
    .defaults = shared_defaults,
    .prefix = TEXT_PREFIXES,
    .ignored = {"visual.*"},
    .respell = count_deepstack,
    .traits = {TRAITS},
    .forward = qn_llama_forward,
};

/* The published checkpoints have each expert's matrix transposed, and transformers takes both. */
#define EXPERT(own, stacked) "layers.#.mlp.experts." stacked "$|layers.#.mlp.experts.@." own

static const TensorRow expert_tensors[] = {
    {EXPERTS_GATE, "blk.#.ffn_gate_exps", EXPERT("gate_proj", "gate_up_proj"),
     STACK(width, experts.width), FIRST_OF_TWO | MAYBE_TRANSPOSED},
    {EXPERTS_UP, "blk.#.ffn_up_exps", EXPERT("up_proj", "gate_up_proj"),
     STACK(width, experts.width), SECOND_OF_TWO | MAYBE_TRANSPOSED},
    {EXPERTS_DOWN, "blk.#.ffn_down_exps", EXPERT("down_proj", "down_proj"),
     STACK(experts.width, width), MAYBE_TRANSPOSED},
    {0},
};

static const Trait experts = {.tensors = expert_tensors, .presence = qn_experts_presence};

/* transformers does not read norm_topk_prob here. */
static void adjust_moe(Hyper *h) {
    h->experts.normalized = true;
}

const Family qn_qwen3vlmoe = {
    .name = "qwen3vlmoe",
    .types = {{"qwen3_vl_moe|qwen3_vl_moe_text", moe_defaults, .adjust = adjust_moe}},
    .defaults = shared_defaults,
    .prefix = TEXT_PREFIXES,
    .ignored = {"visual.*"},
    .respell = count_deepstack,
    .traits = {TRAITS, &qn_mixture, &qn_qwen_routing, &experts},
    .forward = qn_llama_forward,
};
