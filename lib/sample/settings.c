/* Checking and copying a Sampling. */
#include <float.h>
#include <math.h>

#include "sample/sampler.h"

enum { MAX_PENALTY = 1000000 };

QuernStatus qn_sampling_check(const Sampling *all, int32_t vocab_size, QuernError *err) {
    const QuernSamplerParams *p = &all->base;
    const struct {
        const char *name;
        double value, min, max;
    } ranges[] = {
        {"vocabulary size", vocab_size, 1, INT32_MAX},
        {"temperature", p->temperature, 0, FLT_MAX},
        {"top_k", p->top_k, 0, INT32_MAX},
        {"top_p", p->top_p, 0, 1},
        {"min_p", p->min_p, 0, 1},
        {"repeat_penalty", p->repeat_penalty, 0, FLT_MAX},
        {"repeat_window", p->repeat_window, 0, INT32_MAX},
        {"presence_penalty", all->presence_penalty, -MAX_PENALTY, MAX_PENALTY},
        {"frequency_penalty", all->frequency_penalty, -MAX_PENALTY, MAX_PENALTY},
        {"dry_multiplier", all->dry.multiplier, -FLT_MAX, FLT_MAX},
        {"dry_base", all->dry.base, -FLT_MAX, FLT_MAX},
        {"dry_allowed_length", all->dry.allowed_length, 0, INT32_MAX},
        {"DRY's window", all->dry.window, 0, INT32_MAX},
        {"the number of DRY's breakers", (double)all->dry.n_breakers, 0, MAX_BREAKERS},
        {"top_n_sigma", all->top_n_sigma, -FLT_MAX, FLT_MAX},
        {"typical_p", all->typical_p, 0, FLT_MAX},
        {"xtc_probability", all->xtc_probability, -FLT_MAX, FLT_MAX},
        {"xtc_threshold", all->xtc_threshold, -FLT_MAX, FLT_MAX},
        {"dynatemp_range", all->dynatemp_range, -FLT_MAX, FLT_MAX},
        {"dynatemp_exponent", all->dynatemp_exponent, -FLT_MAX, FLT_MAX},
        {"adaptive_target", all->adaptive_target, -FLT_MAX, FLT_MAX},
        {"adaptive_decay", all->adaptive_decay, -FLT_MAX, FLT_MAX},
        {"min_keep", all->min_keep, 0, INT32_MAX},
        {"mirostat", all->mirostat, 0, 2},
        {"mirostat_tau", all->mirostat_tau, -FLT_MAX, FLT_MAX},
        {"mirostat_eta", all->mirostat_eta, -FLT_MAX, FLT_MAX},
    };
    for (size_t i = 0; i < COUNT(ranges); i++)
        if (!(ranges[i].value >= ranges[i].min && ranges[i].value <= ranges[i].max))
            return FAIL(err, QUERN_ERR_ARGUMENT, "sampler: %s of %g is not between %g and %g",
                        ranges[i].name, ranges[i].value, ranges[i].min, ranges[i].max);
    for (size_t i = 0; i < p->n_banned; i++)
        if (p->banned[i] < 0 || p->banned[i] >= vocab_size)
            return FAIL(err, QUERN_ERR_ARGUMENT,
                        "sampler: banned token %d is outside the vocabulary of %d", p->banned[i],
                        vocab_size);
    for (size_t i = 0; i < all->n_biases; i++) {
        const LogitBias b = all->biases[i];
        if (b.id < 0 || b.id >= vocab_size)
            return FAIL(err, QUERN_ERR_ARGUMENT,
                        "sampler: biased token %d is outside the vocabulary of %d", b.id,
                        vocab_size);
        if (!(b.bias < INFINITY))
            return FAIL(err, QUERN_ERR_ARGUMENT, "sampler: token %d has a bias of %g", b.id,
                        b.bias);
    }
    return QUERN_OK;
}

size_t qn_sampling_bytes(const Sampling *p) {
    size_t size = p->n_biases * sizeof(*p->biases) + p->base.n_banned * sizeof(*p->base.banned);
    for (size_t i = 0; i < p->dry.n_breakers; i++)
        size += sizeof(Text) + cut_breaker(p->dry.breakers[i]).size;
    return size;
}

static void *put(uint8_t **at, const void *data, size_t size) {
    void *start = size ? memcpy(*at, data, size) : *at;
    *at += size;
    return start;
}

/* In falling order of alignment. */
void *qn_sampling_copy(Sampling *p, void *block) {
    uint8_t *at = block;
    Text *breakers = put(&at, p->dry.breakers, p->dry.n_breakers * sizeof(Text));
    p->dry.breakers = breakers;
    p->biases = put(&at, p->biases, p->n_biases * sizeof(*p->biases));
    p->base.banned = put(&at, p->base.banned, p->base.n_banned * sizeof(*p->base.banned));
    for (Text *b = breakers; b < breakers + p->dry.n_breakers; b++) {
        *b = cut_breaker(*b);
        b->data = put(&at, b->data, b->size);
    }
    return at;
}
