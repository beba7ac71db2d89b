#include "sample/dry.h"

#include <stdlib.h>

#include "base/buffer.h"
#include "base/math.h"
#include "sample/breakers.h"
#include "sample/candidates.h"

struct Dry {
    DryParams params;
    Breakers breakers;
    int32_t vocab_size;
    Buffer matches;
    int32_t *lengths; /* by token: that of the longest repeat that it would make, or 0 */
    int32_t *tokens, n_tokens;
};

QuernStatus qn_dry_new(Dry **dry, const DryParams *params, const QuernVocab *vocab,
                       int32_t vocab_size, QuernError *err) {
    *dry = NULL;
    Dry *d = malloc(sizeof(*d));
    if (!d) return FAIL_MEMORY(err);
    *d = (Dry){.params = *params,
               .vocab_size = vocab_size,
               .lengths = calloc(vocab_size, sizeof(*d->lengths)),
               .tokens = malloc(vocab_size * sizeof(*d->tokens))};
    d->params.breakers = NULL;
    const QuernStatus status =
        d->lengths && d->tokens
            ? qn_breakers_init(&d->breakers, params->breakers, params->n_breakers, vocab, err)
            : FAIL_MEMORY(err);
    if (status)
        qn_dry_free(d);
    else
        *dry = d;
    return status;
}

void qn_dry_free(Dry *d) {
    if (!d) return;
    qn_breakers_free(&d->breakers);
    free(d->matches.data);
    free(d->lengths);
    free(d->tokens);
    free(d);
}

/* Sets matches[k], for k from 1 to n - 1, to the number of tokens at the end of the window that
 * also came k places earlier, and returns the largest. This is the Z algorithm, run backwards. */
static int32_t find_matches(int32_t *matches, const int32_t *last, int32_t n) {
    int32_t longest = 0;
    for (int32_t k = 1, from = 0, to = 0; k < n; k++) {
        int32_t length = k < to ? MIN(matches[k - from], to - k) : 0;
        while (k + length < n && last[-length] == last[-(k + length)]) length++;
        if (k + length > to) {
            from = k;
            to = k + length;
        }
        matches[k] = length;
        longest = MAX(longest, length);
    }
    return longest;
}

/* The number of tokens after the latest breaker, or `most` if that is less. */
static int32_t unbroken_length(Dry *d, const int32_t *last, int32_t n, int32_t most) {
    for (int32_t back = 0; back < n && back - MAX_BREAKER_TAIL < most; back++) {
        const int32_t length = qn_breaker_length(&d->breakers, last - back, back + 1);
        if (length) return MIN(back + 1 - length, most);
    }
    return most;
}

QuernStatus qn_dry_scan(Dry *d, const int32_t *history, size_t n_history, QuernError *err) {
    while (d->n_tokens) d->lengths[d->tokens[--d->n_tokens]] = 0;
    const DryParams *p = &d->params;
    const int32_t n = (int32_t)MIN(n_history, (size_t)(p->window ? p->window : INT32_MAX));
    if (n <= p->allowed_length) return QUERN_OK;
    int32_t *matches = buffer_reuse(&d->matches, n * sizeof(*matches));
    if (!matches) return FAIL_MEMORY(err);

    const int32_t *last = history + n_history - 1;
    const int32_t most = unbroken_length(d, last, n, find_matches(matches, last, n));
    for (int32_t k = 1; k < n && most >= p->allowed_length; k++) {
        const int32_t length = MIN(matches[k], most), next = last[1 - k];
        if (length < p->allowed_length || next < 0 || next >= d->vocab_size) continue;
        if (qn_breaker_is_inside(&d->breakers, next)) continue;
        if (!d->lengths[next]) d->tokens[d->n_tokens++] = next;
        d->lengths[next] = MAX(d->lengths[next], length + 1);
    }
    return QUERN_OK;
}

const int32_t *qn_dry_tokens(const Dry *d, int32_t *count) {
    *count = d->n_tokens;
    return d->tokens;
}

float qn_dry_penalize(const Dry *d, int32_t id, float logit) {
    if (!d->lengths[id] || !(logit > -INFINITY)) return logit;
    const int32_t excess = d->lengths[id] - 1 - d->params.allowed_length;
    const double growth = MIN(qn_pow(d->params.base, excess), FLT_MAX);
    return as_logit(logit - d->params.multiplier * growth);
}
