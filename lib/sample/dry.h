/* DRY ("don't repeat yourself") finds the tokens that would make the end of the text a longer copy
 * of something before it. */
#pragma once

#include "sample/sampler.h"

typedef struct Dry Dry;

/* Without a vocabulary there are no breakers. */
QuernStatus qn_dry_new(Dry **dry, const DryParams *params, const QuernVocab *vocab,
                       int32_t vocab_size, QuernError *err);
void qn_dry_free(Dry *dry);

/* Looks at a new history, in time that is linear in the window. */
QuernStatus qn_dry_scan(Dry *dry, const int32_t *history, size_t n_history, QuernError *err);

/* The tokens that the scan found, each once. */
const int32_t *qn_dry_tokens(const Dry *dry, int32_t *count);

/* Any token's logit, less its penalty. */
float qn_dry_penalize(const Dry *dry, int32_t id, float logit);
