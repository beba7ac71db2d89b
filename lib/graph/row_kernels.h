/* The small steps of training that the CPU's back end provides, each for one token. Any thread may
 * call them, and each instruction set gives the scalar path's bits. */
#pragma once

#include "graph/gradients.h"

/* With the bits of the ops' own norms. The weights are given as floats; `bias` may be NULL. */
void qn_train_norm(const Trainer *t, float *out, const float *in, int n, Norm norm,
                   const float *weight, const float *bias);

/* RoPE at one position. */
typedef struct Rotation {
    float cosines[MAX_HEAD_SIZE / 2], sines[MAX_HEAD_SIZE / 2];
    int n_pairs;
    bool adjacent;
} Rotation;

/* The first fills in the cosines and sines. */
void qn_train_angles(const Trainer *t, Rotation *rotation, const float *frequencies, int position,
                     float scale);
void qn_train_rotate(const Trainer *t, float *head, const Rotation *rotation);

/* For a state of [size][SPAN]: state = decay * state + a b'; and out = state'x. */
void qn_train_update(const Trainer *t, float *state, int size, float decay, const float *a,
                     const float b[SPAN]);
void qn_train_recall(const Trainer *t, float out[SPAN], const float *state, int size,
                     const float *x);
