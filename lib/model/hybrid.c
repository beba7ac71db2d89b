#include "model/hybrid.h"

#include <float.h>

#include "format/json.h"

ValueId qn_ssd_block(Builder *b, ValueId x) {
    Graph *g = b->g;
    const Hyper *h = b->h;
    const int inner = h->ssm.inner, channels = h->ssm.channels;
    const Linear in = {.in = x, .norm = qn_norm(b, ATTN_NORM), .parts = {qn_part(b, SSM_IN)}};
    const ValueId all = qn_linear(g, "ssm_in", in);
    Conv conv = {.in = qn_slice(g, all, inner, channels)};
    conv.taps = qn_transposed(b, SSM_CONV);
    conv.bias = qn_bias(b, SSM_CONV);

    Ssd ssd = {.n_heads = h->ssm.n_heads,
               .head_size = inner / h->ssm.n_heads,
               .n_groups = h->ssm.n_groups,
               .size = h->ssm.state,
               .min_step = h->ssm.step_limits[0],
               .max_step = h->ssm.step_limits[1]};
    ssd.in = qn_conv(g, "ssm_conv", conv);
    ssd.gate = qn_slice(g, all, 0, inner);
    ssd.step = qn_slice(g, all, inner + channels, h->ssm.n_heads);
    ssd.step_bias = qn_weight(b, SSM_STEP);
    ssd.a = qn_weight(b, SSM_A);
    ssd.d = qn_weight(b, SSM_D);

    Linear out = qn_narrowing(b, qn_ssd(g, "ssm_scan", ssd), SSM_OUT, x);
    out.norm = qn_norm(b, SSM_NORM);
    const int n_norms = h->ssm.n_norm_groups ? h->ssm.n_norm_groups : h->ssm.n_groups;
    if (n_norms > 1) { /* a product can only normalize its input whole */
        const Normalize groups = {.in = out.in, .norm = out.norm, .group = inner / n_norms};
        out.in = qn_normalize(g, "ssm_groups", groups);
        out.norm = (Norm){0};
    }
    return qn_linear(g, "ssm_out", out);
}

static const Param ssd_params[] = {
    {PARAM(ssm.inner), "ssm.inner_size", NULL, 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(ssm.n_norm_groups), "ssm.norm_group_count", NULL, 0, 0, MAX_SSD_HEADS},
    {PARAM(ssm.step_limits), "ssm.time_step_limit", "time_step_limit", 0, 0, FLT_MAX, .length = 2},
    {0},
};

#define MIXER(name) "layers.#.mixer." name "|layers.#.mamba." name

static const TensorRow ssd_tensors[] = {
    {SSM_IN, "blk.#.ssm_in", MIXER("in_proj"), MATRIX(width, ssm.in_width)},
    {SSM_CONV, "blk.#.ssm_conv1d", MIXER("conv1d"), MATRIX(ssm.taps, ssm.channels),
     BIAS | KEEP_F32},
    {SSM_STEP, "blk.#.ssm_dt.bias$", MIXER("dt_bias$"), VECTOR(ssm.n_heads)},
    {SSM_A, "blk.#.ssm_a$", MIXER("A_log$"), MATRIX(one, ssm.n_heads), KEEP_F32 | LOG_RATE},
    {SSM_D, "blk.#.ssm_d$", MIXER("D$"), MATRIX(one, ssm.n_heads), KEEP_F32},
    {SSM_NORM, "blk.#.ssm_norm", MIXER("norm"), MATRIX(ssm.group_width, ssm.n_groups),
     KEEP_F32 | FLAT},
    {SSM_OUT, "blk.#.ssm_out", MIXER("out_proj"), MATRIX(ssm.inner, width)},
    {0},
};

static Presence ssd_presence(const Hyper *h, int layer, Role role) {
    (void)role;
    return h->each.kv_heads[layer] || h->each.ffn_width[layer] ? ABSENT : NEEDED;
}

static QuernStatus convert_ssd(Hyper *h, QuernError *err) {
    (void)err;
    const int head_size = h->config.value_size;
    h->ssm.inner = head_size ? h->ssm.n_heads * head_size : 2 * h->width;
    return QUERN_OK;
}

static QuernStatus settle_ssd(Hyper *h, QuernError *err) {
    const float *limits = h->ssm.step_limits;
    if (h->ssm.inner % h->ssm.n_heads || h->ssm.n_heads % h->ssm.n_groups)
        return FAIL(err, QUERN_ERR_FORMAT, "%d channels cannot form %d Mamba heads in %d groups",
                    h->ssm.inner, h->ssm.n_heads, h->ssm.n_groups);
    if (h->ssm.n_norm_groups && h->ssm.inner % h->ssm.n_norm_groups)
        return FAIL(err, QUERN_ERR_FORMAT, "ssm.norm_group_count: %d does not divide %d channels",
                    h->ssm.n_norm_groups, h->ssm.inner);
    if (limits[1] && limits[1] < limits[0])
        return FAIL(err, QUERN_ERR_FORMAT, "time_step_limit: %g is over %g", limits[0], limits[1]);
    h->ssm.group_width = h->ssm.inner / h->ssm.n_groups;
    h->ssm.channels = h->ssm.inner + 2 * h->ssm.n_groups * h->ssm.state;
    h->ssm.in_width = h->ssm.inner + h->ssm.channels + h->ssm.n_heads;
    return QUERN_OK;
}

const Trait qn_ssd_mixer = {ssd_params, ssd_tensors, ssd_presence, convert_ssd,
                            .settle = settle_ssd};

QuernStatus qn_respell_step_limit(json_t *config, QuernError *err) {
    json_t *limits = json_object_get(config, "time_step_limit");
    const json_t *most = json_array_get(limits, 1);
    const Text spelled = text_of_json(json_object_get(most, "__float__")); /* by transformers 5 */
    if (json_is_number(most) && json_number_value(most) == 0) /* a GGUF would take it for none */
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "time_step_limit: steps of 0 are not supported");
    if (json_number_value(most) > FLT_MAX || text_equal(spelled, TEXT("Infinity")))
        json_array_remove(limits, 1);
    return QUERN_OK;
}

void qn_adjust_whole_norm(Hyper *h) {
    if (h->ssm.n_groups > 1) h->ssm.n_norm_groups = 1;
}

static const Param layer_params[] = {
    {PARAM(n_kv_heads), NULL, "num_key_value_heads", 0, 1, MAX_WIDTH},
    {PARAM(each.kv_heads), "attention.head_count_kv", NULL, 0, 0, MAX_WIDTH, KEY_REQUIRED},
    {0},
};

static QuernStatus convert_layers(Hyper *h, QuernError *err) {
    (void)err;
    for (int i = 0; i < h->n_layers; i++)
        if (!h->recurrent[i]) h->each.kv_heads[i] = h->n_kv_heads ? h->n_kv_heads : h->n_heads;
    return QUERN_OK;
}

static QuernStatus settle_layers(Hyper *h, QuernError *err) {
    h->n_kv_heads = 0; /* so that a checkpoint and its GGUF give one Hyper */
    for (int i = 0; i < h->n_layers; i++) {
        h->recurrent[i] = !h->each.kv_heads[i] || h->each.ffn_width[i];
        if (!h->recurrent[i]) h->n_kv_heads = h->each.kv_heads[i];
    }
    return qn_settle_heads(h, err);
}

const Trait qn_hybrid_layers = {layer_params, .convert = convert_layers, .settle = settle_layers};

QuernStatus qn_vary_hybrid(Hyper *h, int layer, QuernError *err) {
    if (h->each.ffn_width[layer]) h->ffn_width = h->each.ffn_width[layer];
    if (!h->recurrent[layer]) h->n_kv_heads = h->each.kv_heads[layer];
    return qn_settle_heads(h, err);
}

QuernStatus qn_respell_layer_types(json_t *types, QuernError *err) {
    static const char *const names[][2] = {{"mamba", "linear_attention"},
                                           {"attention", "full_attention"}};
    for (size_t i = 0; i < json_array_size(types); i++)
        for (size_t j = 0; j < COUNT(names); j++) {
            json_t *type = json_array_get(types, i);
            const bool is_old = text_equal(text_of_json(type), text_of(names[j][0]));
            if (is_old && json_string_set(type, names[j][1])) return FAIL_MEMORY(err);
        }
    return QUERN_OK;
}
