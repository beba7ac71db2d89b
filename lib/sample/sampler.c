/* Picks a token: bans and biases, penalties, top-k, top-p, min-p, then temperature, in llama.cpp's
 * order. The draw is the Gumbel-max trick, with noise fixed by (seed, position, token). */
#include "sample/sampler.h"

#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/math.h"
#include "grammar/grammar.h"
#include "sample/candidates.h"
#include "tokenizer/encode.h"

enum { MAX_PENALTY = 1000000, SHORT_LIST = 256 };

typedef enum Mark { BANNED = 1, BIASED = 2, PENALIZED = 4 } Mark;

struct QuernSampler {
    QuernSamplerParams params; /* top_k is from 1 to vocab_size; top_p and the penalty are not 0 */
    float presence_penalty, frequency_penalty;
    const QuernVocab *vocab;
    Matcher *matcher;
    int32_t vocab_size;
    size_t n_dropped; /* from the history */
    bool penalizes, infill;

    /* By token. The last two are there only where they are needed. */
    uint8_t *marks;
    float *biases;
    int32_t *counts; /* in the window */

    int32_t *biased, n_biased;
    const uint64_t *mask; /* of this step; or NULL */
    Candidate *kept;
    int32_t n_kept;
};

static bool is_allowed(const QuernSampler *s, int32_t id) {
    return id >= 0 && id < s->vocab_size && !(s->marks[id] & BANNED) &&
           (!s->mask || mask_has(s->mask, id));
}

/* Keeps the top_k best. The list becomes a heap once it is full. */
static void offer(QuernSampler *s, int32_t id, float logit) {
    if (!(logit > -INFINITY)) return; /* NaN too */
    const Candidate c = {MIN(logit, FLT_MAX), id};
    if (s->n_kept < s->params.top_k) {
        s->kept[s->n_kept++] = c;
        if (s->n_kept == s->params.top_k && s->n_kept < s->vocab_size)
            make_heap(s->kept, s->n_kept);
    } else if (worse(s->kept[0], c)) {
        sift_down(s->kept, s->n_kept, 0, c);
    }
}

enum { SCAN = 64 }; /* a word of a mask */

/* Has no branch, so that it becomes vector code. */
static bool any_reaches(const float *logits, float least) {
    int count = 0;
    for (int i = 0; i < SCAN; i++) count += logits[i] >= least;
    return count;
}

static void offer_plain(QuernSampler *s, const float *logits) {
    for (int64_t first = 0; first < s->vocab_size; first += SCAN) {
        const float least = s->n_kept == s->params.top_k ? s->kept[0].logit : -INFINITY;
        const int64_t end = MIN(first + SCAN, s->vocab_size);
        const uint64_t allowed = s->mask ? s->mask[first / SCAN] : UINT64_MAX;
        if (!allowed || (end - first == SCAN && !any_reaches(logits + first, least))) continue;
        for (int32_t id = (int32_t)first; id < end; id++)
            if (logits[id] >= least && !s->marks[id] && allowed >> id % SCAN & 1)
                offer(s, id, logits[id]);
    }
}

static float biased(const QuernSampler *s, const float *logits, int32_t id) {
    return s->marks[id] & BIASED ? logits[id] + s->biases[id] : logits[id];
}

static void offer_penalized(QuernSampler *s, const float *logits, const int32_t *window, size_t n) {
    const float penalty = s->params.repeat_penalty;
    for (size_t i = 0; i < n && s->counts; i++)
        if (is_allowed(s, window[i])) s->counts[window[i]]++;
    for (size_t i = 0; i < n; i++) {
        const int32_t id = window[i];
        if (!is_allowed(s, id) || s->marks[id] & PENALIZED) continue;
        s->marks[id] |= PENALIZED;
        float logit = biased(s, logits, id);
        logit = logit > 0 ? logit / penalty : logit * penalty;
        if (s->counts) {
            logit -= (float)s->counts[id] * s->frequency_penalty + s->presence_penalty;
            s->counts[id] = 0;
        }
        offer(s, id, logit);
    }
}

/* Fills `kept` with the top_k allowed tokens, after biases and penalties. */
static void collect(QuernSampler *s, const float *logits, const int32_t *history, size_t end) {
    const size_t window = s->params.repeat_window;
    size_t first = window && window < end ? end - window : 0;
    if (!s->penalizes) first = end;
    s->n_kept = 0;
    if (first < end) offer_penalized(s, logits, history + first, end - first);
    for (int32_t i = 0; i < s->n_biased; i++) {
        const int32_t id = s->biased[i];
        if (s->marks[id] == BIASED && is_allowed(s, id)) offer(s, id, biased(s, logits, id));
    }
    offer_plain(s, logits);
    for (size_t i = first; i < end; i++)
        if (is_allowed(s, history[i])) s->marks[history[i]] &= ~PENALIZED;
}

static void drop_below(QuernSampler *s, double top, double least_ratio) {
    if (least_ratio <= 0) return;
    const double gap = qn_log(MIN(least_ratio, 1));
    int32_t n = 0;
    for (int32_t i = 0; i < s->n_kept; i++)
        if (s->kept[i].logit - top >= gap) s->kept[n++] = s->kept[i];
    s->n_kept = n;
}

/* Top-p and min-p each keep the head of one order, so either can go first, as long as top-p
 * measures against all that top-k left. */
static void cut_tail(QuernSampler *s, double top) {
    const double top_p = s->params.top_p;
    if (top_p == 1) {
        drop_below(s, top, s->params.min_p);
        return;
    }
    double total = 0, sum = 0;
    for (int32_t i = 0; i < s->n_kept; i++) total += qn_exp(s->kept[i].logit - top);
    /* Tokens this rare hold less than 1 - top_p between them, and need no sorting. */
    drop_below(s, top, MAX(s->params.min_p, (1 - top_p) * total / s->n_kept));
    sort_best_first(s->kept, s->n_kept);
    int32_t n = 0;
    while (n < s->n_kept && sum < top_p * total) sum += qn_exp(s->kept[n++].logit - top);
    s->n_kept = n;
}

static Candidate draw(const QuernSampler *s, double top, size_t position) {
    assert(s->n_kept > 0);
    const uint64_t key = hash64(hash64(s->params.seed) ^ (position + s->n_dropped));
    double best_score = -INFINITY;
    Candidate best = s->kept[0];
    for (const Candidate *c = s->kept; c < s->kept + s->n_kept; c++) {
        const double scaled = (c->logit - top) / s->params.temperature;
        const uint64_t bits = hash64(key + c->id);
        /* The noise is at most -ln(1 - u), which u's leading ones bound. Few tokens get past. */
        if (scaled + 0.7 * (__builtin_clzll(~bits | 1) + 2) < best_score) continue;
        const double u = ((double)(bits >> 12) + 0.5) * 0x1p-52;
        const double score = scaled - qn_log(-qn_log(u));
        if (score > best_score || (score == best_score && c->id < best.id)) {
            best_score = score;
            best = *c;
        }
    }
    return best;
}

static float top_logit(const QuernSampler *s) {
    float top = -INFINITY;
    for (int32_t i = 0; i < s->n_kept; i++) top = MAX(top, s->kept[i].logit);
    return top;
}

/* Finds what cut_tail() and draw() would, without sorting a long list: the winner of a wider draw
 * also wins the narrower one, if it is in it. Gives -1 if that is too close to call. */
static int32_t draw_then_cut(QuernSampler *s, size_t position) {
    const float top = top_logit(s);
    const double total = qn_quick_mass(s->kept, s->n_kept, top);
    drop_below(s, top, s->params.min_p);
    for (;;) {
        const Candidate winner = draw(s, top, position);
        int32_t n = 0;
        for (int32_t i = 0; i < s->n_kept; i++)
            if (worse(winner, s->kept[i])) s->kept[n++] = s->kept[i];
        s->n_kept = n;
        const double excess = qn_quick_mass(s->kept, n, top) / total - s->params.top_p;
        if (fabs(excess) <= 2 * QUICK_MASS_ERROR) return -1;
        if (excess < 0) return winner.id;
    }
}

/* For when no logit is a number, or bans leave nothing in the mask. A grammar that can only end
 * does so even under ignore_eos. */
static int32_t last_resort(const QuernSampler *s) {
    for (int32_t id = 0; id < s->vocab_size; id++)
        if (is_allowed(s, id)) return id;
    for (int32_t id = 0; id < s->vocab_size && s->mask && s->vocab; id++)
        if (mask_has(s->mask, id) && quern_token_ends_text(s->vocab, id)) return id;
    return -1;
}

static int32_t sample(QuernSampler *s, const float *logits, const int32_t *history, size_t n) {
    collect(s, logits, history, n);
    if (!s->n_kept) return last_resort(s);
    if (s->n_kept > SHORT_LIST && s->params.top_p < 1 && !s->infill) {
        const int32_t token = draw_then_cut(s, n);
        if (token >= 0) return token;
        collect(s, logits, history, n);
    }
    if (s->n_kept > 1) cut_tail(s, top_logit(s));
    if (s->infill) {
        const int32_t end = is_allowed(s, qn_vocab_eos(s->vocab)) ? qn_vocab_eos(s->vocab) : -1;
        s->n_kept = qn_infill_stage(s->kept, s->n_kept, s->vocab, end);
    }
    if (s->n_kept == 1 || s->params.temperature == 0) return s->kept[0].id;
    return draw(s, top_logit(s), n).id;
}

int32_t quern_sample(QuernSampler *s, const float *logits, const int32_t *history,
                     size_t n_history) {
    s->mask = NULL;
    return sample(s, logits, history, n_history);
}

void qn_sampler_drop(QuernSampler *s, size_t n_dropped) {
    s->n_dropped += n_dropped;
}

QuernStatus qn_sample_next(QuernSampler *s, const float *logits, const int32_t *history,
                           size_t n_history, int32_t *token, QuernError *err) {
    s->mask = NULL;
    if (s->matcher) TRY(qn_matcher_mask(s->matcher, &s->mask, err));
    *token = sample(s, logits, history, n_history);
    if (*token < 0)
        return FAIL(err, QUERN_ERR_ARGUMENT, "grammar: every token that it allows is banned");
    return s->matcher ? qn_matcher_advance(s->matcher, *token, err) : QUERN_OK;
}

static QuernStatus check_params(const Sampling *all, int32_t vocab_size, QuernError *err) {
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

static void settle_stages(QuernSampler *s, unsigned skipped) {
    QuernSamplerParams *p = &s->params;
    if (skipped & STAGE_TEMPERATURE) p->temperature = 1;
    if (skipped & STAGE_MIN_P) p->min_p = 0;
    if (skipped & STAGE_TOP_P || p->top_p == 0) p->top_p = 1;
    if (skipped & STAGE_TOP_K || p->top_k == 0 || p->top_k > s->vocab_size)
        p->top_k = s->vocab_size;
    if (p->temperature == 0 && !s->infill) p->top_k = 1;
    if (p->repeat_penalty == 0) p->repeat_penalty = 1;
    s->penalizes =
        !(skipped & STAGE_PENALTIES) &&
        (p->repeat_penalty != 1 || s->presence_penalty != 0 || s->frequency_penalty != 0);
}

static QuernStatus add_biases(QuernSampler *s, const Sampling *p, QuernError *err) {
    s->biases = calloc(s->vocab_size, sizeof(*s->biases));
    s->biased = calloc(p->n_biases, sizeof(*s->biased));
    if (!s->biases || !s->biased) return FAIL_MEMORY(err);
    for (const LogitBias *b = p->biases; b < p->biases + p->n_biases; b++) {
        if (!(s->marks[b->id] & BIASED)) s->biased[s->n_biased++] = b->id;
        s->marks[b->id] |= b->bias == -INFINITY ? BIASED | BANNED : BIASED;
        s->biases[b->id] += b->bias;
    }
    return QUERN_OK;
}

static QuernStatus set_up(QuernSampler *s, const Sampling *p, QuernError *err) {
    settle_stages(s, p->skipped);
    const bool counts = s->presence_penalty != 0 || s->frequency_penalty != 0;
    s->marks = calloc(s->vocab_size, sizeof(*s->marks));
    s->kept = malloc(s->params.top_k * sizeof(*s->kept));
    if (counts) s->counts = calloc(s->vocab_size, sizeof(*s->counts));
    if (!s->marks || !s->kept || (counts && !s->counts)) return FAIL_MEMORY(err);

    for (size_t i = 0; i < p->base.n_banned; i++) s->marks[p->base.banned[i]] = BANNED;
    s->params.banned = NULL;
    for (int32_t id = 0; id < s->vocab_size && s->vocab; id++) {
        const bool ignored = p->ignore_eos && quern_token_ends_text(s->vocab, id);
        if (ignored || qn_vocab_suppresses(s->vocab, id)) s->marks[id] = BANNED;
    }
    if (p->n_biases) TRY(add_biases(s, p, err));
    if (last_resort(s) < 0) return FAIL(err, QUERN_ERR_ARGUMENT, "sampler: every token is banned");
    return QUERN_OK;
}

size_t qn_sampling_bytes(const Sampling *p) {
    return p->n_biases * sizeof(*p->biases) + p->base.n_banned * sizeof(*p->base.banned);
}

static void *put(uint8_t **at, const void *data, size_t size) {
    void *start = size ? memcpy(*at, data, size) : *at;
    *at += size;
    return start;
}

void *qn_sampling_copy(Sampling *p, void *block) {
    uint8_t *at = block;
    p->biases = put(&at, p->biases, p->n_biases * sizeof(*p->biases));
    p->base.banned = put(&at, p->base.banned, p->base.n_banned * sizeof(*p->base.banned));
    return at;
}

QuernStatus qn_sampler_new(QuernSampler **sampler, int32_t vocab_size, const Sampling *p,
                           QuernError *err) {
    *sampler = NULL;
    TRY(check_params(p, vocab_size, err));
    QuernSampler *s = malloc(sizeof(*s));
    if (!s) return FAIL_MEMORY(err);
    *s = (QuernSampler){
        .params = p->base,
        .presence_penalty = p->presence_penalty,
        .frequency_penalty = p->frequency_penalty,
        .vocab = p->vocab,
        .matcher = p->matcher,
        .vocab_size = vocab_size,
        .infill = p->infill && p->vocab,
    };
    const QuernStatus status = set_up(s, p, err);
    if (status)
        quern_sampler_free(s);
    else
        *sampler = s;
    return status;
}

QuernStatus quern_sampler_new(QuernSampler **sampler, int32_t vocab_size,
                              const QuernSamplerParams *params, QuernError *err) {
    const Sampling sampling = {.base = params ? *params : (QuernSamplerParams){0}};
    return qn_sampler_new(sampler, vocab_size, &sampling, err);
}

void quern_sampler_free(QuernSampler *sampler) {
    if (!sampler) return;
    free(sampler->marks);
    free(sampler->biases);
    free(sampler->counts);
    free(sampler->biased);
    free(sampler->kept);
    free(sampler);
}
