#include "graph/row_kernels.h"
#include "train.h"

void qn_train_norm(const Trainer *t, float *out, const float *in, int n, Norm norm,
                   const float *weight, const float *bias) {
    t->inference->norm(out, in, n, &(NormArgs){weight, bias, norm.centered, norm.epsilon});
}

void qn_train_angles(const Trainer *t, Rotation *r, const float *frequencies, int position,
                     float scale) {
    t->inference->angles(r->cosines, r->sines, frequencies, r->n_pairs, position, scale);
}

void qn_train_rotate(const Trainer *t, float *head, const Rotation *r) {
    t->inference->rotate(head, r->cosines, r->sines, r->n_pairs, r->adjacent);
}

void qn_train_update(const Trainer *t, float *state, int size, float decay, const float *a,
                     const float b[SPAN]) {
    t->kernels.update(state, size, decay, a, b);
}

void qn_train_recall(const Trainer *t, float out[SPAN], const float *state, int size,
                     const float *x) {
    t->kernels.recall(out, state, size, x);
}
