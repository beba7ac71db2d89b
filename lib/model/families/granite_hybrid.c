/* Granite 4: Mamba-2 in most layers, and attention, usually without rope, in the rest. Each layer
 * also has a feed-forward block, which becomes the shared expert where there are experts. */
#include "format/json.h"
#include "model/hybrid.h"

static ValueId forward(Builder *b) {
    const Rope rope = b->h->rope.applied ? qn_build_rope(b) : (Rope){0};
    ValueId x = qn_build_embeddings(b);
    while (qn_next_layer(b, x)) {
        x = b->h->recurrent[b->layer] ? qn_ssd_block(b, x) : qn_attention_block(b, x, rope, x);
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
    {FIELD(experts.shared_width), 1024},
    {FIELD(ssm.taps), 4},
    {FIELD(ssm.state), 256},
    {FIELD(ssm.n_groups), 1},
    {FIELD(ssm.n_heads), 128},
    {0},
};

static const Param mamba_params[] = {
    SSD_PARAMS("mamba_d_conv", "mamba_d_state", "mamba_n_groups", "mamba_n_heads", "mamba_d_head"),
    {PARAM(recurrent), NULL, "layer_types|layers_block_type",
     .choices = "full_attention|linear_attention"},
    /* llama.cpp could not load the others. */
    {ONLY(INT), NULL, "mamba_expand", 2, 2, 2},
    {ONLY(BOOL), NULL, "mamba_proj_bias", 0, 0, 0},
    {ONLY(BOOL), NULL, "mamba_conv_bias", 1, 1, 1},
    {0},
};

static QuernStatus convert_mamba(Hyper *h, QuernError *err) {
    if (h->ssm.inner == 2 * h->width) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "mamba_d_head: the heads have %d channels, not %d",
                h->ssm.inner, 2 * h->width);
}

static const Trait mamba = {mamba_params, .convert = convert_mamba};

static const Param params[] = {
    {PARAM(rope.applied), "rope.scaling.finetuned", NULL, true},
    {CHOICE(config.has_rope), NULL, "position_embedding_type", .choices = "nope|rope"},
    {0},
};

#define MLP(name) "layers.#.shared_mlp." name

static const TensorRow tensors[] = {
    {FFN_GATE, "blk.#.ffn_gate", MLP("input_linear"), MATRIX(width, ffn_width), FIRST_OF_TWO},
    {FFN_UP, "blk.#.ffn_up", MLP("input_linear"), MATRIX(width, ffn_width), SECOND_OF_TWO},
    {FFN_DOWN, "blk.#.ffn_down", MLP("output_linear"), MATRIX(ffn_width, width)},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    (void)role;
    return qn_has_experts(h, layer) ? ABSENT : NEEDED;
}

static QuernStatus respell(json_t *config, QuernError *err) {
    if (text_equal(text_of_json(json_object_get(config, "mamba_d_head")), TEXT("auto")))
        json_object_del(config, "mamba_d_head");
    json_object_del(config, "moe_intermediate_size"); /* transformers ignores it */
    TRY(qn_respell_layer_types(json_object_get(config, "layer_types"), err));
    TRY(qn_respell_layer_types(json_object_get(config, "layers_block_type"), err));
    return qn_respell_step_limit(config, err);
}

static QuernStatus convert(Hyper *h, QuernError *err) {
    h->rope.applied = h->config.has_rope;
    if (h->experts.count) return QUERN_OK;
    if (!h->experts.shared_width)
        return FAIL(err, QUERN_ERR_FORMAT, "shared_intermediate_size: a value is needed");
    h->ffn_width = h->experts.shared_width;
    h->experts.shared_width = 0;
    return QUERN_OK;
}

static const Trait own = {params, tensors, .presence = presence, .convert = convert};

static bool has_mamba(const json_t *config) {
    const json_t *types = qn_config_get(config, "layer_types");
    for (size_t i = 0; i < json_array_size(types); i++) {
        const Text type = text_of_json(json_array_get(types, i));
        if (!text_equal(type, TEXT("attention")) && !text_equal(type, TEXT("full_attention")))
            return true;
    }
    return !json_array_size(types);
}

static bool is_plain_mixture(const json_t *config) {
    const json_t *count = json_object_get(config, "num_local_experts");
    return !has_mamba(config) && (!count || json_number_value(count) != 0);
}

static bool is_plain(const json_t *config) {
    return !has_mamba(config) && !is_plain_mixture(config);
}

#define TRAITS                                                                                     \
    &qn_decoder, &qn_attention, &qn_silu_ffn, &qn_mixture, &qn_granite_experts, &qn_rope,          \
        &qn_multipliers, &own
#define SHARED_FIELDS .prefix = "model.", .respell = respell, .adjacent_rope = true

const Family qn_granite_hybrid = {
    .name = "granitehybrid",
    .types = {{"granitemoehybrid", defaults, qn_adjust_whole_norm, .fits = has_mamba}},
    .traits = {TRAITS, &qn_hybrid_layers, &qn_ssd_mixer, &mamba},
    .vary = qn_vary_hybrid,
    .forward = forward,
    SHARED_FIELDS,
};

/* llama.cpp aborts on a hybrid with no Mamba layer, so such a model becomes an older Granite. */

const Family qn_granite_hybrid_plain = {
    .name = "granite",
    .types = {{"granitemoehybrid", defaults, .fits = is_plain}},
    .traits = {TRAITS},
    SHARED_FIELDS,
};

const Family qn_granite_hybrid_plain_moe = {
    .name = "granitemoe",
    .types = {{"granitemoehybrid", defaults, .fits = is_plain_mixture}},
    .traits = {TRAITS},
    SHARED_FIELDS,
};
