/* QRWKV6: Qwen2 with gated linear attention, behind RWKV-6's token shift, in the place of its own.
 */
#include "model/rwkv.h"

static ValueId forward(Builder *b) {
    ValueId x = qn_embed(b->g, "embeddings", (Embed){.tokens = qn_weight(b, TOKEN_EMBD)});
    while (qn_next_layer(b, x)) {
        x = qn_finch_block(b, x, WKV_GATED);
        x = qn_ffn_block(b, x, x);
    }
    return qn_build_logits(b, x);
}

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 32},
    {FIELD(vocab), 151936},
    {FIELD(width), 4096},
    {FIELD(ffn_width), 22016},
    {FIELD(n_heads), 32},
    {FIELD(head_size), 0},
    {0},
};

static const Param params[] = {
    {PARAM(n_heads), NULL, "num_attention_heads", 0, 1, MAX_WIDTH},
    {PARAM(n_kv_heads), "attention.head_count_kv", "num_key_value_heads", 0, 0, MAX_WIDTH},
    {PARAM(epsilon), "attention.layer_norm_rms_epsilon", "rms_norm_eps", 1e-6, 0, 1, KEY_USUAL},
    {PARAM(rwkv.n_shifts), "token_shift_count", NULL, 1, 1, 1, KEY_USUAL},
    /* llama.cpp could not run the others. */
    {ONLY(BOOL), NULL, "use_rope", 0, 0, 0},
    {ONLY(BOOL), NULL, "use_tokenshift", 1, 1, 1},
    {ONLY(BOOL), NULL, "balance_state", 1, 1, 1},
    {ONLY(BOOL), NULL, "groupnorm_att", 0, 0, 0},
    {ONLY(INT), NULL, "gate_rank_type", 1, 1, 1},
    {0},
};

/* A checkpoint orders the low-rank shares r, k, v, w, g, and a GGUF w, k, v, r, g. */
static int64_t source_input(const Hyper *h, int64_t input) {
    (void)h;
    return input == 0 ? 3 : input == 3 ? 0 : input;
}

static int64_t source_row(const Hyper *h, int64_t row) {
    const int rank = h->rwkv.lerp_rank;
    return source_input(h, row / rank) * rank + row % rank;
}

#define ATTN(name) "layers.#.self_attn." name

static const TensorRow tensors[] = {
    {TOKEN_EMBD, "token_embd", "embed_tokens", MATRIX(width, vocab)},
    {OUTPUT_NORM, "output_norm", "norm", VECTOR(width)},
    {ATTN_NORM, "blk.#.attn_norm", "layers.#.input_layernorm", VECTOR(width)},
    FINCH_ROWS(ATTN),
    {LERP_DOWN, "blk.#.time_mix_w1", ATTN("time_maa_w1$"), MATRIX(width, rwkv.lerp_width),
     TRANSPOSED, source_row},
    {LERP_UP, "blk.#.time_mix_w2", ATTN("time_maa_w2$"), LERP_STACK, TRANSPOSED | STACK_MOVES,
     source_input},
    {ATTN_Q, "blk.#.time_mix_receptance", ATTN("q_proj"), MATRIX(width, width), MAYBE_BIAS},
    {ATTN_K, "blk.#.time_mix_key", ATTN("k_proj"), MATRIX(width, kv_width), MAYBE_BIAS},
    {ATTN_V, "blk.#.time_mix_value", ATTN("v_proj"), MATRIX(width, kv_width), MAYBE_BIAS},
    {ATTN_OUTPUT, "blk.#.time_mix_output", ATTN("o_proj"), MATRIX(width, width)},
    {FFN_NORM, "blk.#.ffn_norm", "layers.#.post_attention_layernorm", VECTOR(width)},
    {0},
};

static QuernStatus convert(Hyper *h, QuernError *err) {
    if (!h->head_size && h->n_heads) h->head_size = h->width / h->n_heads;
    if ((int64_t)h->n_heads * h->head_size == h->width) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "num_attention_heads: %d heads of %d are not %d wide",
                h->n_heads, h->head_size, h->width);
}

static const Trait own = {params, tensors, .convert = convert};

const Family qn_rwkv6qwen2 = {
    .name = "rwkv6qwen2",
    .types = {{.name = "rwkv6qwen2", .defaults = defaults}},
    .prefix = "model.",
    .traits = {&qn_rwkv_sizes, &qn_rwkv_finch, &own, &qn_own_output, &qn_silu_ffn},
    .forward = forward,
};
