/* The traits that most families share, apart from rope and experts. */
#include "model/family.h"

QuernStatus qn_settle_heads(Hyper *h, QuernError *err) {
    if (!h->n_kv_heads) h->n_kv_heads = h->n_heads;
    if (!h->head_size) h->head_size = h->width / h->n_heads;
    if (!h->value_size) h->value_size = h->head_size;
    if (h->n_heads % h->n_kv_heads)
        return FAIL(err, QUERN_ERR_FORMAT, "%d heads cannot share %d key heads", h->n_heads,
                    h->n_kv_heads);
    if (h->head_size < 2 || h->head_size > MAX_HEAD_SIZE || h->head_size % 2)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "the head size is %d, not an even number up to %d",
                    h->head_size, MAX_HEAD_SIZE);
    if (h->value_size != h->head_size)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "keys of size %d with values of size %d",
                    h->head_size, h->value_size);
    if (h->n_heads > MAX_WIDTH / h->head_size)
        return FAIL(err, QUERN_ERR_FORMAT, "%d heads of size %d are wider than %d", h->n_heads,
                    h->head_size, MAX_WIDTH);
    h->q_width = h->n_heads * h->head_size;
    h->kv_width = h->n_kv_heads * h->head_size;
    h->qkv_width = h->q_width + 2 * h->kv_width;
    h->gated_q_width = 2 * h->q_width;
    return QUERN_OK;
}

static const Param decoder_params[] = {
    {PARAM(n_layers), "block_count", "num_hidden_layers", 0, 1, MAX_LAYERS, KEY_REQUIRED},
    {PARAM(context), "context_length", "max_position_embeddings", 0, 1, MAX_TRAINED_CONTEXT,
     KEY_REQUIRED},
    {PARAM(vocab), "vocab_size", "vocab_size", 0, 1, MAX_VOCAB},
    {PARAM(width), "embedding_length", "hidden_size", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(ffn_width), "feed_forward_length", "intermediate_size", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(n_heads), "attention.head_count", "num_attention_heads", 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(n_kv_heads), "attention.head_count_kv", "num_key_value_heads", 0, 1, MAX_WIDTH},
    {PARAM(head_size), "attention.key_length", "head_dim", 0, 2, MAX_HEAD_SIZE},
    {PARAM(value_size), "attention.value_length", NULL, 0, 2, MAX_HEAD_SIZE},
    {PARAM(epsilon), "attention.layer_norm_rms_epsilon", "rms_norm_eps", 0, 0, 1, KEY_REQUIRED},
    {PARAM(attention_scale), "attention.scale", NULL, 0, 0, 1e3},
    {PARAM(config.tied), NULL, "tie_word_embeddings"},
    {ONLY(BOOL), "attention.causal", "is_causal", 1, 1, 1},
    {0},
};

static const TensorRow decoder_tensors[] = {
    {TOKEN_EMBD, "token_embd", "embed_tokens", MATRIX(width, vocab)},
    {OUTPUT_NORM, "output_norm", "norm", VECTOR(width), GAIN},
    {OUTPUT, "output", "lm_head", MATRIX(width, vocab), OPTIONAL | MAYBE_BIAS},
    {ATTN_NORM, "blk.#.attn_norm", "layers.#.input_layernorm", VECTOR(width), GAIN},
    {FFN_NORM, "blk.#.ffn_norm", "layers.#.post_attention_layernorm", VECTOR(width), GAIN},
    {0},
};

const Trait qn_decoder = {decoder_params, decoder_tensors, .settle = qn_settle_heads};

static const TensorRow output_tensors[] = {
    {OUTPUT, "output", "lm_head", MATRIX(width, vocab)},
    {0},
};

const Trait qn_own_output = {.tensors = output_tensors};

static Presence unless_recurrent(const Hyper *h, int layer, Role role) {
    (void)role;
    return h->recurrent[layer] ? ABSENT : NEEDED;
}

static const TensorRow attention_tensors[] = {
    {ATTN_Q, "blk.#.attn_q", "layers.#.self_attn.q_proj", MATRIX(width, q_width), MAYBE_BIAS,
     qn_rope_source_row},
    {ATTN_K, "blk.#.attn_k", "layers.#.self_attn.k_proj", MATRIX(width, kv_width), MAYBE_BIAS,
     qn_rope_source_row},
    {ATTN_V, "blk.#.attn_v", "layers.#.self_attn.v_proj", MATRIX(width, kv_width), MAYBE_BIAS},
    {ATTN_OUTPUT, "blk.#.attn_output", "layers.#.self_attn.o_proj", MATRIX(q_width, width),
     MAYBE_BIAS},
    {0},
};

const Trait qn_attention = {.tensors = attention_tensors, .presence = unless_recurrent};

static const Param unbiased_params[] = {
    {ONLY(BOOL), NULL, "attention_bias", 0, 0, 0},
    {0},
};

const Trait qn_unbiased = {.params = unbiased_params};

static const TensorRow head_norm_tensors[] = {
    {ATTN_Q_NORM, "blk.#.attn_q_norm", "layers.#.self_attn.q_norm", VECTOR(head_size), GAIN},
    {ATTN_K_NORM, "blk.#.attn_k_norm", "layers.#.self_attn.k_norm", VECTOR(head_size), GAIN},
    {0},
};

const Trait qn_head_norms = {.tensors = head_norm_tensors, .presence = unless_recurrent};

static const Param silu_params[] = {
    {ONLY(CHOICE), NULL, "hidden_act", .choices = "silu|swish"},
    {ONLY(INT), "expert_count", NULL, 0, 0, 0},
    {0},
};

const TensorRow qn_ffn_tensors[] = {
    {FFN_GATE, "blk.#.ffn_gate", "layers.#.mlp.gate_proj", MATRIX(width, ffn_width), MAYBE_BIAS},
    {FFN_UP, "blk.#.ffn_up", "layers.#.mlp.up_proj", MATRIX(width, ffn_width), MAYBE_BIAS},
    {FFN_DOWN, "blk.#.ffn_down", "layers.#.mlp.down_proj", MATRIX(ffn_width, width), MAYBE_BIAS},
    {0},
};

static Presence unless_experts(const Hyper *h, int layer, Role role) {
    (void)role;
    return qn_has_experts(h, layer) ? ABSENT : NEEDED;
}

const Trait qn_silu_ffn = {silu_params, qn_ffn_tensors, .presence = unless_experts};

static const Param multiplier_params[] = {
    {PARAM(embedding_scale), "embedding_scale", "embedding_multiplier", 1, 1e-9, 1e9, KEY_USUAL},
    {PARAM(residual_scale), "residual_scale", "residual_multiplier", 1, 1e-9, 1e3, KEY_USUAL},
    {PARAM(attention_scale), "attention.scale", "attention_multiplier", 0, 1e-9, 1e3},
    {PARAM(logit_divisor), "logit_scale", "logits_scaling", 1, 1e-9, 1e9, KEY_USUAL},
    {0},
};

const Trait qn_multipliers = {.params = multiplier_params};

static const Param window_params[] = {
    {PARAM(window), "attention.sliding_window", "sliding_window", 0, 0, MAX_TRAINED_CONTEXT},
    {PARAM(slides), "attention.sliding_window_pattern", "layer_types",
     .choices = "full_attention|sliding_attention"},
    {GIVEN(config.has_layer_types), NULL, "layer_types"},
    {PARAM(config.use_window), NULL, "use_sliding_window"},
    {PARAM(config.n_full_layers), NULL, "max_window_layers", 0, 0, MAX_WIDTH},
    {0},
};

/* A model in which no layer slides always ends up with a window of 0, and `slides` at its default,
 * all true. */
static QuernStatus convert_windows(Hyper *h, QuernError *err) {
    (void)err;
    bool any = false;
    for (int i = 0; i < h->n_layers; i++) {
        if (!h->config.has_layer_types) h->slides[i] = i >= h->config.n_full_layers;
        any |= h->slides[i];
    }
    if (!any || !h->config.use_window) h->window = 0;
    if (h->window) return QUERN_OK;
    for (int i = 0; i < h->n_layers; i++) h->slides[i] = true;
    return QUERN_OK;
}

const Trait qn_windows = {.params = window_params, .convert = convert_windows};

void qn_always_slide(Hyper *h) {
    h->config.use_window = true;
    h->config.has_layer_types = false;
    h->config.n_full_layers = 0;
}
