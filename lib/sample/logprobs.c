/* Probabilities over a whole vocabulary. They are wanted between passes, so the sums are written to
 * become vector code. */
#include <assert.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/math.h"
#include "sample/candidates.h"
#include "sample/sampler.h"

enum { LANES = 16, BLOCK = 16 * LANES };

/* For x <= 0, within 3e-7 of its value. Anything under -80, and NaN, gives about 0. */
static inline float quick_exp(float x) {
    const float rounder = 0x1.8p23f, lowest = -80;
    uint32_t bits, lowest_bits;
    memcpy(&bits, &x, sizeof(bits));
    memcpy(&lowest_bits, &lowest, sizeof(bits));
    bits = MIN(bits | 1u << 31, lowest_bits); /* a comparison of floats would stay a branch */
    memcpy(&x, &bits, sizeof(bits));

    const float shifted = x * (float)M_LOG2E + rounder, n = shifted - rounder;
    const float r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
    const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720));
    const float sum = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail)));
    float scale;
    memcpy(&bits, &shifted, sizeof(bits));
    bits = (bits + 127) << 23;
    memcpy(&scale, &bits, sizeof(bits));
    return sum * scale;
}

static double sum_of_exps(const float *logits, int32_t n, float top) {
    double total = 0;
    int32_t id = 0;
    for (; n - id >= BLOCK; id += BLOCK) {
        float terms[BLOCK], sums[LANES] = {0};
        for (int i = 0; i < BLOCK; i++) terms[i] = quick_exp(logits[id + i] - top);
        for (int i = 0; i < BLOCK; i += LANES)
            for (int lane = 0; lane < LANES; lane++) sums[lane] += terms[i + lane];
        for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    }
    for (; id < n; id++) total += quick_exp(logits[id] - top);
    return total;
}

double qn_quick_mass(const Candidate *list, int32_t n, float top) {
    double total = 0;
    for (int32_t first = 0; first < n; first += BLOCK) {
        float logits[BLOCK];
        const int32_t count = MIN(BLOCK, n - first);
        for (int32_t i = 0; i < count; i++) logits[i] = list[first + i].logit;
        total += sum_of_exps(logits, count, top);
    }
    return total;
}

static float finite_logit(float logit) {
    return logit > -FLT_MAX ? MIN(logit, FLT_MAX) : -FLT_MAX;
}

/* Fills `best` with logits, in order; ties go to the lower id. */
static void find_best(const float *logits, int32_t vocab_size, TokenLogprob *best, int32_t n_best) {
    float least = -INFINITY;
    for (int32_t id = 0; id < vocab_size; id++) {
        if (id >= n_best && !(logits[id] > least)) continue;
        const float logit = finite_logit(logits[id]);
        int32_t at = MIN(id, n_best - 1);
        for (; at && best[at - 1].logprob < logit; at--) best[at] = best[at - 1];
        best[at] = (TokenLogprob){id, logit};
        least = best[MIN(id, n_best - 1)].logprob;
    }
}

void qn_token_logprobs(const float *logits, int32_t vocab_size, int32_t token,
                       TokenLogprob *logprobs, int32_t n_best) {
    assert(token >= 0 && token < vocab_size && n_best <= vocab_size);
    TokenLogprob *best = n_best ? logprobs + 1 : logprobs;
    find_best(logits, vocab_size, best, MAX(n_best, 1));
    const float top = best->logprob;
    const double log_total = top + qn_log(sum_of_exps(logits, vocab_size, top));
    logprobs[0] = (TokenLogprob){token, finite_logit(logits[token])};
    for (int32_t i = 0; i <= n_best; i++)
        logprobs[i].logprob = (float)MAX(MIN(logprobs[i].logprob - log_total, 0), -FLT_MAX);
}
