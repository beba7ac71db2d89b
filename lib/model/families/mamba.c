/* Mamba, FalconMamba and Mamba-2: every layer is one selective scan. */
#include <string.h>

#include "model/hybrid.h"

/* FalconMamba normalizes each of the scan's inputs. */
static ValueId scan_input(Builder *b, const char *name, ValueId all, int first, int width) {
    const ValueId part = qn_slice(b->g, all, first, width);
    if (!b->h->ssm.normed) return part;
    const Normalize op = {.in = part, .norm = qn_plain_norm(b, width, b->h->ssm.epsilon)};
    return qn_normalize(b->g, name, op);
}

static ValueId scan_block(Builder *b, ValueId x) {
    Graph *g = b->g;
    const int inner = b->h->ssm.inner, rank = b->h->ssm.rank, state = b->h->ssm.state;
    const Linear in = {.in = x, .norm = qn_norm(b, ATTN_NORM), .parts = {qn_part(b, SSM_IN)}};
    const ValueId both = qn_linear(g, "ssm_in", in);
    Conv conv = {.in = qn_slice(g, both, 0, inner)};
    conv.taps = qn_transposed(b, SSM_CONV);
    conv.bias = qn_bias(b, SSM_CONV);

    Scan scan = {.gate = qn_slice(g, both, inner, inner)};
    scan.x = qn_conv(g, "ssm_conv", conv);
    const ValueId all = qn_linear(g, "ssm_x", (Linear){.in = scan.x, .parts = {qn_part(b, SSM_X)}});
    const Linear step = {.in = scan_input(b, "ssm_rank", all, 0, rank),
                         .parts = {qn_part(b, SSM_STEP)},
                         .activation = ACT_SOFTPLUS};
    scan.step = qn_linear(g, "ssm_step", step);
    scan.b = scan_input(b, "ssm_b", all, rank, state);
    scan.c = scan_input(b, "ssm_c", all, rank + state, state);
    scan.a = qn_transposed(b, SSM_A);
    scan.d = qn_weight(b, SSM_D);
    const ValueId y = qn_scan(g, "ssm_scan", scan);
    return qn_linear(g, "ssm_out",
                     (Linear){.in = y, .parts = {qn_part(b, SSM_OUT)}, .residual = x});
}

static ValueId forward(Builder *b) {
    ValueId x = qn_embed(b->g, "embeddings", (Embed){.tokens = qn_weight(b, TOKEN_EMBD)});
    while (qn_next_layer(b, x)) x = qn_has(b, SSM_X) ? scan_block(b, x) : qn_ssd_block(b, x);
    return qn_build_logits(b, x);
}

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 32},      {FIELD(vocab), 50280},
    {FIELD(width), 768},        {FIELD(epsilon), 1e-5},
    {FIELD(ssm.taps), 4},       {FIELD(ssm.state), 16},
    {FIELD(config.tied), true}, {0},
};

static const Param stack_params[] = {
    {PARAM(n_layers), "block_count", "num_hidden_layers", 0, 1, MAX_LAYERS, KEY_REQUIRED},
    {PARAM(context), "context_length", NULL, 1 << 20, 1, MAX_TRAINED_CONTEXT, KEY_USUAL},
    {PARAM(vocab), "vocab_size", "vocab_size", 0, 1, MAX_VOCAB},
    {PARAM(width), "embedding_length", "hidden_size", 0, 1, MAX_WIDTH >> 4, KEY_REQUIRED},
    {PARAM(epsilon), "attention.layer_norm_rms_epsilon", "layer_norm_epsilon", 0, 0, 1,
     KEY_REQUIRED},
    {PARAM(config.tied), NULL, "tie_word_embeddings"},
    {ONLY(CHOICE), NULL, "hidden_act", .choices = "silu|swish"},
    /* llama.cpp could not load the others. */
    {ONLY(BOOL), NULL, "use_bias", 0, 0, 0},
    {ONLY(BOOL), NULL, "use_conv_bias", 1, 1, 1},
    {0},
};

static const TensorRow stack_tensors[] = {
    {TOKEN_EMBD, "token_embd", "embeddings|embedding", MATRIX(width, vocab)},
    {OUTPUT_NORM, "output_norm", "norm_f", VECTOR(width)},
    {OUTPUT, "output", "lm_head", MATRIX(width, vocab), OPTIONAL},
    {ATTN_NORM, "blk.#.attn_norm", "layers.#.norm", VECTOR(width)},
    {0},
};

/* All that is outside the mixers. */
static const Trait stack = {.params = stack_params, .tensors = stack_tensors};

static const Param params[] = {
    {PARAM(ssm.taps), "ssm.conv_kernel", "conv_kernel", 0, 1, MAX_TAPS, KEY_REQUIRED},
    {PARAM(ssm.state), "ssm.state_size", "state_size", 0, 1, MAX_HEAD_SIZE, KEY_REQUIRED},
    {PARAM(ssm.inner), "ssm.inner_size", "intermediate_size", 0, 1, MAX_WIDTH},
    {PARAM(ssm.rank), "ssm.time_step_rank", "time_step_rank", 0, 1, MAX_WIDTH},
    {PARAM(ssm.normed), "ssm.dt_b_c_rms", NULL, .need = KEY_USUAL},
    {PARAM(ssm.epsilon), "ssm.dt_b_c_rms_epsilon", "mixer_rms_eps", 1e-6, 0, 1},
    {PARAM(config.expand), NULL, "expand", 2, 1, 16},
    {0},
};

static const TensorRow tensors[] = {
    {SSM_IN, "blk.#.ssm_in", "layers.#.mixer.in_proj", MATRIX(width, ssm.in_width)},
    {SSM_CONV, "blk.#.ssm_conv1d", "layers.#.mixer.conv1d", MATRIX(ssm.taps, ssm.inner),
     BIAS | KEEP_F32},
    {SSM_X, "blk.#.ssm_x", "layers.#.mixer.x_proj", MATRIX(ssm.inner, ssm.x_width)},
    {SSM_STEP, "blk.#.ssm_dt", "layers.#.mixer.dt_proj", MATRIX(ssm.rank, ssm.inner), BIAS},
    {SSM_A, "blk.#.ssm_a$", "layers.#.mixer.A_log$", MATRIX(ssm.state, ssm.inner),
     KEEP_F32 | LOG_RATE},
    {SSM_D, "blk.#.ssm_d$", "layers.#.mixer.D$", VECTOR(ssm.inner)},
    {SSM_OUT, "blk.#.ssm_out", "layers.#.mixer.out_proj", MATRIX(ssm.inner, width)},
    {0},
};

static QuernStatus respell(json_t *config, QuernError *err) {
    (void)err;
    const char *rank = json_string_value(json_object_get(config, "time_step_rank"));
    if (rank && !strcmp(rank, "auto")) json_object_del(config, "time_step_rank");
    return QUERN_OK;
}

static void adjust_falcon(Hyper *h) {
    h->ssm.normed = true;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    if (!h->ssm.inner) h->ssm.inner = (int)(h->config.expand * (float)h->width);
    if (!h->ssm.rank) h->ssm.rank = DIV_UP(h->width, 16);
    h->ssm.in_width = 2 * h->ssm.inner;
    h->ssm.x_width = h->ssm.rank + 2 * h->ssm.state;
    return QUERN_OK;
}

static const Trait own = {params, tensors, .settle = settle};

const Family qn_mamba = {
    .name = "mamba",
    .types = {{.name = "mamba", .defaults = defaults},
              {"falcon_mamba", defaults, .adjust = adjust_falcon}},
    .prefix = "backbone.",
    .respell = respell,
    .traits = {&stack, &own},
    .forward = forward,
};

static const ClassDefault mamba2_defaults[] = {
    {FIELD(n_layers), 64},          {FIELD(vocab), 32768},
    {FIELD(width), 4096},           {FIELD(epsilon), 1e-5},
    {FIELD(ssm.taps), 4},           {FIELD(ssm.state), 128},
    {FIELD(ssm.n_groups), 8},       {FIELD(ssm.n_heads), 128},
    {FIELD(config.value_size), 64}, {0},
};

static const Param mamba2_params[] = {
    SSD_PARAMS("conv_kernel", "state_size", "n_groups", "num_heads", "head_dim"),
    {0},
};

static const Trait mamba2_names = {.params = mamba2_params};

const Family qn_mamba2 = {
    .name = "mamba2",
    .types = {{"mamba2", mamba2_defaults, .adjust = qn_adjust_whole_norm}},
    .prefix = "backbone.|model.backbone.|model.",
    .respell = qn_respell_step_limit,
    .traits = {&stack, &qn_ssd_mixer, &mamba2_names},
    .forward = forward,
};
