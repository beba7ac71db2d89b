/* DeepSeek V2, V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and experts. */
#include <stdio.h>

#include "format/json.h"
#include "model/builder.h"

static ValueId layer(Builder *b, ValueId x, Rope rope) {
    x = qn_latent_attention_block(b, x, rope, x);
    return qn_feed_forward(b, x, x);
}

static ValueId forward(Builder *b) {
    const Rope rope = qn_build_rope(b);
    ValueId x = qn_embed(b->g, "embeddings", (Embed){.tokens = qn_weight(b, TOKEN_EMBD)});
    while (qn_next_layer(b, x)) x = layer(b, x, rope);
    return qn_build_logits(b, x);
}

static ValueId mtp_layer(Builder *b, ValueId x) {
    return layer(b, x, qn_build_rope(b));
}

static const ClassDefault defaults[] = {
    {FIELD(latent.query_rank), 1536},
    {FIELD(latent.rank), 512},
    {FIELD(head_size), 64},
    {FIELD(latent.plain_size), 128},
    {FIELD(latent.value_size), 128},
    {FIELD(epsilon), 1e-6},
    {0},
};

static const ClassDefault v2_defaults[] = {
    {FIELD(n_layers), 32},        {FIELD(context), 2048},
    {FIELD(vocab), 102400},       {FIELD(width), 4096},
    {FIELD(ffn_width), 11008},    {FIELD(n_heads), 32},
    {FIELD(experts.count), 64},   {FIELD(experts.n_shared), 2},
    {FIELD(experts.width), 1407}, {0},
};

static const ClassDefault v3_defaults[] = {
    {FIELD(n_layers), 61},
    {FIELD(context), 4096},
    {FIELD(vocab), 129280},
    {FIELD(width), 7168},
    {FIELD(ffn_width), 18432},
    {FIELD(n_heads), 128},
    {FIELD(experts.count), 256},
    {FIELD(experts.n_chosen), 8},
    {FIELD(experts.n_shared), 1},
    {FIELD(experts.width), 2048},
    {FIELD(experts.n_dense), 3},
    {FIELD(n_mtp_layers), 1},
    {FIELD(experts.n_groups), 8},
    {FIELD(experts.n_open_groups), 4},
    {FIELD(experts.scale), 2.5},
    {FIELD(experts.normalized), true},
    {FIELD(config.sigmoid_scores), 1},
    {0},
};

static const ClassDefault glm_defaults[] = {
    {FIELD(n_layers), 47},
    {FIELD(context), 202752},
    {FIELD(vocab), 154880},
    {FIELD(width), 2048},
    {FIELD(ffn_width), 10240},
    {FIELD(n_heads), 20},
    {FIELD(epsilon), 1e-5},
    {FIELD(latent.query_rank), 768},
    {FIELD(latent.plain_size), 192},
    {FIELD(latent.value_size), 256},
    {FIELD(experts.count), 64},
    {FIELD(experts.n_chosen), 4},
    {FIELD(experts.n_shared), 1},
    {FIELD(experts.width), 1536},
    {FIELD(experts.n_dense), 1},
    {FIELD(experts.scale), 1.8},
    {FIELD(experts.normalized), true},
    {FIELD(config.sigmoid_scores), 1},
    {0},
};

static bool is_word(const json_t *value, const char *word) {
    return text_equal(text_of_json(value), text_of(word));
}

/* V2 has groups only if its method says so, and always pairs neighbours. transformers ignores
 * norm_topk_prob there, and the model's own code then drops the weights' scale. */
static QuernStatus respell_v2(json_t *config, QuernError *err) {
    const json_t *method = qn_config_get(config, "topk_method");
    if (!method || is_word(method, "greedy")) json_object_del(config, "n_group");
    json_object_del(config, "rope_interleave");
    if (!json_is_true(json_object_get(config, "norm_topk_prob"))) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "norm_topk_prob: true is not supported in deepseek_v2");
}

static QuernStatus respell(json_t *config, QuernError *err) {
    if (is_word(json_object_get(config, "model_type"), "deepseek_v2"))
        return respell_v2(config, err);
    if (json_is_null(json_object_get(config, "rope_interleave")) &&
        json_object_set(config, "rope_interleave", json_false()))
        return FAIL_MEMORY(err);
    const json_t *types = qn_config_get(config, "mlp_layer_types");
    size_t n_dense = 0;
    while (is_word(json_array_get(types, n_dense), "dense")) n_dense++;
    for (size_t i = n_dense; i < json_array_size(types); i++)
        if (!is_word(json_array_get(types, i), "sparse"))
            return FAIL(err, QUERN_ERR_UNSUPPORTED,
                        "mlp_layer_types: only dense layers and then sparse ones are supported");
    if (types && json_object_set_new(config, "first_k_dense_replace", json_real((double)n_dense)))
        return FAIL_MEMORY(err);
    return QUERN_OK;
}

static const Param params[] = {
    {PARAM(experts.width), "expert_feed_forward_length", "moe_intermediate_size", 0, 0, MAX_WIDTH,
     KEY_USUAL},
    {PARAM(experts.n_groups), "expert_group_count", "n_group", 0, 0, MAX_EXPERTS, KEY_USUAL},
    {PARAM(n_mtp_layers), NULL, "num_nextn_predict_layers|num_mtp_layers", 0, 0, MAX_LAYERS},
    {ONLY(CHOICE), NULL, "topk_method", .choices = "greedy|group_limited_greedy|noaux_tc"},
    {ONLY(BOOL), NULL, "mlp_bias", 0, 0, 0},
    {0},
};

/* llama.cpp looks for experts in every layer after the dense ones. */
static QuernStatus convert(Hyper *h, QuernError *err) {
    (void)err;
    if (!h->experts.count) h->experts.n_dense = h->n_layers;
    return QUERN_OK;
}

/* Ollama's files and llama.cpp's older ones leave out the groups. Only DeepSeek's large models have
 * them, and those are known by their sizes. */
static void assume_groups(Hyper *h) {
    static const struct {
        int n_heads, n_experts, n_groups, n_open_groups;
    } models[] = {{128, 160, 8, 3}, /* V2 */ {128, 256, 8, 4} /* V3 and R1 */};
    for (size_t i = 0; i < COUNT(models); i++) {
        if (h->n_heads != models[i].n_heads || h->experts.count != models[i].n_experts) continue;
        h->experts.n_groups = models[i].n_groups;
        h->experts.n_open_groups = models[i].n_open_groups;
    }
}

/* Early files of GLM-4.7-Flash name no gating. Only models that score by sigmoid have this bias. */
static QuernStatus inspect(Hyper *h, const Gguf *gguf, QuernError *err) {
    char name[GGUF_MAX_NAME + 1];
    (void)err;
    if (!qn_gguf_key(gguf, "deepseek2.expert_group_count")) assume_groups(h);
    snprintf(name, sizeof(name), "blk.%d.exp_probs_b.bias", h->experts.n_dense);
    if (!h->experts.gating)
        h->experts.gating = qn_gguf_tensor(gguf, name) ? GATING_SIGMOID : GATING_SOFTMAX;
    return QUERN_OK;
}

static const Trait own = {.params = params, .convert = convert, .inspect = inspect};

const Family qn_deepseek2 = {
    .name = "deepseek2",
    .types = {{.name = "deepseek_v2", .defaults = v2_defaults},
              {.name = "deepseek_v3|kimi_k2", .defaults = v3_defaults},
              {.name = "glm4_moe_lite", .defaults = glm_defaults}},
    .defaults = defaults,
    .prefix = "model.",
    .ignored = {".rotary_emb.inv_freq"},
    .respell = respell,
    .traits = {&qn_decoder, &qn_unbiased, &qn_rope, &qn_latent_attention, &qn_silu_ffn, &qn_mixture,
               &qn_routing, &qn_shared_expert, &qn_mtp, &own},
    .adjacent_rope = true,
    .forward = forward,
    .mtp_layer = mtp_layer,
};
