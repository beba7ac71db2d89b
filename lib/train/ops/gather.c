/* The gather op. */
#include "train/ops/ops.h"

static OpNeeds needs(const Pass *p, const Op *op) {
    (void)p, (void)op;
    return (OpNeeds){0};
}

static void forward_row(PassRow r) {
    const Gather *g = &r.p->op->gather;
    const float *order = vector_of(r.p, g->order), *in = value(r, g->in);
    float *out = value(r, r.p->op->out);
    for (int i = 0; i < width_of(r.p, r.p->op->out) / g->size; i++)
        copy(out + i * g->size, in + (int)order[i] * g->size, g->size);
}

static void backward_row(PassRow r) {
    const Gather *g = &r.p->op->gather;
    const float *order = vector_of(r.p, g->order), *d_out = gradient(r, r.p->op->out);
    float *d_in = gradient(r, g->in);
    for (int i = 0; i < width_of(r.p, r.p->op->out) / g->size; i++)
        add(d_in + (int)order[i] * g->size, d_out + i * g->size, g->size);
}

const TrainOp qn_gather_steps = {
    .needs = needs, .forward_row = forward_row, .backward_row = backward_row};
