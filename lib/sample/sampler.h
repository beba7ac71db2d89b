/* More ways to sample than quern.h promises. */
#pragma once

#include "base/error.h"
#include "base/text.h"

typedef struct Matcher Matcher;

typedef struct LogitBias {
    int32_t id;
    float bias; /* -INFINITY bans the token; two for one token add up */
} LogitBias;

/* In their usual order, which has neither infill nor adaptive-p. The biases come first. */
typedef enum SamplerStage {
    STAGE_PENALTIES,
    STAGE_DRY,
    STAGE_TOP_N_SIGMA,
    STAGE_TOP_K,
    STAGE_TYPICAL,
    STAGE_TOP_P,
    STAGE_MIN_P,
    STAGE_XTC,
    STAGE_INFILL,      /* ends the text rather than guess */
    STAGE_TEMPERATURE, /* without it the draw is at a temperature of 1 */
    STAGE_ADAPTIVE_P,  /* runs last, wherever it is listed */
    N_SAMPLER_STAGES,
} SamplerStage;

enum { MAX_SAMPLERS = 16, MAX_BREAKERS = 128, MAX_BREAKER_BYTES = 40 };

typedef struct SamplerOrder {
    bool given; /* otherwise it is the usual one */
    uint8_t count, stages[MAX_SAMPLERS];
} SamplerOrder;

/* Adds the next of a list of samplers, by llama.cpp's name or letter. */
QuernStatus qn_add_sampler(SamplerOrder *order, Text name, QuernError *err);

/* Reads a whole list: names parted by semicolons, or letters. */
QuernStatus qn_read_samplers(SamplerOrder *order, Text list, bool letters, QuernError *err);

const char *qn_sampler_name(SamplerStage stage);

/* A token that would go on with a repeat of n >= allowed_length tokens loses
 * multiplier * base^(n - allowed_length). */
typedef struct DryParams {
    float multiplier, base; /* off if the first is 0, or the second under 1 */
    int32_t allowed_length;
    int32_t window;       /* 0: all */
    const Text *breakers; /* copied */
    size_t n_breakers;
} DryParams;

/* The part of a breaker that counts, as in llama.cpp. */
static inline Text cut_breaker(Text breaker) {
    return (Text){breaker.data, MIN(breaker.size, MAX_BREAKER_BYTES)};
}

/* What is zero is off. docs/sampling.md says what each stage does. */
typedef struct Sampling {
    QuernSamplerParams base;
    SamplerOrder order;
    bool ignore_eos;

    /* Taken from the logit of a token in the repeat window: once, and for each time it is there. */
    float presence_penalty, frequency_penalty;
    const LogitBias *biases; /* copied */
    size_t n_biases;

    DryParams dry;
    float top_n_sigma, typical_p;
    float xtc_probability, xtc_threshold;
    float dynatemp_range, dynatemp_exponent;
    float adaptive_target, adaptive_decay; /* a negative target is off */
    int32_t min_keep;                      /* for typical, top-p, min-p and XTC */

    int32_t mirostat; /* 1 or 2: a fixed temperature and Mirostat take the place of all stages */
    float mirostat_tau, mirostat_eta;

    /* Borrowed. It bans what it suppresses, and ignore_eos, infill and DRY's breakers need it. */
    const QuernVocab *vocab;

    Matcher *matcher; /* borrowed; or NULL */
} Sampling;

SamplerOrder qn_sampler_order(const Sampling *sampling);

/* Refuses values that are out of range. */
QuernStatus qn_sampling_check(const Sampling *sampling, int32_t vocab_size, QuernError *err);

/* The size of the arrays that a Sampling points to. The second moves them to a block of that size,
 * aligned as a pointer is, and returns its end. */
size_t qn_sampling_bytes(const Sampling *sampling);
void *qn_sampling_copy(Sampling *sampling, void *block);

QuernStatus qn_sampler_new(QuernSampler **sampler, int32_t vocab_size, const Sampling *sampling,
                           QuernError *err);

/* Has it pass over so many tokens at the start of every history, such as an encoder's input. */
void qn_sampler_skip(QuernSampler *sampler, size_t n_skipped);

/* Says that so many more tokens have been taken out of the history, as by a context shift. The
 * noise of a draw goes by the position in the whole text, and would otherwise repeat. */
void qn_sampler_drop(QuernSampler *sampler, size_t n_dropped);

/* Picks what quern_sample() would if all that the matcher refuses were banned, and moves the
 * matcher, Mirostat and adaptive-p past it. So call it once for each token of the text, in order,
 * as qn_speculate() does; quern_sample() itself moves nothing, and knows nothing of the matcher.
 * Fails if the matcher allows no token. */
QuernStatus qn_sample_next(QuernSampler *sampler, const float *logits, const int32_t *history,
                           size_t n_history, int32_t *token, QuernError *err);

/* The steps of qn_sample_next() before and after its draw, without the matcher, for tests. The
 * first leaves the tokens to draw from, which last until the next step, and the temperature of the
 * draw. The second takes one of them. */
struct Candidates;
QuernStatus qn_sampler_narrow(QuernSampler *sampler, const float *logits, const int32_t *history,
                              size_t n_history, struct Candidates *list, double *temperature,
                              QuernError *err);
void qn_sampler_accept(QuernSampler *sampler, int32_t token);

typedef struct TokenLogprob {
    int32_t id;
    float logprob; /* finite */
} TokenLogprob;

/* Writes the logprobs of `token`, and then those of the n_best likeliest, which the vocabulary must
 * have. */
void qn_token_logprobs(const float *logits, int32_t vocab_size, int32_t token,
                       TokenLogprob *logprobs, int32_t n_best);
