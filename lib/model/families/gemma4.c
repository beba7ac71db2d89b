/* Gemma 4. To Gemma 3 it adds wider heads in the layers that see everything, last layers that read
 * an earlier one's cache, an embedding for each layer, and experts beside the feed-forward block.
 */
#include "model/families/gemma4.h"

#include <math.h>
#include <stdlib.h>

/* Side by side for all layers: a table's row, mixed with a projection of the token's embedding. */
static ValueId build_layer_inputs(Builder *b, ValueId x) {
    const Hyper *h = b->h;
    const Embed embed = {.tokens = qn_weight(b, LAYER_EMBD),
                         .scale = sqrtf((float)h->layer_input.width)};
    const Linear projection = {
        .in = x, .parts = {qn_part(b, LAYER_EMBD_PROJ)}, .scale = (float)(1 / sqrt(h->width))};
    const ValueId rows = qn_embed(b->g, "layer_embeddings", embed);
    const Normalize mix = {.in = qn_linear(b->g, "layer_projections", projection),
                           .norm = qn_norm(b, LAYER_EMBD_NORM),
                           .residual = rows,
                           .scale = (float)M_SQRT1_2};
    return qn_normalize(b->g, "layer_inputs", mix);
}

static ValueId layer_input_block(Builder *b, ValueId x, ValueId inputs) {
    const int width = b->h->layer_input.width;
    const Linear gate = {.in = x,
                         .parts = {qn_part(b, LAYER_INPUT_GATE)},
                         .activation = ACT_GELU_TANH,
                         .times = qn_slice(b->g, inputs, b->layer * width, width)};
    const ValueId gated = qn_linear(b->g, "input_gated", gate);
    return qn_linear(b->g, "input_out",
                     (Linear){.in = gated, .parts = {qn_part(b, LAYER_INPUT_PROJ)}});
}

static ValueId feed_forward(Builder *b, ValueId x) {
    ValueId out = qn_ffn_block(b, x, 0);
    if (!b->h->experts.count) return out;
    out = qn_add_normed(b, "ffn_shared", out, SHARED_POST_NORM, 0);
    return qn_add_normed(b, "ffn_both", qn_experts_block(b, x, 0), EXPERTS_POST_NORM, out);
}

/* Adds a layer's last block, and scales the sum. */
static ValueId end_layer(Builder *b, ValueId result, Role norm, ValueId x) {
    Normalize op = {.in = result, .norm = qn_norm(b, norm), .residual = x};
    if (qn_read_vector(b, LAYER_SCALE, &op.scale, 1) && !isnormal(op.scale))
        BUILD_FAIL(b, "blk.%d.layer_output_scale.weight: the scale is %g", b->layer, op.scale);
    return qn_normalize(b->g, "layer_out", op);
}

ValueId qn_gemma4_layers(Builder *b, ValueId x, const Rope ropes[2]) {
    const Hyper *h = b->h;
    const ValueId inputs = h->layer_input.width ? build_layer_inputs(b, x) : 0;
    while (qn_next_layer(b, x)) {
        const ValueId attended = qn_attention_block(b, x, ropes[h->slides[b->layer]], 0);
        x = qn_add_normed(b, "attn_sum", attended, ATTN_POST_NORM, x);
        if (inputs) {
            x = qn_add_normed(b, "ffn_sum", feed_forward(b, x), FFN_POST_NORM, x);
            x = end_layer(b, layer_input_block(b, x, inputs), LAYER_INPUT_NORM, x);
        } else {
            x = end_layer(b, feed_forward(b, x), FFN_POST_NORM, x);
        }
    }
    return x;
}

static ValueId forward(Builder *b) {
    const Rope ropes[] = {qn_build_rope(b), qn_build_local_rope(b)};
    const ValueId x = qn_build_scaled_embeddings(b, sqrtf((float)b->h->width));
    return qn_build_logits(b, qn_gemma4_layers(b, x, ropes));
}

const ClassDefault qn_gemma4_defaults[] = {
    {FIELD(n_layers), 30},      {FIELD(vocab), 262144},
    {FIELD(width), 2304},       {FIELD(each.ffn_width), 9216},
    {FIELD(n_heads), 8},        {FIELD(each.kv_heads), 4},
    {FIELD(head_size), 512},    {FIELD(local.head_size), 256},
    {FIELD(epsilon), 1e-6},     {FIELD(slides), 6},
    {FIELD(config.tied), true}, {0},
};

static const ClassDefault defaults[] = {
    {FIELD(context), 131072}, {FIELD(window), 512}, {FIELD(layer_input.width), 256}, {0}};
static const ClassDefault unified_defaults[] = {
    {FIELD(context), 262144}, {FIELD(window), 1024}, {FIELD(config.two_way), true}, {0}};

const char qn_gemma4_rope[] = "{\"full_attention\": {\"rope_type\": \"proportional\","
                              "\"partial_rotary_factor\": 0.25, \"rope_theta\": 1e6}}";

enum { MAX_LAYER_INPUT = MAX_WIDTH / MAX_LAYERS };

static const Param params[] = {
    {PARAM(each.ffn_width), "feed_forward_length", "intermediate_size", 0, 1, MAX_WIDTH >> 1,
     KEY_REQUIRED},
    {PARAM(each.kv_heads), "attention.head_count_kv", "num_key_value_heads", 0, 1, MAX_WIDTH,
     KEY_REQUIRED},
    {PARAM(head_size), "attention.key_length", "global_head_dim", 0, 2, MAX_HEAD_SIZE},
    {PARAM(local.head_size), "attention.key_length_swa", "head_dim", 0, 2, MAX_HEAD_SIZE,
     KEY_REQUIRED},
    {PARAM(attention_scale), "attention.scale", NULL, 1, 0, 1e3},
    {PARAM(local.value_size), "attention.value_length_swa", NULL, 0, 2, MAX_HEAD_SIZE},
    {PARAM(local.rope_dims), "rope.dimension_count_swa", NULL, 0, 2, MAX_HEAD_SIZE},
    {PARAM(window), "attention.sliding_window", "sliding_window", 0, 1, MAX_TRAINED_CONTEXT,
     KEY_REQUIRED},
    {PARAM(slides), "attention.sliding_window_pattern", "layer_types", 6, .need = KEY_REQUIRED,
     .choices = "full_attention|sliding_attention"},
    {PARAM(n_kv_shared), "attention.shared_kv_layers", "num_kv_shared_layers", 0, 0, MAX_LAYERS,
     KEY_USUAL},
    {PARAM(layer_input.width), "embedding_length_per_layer_input", "hidden_size_per_layer_input", 0,
     0, MAX_LAYER_INPUT, KEY_USUAL},
    {PARAM(experts.n_chosen), "expert_used_count", "top_k_experts|num_experts_per_tok", 0, 0,
     MAX_EXPERTS},
    {PARAM(config.global_kv_heads), NULL, "num_global_key_value_heads", 0, 1, MAX_WIDTH},
    {PARAM(config.keys_are_values), NULL, "attention_k_eq_v"},
    {PARAM(config.double_wide), NULL, "use_double_wide_mlp"},
    {PARAM(config.has_experts), NULL, "enable_moe_block"},
    {ONLY(CHOICE), NULL, "use_bidirectional_attention", .choices = "vision"},
    {GIVEN(config.two_way), NULL, "use_bidirectional_attention"},
    /* llama.cpp has no keys for these. They change no text, so they lie outside the architecture's
     * keys, which saved slots are tied to. */
    {CHOICE(pictures.two_way), "/pictures.two_way", .choices = "usual|none|sliding"},
    {PARAM(pictures.pad_token), "/pictures.pad_token_id", "pad_token_id", 0, -MAX_VOCAB, MAX_VOCAB},
    {0},
};

static const TensorRow tensors[] = {
    {LAYER_EMBD, "per_layer_token_embd", "embed_tokens_per_layer",
     MATRIX(layer_input.total, vocab)},
    {LAYER_EMBD_PROJ, "per_layer_model_proj", "per_layer_model_projection",
     MATRIX(width, layer_input.total)},
    {LAYER_EMBD_NORM, "per_layer_proj_norm", "per_layer_projection_norm",
     VECTOR(layer_input.width)},
    {ATTN_K, "blk.#.attn_k", "layers.#.self_attn.k_proj", MATRIX(width, kv_width)},
    {ATTN_V, "blk.#.attn_v", "layers.#.self_attn.v_proj", MATRIX(width, kv_width)},
    {ATTN_K_NORM, "blk.#.attn_k_norm", "layers.#.self_attn.k_norm", VECTOR(head_size)},
    {ROUTER, "blk.#.ffn_gate_inp", "layers.#.router.proj", MATRIX(width, experts.count), KEEP_F32},
    {ROUTER_NORM, "blk.#.ffn_gate_inp.scale$", "layers.#.router.scale$", VECTOR(width)},
    {EXPERT_SCALES, "blk.#.ffn_down_exps.scale$", "layers.#.router.per_expert_scale$",
     VECTOR(experts.count)},
    {EXPERTS_NORM, "blk.#.pre_ffw_norm_2", "layers.#.pre_feedforward_layernorm_2", VECTOR(width)},
    {EXPERTS_POST_NORM, "blk.#.post_ffw_norm_2", "layers.#.post_feedforward_layernorm_2",
     VECTOR(width)},
    {SHARED_POST_NORM, "blk.#.post_ffw_norm_1", "layers.#.post_feedforward_layernorm_1",
     VECTOR(width)},
    {LAYER_INPUT_GATE, "blk.#.inp_gate", "layers.#.per_layer_input_gate",
     MATRIX(width, layer_input.width)},
    {LAYER_INPUT_PROJ, "blk.#.proj", "layers.#.per_layer_projection",
     MATRIX(layer_input.width, width)},
    {LAYER_INPUT_NORM, "blk.#.post_norm", "layers.#.post_per_layer_input_norm", VECTOR(width)},
    {LAYER_SCALE, "blk.#.layer_output_scale", "layers.#.layer_scalar$", VECTOR(one), OPTIONAL},
    {0},
};

static int first_kv_shared(const Hyper *h) {
    return h->n_layers - h->n_kv_shared;
}

/* Layers that share a KV cache may still have been saved with keys and values. A GGUF says that
 * keys serve as values only by lacking the latter. */
static Presence presence(const Hyper *h, int layer, Role role) {
    if (role >= ROUTER && role <= SHARED_POST_NORM) return h->experts.count ? NEEDED : ABSENT;
    if (role >= LAYER_EMBD && role <= LAYER_INPUT_NORM)
        return h->layer_input.width ? NEEDED : ABSENT;
    if (role == LAYER_SCALE || layer >= first_kv_shared(h)) return ALLOWED;
    if (role != ATTN_V || h->slides[layer]) return NEEDED;
    if (!h->config.given) return ALLOWED;
    return h->config.keys_are_values ? ABSENT : NEEDED;
}

/* Newer configs list the heads of each layer that differs. The last layer sees everything, so its
 * entry gives the older keys, and the tensors' shapes show whether the rest agree. */
QuernStatus qn_gemma4_respell(json_t *config, QuernError *err) {
    json_t *listed = qn_config_get(config, "per_layer_config"), *last = NULL, *entry;
    if (!json_is_true(json_object_get(config, "attention_k_eq_v")))
        json_object_del(config, "num_global_key_value_heads");
    json_object_del(config, "rope_local_base_freq"); /* which only Gemma 3 reads */
    if (!listed) return qn_split_rope(config, err);
    const char *key;
    long highest = -1;
    json_object_foreach(listed, key, entry) {
        const size_t known =
            !!json_object_get(entry, "head_dim") + !!json_object_get(entry, "num_key_value_heads");
        if (json_object_size(entry) > known)
            return FAIL(err, QUERN_ERR_UNSUPPORTED,
                        "per_layer_config: layer %.16s differs in more than its heads", key);
        if (strtol(key, NULL, 10) > highest) last = entry;
        highest = MAX(highest, strtol(key, NULL, 10));
    }
    json_t *older =
        json_pack("{sO? sO?}", "global_head_dim", json_object_get(last, "head_dim"),
                  "num_global_key_value_heads", json_object_get(last, "num_key_value_heads"));
    if (json_object_update_new(config, older)) return FAIL_MEMORY(err);
    json_object_del(config, "per_layer_config");
    return qn_split_rope(config, err);
}

/* Of the published models, those with embeddings for each layer stay causal in a picture. */
static TwoWay usual_two_way(const Hyper *h) {
    return h->layer_input.width ? TWO_WAY_NONE : TWO_WAY_SLIDING;
}

static void adjust_pictures(Hyper *h) {
    const TwoWay two_way = h->config.two_way ? TWO_WAY_SLIDING : TWO_WAY_NONE;
    if (two_way != usual_two_way(h) && !h->family->assists) h->pictures.two_way = two_way;
    if (h->pictures.pad_token < 0) h->pictures.pad_token += h->vocab; /* as Python counts */
    if (!h->layer_input.width) h->pictures.pad_token = 0;
}

void qn_gemma4_adjust(Hyper *h) {
    adjust_pictures(h);
    if (!h->head_size) h->head_size = h->local.head_size;
    if (!h->config.has_experts) h->experts.count = 0;
    if (h->config.rope_type == ROPE_NONE) h->config.rotary_share = 1;
    h->experts.fused = true;
    h->slides[h->n_layers - 1] = false;
    for (int i = 0; i < h->n_layers; i++) {
        if (h->config.double_wide && i >= first_kv_shared(h)) h->each.ffn_width[i] *= 2;
        if (h->config.global_kv_heads && !h->slides[i])
            h->each.kv_heads[i] = h->config.global_kv_heads;
    }
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    if (!h->attention_scale) h->attention_scale = 1;
    h->normed_values = true;
    h->layer_input.total = h->n_layers * h->layer_input.width;
    if (h->pictures.pad_token < 0 || h->pictures.pad_token >= h->vocab)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "pad_token_id: %d is outside the vocabulary of %d tokens",
                    h->pictures.pad_token, h->vocab);
    if (!h->local.value_size) h->local.value_size = h->local.head_size;
    if (!h->local.rope_dims) h->local.rope_dims = h->local.head_size;
    if (h->local.rope_dims % 2 == 0 && h->local.rope_dims <= h->local.head_size) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "rope cannot turn %d dimensions of a sliding head of %d",
                h->local.rope_dims, h->local.head_size);
}

QuernStatus qn_gemma4_vary(Hyper *h, int layer, QuernError *err) {
    h->ffn_width = h->each.ffn_width[layer];
    h->n_kv_heads = h->each.kv_heads[layer];
    if (!h->pictures.two_way) h->pictures.two_way = usual_two_way(h);
    if (h->slides[layer]) {
        h->head_size = h->local.head_size;
        h->value_size = h->local.value_size;
    }
    if (h->family->assists) {
        h->layers_back = 1; /* to a cache of its target */
    } else if (layer >= first_kv_shared(h)) {
        int owner = first_kv_shared(h) - 1;
        while (owner >= 0 && h->slides[owner] != h->slides[layer]) owner--;
        if (owner < 0)
            return FAIL(err, QUERN_ERR_FORMAT, "layer %d has no earlier one to share a cache with",
                        layer);
        h->layers_back = layer - owner;
    }
    return qn_settle_heads(h, err);
}

const Trait qn_gemma4_own = {params, tensors, presence, .settle = settle};

const Family qn_gemma4 = {
    .name = "gemma4",
    .types = {{"gemma4|gemma4_text", defaults, qn_gemma4_adjust, .rope = qn_gemma4_rope},
              {"gemma4_unified|gemma4_unified_text", unified_defaults, qn_gemma4_adjust,
               .rope = qn_gemma4_rope}},
    .defaults = qn_gemma4_defaults,
    .prefix = TEXT_PREFIXES,
    .ignored = {"vision_tower.*", "audio_tower.*", "embed_vision.*", "embed_audio.*",
                "vision_embedder.*"},
    .respell = qn_gemma4_respell,
    .traits = {GEMMA4_TRAITS},
    .vary = qn_gemma4_vary,
    .activation = ACT_GELU_TANH,
    .forward = forward,
};
