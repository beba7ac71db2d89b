/* The blocks that decoders are made of. */
#include <math.h>

#include "model/pooling.h"

/* 0 if that layer has none, which qn_attend() refuses. */
static CacheId earlier_cache(Builder *b) {
    if (b->target) return qn_target_cache(b);
    if (b->h->layers_back > b->layer) return 0;
    const Layer *owner = &b->g->layers[b->layer - b->h->layers_back];
    return owner->first_cache < owner->end_cache ? owner->first_cache : 0;
}

ValueId qn_build_scaled_embeddings(Builder *b, float table_scale) {
    const Hyper *h = b->h;
    const Embed op = {.tokens = qn_weight(b, TOKEN_EMBD), .scale = table_scale};
    const ValueId x = qn_embed(b->g, "embeddings", op);
    b->g->supply = (Supply){.n_parts = 1 + h->pictures.n_deepstack,
                            .values = {x},
                            .scale = h->embedding_scale,
                            .token = h->pictures.pad_token};
    return x;
}

ValueId qn_build_embeddings(Builder *b) {
    return qn_build_scaled_embeddings(b, b->h->embedding_scale);
}

Linear qn_narrowing(Builder *b, ValueId in, Role role, ValueId residual) {
    Linear op = qn_scaled_product(b, in, role, b->h->residual_scale);
    op.residual = residual;
    return op;
}

/* An encoder's window is centred on the query. */
static int layer_window(const Builder *b) {
    const Hyper *h = b->h;
    if (!h->slides[b->layer] || !h->window) return 0;
    return h->family->encoder ? h->window / 2 + 1 : h->window;
}

static bool sees_joined(const Builder *b) {
    const Hyper *h = b->h;
    if (b->target || h->family->encoder) return false;
    return h->pictures.two_way == TWO_WAY_ALL ||
           (h->pictures.two_way == TWO_WAY_SLIDING && h->slides[b->layer]);
}

ValueId qn_build_attention(Builder *b, ValueId qkv, Rope rope) {
    const Hyper *h = b->h;
    const Heads heads = {h->n_heads, h->n_kv_heads, h->head_size, h->value_size};
    RopeStore store = {.in = qkv,
                       .heads = heads,
                       .query_norm = qn_norm(b, ATTN_Q_NORM),
                       .rope = rope,
                       .gated = h->gated_queries};
    if (h->layers_back) {
        store.heads.n_kv = 0;
    } else {
        store.key_norm = qn_norm(b, ATTN_K_NORM);
        if (h->normed_values) store.value_norm = qn_plain_norm(b, h->value_size, h->epsilon);
    }
    /* A tower reads a layer's keys and values only once, so all its layers use the first's cache.
     */
    const CacheId reused = h->family->tower && b->layer ? 1 : 0;
    const ValueId queries = qn_rope_store_in(b->g, "attn_query", reused, store);
    if (!queries) return 0;
    const CacheId cache = h->layers_back ? earlier_cache(b) : qn_cache_of(b->g, queries);
    const Attend attend = {
        .in = queries,
        .heads = heads,
        .scale = h->attention_scale ? h->attention_scale : (float)(1 / sqrt(h->head_size)),
        .window = layer_window(b),
        .bidirectional = h->family->encoder,
        .sees_joined = sees_joined(b),
        .sinks = qn_weight(b, ATTN_SINKS),
        .gates = h->gated_queries ? qkv : 0,
        .score_limit = h->score_limit,
        .growth = h->scale_growth,
        .growth_step = h->scale_growth ? h->rope.original_context : 0,
    };
    return qn_attend(b->g, "attn_heads", cache, attend);
}

ValueId qn_attention_block(Builder *b, ValueId x, Rope rope, ValueId residual) {
    const bool apart = qn_has(b, ATTN_Q);
    Linear qkv = {
        .in = x, .norm = qn_norm(b, ATTN_NORM), .parts = {qn_part(b, apart ? ATTN_Q : ATTN_QKV)}};
    if (apart && !b->h->layers_back) {
        qkv.parts[1] = qn_part(b, ATTN_K);
        qkv.parts[2] = qn_part(b, qn_has(b, ATTN_V) ? ATTN_V : ATTN_K);
    }
    const ValueId heads = qn_build_attention(b, qn_linear(b->g, "attn_qkv", qkv), rope);
    return qn_linear(b->g, "attn_out", qn_narrowing(b, heads, ATTN_OUTPUT, residual));
}

Linear qn_widening(Builder *b, ValueId x, Role norm, Role gate, Role up, Role both) {
    const Family *family = b->h->family;
    const bool apart = qn_has(b, gate);
    Linear op = {.in = x,
                 .norm = qn_norm(b, norm),
                 .parts = {qn_part(b, family->ungated ? up
                                      : apart         ? gate
                                                      : both)},
                 .activation = family->activation ? family->activation : ACT_SILU,
                 .curve = family->curve,
                 .gated = !family->ungated};
    if (apart) op.parts[1] = qn_part(b, up);
    return op;
}

ValueId qn_ffn_hidden(Builder *b, ValueId x) {
    return qn_linear(b->g, "ffn_hidden", qn_widening(b, x, FFN_NORM, FFN_GATE, FFN_UP, FFN_UP));
}

ValueId qn_ffn_block(Builder *b, ValueId x, ValueId residual) {
    const ValueId hidden = qn_ffn_hidden(b, x);
    return qn_linear(b->g, "ffn_out", qn_narrowing(b, hidden, FFN_DOWN, residual));
}

ValueId qn_add_normed(Builder *b, const char *name, ValueId result, Role norm, ValueId residual) {
    return qn_normalize(b->g, name,
                        (Normalize){.in = result, .norm = qn_norm(b, norm), .residual = residual});
}

ValueId qn_build_logits(Builder *b, ValueId x) {
    if (!qn_source_predicts(b->source)) return qn_build_vectors(b, x);
    const Hyper *h = b->h;
    const Norm norm = qn_norm(b, OUTPUT_NORM);
    Linear op = qn_scaled_product(b, x, OUTPUT, h->logit_divisor ? 1 / h->logit_divisor : 0);
    op.norm = norm;
    op.activation = h->logit_limit ? ACT_TANH : ACT_NONE;
    op.curve.limit = h->logit_limit;
    if (!op.parts[0].weight) op.parts[0].weight = qn_weight(b, TOKEN_EMBD);
    return qn_linear(b->g, "logits", op);
}
