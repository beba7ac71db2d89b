/* Qwen3.5, dense or with experts: three layers of four are gated delta nets, and the fourth has
 * attention with gated heads. */
#include "model/builder.h"

static ValueId delta_block(Builder *b, ValueId x) {
    Graph *g = b->g;
    const Hyper *h = b->h;
    const int n_values = h->ssm.n_values;
    const Norm norm = qn_norm(b, ATTN_NORM);
    const Linear wide = {
        .in = x, .norm = norm, .parts = {qn_part(b, SSM_IN), qn_part(b, SSM_GATE)}};
    const Linear narrow = {
        .in = x, .norm = norm, .parts = {qn_part(b, SSM_ALPHA), qn_part(b, SSM_BETA)}};
    const ValueId in = qn_linear(g, "ssm_in", wide), rates = qn_linear(g, "ssm_rates", narrow);

    const Conv conv = {.in = qn_slice(g, in, 0, h->ssm.channels),
                       .taps = qn_transposed(b, SSM_CONV)};
    const Delta delta = {.in = qn_conv(g, "ssm_conv", conv),
                         .alpha = qn_slice(g, rates, 0, n_values),
                         .beta = qn_slice(g, rates, n_values, n_values),
                         .a = qn_weight(b, SSM_A),
                         .alpha_bias = qn_weight(b, SSM_STEP),
                         .n_keys = h->ssm.n_keys,
                         .n_values = n_values,
                         .size = h->ssm.state,
                         .epsilon = 1e-6f};
    const Normalize heads = {.in = qn_delta(g, "ssm_delta", delta),
                             .norm = qn_norm(b, SSM_NORM),
                             .gate = qn_slice(g, in, h->ssm.channels, h->ssm.inner)};
    const ValueId y = qn_normalize(g, "ssm_heads", heads);
    return qn_linear(g, "ssm_out",
                     (Linear){.in = y, .parts = {qn_part(b, SSM_OUT)}, .residual = x});
}

static ValueId forward(Builder *b) {
    const Rope rope = qn_build_rope(b);
    ValueId x = qn_embed(b->g, "embeddings", (Embed){.tokens = qn_weight(b, TOKEN_EMBD)});
    while (qn_next_layer(b, x)) {
        x = b->h->recurrent[b->layer] ? delta_block(b, x) : qn_attention_block(b, x, rope, x);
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

static const Param params[] = {
    {PARAM(recurrent), "attention.recurrent_layers|full_attention_interval",
     "layer_types|full_attention_interval", 4, .need = KEY_USUAL,
     .choices = "full_attention|linear_attention"},
    {PARAM(ssm.taps), "ssm.conv_kernel", "linear_conv_kernel_dim", 0, 1, MAX_TAPS, KEY_REQUIRED},
    {PARAM(ssm.state), "ssm.state_size", "linear_key_head_dim", 0, 1, MAX_HEAD_SIZE, KEY_REQUIRED},
    {PARAM(ssm.n_keys), "ssm.group_count", "linear_num_key_heads", 0, 1, 512, KEY_REQUIRED},
    {PARAM(ssm.n_values), "ssm.time_step_rank", "linear_num_value_heads", 0, 1, 512, KEY_REQUIRED},
    {PARAM(ssm.inner), "ssm.inner_size", NULL, 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(config.value_size), NULL, "linear_value_head_dim", 128, 1, MAX_HEAD_SIZE},
    {PARAM(rope.sections), "rope.dimension_sections", "rope_parameters.mrope_section", 0, 0,
     MAX_PAIRS, KEY_USUAL, .length = 4},
    {0},
};

/* A checkpoint groups the value heads by their key head; a GGUF deals them out in turn. */
static int64_t source_head(const Hyper *h, int64_t head) {
    return head % h->ssm.n_keys * (h->ssm.n_values / h->ssm.n_keys) + head / h->ssm.n_keys;
}

static int64_t source_value(const Hyper *h, int64_t row) {
    return source_head(h, row / h->ssm.state) * h->ssm.state + row % h->ssm.state;
}

static int64_t source_channel(const Hyper *h, int64_t row) {
    const int first = h->ssm.channels - h->ssm.inner;
    return row < first ? row : first + source_value(h, row - first);
}

#define DELTA(name) "layers.#.linear_attn." name

static const TensorRow tensors[] = {
    {ATTN_Q, "blk.#.attn_q", "layers.#.self_attn.q_proj", MATRIX(width, gated_q_width)},
    {SSM_IN, "blk.#.attn_qkv", DELTA("in_proj_qkv"), MATRIX(width, ssm.channels), 0,
     source_channel},
    {SSM_GATE, "blk.#.attn_gate", DELTA("in_proj_z"), MATRIX(width, ssm.inner), 0, source_value},
    {SSM_ALPHA, "blk.#.ssm_alpha", DELTA("in_proj_a"), MATRIX(width, ssm.n_values), 0, source_head},
    {SSM_BETA, "blk.#.ssm_beta", DELTA("in_proj_b"), MATRIX(width, ssm.n_values), 0, source_head},
    {SSM_CONV, "blk.#.ssm_conv1d", DELTA("conv1d"), MATRIX(ssm.taps, ssm.channels), KEEP_F32,
     source_channel},
    {SSM_A, "blk.#.ssm_a$", DELTA("A_log$"), VECTOR(ssm.n_values), LOG_RATE, source_head},
    {SSM_STEP, "blk.#.ssm_dt.bias$", DELTA("dt_bias$"), VECTOR(ssm.n_values), 0, source_head},
    {SSM_NORM, "blk.#.ssm_norm", DELTA("norm"), VECTOR(ssm.state)},
    {SSM_OUT, "blk.#.ssm_out", DELTA("out_proj"), MATRIX(ssm.inner, width), COLUMNS_MOVE,
     source_value},
    {FFN_NORM, "blk.#.post_attention_norm", "layers.#.post_attention_layernorm", VECTOR(width),
     GAIN},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    if (role == FFN_NORM) return NEEDED;
    if (role == ATTN_Q) return h->recurrent[layer] ? ABSENT : NEEDED;
    return h->recurrent[layer] ? NEEDED : ABSENT; /* the tensors of the delta net */
}

static QuernStatus convert(Hyper *h, QuernError *err) {
    (void)err;
    h->ssm.inner = h->ssm.n_values * h->config.value_size;
    int *sections = h->rope.sections;
    if (!sections[0]) {
        sections[0] = 11;
        sections[1] = 11;
        sections[2] = 10;
    }
    return QUERN_OK;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    if (h->ssm.n_values % h->ssm.n_keys)
        return FAIL(err, QUERN_ERR_FORMAT, "%d linear value heads cannot share %d key heads",
                    h->ssm.n_values, h->ssm.n_keys);
    if (h->ssm.inner != h->ssm.n_values * h->ssm.state)
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "linear attention has keys of size %d, but %d values in %d heads", h->ssm.state,
                    h->ssm.inner, h->ssm.n_values);
    h->ssm.channels = 2 * h->ssm.n_keys * h->ssm.state + h->ssm.inner;
    h->gated_queries = true;
    return QUERN_OK;
}

static const Trait own = {params, tensors, presence, convert, .settle = settle};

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

static const Trait shared_router = {.params = shared_params, .tensors = shared_tensors};

#define TRAITS                                                                                     \
    &qn_decoder, &qn_attention, &qn_unbiased, &qn_head_norms, &qn_silu_ffn, &qn_rope,              \
        &qn_partial_rope, &own

const Family qn_qwen35 = {
    .name = "qwen35",
    .types = {{.name = "qwen3_5|qwen3_5_text", .defaults = dense_defaults}},
    .defaults = shared_defaults,
    .prefix = TEXT_PREFIXES,
    .ignored = {"visual.*", "mtp.*"},
    .gains_from_zero = true,
    .traits = {TRAITS},
    .forward = forward,
};

const Family qn_qwen35moe = {
    .name = "qwen35moe",
    .types = {{.name = "qwen3_5_moe|qwen3_5_moe_text", .defaults = moe_defaults}},
    .defaults = shared_defaults,
    .prefix = TEXT_PREFIXES,
    .ignored = {"visual.*", "mtp.*"},
    .gains_from_zero = true,
    .traits = {TRAITS, &qn_mixture, &shared_router, &qn_shared_expert},
    .forward = forward,
};
