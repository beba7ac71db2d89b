/* DRY's sequence breakers: texts that no repeat reaches back across. One may lie inside a token, or
 * start in one (its head) and go on in the next ones (its tail). */
#pragma once

#include "sample/sampler.h"

enum { MAX_BREAKER_TAIL = 20 }; /* tokens; as in llama.cpp, the rest need not match */

typedef struct Breakers {
    const QuernVocab *vocab; /* NULL if there are none */
    uint64_t *edges;
    size_t mask;
    uint8_t *inside; /* by token; filled in as tokens are met */
} Breakers;

/* Free them even after a failure. */
QuernStatus qn_breakers_init(Breakers *breakers, const Text *texts, size_t n_texts,
                             const QuernVocab *vocab, QuernError *err);
void qn_breakers_free(Breakers *breakers);

bool qn_breaker_is_inside(Breakers *breakers, int32_t id);

/* How many tokens, from the first, the longest breaker that starts in the first takes; or 0. */
int32_t qn_breaker_length(Breakers *breakers, const int32_t *tokens, int32_t n_tokens);
