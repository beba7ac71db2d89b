/* Granite and its mixtures of experts: Llama and Mixtral with four multipliers. */
#include "model/builder.h"

static ValueId forward(Builder *b) {
    const Rope rope = b->h->rope.applied ? qn_build_rope(b) : (Rope){.scale = 1};
    ValueId x = qn_build_embeddings(b);
    while (qn_next_layer(b, x)) {
        x = qn_attention_block(b, x, rope, x);
        x = qn_feed_forward(b, x, x);
    }
    return qn_build_logits(b, x);
}

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 32},
    {FIELD(context), 2048},
    {FIELD(vocab), 32000},
    {FIELD(width), 4096},
    {FIELD(ffn_width), 11008},
    {FIELD(n_heads), 32},
    {FIELD(epsilon), 1e-6},
    {FIELD(attention_scale), 1},
    {FIELD(experts.count), 8},
    {FIELD(experts.n_chosen), 2},
    {0},
};

/* llama.cpp writes a Granite 4 with no Mamba layers as one of these, with the sizes of such layers,
 * and with a switch for rope under an older key's name. */
static const Param params[] = {
    {PARAM(rope.applied), "rope.scaling.finetuned", NULL, true},
    {ONLY(INT), "ssm.conv_kernel|ssm.state_size|ssm.group_count|ssm.inner_size|ssm.time_step_rank",
     NULL, 0, 0, MAX_WIDTH},
    {0},
};

static const Trait own = {.params = params};

static const Param expert_params[] = {
    {PARAM(experts.shared_width), "expert_shared_feed_forward_length", "shared_intermediate_size",
     0, 0, MAX_WIDTH},
    {0},
};

#define MOE(saved, loaded) "layers.#.block_sparse_moe." saved "|layers.#.block_sparse_moe." loaded
#define GATE_UP MOE("input_linear", "experts.gate_up_proj$"), STACK(width, experts.width)
#define SHARED_IN "layers.#.shared_mlp.input_linear", MATRIX(width, experts.shared_width)

static const TensorRow expert_tensors[] = {
    {ROUTER, "blk.#.ffn_gate_inp", MOE("router.layer", "router"), MATRIX(width, experts.count),
     KEEP_F32},
    {EXPERTS_GATE, "blk.#.ffn_gate_exps", GATE_UP, FIRST_OF_TWO},
    {EXPERTS_UP, "blk.#.ffn_up_exps", GATE_UP, SECOND_OF_TWO},
    {EXPERTS_DOWN, "blk.#.ffn_down_exps", MOE("output_linear", "experts.down_proj$"),
     STACK(experts.width, width)},
    {SHARED_GATE, "blk.#.ffn_gate_shexp", SHARED_IN, FIRST_OF_TWO},
    {SHARED_UP, "blk.#.ffn_up_shexp", SHARED_IN, SECOND_OF_TWO},
    {SHARED_DOWN, "blk.#.ffn_down_shexp", "layers.#.shared_mlp.output_linear",
     MATRIX(experts.shared_width, width)},
    {0},
};

const Trait qn_granite_experts = {expert_params, expert_tensors, .presence = qn_experts_presence};

static void share_nothing(Hyper *h) {
    h->experts.shared_width = 0;
}

const Family qn_granite = {
    .name = "granite",
    .types = {{.name = "granite", .defaults = defaults}},
    .prefix = "model.",
    .traits = {&qn_decoder, &qn_attention, &qn_silu_ffn, &qn_rope, &qn_llama3_rope, &qn_multipliers,
               &own},
    .adjacent_rope = true,
    .forward = forward,
};

const Family qn_granitemoe = {
    .name = "granitemoe",
    .types = {{"granitemoe", defaults, .adjust = share_nothing},
              {.name = "granitemoeshared", .defaults = defaults}},
    .prefix = "model.",
    .traits = {&qn_decoder, &qn_attention, &qn_silu_ffn, &qn_mixture, &qn_granite_experts, &qn_rope,
               &qn_llama3_rope, &qn_multipliers, &own},
    .adjacent_rope = true,
    .forward = forward,
};
