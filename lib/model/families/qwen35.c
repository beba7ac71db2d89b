/* Qwen3.5, dense or with experts: three layers of four are gated delta nets, and the fourth has
 * attention with gated heads. */
#include "model/builder.h"

ValueId qn_qwen35_forward(Builder *b) {
    const Rope rope = qn_build_rope(b);
    ValueId x = qn_build_embeddings(b);
    while (qn_next_layer(b, x)) {
        x = b->h->recurrent[b->layer] ? qn_delta_block(b, x, x) : qn_attention_block(b, x, rope, x);
        x = qn_feed_forward(b, x, x);
    }
    return qn_build_logits(b, x);
}

static const ClassDefault shared_defaults[] = {
    {FIELD(context), 32768},
    {FIELD(vocab), 248320},
    {FIELD(n_heads), 16},
    {FIELD(head_size), 256},
    {FIELD(epsilon), 1e-6},
    {FIELD(config.rotary_share), 0.25},
    {FIELD(ssm.taps), 4},
    {FIELD(ssm.state), 128},
    {FIELD(ssm.n_keys), 16},
    {FIELD(ssm.n_values), 32},
    {0},
};

static const ClassDefault dense_defaults[] = {
    {FIELD(n_layers), 32},
    {FIELD(width), 4096},
    {FIELD(ffn_width), 12288},
    {FIELD(n_kv_heads), 4},
    {0},
};

static const ClassDefault moe_defaults[] = {
    {FIELD(n_layers), 40},
    {FIELD(width), 2048},
    {FIELD(n_kv_heads), 2},
    {FIELD(experts.count), 256},
    {FIELD(experts.n_chosen), 8},
    {FIELD(experts.width), 512},
    {FIELD(experts.shared_width), 512},
    {0},
};

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    qn_default_sections(h, 11, 11, 10);
    return QUERN_OK;
}

static const Trait own = {.settle = settle};

static const Param shared_params[] = {
    {ONLY(INT), "feed_forward_length", NULL, 0, 0, MAX_WIDTH},
    {PARAM(experts.count), "expert_count", "num_experts", 0, 1, MAX_EXPERTS, KEY_REQUIRED},
    {PARAM(experts.shared_width), "expert_shared_feed_forward_length",
     "shared_expert_intermediate_size", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {0},
};

/* The expert that every token uses has a weight of its own. */
static const TensorRow shared_tensors[] = {
    {SHARED_ROUTER, "blk.#.ffn_gate_inp_shexp", "layers.#.mlp.shared_expert_gate", VECTOR(width)},
    {0},
};

const Trait qn_shared_router = {.params = shared_params, .tensors = shared_tensors};

#define TRAITS                                                                                     \
    &qn_decoder, &qn_attention, &qn_unbiased, &qn_head_norms, &qn_silu_ffn, &qn_rope,              \
        &qn_partial_rope, &qn_delta_net, &qn_mtp, &qn_rope_axes, &own

const Family qn_qwen35 = {
    .name = "qwen35",
    .types = {{.name = "qwen3_5|qwen3_5_text", .defaults = dense_defaults}},
    .defaults = shared_defaults,
    .prefix = TEXT_PREFIXES,
    .ignored = {"visual.*", "mtp.*"},
    .gains_from_zero = true,
    .traits = {TRAITS},
    .forward = qn_qwen35_forward,
    .mtp_layer = qn_mtp_layer,
};

const Family qn_qwen35moe = {
    .name = "qwen35moe",
    .types = {{.name = "qwen3_5_moe|qwen3_5_moe_text", .defaults = moe_defaults}},
    .defaults = shared_defaults,
    .prefix = TEXT_PREFIXES,
    .ignored = {"visual.*", "mtp.*"},
    .gains_from_zero = true,
    .traits = {TRAITS, &qn_mixture, &qn_shared_router, &qn_shared_expert},
    .forward = qn_qwen35_forward,
    .mtp_layer = qn_mtp_layer,
};
