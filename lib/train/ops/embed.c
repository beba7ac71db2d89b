/* The embed op. An adapter's A has a short row for each token, which its B widens. */
#include "train/ops/projection.h"

enum { LOW, D_LOW }; /* temporary: the tokens' rows of A */

static OpNeeds needs(const Pass *p, const Op *op) {
    const int rank = p->pairs[op->embed.tokens].rank;
    return (OpNeeds){.temps = {[LOW] = rank, [D_LOW] = rank}, .space = width_of(p, op->out)};
}

static void look_up_low(PassRow r) {
    const TrainedPair *pair = &r.p->pairs[r.p->op->embed.tokens];
    copy(temp(r, LOW), pair->a + (size_t)r.p->batch->tokens[r.index] * pair->rank, pair->rank);
    clear(temp(r, D_LOW), pair->rank);
}

static void forward_row(PassRow r) {
    const Pass *p = r.p;
    const Embed *e = &p->op->embed;
    const int width = width_of(p, p->op->out);
    float *out = value(r, p->op->out);
    qn_train_lookup(p->trainer, p->weights[e->tokens], p->batch->tokens[r.index], out);
    scale_by(out, e->scale, width);
    if (!e->positions) return;
    qn_train_lookup(p->trainer, p->weights[e->positions], p->places[r.index].position, r.space);
    add(out, r.space, width);
}

static Widening widening_of(const Pass *p) {
    const TrainedPair *pair = &p->pairs[p->op->embed.tokens];
    return (Widening){.b = pair->b,
                      .d_b = pair->d_b,
                      .scale = p->op->embed.scale * pair->scale,
                      .low = temp_rows(p, LOW),
                      .rank = pair->rank,
                      .width = width_of(p, p->op->out),
                      .n_rows = p->batch->n_rows};
}

static QuernStatus forward(Pass *p) {
    qn_each_row(p, p->batch->n_rows, forward_row, NULL);
    if (!p->pairs[p->op->embed.tokens].rank) return QUERN_OK;
    qn_each_row(p, p->batch->n_rows, look_up_low, NULL);
    return qn_widen(p, widening_of(p), values_of(p, p->op->out));
}

static QuernStatus backward(Pass *p) {
    const TrainedPair *pair = &p->pairs[p->op->embed.tokens];
    const int n_rows = p->batch->n_rows;
    const Observation seen = {.op = p->op, .n_rows = n_rows, .out = gradients_of(p, p->op->out)};
    if (p->observer) return p->observer->see(p->observer->arg, &seen, p->err);
    qn_each_row(p, n_rows, look_up_low, NULL);
    TRY(qn_widen_backward(p, widening_of(p), temp_rows(p, D_LOW), gradients_of(p, p->op->out)));
    /* On one thread, since a token may come twice. */
    for (int row = 0; row < n_rows; row++)
        add(pair->d_a + (size_t)p->batch->tokens[row] * pair->rank,
            row_of(temp_rows(p, D_LOW), row), pair->rank);
    return QUERN_OK;
}

const TrainOp qn_embed_steps = {.needs = needs, .forward = forward, .backward = backward};
