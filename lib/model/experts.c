/* Mixtures of experts: their traits, and the block that runs them. */
#include <math.h>

#include "model/builder.h"

static ValueId build_routes(Builder *b, ValueId x) {
    const Hyper *h = b->h;
    const bool own_norm = qn_has(b, ROUTER_NORM); /* Gemma's, which gives vectors of length one */
    const bool sigmoid = h->experts.gating == GATING_SIGMOID;
    const Linear router = {.in = x,
                           .norm = qn_norm(b, own_norm ? ROUTER_NORM : FFN_NORM),
                           .parts = {qn_part(b, ROUTER)},
                           .scale = own_norm ? (float)(1 / sqrt(h->width)) : 0};
    Route route = {.in = qn_linear(b->g, "ffn_router", router),
                   .n_chosen = h->experts.n_chosen,
                   .scoring = sigmoid ? SCORE_SIGMOID : SCORE_SOFTMAX,
                   .normalized = h->experts.normalized,
                   .scale = h->experts.scale,
                   .n_groups = h->experts.n_groups,
                   .n_open_groups = h->experts.n_open_groups,
                   .n_summed = sigmoid ? 2 : 1};
    if (h->residual_scale) route.scale = h->residual_scale * (route.scale ? route.scale : 1);
    route.selection_bias = qn_weight(b, SELECTION_BIAS);
    route.expert_scales = qn_weight(b, EXPERT_SCALES);
    /* A softmax that is normalized after choosing is a softmax of the chosen. */
    if (!sigmoid && route.normalized && !route.selection_bias) {
        route.scoring = SCORE_SOFTMAX_CHOSEN;
        route.normalized = false;
    }
    return qn_route(b->g, "ffn_routes", route);
}

static ValueId shared_expert(Builder *b, ValueId x, ValueId residual) {
    Linear down = {.scale = b->h->residual_scale, .residual = residual};
    if (qn_has(b, SHARED_ROUTER)) {
        const Linear router = {.in = x,
                               .norm = qn_norm(b, FFN_NORM),
                               .parts = {qn_part(b, SHARED_ROUTER)},
                               .activation = ACT_SIGMOID};
        down.times = qn_linear(b->g, "ffn_weight", router);
    }
    down.in = qn_linear(b->g, "ffn_hidden",
                        qn_widening(b, x, FFN_NORM, SHARED_GATE, SHARED_UP, SHARED_UP));
    down.parts[0] = qn_part(b, SHARED_DOWN);
    return qn_linear(b->g, "ffn_out", down);
}

static ValueId chosen_experts(Builder *b, ValueId x, Role norm, ValueId routes, ValueId residual) {
    const Experts up = {.linear =
                            qn_widening(b, x, norm, EXPERTS_GATE, EXPERTS_UP, EXPERTS_GATE_UP),
                        .routes = routes};
    const ValueId hidden = qn_experts(b->g, "experts_hidden", up);
    const Linear down = {.in = hidden, .parts = {qn_part(b, EXPERTS_DOWN)}, .residual = residual};
    return qn_experts(b->g, "experts_out",
                      (Experts){.linear = down, .routes = routes, .combined = true});
}

ValueId qn_experts_block(Builder *b, ValueId x, ValueId residual) {
    if (qn_has(b, SHARED_UP)) residual = shared_expert(b, x, residual);
    const ValueId routes = build_routes(b, x);
    const Role norm = qn_has(b, EXPERTS_NORM) ? EXPERTS_NORM : FFN_NORM;
    if (!qn_has(b, EXPERTS_TO_LATENT)) return chosen_experts(b, x, norm, routes, residual);

    const Linear in = {.in = x, .norm = qn_norm(b, norm), .parts = {qn_part(b, EXPERTS_TO_LATENT)}};
    const ValueId latent = chosen_experts(b, qn_linear(b->g, "experts_in", in), 0, routes, 0);
    const Linear out = {
        .in = latent, .parts = {qn_part(b, EXPERTS_FROM_LATENT)}, .residual = residual};
    return qn_linear(b->g, "experts_widened", out);
}

ValueId qn_feed_forward(Builder *b, ValueId x, ValueId residual) {
    return (qn_has(b, ROUTER) ? qn_experts_block : qn_ffn_block)(b, x, residual);
}

bool qn_has_experts(const Hyper *h, int layer) {
    return h->experts.count && layer >= h->experts.n_dense && !h->experts.none_in[layer];
}

static bool has_role(const Hyper *h, Role role) {
    switch (role) {
    case EXPERTS_GATE: return !h->experts.fused && !h->family->ungated;
    case EXPERTS_UP: return !h->experts.fused;
    case EXPERTS_GATE_UP: return h->experts.fused;
    case EXPERTS_TO_LATENT:
    case EXPERTS_FROM_LATENT: return h->experts.latent_width;
    case SHARED_GATE: return h->experts.shared_width && !h->family->ungated;
    case SHARED_ROUTER:
    case SHARED_UP:
    case SHARED_DOWN: return h->experts.shared_width;
    default: return true;
    }
}

Presence qn_experts_presence(const Hyper *h, int layer, Role role) {
    return qn_has_experts(h, layer) && has_role(h, role) ? NEEDED : ABSENT;
}

static const Param mixture_params[] = {
    {PARAM(experts.count), "expert_count", "num_local_experts|num_experts", 0, 0, MAX_EXPERTS},
    {PARAM(experts.n_chosen), "expert_used_count", "num_experts_per_tok", 0, 0, MAX_EXPERTS},
    {PARAM(experts.width), "expert_feed_forward_length", "moe_intermediate_size", 0, 0, MAX_WIDTH},
    {PARAM(experts.normalized), "expert_weights_norm|norm_top_k_prob", NULL, true},
    {0},
};

/* Saved one by one under Qwen's names or Mixtral's, or stacked. */
#define EXPERT(qwen, mixtral, stacked)                                                             \
    "layers.#.mlp.experts.@." qwen "|layers.#.block_sparse_moe.experts.@." mixtral                 \
    "|layers.#.mlp.experts." stacked "$|layers.#.experts." stacked "$"

static const TensorRow mixture_tensors[] = {
    {ROUTER, "blk.#.ffn_gate_inp", "layers.#.mlp.gate|layers.#.block_sparse_moe.gate",
     MATRIX(width, experts.count), KEEP_F32},
    {EXPERTS_GATE, "blk.#.ffn_gate_exps", EXPERT("gate_proj", "w1", "gate_up_proj"),
     STACK(experts.in_width, experts.width), FIRST_OF_TWO},
    {EXPERTS_UP, "blk.#.ffn_up_exps", EXPERT("up_proj", "w3", "gate_up_proj"),
     STACK(experts.in_width, experts.width), SECOND_OF_TWO},
    {EXPERTS_GATE_UP, "blk.#.ffn_gate_up_exps", "layers.#.experts.gate_up_proj$",
     STACK(experts.in_width, experts.double_width)},
    {EXPERTS_DOWN, "blk.#.ffn_down_exps", EXPERT("down_proj", "w2", "down_proj"),
     STACK(experts.width, experts.in_width)},
    {0},
};

static QuernStatus inspect_mixture(Hyper *h, const Gguf *gguf, QuernError *err) {
    (void)err;
    h->experts.fused = !h->family->ungated && qn_any_layer_has(h, gguf, "ffn_gate_up_exps");
    return QUERN_OK;
}

static QuernStatus settle_mixture(Hyper *h, QuernError *err) {
    if (!h->experts.count) {
        h->experts.n_chosen = h->experts.width = 0;
        h->experts.fused = false;
        return QUERN_OK;
    }
    if (h->experts.n_chosen < 1 || h->experts.n_chosen > h->experts.count)
        return FAIL(err, QUERN_ERR_FORMAT, "a token cannot use %d of %d experts",
                    h->experts.n_chosen, h->experts.count);
    if (!h->experts.width) h->experts.width = h->ffn_width;
    if (!h->experts.width) return FAIL(err, QUERN_ERR_FORMAT, "the experts have no width");
    h->experts.double_width = 2 * h->experts.width;
    h->experts.in_width = h->experts.latent_width ? h->experts.latent_width : h->width;
    if (MAX(h->experts.in_width, h->experts.double_width) > MAX_VOCAB / h->experts.count)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%d experts have more than %d rows in all",
                    h->experts.count, MAX_VOCAB);
    return QUERN_OK;
}

const Trait qn_mixture = {mixture_params, mixture_tensors, qn_experts_presence,
                          .inspect = inspect_mixture, .settle = settle_mixture};

static const Param routing_params[] = {
    {PARAM(experts.count), "expert_count", "n_routed_experts|num_local_experts|num_experts", 0, 0,
     MAX_EXPERTS},
    {PARAM(experts.n_dense), "leading_dense_block_count", "first_k_dense_replace|num_dense_layers",
     0, 0, MAX_LAYERS, KEY_USUAL},
    {PARAM(experts.n_shared), "expert_shared_count", "n_shared_experts", 0, 0, MAX_EXPERTS,
     KEY_USUAL},
    {PARAM(experts.gating), "expert_gating_func", NULL, GATING_UNSET, GATING_UNSET, GATING_SIGMOID,
     KEY_USUAL},
    {CHOICE(config.sigmoid_scores), NULL, "scoring_func", .choices = "softmax|sigmoid"},
    {PARAM(experts.normalized), "expert_weights_norm", "norm_topk_prob", false, .need = KEY_USUAL},
    {PARAM(experts.scale), "expert_weights_scale", "routed_scaling_factor", 1, 0, 1e3, KEY_USUAL},
    {PARAM(experts.n_groups), "expert_group_count", "n_group", 0, 0, MAX_EXPERTS},
    {PARAM(experts.n_open_groups), "expert_group_used_count", "topk_group", 0, 0, MAX_EXPERTS},
    {ONLY(INT), NULL, "moe_layer_freq", 1, 1, 1},
    {0},
};

static const TensorRow routing_tensors[] = {
    {SELECTION_BIAS, "blk.#.exp_probs_b.bias$", "layers.#.mlp.gate.e_score_correction_bias$",
     VECTOR(experts.count), OPTIONAL},
    {0},
};

static QuernStatus convert_routing(Hyper *h, QuernError *err) {
    if (!h->experts.gating)
        h->experts.gating = h->config.sigmoid_scores ? GATING_SIGMOID : GATING_SOFTMAX;
    /* A GGUF would take it for 1. */
    if (!h->experts.scale)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "routed_scaling_factor: 0 is not supported");
    return QUERN_OK;
}

static QuernStatus settle_routing(Hyper *h, QuernError *err) {
    const int n_groups = h->experts.n_groups, n_open = h->experts.n_open_groups;
    if (!h->experts.count || n_groups <= 1 || n_open == n_groups) {
        h->experts.n_groups = h->experts.n_open_groups = 0;
        return QUERN_OK;
    }
    const int size = h->experts.count / n_groups;
    if (size < 2 || size * n_groups != h->experts.count)
        return FAIL(err, QUERN_ERR_FORMAT, "%d experts do not form %d equal groups of two or more",
                    h->experts.count, n_groups);
    if (n_open > n_groups || h->experts.n_chosen > n_open * size)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "a token cannot use %d experts from %d of %d groups of %d", h->experts.n_chosen,
                    n_open, n_groups, size);
    return QUERN_OK;
}

const Trait qn_routing = {routing_params, routing_tensors, qn_experts_presence, convert_routing,
                          .settle = settle_routing};

#define SHARED(name) "layers.#.mlp.shared_experts." name "|layers.#.mlp.shared_expert." name

static const TensorRow shared_tensors[] = {
    {SHARED_GATE, "blk.#.ffn_gate_shexp", SHARED("gate_proj"), MATRIX(width, experts.shared_width)},
    {SHARED_UP, "blk.#.ffn_up_shexp", SHARED("up_proj"), MATRIX(width, experts.shared_width)},
    {SHARED_DOWN, "blk.#.ffn_down_shexp", SHARED("down_proj"), MATRIX(experts.shared_width, width)},
    {0},
};

static QuernStatus settle_shared(Hyper *h, QuernError *err) {
    if (!h->experts.shared_width) h->experts.shared_width = h->experts.n_shared * h->experts.width;
    if (h->experts.shared_width <= MAX_WIDTH) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%d shared experts are wider than %d in all",
                h->experts.n_shared, MAX_WIDTH);
}

const Trait qn_shared_expert = {
    .tensors = shared_tensors, .presence = qn_experts_presence, .settle = settle_shared};
