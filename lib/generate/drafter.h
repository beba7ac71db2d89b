/* What a source of guesses provides. A drafter is asked for one token at a time, so that several
 * can take turns within a draft, and it works out from the text what became of its last guesses. */
#pragma once

#include "base/error.h"
#include "generate/speculate.h"

typedef struct Guess {
    int32_t token; /* -1 for none */
    int grade;     /* guesses of one grade should be about as reliable as each other */
    int rows;      /* that a model ran to make it */
} Guess;

/* Each kind extends this with what it needs. */
typedef struct Drafter Drafter;
struct Drafter {
    const float *priors; /* the chance of each grade */
    bool costly;         /* a guess takes time that the tuner has to weigh */

    QuernStatus (*start)(Drafter *drafter, const Turn *turn, QuernError *err); /* may be NULL */
    void (*stop)(Drafter *drafter, int32_t seq);                               /* likewise */

    /* Guesses what follows the turn's text and the `depth` earlier guesses that lie after it. */
    QuernStatus (*guess)(Drafter *drafter, const Turn *turn, int depth, Guess *guess,
                         QuernError *err);
    void (*free)(Drafter *drafter);
};

/* A model's guess is graded by the probability that it gives it. These are the grades' priors. */
int qn_grade_guess(const float *logits, int32_t n_ids, int32_t token);
extern const float qn_model_priors[GRADES];

/* These set *drafter as soon as there is something to free, even if they then fail. */
QuernStatus qn_lookup_drafter(Drafter **drafter, int n_sequences, QuernError *err);
QuernStatus qn_corpus_drafter(Drafter **drafter, const int32_t *tokens, int32_t n_tokens,
                              QuernError *err);
QuernStatus qn_head_drafter(Drafter **drafter, QuernContext *target, QuernError *err);
QuernStatus qn_model_drafter(Drafter **drafter, const QuernContext *target,
                             const SpeculatorParams *params, QuernError *err);
