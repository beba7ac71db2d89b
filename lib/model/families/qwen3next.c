/* Qwen3-Next: Qwen3.5 with experts, but that its delta nets keep each key head's rows together. */
#include "model/builder.h"

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 48},
    {FIELD(context), 32768},
    {FIELD(vocab), 151936},
    {FIELD(width), 2048},
    {FIELD(n_heads), 16},
    {FIELD(n_kv_heads), 2},
    {FIELD(head_size), 256},
    {FIELD(epsilon), 1e-6},
    {FIELD(config.rotary_share), 0.25},
    {FIELD(ssm.taps), 4},
    {FIELD(ssm.state), 128},
    {FIELD(ssm.n_keys), 16},
    {FIELD(ssm.n_values), 32},
    {FIELD(experts.count), 512},
    {FIELD(experts.n_chosen), 10},
    {FIELD(experts.width), 512},
    {FIELD(experts.shared_width), 512},
    {FIELD(experts.normalized), true},
    {0},
};

static const Param params[] = {
    {ONLY(BOOL), "ssm.v_head_reordered", NULL, 0, 0, 0},
    {0},
};

/* For each key head, a checkpoint has a query, a key, its values and then their gates. */
static int64_t source_channel(const Hyper *h, int64_t row) {
    const int size = h->ssm.state, keys = h->ssm.n_keys * size,
              values = h->ssm.inner / h->ssm.n_keys;
    const int group = 2 * (size + values);
    if (row < 2 * keys) return row % keys / size * group + row / keys * size + row % size;
    row -= 2 * keys;
    return row / values * group + 2 * size + row % values;
}

static int64_t source_gate(const Hyper *h, int64_t row) {
    return source_channel(h, h->ssm.channels - h->ssm.inner + row) + h->ssm.inner / h->ssm.n_keys;
}

#define QKVZ "layers.#.linear_attn.in_proj_qkvz"

static const TensorRow tensors[] = {
    {SSM_IN, "blk.#.attn_qkv", QKVZ, MATRIX(width, ssm.channels), 0, source_channel,
     FIELD(ssm.in_width)},
    {SSM_GATE, "blk.#.attn_gate", QKVZ, MATRIX(width, ssm.inner), 0, source_gate,
     FIELD(ssm.in_width)},
    /* Earlier files have both as the checkpoint does. */
    {SSM_IN_GATE, "blk.#.ssm_in", QKVZ, MATRIX(width, ssm.in_width)},
    {SSM_BETA_ALPHA, "blk.#.ssm_ba", "layers.#.linear_attn.in_proj_ba", MATRIX(width, ssm.n_rates)},
    /* It stands for these, which are always absent. */
    {.role = SSM_ALPHA, .name = "blk.#.ssm_alpha"},
    {.role = SSM_BETA, .name = "blk.#.ssm_beta"},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    const bool in_form = h->ssm.fused ? role == SSM_IN_GATE : role == SSM_IN || role == SSM_GATE;
    return h->recurrent[layer] && (in_form || role == SSM_BETA_ALPHA) ? NEEDED : ABSENT;
}

static QuernStatus inspect(Hyper *h, const Gguf *gguf, QuernError *err) {
    (void)err;
    h->ssm.fused = qn_any_layer_has(h, gguf, "ssm_in");
    return QUERN_OK;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    h->ssm.grouped = true;
    h->ssm.in_width = h->ssm.channels + h->ssm.inner;
    h->ssm.n_rates = 2 * h->ssm.n_values;
    return QUERN_OK;
}

static const Trait own = {params, tensors, presence, .inspect = inspect, .settle = settle};

const Family qn_qwen3next = {
    .name = "qwen3next",
    .types = {{.name = "qwen3_next", .defaults = defaults}},
    .prefix = "model.",
    .ignored = {"mtp.*"},
    .gains_from_zero = true,
    .traits = {&qn_decoder, &qn_attention, &qn_unbiased, &qn_head_norms, &qn_silu_ffn, &qn_rope,
               &qn_partial_rope, &qn_delta_net, &own, &qn_mixture, &qn_qwen_routing,
               &qn_shared_router, &qn_shared_expert, &qn_mtp},
    .forward = qn_qwen35_forward,
    .mtp_layer = qn_mtp_layer,
};
