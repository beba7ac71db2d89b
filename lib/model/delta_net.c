/* Qwen's gated delta nets: the block, and the trait of a model that mixes them with attention. */
#include "model/builder.h"

enum { MAX_DELTA_HEADS = 512 };

/* Makes a row of groups, which each have the same parts, into those parts one after another.
 * `counts` gives the pieces in each part of a group, and ends with 0. */
static ValueId ungroup(Builder *b, const char *name, ValueId in, int size, const int *counts) {
    float order[4 * MAX_DELTA_HEADS];
    int n = 0, per_group = 0;
    for (int part = 0; counts[part]; part++) per_group += counts[part];
    for (int first = 0; *counts; first += *counts++)
        for (int group = 0; group < b->h->ssm.n_keys; group++)
            for (int i = 0; i < *counts; i++) order[n++] = (float)(group * per_group + first + i);
    return qn_gather(b->g, name, (Gather){in, qn_graph_constant(b->g, "order", order, n), size});
}

/* The delta op deals key heads out in turn. This gives each value head its own query and key. */
static ValueId repeat_keys(Builder *b, ValueId in) {
    const int n_keys = b->h->ssm.n_keys, n_values = b->h->ssm.n_values;
    float order[3 * MAX_DELTA_HEADS];
    for (int head = 0; head < n_values; head++) {
        const int key = head / (n_values / n_keys);
        order[head] = (float)key;
        order[n_values + head] = (float)(n_keys + key);
        order[2 * n_values + head] = (float)(2 * n_keys + head);
    }
    const WeightId id = qn_graph_constant(b->g, "order", order, 3 * n_values);
    return qn_gather(b->g, "ssm_repeated", (Gather){in, id, b->h->ssm.state});
}

/* The product with two weights, or with `both` where the model has that instead. */
static ValueId project(Builder *b, const char *name, ValueId x, Role first, Role second,
                       Role both) {
    Linear op = {.in = x, .norm = qn_norm(b, ATTN_NORM)};
    op.parts[0] = qn_part(b, qn_has(b, both) ? both : first);
    op.parts[1] = qn_part(b, second);
    return qn_linear(b->g, name, op);
}

ValueId qn_delta_block(Builder *b, ValueId x, ValueId residual) {
    Graph *g = b->g;
    const Hyper *h = b->h;
    const int n_values = h->ssm.n_values, per_key = n_values / h->ssm.n_keys;
    const bool beta_first = qn_has(b, SSM_BETA_ALPHA);
    ValueId in = project(b, "ssm_in", x, SSM_IN, SSM_GATE, SSM_IN_GATE);
    ValueId rates = project(b, "ssm_rates", x, SSM_ALPHA, SSM_BETA, SSM_BETA_ALPHA);
    if (qn_has(b, SSM_IN_GATE))
        in = ungroup(b, "ssm_in_parts", in, h->ssm.state, (int[]){1, 1, per_key, per_key, 0});
    if (beta_first) rates = ungroup(b, "ssm_rates_parts", rates, per_key, (int[]){1, 1, 0});

    const Conv conv = {.in = qn_slice(g, in, 0, h->ssm.channels),
                       .taps = qn_transposed(b, SSM_CONV)};
    Delta delta = {.in = qn_conv(g, "ssm_conv", conv),
                   .alpha = qn_slice(g, rates, beta_first ? n_values : 0, n_values),
                   .beta = qn_slice(g, rates, beta_first ? 0 : n_values, n_values),
                   .a = qn_weight(b, SSM_A),
                   .alpha_bias = qn_weight(b, SSM_STEP),
                   .n_keys = h->ssm.n_keys,
                   .n_values = n_values,
                   .size = h->ssm.state,
                   .epsilon = 1e-6f};
    if (h->ssm.grouped) {
        delta.in = repeat_keys(b, delta.in);
        delta.n_keys = n_values;
    }
    const Normalize heads = {.in = qn_delta(g, "ssm_delta", delta),
                             .norm = qn_norm(b, SSM_NORM),
                             .gate = qn_slice(g, in, h->ssm.channels, h->ssm.inner)};
    const ValueId y = qn_normalize(g, "ssm_heads", heads);
    return qn_linear(g, "ssm_out",
                     (Linear){.in = y, .parts = {qn_part(b, SSM_OUT)}, .residual = residual});
}

static const Param params[] = {
    {PARAM(recurrent), "attention.recurrent_layers|full_attention_interval",
     "layer_types|full_attention_interval", 4, .need = KEY_USUAL,
     .choices = "full_attention|linear_attention"},
    {PARAM(ssm.taps), "ssm.conv_kernel", "linear_conv_kernel_dim", 0, 1, MAX_TAPS, KEY_REQUIRED},
    {PARAM(ssm.state), "ssm.state_size", "linear_key_head_dim", 0, 1, MAX_HEAD_SIZE, KEY_REQUIRED},
    {PARAM(ssm.n_keys), "ssm.group_count", "linear_num_key_heads", 0, 1, MAX_DELTA_HEADS,
     KEY_REQUIRED},
    {PARAM(ssm.n_values), "ssm.time_step_rank", "linear_num_value_heads", 0, 1, MAX_DELTA_HEADS,
     KEY_REQUIRED},
    {PARAM(ssm.inner), "ssm.inner_size", NULL, 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(config.value_size), NULL, "linear_value_head_dim", 128, 1, MAX_HEAD_SIZE},
    {0},
};

/* A checkpoint groups the value heads by their key head; a GGUF of Qwen3.5 deals them out in
 * turn. */
static int64_t source_head(const Hyper *h, int64_t head) {
    if (h->ssm.grouped) return head;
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

const Trait qn_delta_net = {params, tensors, presence, convert, .settle = settle};
