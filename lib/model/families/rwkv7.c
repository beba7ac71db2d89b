/* RWKV-7, or Goose: a delta rule with a decay and a rate for each channel. */
#include <math.h>

#include "model/rwkv.h"

enum { R, W, K, V, A, G, N_INPUTS };

/* Every later layer mixes the first one's values into its own. */
static ValueId time_block(Builder *b, ValueId x, ValueId *first_values) {
    Mix shift = qn_token_shift(b, x, ATTN_NORM);
    shift.shares = qn_weight(b, TIME_LERPS);
    const ValueId all = qn_mix(b->g, "time_lerps", shift);
    ValueId in[N_INPUTS];
    for (int i = 0; i < N_INPUTS; i++) in[i] = qn_nth_input(b, all, i);

    Wkv op = {.rule = WKV_7};
    op.r = qn_project(b, "time_r", in[R], ATTN_Q, ACT_NONE);
    op.k = qn_project(b, "time_k", in[K], ATTN_K, ACT_NONE);
    op.v = qn_project(b, "time_v", in[V], ATTN_V, ACT_NONE);
    if (b->layer) {
        const LowRank path = {VALUE_DOWN, .last = ACT_SIGMOID};
        const ValueId shares = qn_low_rank(b, "time_v_shares", in[V], path);
        op.v = qn_mix(b->g, "time_v_mixed", (Mix){op.v, *first_values, .extra = shares});
    } else {
        *first_values = op.v;
    }
    op.w = qn_low_rank(b, "time_w", in[W], (LowRank){DECAY_DOWN, .first = ACT_TANH});
    op.a = qn_low_rank(b, "time_a", in[A], (LowRank){RATE_DOWN, .last = ACT_SIGMOID});
    op.gate =
        qn_low_rank(b, "time_gate", in[G], (LowRank){GATE_DOWN, ACT_SIGMOID, .unbiased = true});
    return qn_wkv_output(b, op, x);
}

static ValueId forward(Builder *b) {
    ValueId x = qn_rwkv_embed(b), first_values = 0;
    while (qn_next_layer(b, x)) x = qn_channel_block(b, time_block(b, x, &first_values));
    return qn_build_logits(b, x);
}

/* Those of flash-linear-attention. */
static const ClassDefault defaults[] = {
    {FIELD(n_layers), 24},        {FIELD(vocab), 32000},        {FIELD(width), 2048},
    {FIELD(head_size), 64},       {FIELD(rwkv.decay_rank), 64}, {FIELD(rwkv.rate_rank), 64},
    {FIELD(rwkv.value_rank), 16}, {FIELD(rwkv.gate_rank), 128}, {0},
};

#define RANK(field, key, config)                                                                   \
    { PARAM(rwkv.field), "attention." key "_lora_rank", config, 0, 1, MAX_WIDTH, KEY_USUAL }

static const Param params[] = {
    RANK(decay_rank, "decay", "lora_rank_decay|decay_low_rank_dim"),
    RANK(rate_rank, "iclr", "lora_rank_iclr|a_low_rank_dim"),
    RANK(value_rank, "value_residual_mix", "lora_rank_value_residual_mix|v_low_rank_dim"),
    RANK(gate_rank, "gate", "lora_rank_gate|gate_low_rank_dim"),
    {PARAM(config.expand), NULL, "hidden_ratio", 4, 0.125, 16},
    {ONLY(CHOICE), NULL, "hidden_act", .choices = "sqrelu"},
    {ONLY(GIVEN), NULL, "attn"}, /* layers of ordinary attention */
    {ONLY(BOOL), NULL, "norm_first", 1, 1, 1},
    {ONLY(BOOL), NULL, "norm_bias", 1, 1, 1},
    {ONLY(BOOL), NULL, "wkv_has_gate", 1, 1, 1},
    {ONLY(BOOL), NULL, "embedding_layer_norm_fused", 0, 0, 0},
    {0},
};

/* flash-linear-attention's name, and RWKV's own, which is transposed unless it is a module's. */
#define NAMES(fla, own) "layers.#.attn." fla "|" TIME(own "$")
#define LOW(fla, own) "layers.#.attn." fla "|" TIME(own) "|" TIME(own "$")
#define DOWN(x, rank) LOW(x "_lora.lora.0", x "1"), MATRIX(width, rwkv.rank), BARE_TRANSPOSED
#define UP(x, rank) LOW(x "_lora.lora.2", x "2"), MATRIX(rwkv.rank, width), BARE_TRANSPOSED
#define OFFSET(x) NAMES(x "_lora.lora.2.bias$", x "0"), VECTOR(width)

static const TensorRow tensors[] = {
    {TIME_LERPS, "blk.#.time_mix_lerp_fused",
     NAMES("x_{rwkvag}$", "x_{rwkvag}") "|" NAMES("x_x$", "x_x"), LERPS, KEEP_F32},
    {DECAY_DOWN, "blk.#.time_mix_w1", DOWN("w", decay_rank)},
    {DECAY_UP, "blk.#.time_mix_w2", UP("w", decay_rank)},
    {DECAY_BIAS, "blk.#.time_mix_w0", OFFSET("w")},
    {RATE_DOWN, "blk.#.time_mix_a1", DOWN("a", rate_rank)},
    {RATE_UP, "blk.#.time_mix_a2", UP("a", rate_rank)},
    {RATE_BIAS, "blk.#.time_mix_a0", OFFSET("a")},
    {VALUE_DOWN, "blk.#.time_mix_v1", DOWN("v", value_rank)},
    {VALUE_UP, "blk.#.time_mix_v2", UP("v", value_rank)},
    {VALUE_BIAS, "blk.#.time_mix_v0", OFFSET("v")},
    /* The first layer has no use for those, and llama.cpp wants copies of others in their place. */
    {SPARE_DOWN, "blk.#.time_mix_v1", DOWN("a", rate_rank)},
    {SPARE_UP, "blk.#.time_mix_v2", UP("a", rate_rank)},
    {SPARE_BIAS, "blk.#.time_mix_v0", OFFSET("a")},
    {GATE_DOWN, "blk.#.time_mix_g1", DOWN("g", gate_rank)},
    {GATE_UP, "blk.#.time_mix_g2", UP("g", gate_rank)},
    {TIME_K_K, "blk.#.time_mix_k_k", NAMES("k_k$", "k_k"), VECTOR(width)},
    {TIME_K_A, "blk.#.time_mix_k_a", NAMES("k_a$", "k_a"), VECTOR(width)},
    {TIME_BONUS, "blk.#.time_mix_r_k", NAMES("r_k$", "r_k"), VECTOR(width), IN_ROWS},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    (void)h;
    const Role first = layer ? SPARE_DOWN : VALUE_DOWN;
    return role >= first && role <= first + 2 ? ABSENT : NEEDED;
}

/* What a rank of null stands for. */
static void suggest_rank(int *rank, double wanted) {
    if (!*rank) *rank = 32 * MAX((int)nearbyint(wanted / 32), 1);
}

static QuernStatus convert(Hyper *h, QuernError *err) {
    (void)err;
    if (!h->ffn_width) h->ffn_width = ROUND_UP((int)(h->config.expand * (float)h->width), 32);
    h->rwkv.head_epsilon = (float)h->head_size * h->epsilon;
    return QUERN_OK;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    suggest_rank(&h->rwkv.decay_rank, 1.8 * sqrt(h->width));
    suggest_rank(&h->rwkv.rate_rank, 1.8 * sqrt(h->width));
    suggest_rank(&h->rwkv.value_rank, 1.3 * sqrt(h->width));
    suggest_rank(&h->rwkv.gate_rank, 0.6 * pow(h->width, 0.8));
    h->rwkv.n_lerps = N_INPUTS;
    return QUERN_OK;
}

static const Trait own = {params, tensors, presence, convert, .settle = settle};

const Family qn_rwkv7 = {
    .name = "rwkv7",
    .types = {{.name = "rwkv7", .defaults = defaults}},
    .prefix = RWKV_PREFIXES,
    .ignored = {"blocks.0.att*.v[012]", "blocks.0.att*.v[12].weight", "layers.0.attn.v_lora.*"},
    .traits = {&qn_rwkv_sizes, &qn_rwkv_world, &own},
    .forward = forward,
};
