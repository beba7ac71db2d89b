/* Kernels of the CPU's own ops that training runs too, on one row in the host's memory. Any thread
 * may call them, and each instruction set gives the scalar path's bits. */
#pragma once

#include "graph/backend.h"

/* The weights are given as floats, in the place of the norm's own. `bias` may be NULL. */
void qn_row_norm(const Device *cpu, float *out, const float *in, int n, Norm norm,
                 const float *weight, const float *bias);

/* RoPE at one position. */
typedef struct Rotation {
    float cosines[MAX_HEAD_SIZE / 2], sines[MAX_HEAD_SIZE / 2];
    int n_pairs;
    bool adjacent;
} Rotation;

/* Fills in the cosines and sines. */
void qn_row_angles(const Device *cpu, Rotation *rotation, const float *frequencies, int position,
                   float scale);
void qn_row_rotate(const Device *cpu, float *head, const Rotation *rotation);
