/* GPT-2: learned positions, LayerNorm, and a bias on everything. */
#include "model/builder.h"

static ValueId forward(Builder *b) {
    Graph *g = b->g;
    ValueId x = qn_embed(
        g, "embeddings",
        (Embed){.tokens = qn_weight(b, TOKEN_EMBD), .positions = qn_weight(b, POSITION_EMBD)});
    while (qn_next_layer(b, x)) {
        const Linear qkv = {
            .in = x, .norm = qn_norm(b, ATTN_NORM), .parts = {qn_part(b, ATTN_QKV)}};
        const ValueId heads = qn_build_attention(b, qn_linear(g, "attn_qkv", qkv), (Rope){0});
        x = qn_linear(g, "attn_out",
                      (Linear){.in = heads, .parts = {qn_part(b, ATTN_OUTPUT)}, .residual = x});

        const Linear up = {.in = x,
                           .norm = qn_norm(b, FFN_NORM),
                           .parts = {qn_part(b, FFN_UP)},
                           .activation = ACT_GELU_TANH};
        const ValueId hidden = qn_linear(g, "ffn_hidden", up);
        x = qn_linear(g, "ffn_out",
                      (Linear){.in = hidden, .parts = {qn_part(b, FFN_DOWN)}, .residual = x});
    }
    return qn_build_logits(b, x);
}

static const Param params[] = {
    {PARAM(n_layers), "block_count", "num_hidden_layers|n_layer", 0, 1, MAX_LAYERS, KEY_REQUIRED},
    {PARAM(context), "context_length", "max_position_embeddings|n_positions", 0, 1, MAX_VOCAB,
     KEY_REQUIRED},
    {PARAM(vocab), "vocab_size", "vocab_size", 0, 1, MAX_VOCAB},
    {PARAM(width), "embedding_length", "hidden_size|n_embd", 0, 1, MAX_WIDTH >> 2, KEY_REQUIRED},
    {PARAM(ffn_width), "feed_forward_length", "n_inner", 0, 1, MAX_WIDTH},
    {PARAM(n_heads), "attention.head_count", "num_attention_heads|n_head", 0, 1, MAX_WIDTH,
     KEY_REQUIRED},
    {PARAM(epsilon), "attention.layer_norm_epsilon", "layer_norm_epsilon", 0, 0, 1, KEY_REQUIRED},
    {PARAM(config.tied), NULL, "tie_word_embeddings"},
    {ONLY(CHOICE), NULL, "activation_function", .choices = "gelu_new|gelu_fast|gelu_pytorch_tanh"},
    {ONLY(BOOL), "attention.causal", "is_causal", 1, 1, 1},
    {ONLY(BOOL), NULL, "scale_attn_weights", 1, 1, 1},
    {ONLY(BOOL), NULL, "scale_attn_by_inverse_layer_idx", 0, 0, 0},
    {0},
};

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 12}, {FIELD(context), 1024}, {FIELD(vocab), 50257},      {FIELD(width), 768},
    {FIELD(n_heads), 12},  {FIELD(epsilon), 1e-5}, {FIELD(config.tied), true}, {0},
};

static const TensorRow tensors[] = {
    {TOKEN_EMBD, "token_embd", "wte", MATRIX(width, vocab)},
    {POSITION_EMBD, "position_embd", "wpe", MATRIX(width, context), KEEP_F32},
    {OUTPUT_NORM, "output_norm", "ln_f", VECTOR(width), BIAS},
    {OUTPUT, "output", "lm_head", MATRIX(width, vocab), OPTIONAL},
    {ATTN_NORM, "blk.#.attn_norm", "h.#.ln_1", VECTOR(width), BIAS},
    {ATTN_QKV, "blk.#.attn_qkv", "h.#.attn.c_attn", MATRIX(width, qkv_width), BIAS | TRANSPOSED},
    {ATTN_OUTPUT, "blk.#.attn_output", "h.#.attn.c_proj", MATRIX(width, width), BIAS | TRANSPOSED},
    {FFN_NORM, "blk.#.ffn_norm", "h.#.ln_2", VECTOR(width), BIAS},
    {FFN_UP, "blk.#.ffn_up", "h.#.mlp.c_fc", MATRIX(width, ffn_width), BIAS | TRANSPOSED},
    {FFN_DOWN, "blk.#.ffn_down", "h.#.mlp.c_proj", MATRIX(ffn_width, width), BIAS | TRANSPOSED},
    {0},
};

static QuernStatus settle(Hyper *h, QuernError *err) {
    h->centered_norms = true;
    if (!h->ffn_width) h->ffn_width = 4 * h->width;
    return qn_settle_heads(h, err);
}

static const Trait own = {.params = params, .tensors = tensors, .settle = settle};

const Family qn_gpt2 = {
    .name = "gpt2",
    .types = {{.name = "gpt2", .defaults = defaults}},
    .prefix = "transformer.",
    .ignored = {".attn.bias", ".attn.masked_bias"},
    .traits = {&own},
    .forward = forward,
};
