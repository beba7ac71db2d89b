/* Scores models on a text as llama-perplexity does, and compares them with a base. Positions are
 * scored a few at a time and then forgotten, so memory does not grow with context times vocabulary.
 */
#pragma once

#include "base/output.h"
#include "study/logits_file.h"
#include "study/spool.h"

/* A mean, and its standard error. */
typedef struct Estimate {
    double value, error;
} Estimate;

typedef struct ScoreParams {
    const Chunks *chunks;

    /* Each has room for a chunk, and `vocab_size` logits for a position. */
    QuernContext *const *tested;
    int n_tested;
    int32_t vocab_size;

    /* At most one of these. */
    QuernContext *base;
    LogitsReader *recorded;

    /* Gets the distributions of `base`, or stands for it if that is NULL. It may be NULL itself. */
    Spool *spool;

    /* Gets the first tested model's distributions, if not NULL. The caller commits it. */
    OutputFile *saved;
    LogitsFormat saved_format;
    uint32_t spelling; /* from qn_logits_spelling() */

    int32_t batch;                                          /* the most tokens to run at once */
    void (*progress)(void *arg, size_t done, size_t total); /* may be NULL */

    /* May be NULL. Gets the first model's loss, -ln P, over the chunks so far. */
    void (*chunk_scored)(void *arg, int32_t index, Estimate loss);
    void *arg;
} ScoreParams;

enum { N_PERCENTILES = 11, N_CHANGE_PERCENTILES = 13 };

/* From 100 down to 0. */
extern const double qn_percentiles[N_PERCENTILES], qn_change_percentiles[N_CHANGE_PERCENTILES];

typedef struct Scores {
    size_t count;
    bool finite; /* if not, some logits were not numbers, and the rest means nothing */
    Estimate perplexity;

    /* Against a base. */
    Estimate base_perplexity, log_ratio, divergence, same_top;
    Estimate difference; /* of the perplexities */
    double correlation;  /* of the two models' losses */
    double percentiles[N_PERCENTILES];
    Estimate change, rms_change; /* in the probability of the text's next token */
    double change_percentiles[N_CHANGE_PERCENTILES];
} Scores;

/* Fills an entry of `scores` for each tested model. They do not depend on threads or the batch. */
QuernStatus qn_score(const ScoreParams *params, Scores *scores, QuernError *err);
