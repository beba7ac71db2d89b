/* The traits and blocks of the RWKV families. */
#include "model/rwkv.h"

#include <stdio.h>

/* Traits */

static const Param size_params[] = {
    {PARAM(n_layers), "block_count", "num_hidden_layers", 0, 1, MAX_LAYERS, KEY_REQUIRED},
    {PARAM(context), "context_length", NULL, 1 << 20, 1, MAX_TRAINED_CONTEXT, KEY_USUAL},
    {PARAM(vocab), "vocab_size", "vocab_size", 0, 1, MAX_VOCAB},
    {PARAM(width), "embedding_length", "hidden_size", 0, 1, MAX_WIDTH >> 4, KEY_REQUIRED},
    {PARAM(ffn_width), "feed_forward_length", "intermediate_size", 0, 1, MAX_WIDTH, KEY_USUAL},
    {PARAM(head_size), "wkv.head_size", "head_size|head_dim", 0, 2, MAX_HEAD_SIZE, KEY_REQUIRED},
    {PARAM(config.tied), NULL, "tie_word_embeddings"},
    {0},
};

static QuernStatus settle_sizes(Hyper *h, QuernError *err) {
    if (!h->head_size || h->width % h->head_size)
        return FAIL(err, QUERN_ERR_FORMAT, "a width of %d cannot be divided into heads of %d",
                    h->width, h->head_size);
    h->n_heads = h->width / h->head_size;
    return qn_settle_heads(h, err);
}

const Trait qn_rwkv_sizes = {.params = size_params, .settle = settle_sizes};

static const Param world_params[] = {
    {PARAM(epsilon), "attention.layer_norm_epsilon", "layer_norm_epsilon|norm_eps", 1e-5, 0, 1,
     KEY_USUAL},
    {PARAM(rwkv.head_epsilon), "attention.group_norm_epsilon", NULL, 64e-5, 0, 1},
    {ONLY(INT), "token_shift_count", NULL, 2, 2, 2},
    {0},
};

/* The first spellings are RWKV's own, and those with "layers" flash-linear-attention's. */
static const TensorRow world_tensors[] = {
    {TOKEN_EMBD, "token_embd", "embeddings|emb", MATRIX(width, vocab)},
    {EMBD_NORM, "token_embd_norm", "blocks.0.pre_ln|blocks.0.ln0|pre_ln|layers.0.pre_norm",
     VECTOR(width), BIAS},
    {OUTPUT_NORM, "output_norm", "ln_out|norm", VECTOR(width), BIAS},
    {OUTPUT, "output", "head|lm_head", MATRIX(width, vocab)},
    {ATTN_NORM, "blk.#.attn_norm", "blocks.#.ln1|layers.#.attn_norm", VECTOR(width), BIAS},
    {FFN_NORM, "blk.#.attn_norm_2", "blocks.#.ln2|layers.#.ffn_norm", VECTOR(width), BIAS},
    {ATTN_Q, "blk.#.time_mix_receptance", TIME("receptance") "|layers.#.attn.r_proj",
     MATRIX(width, width)},
    {ATTN_K, "blk.#.time_mix_key", TIME("key") "|layers.#.attn.k_proj", MATRIX(width, width)},
    {ATTN_V, "blk.#.time_mix_value", TIME("value") "|layers.#.attn.v_proj", MATRIX(width, width)},
    {TIME_NORM, "blk.#.time_mix_ln", TIME("ln_x") "|layers.#.attn.g_norm", VECTOR(width), BIAS},
    {ATTN_OUTPUT, "blk.#.time_mix_output", TIME("output") "|layers.#.attn.o_proj",
     MATRIX(width, width), RESCALED},
    {FFN_LERP_K, "blk.#.channel_mix_lerp_k",
     CHANNEL("time_maa_k$") "|" CHANNEL("x_k$") "|layers.#.ffn.x_k$", VECTOR(width)},
    {FFN_UP, "blk.#.channel_mix_key", CHANNEL("key") "|layers.#.ffn.key", MATRIX(width, ffn_width)},
    {FFN_DOWN, "blk.#.channel_mix_value", CHANNEL("value") "|layers.#.ffn.value",
     MATRIX(ffn_width, width), RESCALED},
    {0},
};

static QuernStatus settle_world(Hyper *h, QuernError *err) {
    (void)err;
    h->centered_norms = true;
    return QUERN_OK;
}

const Trait qn_rwkv_world = {world_params, world_tensors, .settle = settle_world};

static const Param finch_params[] = {
    {PARAM(rwkv.lerp_rank), "time_mix_extra_dim", "lora_rank_tokenshift", 0, 1, MAX_WIDTH >> 4,
     KEY_USUAL},
    {PARAM(rwkv.decay_rank), "time_decay_extra_dim", "lora_rank_decay", 0, 1, MAX_WIDTH, KEY_USUAL},
    {0},
};

enum { W, K, V, R, G, N_INPUTS };

static QuernStatus settle_finch(Hyper *h, QuernError *err) {
    (void)err;
    if (!h->rwkv.lerp_rank) h->rwkv.lerp_rank = h->width < 4096 ? 32 : 64;
    if (!h->rwkv.decay_rank) h->rwkv.decay_rank = h->width < 4096 ? 64 : 128;
    h->rwkv.n_lerps = N_INPUTS;
    h->rwkv.lerp_width = N_INPUTS * h->rwkv.lerp_rank;
    return QUERN_OK;
}

const Trait qn_rwkv_finch = {.params = finch_params, .settle = settle_finch};

/* Blocks */

ValueId qn_rwkv_embed(Builder *b) {
    const ValueId rows = qn_embed(b->g, "tokens", (Embed){.tokens = qn_weight(b, TOKEN_EMBD)});
    return qn_normalize(b->g, "embeddings", (Normalize){.in = rows, .norm = qn_norm(b, EMBD_NORM)});
}

Mix qn_token_shift(Builder *b, ValueId x, Role norm) {
    const bool of_time = norm == ATTN_NORM;
    const ValueId now = qn_normalize(b->g, of_time ? "time_norm" : "channel_norm",
                                     (Normalize){.in = x, .norm = qn_norm(b, norm)});
    return (Mix){.from = now,
                 .to = qn_shift(b->g, of_time ? "time_shift" : "channel_shift", (Shift){now})};
}

ValueId qn_nth_input(Builder *b, ValueId all, int index) {
    return qn_slice(b->g, all, index * b->h->width, b->h->width);
}

ValueId qn_project(Builder *b, const char *name, ValueId x, Role role, Activation activation) {
    const Linear op = {
        .in = x, .parts = {qn_part(b, role)}, .activation = activation, .curve = {.limit = 1}};
    return qn_linear(b->g, name, op);
}

ValueId qn_low_rank(Builder *b, const char *name, ValueId x, LowRank path) {
    char low_name[MAX_NAME];
    snprintf(low_name, sizeof(low_name), "%s_low", name);
    Linear up = {.in = qn_project(b, low_name, x, path.down, path.first), .activation = path.last};
    up.parts[0].weight = qn_weight(b, path.down + 1);
    if (!path.unbiased) up.parts[0].bias = qn_weight(b, path.down + 2);
    return qn_linear(b->g, name, up);
}

ValueId qn_wkv_output(Builder *b, Wkv op, ValueId x) {
    op.heads = (Heads){.n_query = b->h->n_heads, .n_kv = b->h->n_kv_heads, .size = b->h->head_size};
    op.bonus = qn_weight(b, TIME_BONUS);
    op.k_k = qn_weight(b, TIME_K_K);
    op.k_a = qn_weight(b, TIME_K_A);
    op.norm = qn_norm(b, TIME_NORM);
    op.norm.epsilon = b->h->rwkv.head_epsilon;
    const ValueId heads = qn_wkv(b->g, "time_heads", op);
    return qn_linear(b->g, "time_out",
                     (Linear){.in = heads, .parts = {qn_part(b, ATTN_OUTPUT)}, .residual = x});
}

static ValueId lerp(Builder *b, const char *name, Mix shift, Role shares, ValueId extra) {
    shift.shares = qn_weight(b, shares);
    shift.extra = extra;
    return qn_mix(b->g, name, shift);
}

/* The part of each input's shares that depends on the tokens. */
static ValueId varying_shares(Builder *b, Mix shift) {
    const ValueId mixed = lerp(b, "time_lerp_x", shift, TIME_LERP_X, 0);
    const ValueId low = qn_project(b, "time_shares_low", mixed, LERP_DOWN, ACT_TANH);
    /* Each input has its own matrix. Taken as experts, which this bias chooses all of in order,
     * they can run on a GPU. */
    static const float order[] = {8, 6, 4, 2, 0};
    const Route all = {.in = qn_slice(b->g, low, 0, N_INPUTS),
                       .n_chosen = N_INPUTS,
                       .scoring = SCORE_SIGMOID,
                       .selection_bias = qn_graph_constant(b->g, "order", order, N_INPUTS)};
    const Experts up = {.linear = {.in = low, .parts = {qn_part(b, LERP_UP)}},
                        .routes = qn_route(b->g, "time_order", all)};
    return qn_experts(b->g, "time_shares", up);
}

ValueId qn_finch_block(Builder *b, ValueId x, WkvRule rule) {
    static const char *const names[] = {"time_lerp_w", "time_lerp_k", "time_lerp_v", "time_lerp_r",
                                        "time_lerp_g"};
    const Mix shift = qn_token_shift(b, x, ATTN_NORM);
    const ValueId shares = varying_shares(b, shift);
    const ValueId all =
        b->h->rwkv.lerps_apart ? 0 : lerp(b, "time_lerps", shift, TIME_LERPS, shares);
    ValueId in[N_INPUTS];
    for (int i = 0; i < N_INPUTS; i++)
        in[i] = all ? qn_nth_input(b, all, i)
                    : lerp(b, names[i], shift, TIME_LERP_W + i, qn_nth_input(b, shares, i));

    Wkv op = {.rule = rule};
    op.r = qn_project(b, "time_r", in[R], ATTN_Q, ACT_NONE);
    op.k = qn_project(b, "time_k", in[K], ATTN_K, ACT_NONE);
    op.v = qn_project(b, "time_v", in[V], ATTN_V, ACT_NONE);
    op.w = qn_low_rank(b, "time_w", in[W], (LowRank){DECAY_DOWN, .first = ACT_TANH});
    op.gate = qn_project(b, "time_gate", in[G], TIME_GATE, rule == WKV_6 ? ACT_SILU : ACT_SIGMOID);
    return qn_wkv_output(b, op, x);
}

ValueId qn_channel_block(Builder *b, ValueId x) {
    const Mix shift = qn_token_shift(b, x, FFN_NORM);
    const ValueId k = lerp(b, "channel_lerp_k", shift, FFN_LERP_K, 0);
    Linear down = {.in = qn_project(b, "ffn_hidden", k, FFN_UP, ACT_RELU_SQUARED), .residual = x};
    if (qn_has(b, FFN_GATE)) {
        const ValueId r = lerp(b, "channel_lerp_r", shift, FFN_LERP_R, 0);
        down.times = qn_project(b, "ffn_gate", r, FFN_GATE, ACT_SIGMOID);
    }
    down.parts[0] = qn_part(b, FFN_DOWN);
    return qn_linear(b->g, "ffn_out", down);
}
