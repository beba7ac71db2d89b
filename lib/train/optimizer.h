/* AdamW, SGD and clipping as PyTorch defines them, and the rate's schedules as transformers does.
 * They use only correctly rounded operations, so they give the same bits on every CPU. */
#pragma once

#include "base/common.h"

enum { OPTIMIZER_ADAMW, OPTIMIZER_SGD };

typedef struct Optimizer {
    int32_t kind;
    float weight_decay;
    float beta1, beta2, epsilon; /* AdamW's */
    float momentum;              /* SGD's */
    float max_norm;              /* of the whole gradient; 0 for no limit */
} Optimizer;

/* How many floats it keeps for each value. They start at zero. */
static inline size_t count_moments(const Optimizer *o) {
    return o->kind == OPTIMIZER_ADAMW ? 2 : 1;
}

/* It is finite just if every one of them is. */
double qn_euclidean_norm(const float *x, size_t count);

typedef struct Update {
    int32_t step; /* from 1 */
    double rate, gradient_norm;
    const float *gradients;
    float *values, *moments;
    size_t count;
} Update;

void qn_optimize(const Optimizer *o, const Update *update);

enum { DECAY_COSINE, DECAY_LINEAR, DECAY_NONE };

typedef struct RateSchedule {
    int32_t decay, n_warmup, n_steps;
    float peak, least;
} RateSchedule;

/* The rate of the step that follows `n_done` others. A warm-up starts at 0. */
double qn_scheduled_rate(const RateSchedule *s, int32_t n_done);
