/* More ways to sample than quern.h promises. */
#pragma once

#include "base/error.h"
#include "base/text.h"

typedef struct Matcher Matcher;

typedef struct LogitBias {
    int32_t id;
    float bias; /* -INFINITY bans the token; two for one token add up */
} LogitBias;

/* They always run in this order, after the biases. */
typedef enum SamplerStage {
    STAGE_PENALTIES = 1,
    STAGE_TOP_K = 2,
    STAGE_TOP_P = 4,
    STAGE_MIN_P = 8,
    STAGE_INFILL = 16,      /* only where it is asked for */
    STAGE_TEMPERATURE = 32, /* without it the draw is at a temperature of 1 */
} SamplerStage;

/* Adds the next of a list of samplers, by llama.cpp's name or letter. Refuses another order. */
QuernStatus qn_add_sampler(unsigned *stages, Text name, QuernError *err);
const char *qn_sampler_name(SamplerStage stage);

typedef struct Sampling {
    QuernSamplerParams base;

    /* Taken from the logit of a token in the repeat window: once, and for each time it is there. */
    float presence_penalty, frequency_penalty;
    const LogitBias *biases; /* copied */
    size_t n_biases;

    const QuernVocab *vocab; /* borrowed; bans what it suppresses, and the next two need it */
    bool ignore_eos;
    bool infill; /* a stage before the temperature, which ends the text rather than guess */

    unsigned skipped; /* SamplerStages to leave out, whatever their parameters */

    Matcher *matcher; /* borrowed; or NULL */
} Sampling;

/* The size of the arrays that a Sampling points to. The second moves them to a block of that size,
 * aligned as a pointer is, and returns its end. */
size_t qn_sampling_bytes(const Sampling *sampling);
void *qn_sampling_copy(Sampling *sampling, void *block);

QuernStatus qn_sampler_new(QuernSampler **sampler, int32_t vocab_size, const Sampling *sampling,
                           QuernError *err);

/* Says that so many more tokens have been taken out of the history, as by a context shift. The
 * noise of a draw goes by the position in the whole text, and would otherwise repeat. */
void qn_sampler_drop(QuernSampler *sampler, size_t n_dropped);

/* Picks what quern_sample() would if all that the matcher refuses were banned, and moves the
 * matcher past it. So call it once for each token of the text, in order, as qn_speculate() does;
 * quern_sample() itself knows nothing of the matcher. Fails if the matcher allows no token. */
QuernStatus qn_sample_next(QuernSampler *sampler, const float *logits, const int32_t *history,
                           size_t n_history, int32_t *token, QuernError *err);

typedef struct TokenLogprob {
    int32_t id;
    float logprob; /* finite */
} TokenLogprob;

/* Writes the logprobs of `token`, and then those of the n_best likeliest, which the vocabulary must
 * have. */
void qn_token_logprobs(const float *logits, int32_t vocab_size, int32_t token,
                       TokenLogprob *logprobs, int32_t n_best);
