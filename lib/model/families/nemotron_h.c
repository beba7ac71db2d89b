/* Nemotron-H and its successors. A layer is one block: Mamba-2, attention without rope, or an
 * ungated feed-forward block, which may be a mixture of experts. */
#include <string.h>

#include "format/json.h"
#include "model/hybrid.h"

static ValueId forward(Builder *b) {
    ValueId x = qn_embed(b->g, "embeddings", (Embed){.tokens = qn_weight(b, TOKEN_EMBD)});
    while (qn_next_layer(b, x)) {
        if (qn_has(b, FFN_NORM))
            x = qn_feed_forward(b, x, x);
        else
            x = qn_has(b, SSM_IN) ? qn_ssd_block(b, x) : qn_attention_block(b, x, (Rope){0}, x);
    }
    return qn_build_logits(b, x);
}

static const ClassDefault defaults[] = {
    {FIELD(context), 4096},
    {FIELD(vocab), 131072},
    {FIELD(width), 4096},
    {FIELD(ffn_width), 21504},
    {FIELD(n_heads), 32},
    {FIELD(n_kv_heads), 8},
    {FIELD(head_size), 128},
    {FIELD(epsilon), 1e-5},
    {FIELD(ssm.taps), 4},
    {FIELD(ssm.state), 128},
    {FIELD(ssm.n_groups), 8},
    {FIELD(ssm.n_heads), 128},
    {FIELD(config.value_size), 64},
    {FIELD(config.min_step), 0.001},
    {FIELD(experts.count), 8},
    {FIELD(experts.n_chosen), 2},
    {FIELD(experts.width), 7688},
    {FIELD(experts.shared_width), 7688},
    {FIELD(experts.n_shared), 1},
    {FIELD(experts.normalized), true},
    {0},
};

static const Param params[] = {
    SSD_PARAMS("mamba_d_conv|conv_kernel", "ssm_state_size", "mamba_n_groups|n_groups",
               "mamba_num_heads", "mamba_head_dim"),
    {PARAM(epsilon), "attention.layer_norm_rms_epsilon", "layer_norm_epsilon", 0, 0, 1,
     KEY_REQUIRED},
    {PARAM(ffn_width), NULL, "intermediate_size", 0, 1, MAX_WIDTH},
    {PARAM(each.ffn_width), "feed_forward_length", NULL, 0, 0, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(config.min_step), NULL, "mamba_dt_min|time_step_min", 0, 0, 1e9},
    {ONLY(INT), "rope.dimension_count", NULL, 0, 0, MAX_WIDTH},
    {ONLY(CHOICE), NULL, "mamba_hidden_act", .choices = "silu|swish"},
    {ONLY(CHOICE), NULL, "mlp_hidden_act", .choices = "relu2"},
    /* llama.cpp could not load the others. */
    {ONLY(BOOL), NULL, "use_bias", 0, 0, 0},
    {ONLY(BOOL), NULL, "mamba_conv_bias|use_conv_bias", 1, 1, 1},
    {0},
};

/* Nor could it load a model with both kinds of feed-forward block. */
// clang-format off
#define LAYER_PARAMS(ffn)                                                                          \
    {PARAM(recurrent), NULL, "layers_block_type",                                                  \
     .choices = "full_attention|linear_attention|" ffn},                                           \
    {PARAM(experts.none_in), NULL, "layers_block_type",                                            \
     .choices = ffn "|full_attention|linear_attention"}
// clang-format on

#define MIXER(name) "layers.#.mixer." name

static const TensorRow tensors[] = {
    {TOKEN_EMBD, "token_embd", "embeddings|embedding", MATRIX(width, vocab)},
    {OUTPUT_NORM, "output_norm", "norm_f", VECTOR(width)},
    {ATTN_NORM, "blk.#.attn_norm", "layers.#.norm", VECTOR(width)},
    {FFN_NORM, "blk.#.attn_norm", "layers.#.norm", VECTOR(width)},
    {ATTN_Q, "blk.#.attn_q", MIXER("q_proj"), MATRIX(width, q_width), 0, qn_rope_source_row},
    {ATTN_K, "blk.#.attn_k", MIXER("k_proj"), MATRIX(width, kv_width), 0, qn_rope_source_row},
    {ATTN_V, "blk.#.attn_v", MIXER("v_proj"), MATRIX(width, kv_width)},
    {ATTN_OUTPUT, "blk.#.attn_output", MIXER("o_proj"), MATRIX(q_width, width)},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    if (layer < 0) return NEEDED;
    const bool is_ffn = h->each.ffn_width[layer];
    if (role == ATTN_NORM) return is_ffn ? ABSENT : NEEDED;
    if (role == FFN_NORM || role == FFN_UP || role == FFN_DOWN) return is_ffn ? NEEDED : ABSENT;
    return h->recurrent[layer] ? ABSENT : NEEDED;
}

/* Older checkpoints have a letter for each layer. */
static QuernStatus list_layers(json_t *types, Text pattern, QuernError *err) {
    static const char letters[] = "M*-E";
    static const char *const names[] = {"linear_attention", "full_attention", "mlp", "moe"};
    for (size_t i = 0; i < MIN(pattern.size, MAX_LAYERS + 1); i++) {
        const char *letter = memchr(letters, pattern.data[i], COUNT(names));
        if (!letter)
            return FAIL(err, QUERN_ERR_UNSUPPORTED,
                        "hybrid_override_pattern: letter %zu is not one of %s", i + 1, letters);
        if (json_array_append_new(types, json_string(names[letter - letters])))
            return FAIL_MEMORY(err);
    }
    return QUERN_OK;
}

static QuernStatus respell(json_t *config, QuernError *err) {
    json_t *types = qn_config_get(config, "layers_block_type");
    if (!types) {
        if (json_object_set_new(config, "layers_block_type", types = json_array()))
            return FAIL_MEMORY(err);
        const json_t *pattern = json_object_get(config, "hybrid_override_pattern");
        TRY(list_layers(types, text_of_json(pattern), err));
    }
    const size_t n_layers = json_array_size(types);
    if (n_layers < 1 || n_layers > MAX_LAYERS)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "layers_block_type or hybrid_override_pattern: 1 to %d layers are needed",
                    MAX_LAYERS);
    if (json_object_set_new(config, "num_hidden_layers", json_real((double)n_layers)))
        return FAIL_MEMORY(err);
    json_object_del(config, "time_step_limit"); /* transformers has time_step_min instead */
    return qn_respell_layer_types(types, err);
}

static QuernStatus convert(Hyper *h, QuernError *err) {
    (void)err;
    const int ffn_width = h->experts.count ? h->experts.width : h->ffn_width;
    for (int i = 0; i < h->n_layers; i++)
        h->each.ffn_width[i] = h->experts.none_in[i] ? 0 : ffn_width;
    h->ssm.step_limits[0] = h->config.min_step;
    return QUERN_OK;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    for (int i = 0; i < h->n_layers; i++) h->experts.none_in[i] = !h->each.ffn_width[i];
    return QUERN_OK;
}

static const Trait own = {params, tensors, presence, convert, .settle = settle};

static const Param dense_params[] = {LAYER_PARAMS("mlp"), {0}};

static const TensorRow dense_tensors[] = {
    {FFN_UP, "blk.#.ffn_up", MIXER("up_proj"), MATRIX(width, ffn_width), MAYBE_BIAS},
    {FFN_DOWN, "blk.#.ffn_down", MIXER("down_proj"), MATRIX(ffn_width, width), MAYBE_BIAS},
    {0},
};

static const Trait dense = {dense_params, dense_tensors, .presence = presence};

static const Param moe_params[] = {
    LAYER_PARAMS("moe"),
    {PARAM(experts.count), "expert_count", "n_routed_experts", 0, 1, MAX_EXPERTS, KEY_REQUIRED},
    {PARAM(experts.gating), "expert_gating_func", NULL, GATING_SIGMOID, GATING_SIGMOID,
     GATING_SIGMOID},
    {PARAM(experts.n_dense), "leading_dense_block_count", NULL, 0, 0, 0},
    {PARAM(experts.shared_width), "expert_shared_feed_forward_length",
     "moe_shared_expert_intermediate_size", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(experts.latent_width), "moe_latent_size", "moe_latent_size", 0, 0, MAX_WIDTH},
    {ONLY(BOOL), NULL, "mlp_bias", 0, 0, 0},
    {0},
};

#define EXPERT(name) MIXER("experts.@." name "|") MIXER("experts." name "$")

static const TensorRow moe_tensors[] = {
    {ROUTER, "blk.#.ffn_gate_inp", MIXER("gate"), MATRIX(width, experts.count), KEEP_F32},
    {SELECTION_BIAS, "blk.#.exp_probs_b.bias$", MIXER("gate.e_score_correction_bias$"),
     VECTOR(experts.count)},
    {EXPERTS_TO_LATENT, "blk.#.ffn_latent_down", MIXER("fc1_latent_proj"),
     MATRIX(width, experts.latent_width)},
    {EXPERTS_UP, "blk.#.ffn_up_exps", EXPERT("up_proj"), STACK(experts.in_width, experts.width)},
    {EXPERTS_DOWN, "blk.#.ffn_down_exps", EXPERT("down_proj"),
     STACK(experts.width, experts.in_width)},
    {EXPERTS_FROM_LATENT, "blk.#.ffn_latent_up", MIXER("fc2_latent_proj"),
     MATRIX(experts.latent_width, width)},
    {SHARED_UP, "blk.#.ffn_up_shexp", MIXER("shared_experts.up_proj"),
     MATRIX(width, experts.shared_width)},
    {SHARED_DOWN, "blk.#.ffn_down_shexp", MIXER("shared_experts.down_proj"),
     MATRIX(experts.shared_width, width)},
    {0},
};

static const Trait moe = {moe_params, moe_tensors, .presence = qn_experts_presence};

static bool has_experts(const json_t *config) {
    const json_t *types = qn_config_get(config, "layers_block_type");
    const char *pattern = json_string_value(json_object_get(config, "hybrid_override_pattern"));
    for (size_t i = 0; i < json_array_size(types); i++)
        if (text_equal(text_of_json(json_array_get(types, i)), TEXT("moe"))) return true;
    return !types && pattern && strchr(pattern, 'E');
}

static bool is_dense(const json_t *config) {
    return !has_experts(config);
}

/* Without rope the order of a head's rows does not matter; llama.cpp's converter gives it Llama's.
 */
#define SHARED_FIELDS                                                                              \
    .defaults = defaults, .prefix = "backbone.|model.", .ignored = {"mtp.*"}, .respell = respell,  \
    .vary = qn_vary_hybrid, .adjacent_rope = true, .activation = ACT_RELU_SQUARED,                 \
    .ungated = true, .forward = forward

const Family qn_nemotron_h = {
    .name = "nemotron_h",
    .types = {{.name = "nemotron_h", .fits = is_dense}},
    .traits = {&qn_decoder, &qn_hybrid_layers, &qn_ssd_mixer, &own, &dense},
    SHARED_FIELDS,
};

const Family qn_nemotron_h_moe = {
    .name = "nemotron_h_moe",
    .types = {{.name = "nemotron_h", .fits = has_experts}},
    .traits = {&qn_decoder, &qn_hybrid_layers, &qn_ssd_mixer, &own, &qn_mixture, &qn_routing, &moe},
    SHARED_FIELDS,
};
