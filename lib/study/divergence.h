/* Softmax and KL divergence over a row of logits, in natural logarithms. Nothing is allocated or
 * shared, so give each thread its own rows. Results have the same bits on every CPU. */
#pragma once

#include "base/common.h"

/* llama.cpp leaves tokens with a log-probability at or below this out of a divergence. */
#define KL_CUTOFF (-16.0f)

/* Token i has the log-probability logits[i] - norm. */
typedef struct Softmax {
    const float *logits;
    int32_t size;
    int32_t top; /* the first of the likeliest */
    double norm; /* not finite if a logit is NaN or plus infinity */
} Softmax;

Softmax qn_softmax(const float *logits, int32_t size);

static inline double log_probability(const Softmax *s, int32_t token) {
    return s->logits[token] - s->norm;
}

/* The sum of P (ln P - ln Q), with P from `base`, over the tokens whose ln P is above `cutoff`.
 * -INFINITY takes them all. Equal rows give exactly 0. */
double qn_kl_divergence(const Softmax *base, const Softmax *tested, float cutoff);

/* Writes each token's probability to the power `power`, or 0 where ln P is not above KL_CUTOFF. */
void qn_probabilities(const Softmax *s, float power, float *out);
