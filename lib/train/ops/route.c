/* The route op. The choice of experts has no gradient, but their weights do. */
#include "train/ops/ops.h"

static OpNeeds needs(const Pass *p, const Op *op) {
    return (OpNeeds){.space = width_of(p, op->route.in), .reads = {op->route.in, op->out}};
}

/* A softmax that is normalized after choosing is a softmax of the chosen. */
static bool is_among_chosen(const Route *route) {
    return route->scoring == SCORE_SOFTMAX_CHOSEN || route->normalized;
}

/* Leaves the softmax in the thread's space: for each expert, or for each choice. */
static void find_scores(PassRow r) {
    const Route *route = &r.p->op->route;
    const float *logits = value(r, route->in), *chosen = value(r, r.p->op->out) + route->n_chosen;
    const bool among_chosen = is_among_chosen(route);
    const int n = among_chosen ? route->n_chosen : width_of(r.p, route->in);
    for (int i = 0; i < n; i++) r.space[i] = logits[among_chosen ? (int)chosen[i] : i];
    scale_by(r.space, 1 / qn_train_exp(r.p->trainer, r.space, n, logits[(int)chosen[0]]), n);
}

/* Best first, with ties going to the lower index. Even NaNs leave the indexes distinct. */
static void choose(float *chosen, int n_chosen, const float *logits, int n_experts) {
    for (int expert = 0; expert < n_experts; expert++) {
        int at = MIN(expert, n_chosen);
        for (; at && logits[expert] > logits[(int)chosen[at - 1]]; at--)
            if (at < n_chosen) chosen[at] = chosen[at - 1];
        if (at < n_chosen) chosen[at] = (float)expert;
    }
}

static void forward_row(PassRow r) {
    const Route *route = &r.p->op->route;
    const float *scales = vector_of(r.p, route->expert_scales);
    float *weights = value(r, r.p->op->out), *chosen = weights + route->n_chosen;
    choose(chosen, route->n_chosen, value(r, route->in), width_of(r.p, route->in));
    find_scores(r);
    for (int i = 0; i < route->n_chosen; i++) {
        const int expert = (int)chosen[i];
        const float score = r.space[is_among_chosen(route) ? i : expert];
        weights[i] = score * (scales ? scales[expert] : 1) * route->scale;
    }
}

/* A logit raises its own weight in proportion, and lowers them all by its score. */
static void backward_row(PassRow r) {
    const Route *route = &r.p->op->route;
    const float *weights = value(r, r.p->op->out), *chosen = weights + route->n_chosen;
    const float *d_weights = gradient(r, r.p->op->out);
    const float all = dot(weights, d_weights, route->n_chosen);
    float *d_logits = gradient(r, route->in);
    find_scores(r);
    for (int i = 0; i < route->n_chosen; i++) {
        const float lowered = is_among_chosen(route) ? r.space[i] * all : 0;
        d_logits[(int)chosen[i]] += weights[i] * d_weights[i] - lowered;
    }
    if (!is_among_chosen(route)) add_scaled(d_logits, r.space, -all, width_of(r.p, route->in));
}

const TrainOp qn_route_steps = {
    .needs = needs, .forward_row = forward_row, .backward_row = backward_row};
