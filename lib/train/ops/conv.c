/* The conv op. No tap reaches outside its text. */
#include "train/ops/ops.h"

enum { SUMS }; /* saved, before the SiLU */

static OpNeeds needs(const Pass *p, const Op *op) {
    const int width = width_of(p, op->out);
    return (OpNeeds){.saved = {[SUMS] = width}, .space = 2 * (size_t)width};
}

/* The factors of the row that lies this far back. */
static const float *tap(const Pass *p, int back) {
    const Conv *c = &p->op->conv;
    return vector_of(p, c->taps) + (size_t)(c->n_taps - 1 - back) * width_of(p, c->in);
}

static void forward_row(PassRow r) {
    const Conv *c = &r.p->op->conv;
    const int width = width_of(r.p, c->in);
    float *sums = saved(r, SUMS);
    clear(sums, width);
    for (int back = MIN(c->n_taps - 1, r.p->places[r.index].position); back >= 0; back--)
        add_product(sums, tap(r.p, back), row_of(values_of(r.p, c->in), r.index - back), width);
    qn_train_activate(r.p->trainer, value(r, r.p->op->out), NULL, sums, width, ACT_SILU,
                      (Curve){0});
}

static void silu_backward_row(PassRow r) {
    const int width = width_of(r.p, r.p->op->out);
    float *slopes = r.space + width;
    qn_train_activate(r.p->trainer, r.space, slopes, saved(r, SUMS), width, ACT_SILU, (Curve){0});
    multiply(gradient(r, r.p->op->out), slopes, width);
}

static void taps_backward_row(PassRow r) {
    const Conv *c = &r.p->op->conv;
    const TextPlace place = r.p->places[r.index];
    const FloatRows d_sums = gradients_of(r.p, r.p->op->out);
    for (int on = 0; on < MIN(c->n_taps, place.length - place.position); on++)
        add_product(gradient(r, c->in), tap(r.p, on), row_of(d_sums, r.index + on),
                    width_of(r.p, c->in));
}

static QuernStatus backward(Pass *p) {
    qn_each_row(p, p->batch->n_rows, silu_backward_row, NULL);
    qn_each_row(p, p->batch->n_rows, taps_backward_row, NULL);
    return QUERN_OK;
}

const TrainOp qn_conv_steps = {.needs = needs, .forward_row = forward_row, .backward = backward};
