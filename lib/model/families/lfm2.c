/* LFM2, dense or with experts: most layers have a short gated convolution in place of attention. */
#include "format/json.h"
#include "model/hybrid.h"

static ValueId conv_block(Builder *b, ValueId x) {
    Graph *g = b->g;
    const int width = b->h->width;
    const Linear in = {.in = x, .norm = qn_norm(b, ATTN_NORM), .parts = {qn_part(b, SSM_IN)}};
    const ValueId all = qn_linear(g, "conv_in", in);
    Conv conv = {.taps = qn_transposed(b, SSM_CONV)};
    conv.in_gate = qn_slice(g, all, 0, width);
    conv.out_gate = qn_slice(g, all, width, width);
    conv.in = qn_slice(g, all, 2 * width, width);
    const ValueId y = qn_conv(g, "conv", conv);
    return qn_linear(g, "conv_out",
                     (Linear){.in = y, .parts = {qn_part(b, SSM_OUT)}, .residual = x});
}

static ValueId forward(Builder *b) {
    const Rope rope = qn_build_rope(b);
    ValueId x = qn_embed(b->g, "embeddings", (Embed){.tokens = qn_weight(b, TOKEN_EMBD)});
    while (qn_next_layer(b, x)) {
        x = b->h->recurrent[b->layer] ? conv_block(b, x) : qn_attention_block(b, x, rope, x);
        x = qn_feed_forward(b, x, x);
    }
    return qn_build_logits(b, x);
}

static const ClassDefault shared_defaults[] = {
    {FIELD(n_layers), 32},   {FIELD(context), 128000},
    {FIELD(vocab), 65536},   {FIELD(n_heads), 32},
    {FIELD(n_kv_heads), 8},  {FIELD(epsilon), 1e-5},
    {FIELD(rope.base), 1e6}, {FIELD(config.tied), true},
    {FIELD(ssm.taps), 3},    {0},
};

static const ClassDefault dense_defaults[] = {
    {FIELD(width), 2560},
    {FIELD(ffn_width), 12288},
    {FIELD(config.narrow_ffn), true},
    {FIELD(config.ffn_multiplier), 1},
    {0},
};

static const ClassDefault moe_defaults[] = {
    {FIELD(width), 2048},
    {FIELD(ffn_width), 7168},
    {FIELD(experts.count), 32},
    {FIELD(experts.n_chosen), 4},
    {FIELD(experts.width), 1792},
    {FIELD(experts.n_dense), 2},
    {0},
};

static const Param params[] = {
    {PARAM(recurrent), NULL, "layer_types", 1, .choices = "full_attention|conv"},
    {PARAM(epsilon), "attention.layer_norm_rms_epsilon", "norm_eps", 0, 0, 1, KEY_REQUIRED},
    {PARAM(ssm.taps), "shortconv.l_cache", "conv_L_cache", 0, 1, MAX_TAPS, KEY_REQUIRED},
    {PARAM(config.tied), NULL, "tie_embedding|tie_word_embeddings"},
    {ONLY(BOOL), NULL, "conv_bias", 0, 0, 0}, /* llama.cpp could not load it */
    {0},
};

#define ATTENTION(name) "layers.#.self_attn." name
#define FFN(name) "layers.#.feed_forward." name

static const TensorRow tensors[] = {
    {OUTPUT_NORM, "token_embd_norm", "embedding_norm", VECTOR(width)},
    {ATTN_NORM, "blk.#.attn_norm", "layers.#.operator_norm", VECTOR(width)},
    {ATTN_Q_NORM, "blk.#.attn_q_norm", ATTENTION("q_layernorm"), VECTOR(head_size)},
    {ATTN_K_NORM, "blk.#.attn_k_norm", ATTENTION("k_layernorm"), VECTOR(head_size)},
    {ATTN_OUTPUT, "blk.#.attn_output", ATTENTION("out_proj"), MATRIX(q_width, width)},
    {SSM_IN, "blk.#.shortconv.in_proj", "layers.#.conv.in_proj", MATRIX(width, ssm.in_width)},
    {SSM_CONV, "blk.#.shortconv.conv", "layers.#.conv.conv", MATRIX(ssm.taps, width), KEEP_F32},
    {SSM_OUT, "blk.#.shortconv.out_proj", "layers.#.conv.out_proj", MATRIX(width, width)},
    {FFN_NORM, "blk.#.ffn_norm", "layers.#.ffn_norm", VECTOR(width)},
    {FFN_GATE, "blk.#.ffn_gate", FFN("w1"), MATRIX(width, ffn_width)},
    {FFN_UP, "blk.#.ffn_up", FFN("w3"), MATRIX(width, ffn_width)},
    {FFN_DOWN, "blk.#.ffn_down", FFN("w2"), MATRIX(ffn_width, width)},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    switch (role) {
    case ATTN_Q_NORM:
    case ATTN_K_NORM:
    case ATTN_OUTPUT: return h->recurrent[layer] ? ABSENT : NEEDED;
    case SSM_IN:
    case SSM_CONV:
    case SSM_OUT: return h->recurrent[layer] ? NEEDED : ABSENT;
    case FFN_GATE:
    case FFN_UP:
    case FFN_DOWN: return qn_has_experts(h, layer) ? ABSENT : NEEDED;
    default: return NEEDED;
    }
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    h->ssm.in_width = 3 * h->width;
    return QUERN_OK;
}

static const Trait own = {params, tensors, presence, .settle = settle};

static const Param dense_params[] = {
    {PARAM(ffn_width), "feed_forward_length", "block_ff_dim|intermediate_size", 0, 1, MAX_WIDTH,
     KEY_REQUIRED},
    {PARAM(config.narrow_ffn), NULL, "block_auto_adjust_ff_dim"},
    {PARAM(config.ffn_multiplier), NULL, "block_ffn_dim_multiplier", 0, 1e-3, 1e3},
    {PARAM(config.ffn_multiple), NULL, "block_multiple_of", 256, 1, MAX_WIDTH},
    {0},
};

static QuernStatus convert_dense(Hyper *h, QuernError *err) {
    if (!h->config.narrow_ffn) return QUERN_OK;
    h->ffn_width = 2 * h->ffn_width / 3;
    if (h->config.ffn_multiplier) {
        const int wanted = (int)(h->config.ffn_multiplier * (float)h->ffn_width);
        h->ffn_width = ROUND_UP(wanted, h->config.ffn_multiple);
    }
    if (h->ffn_width >= 1 && h->ffn_width <= MAX_WIDTH) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "block_auto_adjust_ff_dim: it gives a width of %d",
                h->ffn_width);
}

static const Trait dense = {dense_params, .convert = convert_dense};

/* The first checkpoints list only the layers that attend. */
static QuernStatus respell_dense(json_t *config, QuernError *err) {
    const json_t *attending = qn_config_get(config, "full_attn_idxs");
    if (!attending || qn_config_get(config, "layer_types")) return QUERN_OK;
    if (!json_is_array(attending)) return FAIL(err, QUERN_ERR_FORMAT, "full_attn_idxs: not a list");
    int64_t n_layers = 32, layer;
    qn_json_int(json_object_get(config, "num_hidden_layers"), &n_layers);
    json_t *types = json_array();
    bool failed = json_object_set_new(config, "layer_types", types);
    for (int i = 0; !failed && i < MIN(n_layers, MAX_LAYERS); i++)
        failed = json_array_append_new(types, json_string("conv"));
    for (size_t i = 0; !failed && i < json_array_size(attending); i++) {
        if (!qn_json_int(json_array_get(attending, i), &layer))
            return FAIL(err, QUERN_ERR_FORMAT, "full_attn_idxs: not a list of whole numbers");
        json_t *type = json_array_get(types, layer);
        failed = type && json_string_set(type, "full_attention");
    }
    return failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static const Param moe_params[] = {
    {PARAM(experts.count), "expert_count", "num_experts", 0, 1, MAX_EXPERTS, KEY_REQUIRED},
    {PARAM(experts.normalized), "expert_weights_norm", "norm_topk_prob", true},
    {PARAM(experts.gating), "expert_gating_func", NULL, GATING_SIGMOID, GATING_SOFTMAX,
     GATING_SIGMOID, KEY_REQUIRED},
    {ONLY(BOOL), NULL, "use_expert_bias", 1, 1, 1}, /* llama.cpp needs it */
    {0},
};

#define EXPERT(name, stacked) FFN("experts.@." name "|") FFN("experts." stacked "$")

static const TensorRow moe_tensors[] = {
    {ROUTER, "blk.#.ffn_gate_inp", FFN("gate"), MATRIX(width, experts.count), KEEP_F32},
    {SELECTION_BIAS, "blk.#.exp_probs_b.bias$", FFN("expert_bias$"), VECTOR(experts.count)},
    {EXPERTS_GATE, "blk.#.ffn_gate_exps", EXPERT("w1", "gate_up_proj"), STACK(width, experts.width),
     FIRST_OF_TWO},
    {EXPERTS_UP, "blk.#.ffn_up_exps", EXPERT("w3", "gate_up_proj"), STACK(width, experts.width),
     SECOND_OF_TWO},
    {EXPERTS_DOWN, "blk.#.ffn_down_exps", EXPERT("w2", "down_proj"), STACK(experts.width, width)},
    {0},
};

static const Trait moe = {moe_params, moe_tensors, .presence = qn_experts_presence};

#define TRAITS &qn_decoder, &qn_hybrid_layers, &qn_attention, &qn_rope, &own

const Family qn_lfm2 = {
    .name = "lfm2",
    .types = {{.name = "lfm2", .defaults = dense_defaults}},
    .defaults = shared_defaults,
    .prefix = "model.",
    .respell = respell_dense,
    .traits = {TRAITS, &dense},
    .vary = qn_vary_hybrid,
    .forward = forward,
};

const Family qn_lfm2moe = {
    .name = "lfm2moe",
    .types = {{.name = "lfm2_moe", .defaults = moe_defaults}},
    .defaults = shared_defaults,
    .prefix = "model.",
    .traits = {TRAITS, &qn_mixture, &qn_routing, &moe},
    .vary = qn_vary_hybrid,
    .forward = forward,
};
