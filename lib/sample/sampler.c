/* Picks a token: bans and biases, the stages in their order, then the draw. That is the Gumbel-max
 * trick, with noise fixed by (seed, position, token). */
#include "sample/sampler.h"

#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/math.h"
#include "grammar/grammar.h"
#include "sample/candidates.h"
#include "sample/dry.h"
#include "tokenizer/encode.h"

enum { SHORT_LIST = 256 };

typedef enum Mark { BANNED = 1, BIASED = 2, PENALIZED = 4, REPEATS = 8 } Mark;

struct QuernSampler {
    Sampling params; /* without its arrays; top_p and the repeat penalty are not 0 */
    int32_t vocab_size;
    size_t n_dropped; /* from the history */
    size_t n_skipped; /* at its start */

    /* Of the stages that do anything, the first few are applied while the candidates are collected,
     * so that most tokens are never copied. `order` has the rest, less a temperature at its end. */
    bool penalizes_first, dry_first;
    int32_t n_collected;
    SamplerOrder order;
    bool ends_with_temperature, adapts;
    bool only_cuts_tail; /* the rest is top-p, any min-p, and a fixed temperature */

    /* By token. The last two are there only where they are needed. */
    uint8_t *marks;
    float *biases;
    int32_t *counts; /* in the window */

    int32_t *biased, n_biased;
    Dry *dry;
    const uint64_t *mask; /* of this step; or NULL */
    Candidates kept;

    double mu;           /* Mirostat's limit on surprise, in bits */
    double mean_chance;  /* adaptive-p's moving average, of the picked tokens' probabilities */
    float *kept_chances; /* before adaptive-p */
};

typedef struct Step {
    const float *logits;
    const int32_t *history;
    size_t n_history;
} Step;

static bool is_allowed(const QuernSampler *s, int32_t id) {
    return id >= 0 && id < s->vocab_size && !(s->marks[id] & BANNED) &&
           (!s->mask || mask_has(s->mask, id));
}

/* Keeps the n_collected best. The list becomes a heap once it is full. */
static void offer(QuernSampler *s, int32_t id, float logit) {
    if (!(logit > -INFINITY)) return; /* NaN too */
    const Candidate c = {MIN(logit, FLT_MAX), id};
    if (s->kept.n < s->n_collected) {
        s->kept.at[s->kept.n++] = c;
        if (s->kept.n == s->n_collected && s->kept.n < s->vocab_size)
            make_heap(s->kept.at, s->kept.n);
    } else if (worse(s->kept.at[0], c)) {
        sift_down(s->kept.at, s->kept.n, 0, c);
    }
}

enum { SCAN = 64 }; /* a word of a mask */

/* Has no branch, so that it becomes vector code. */
static bool any_reaches(const float *logits, float least) {
    int count = 0;
    for (int i = 0; i < SCAN; i++) count += logits[i] >= least;
    return count;
}

/* Where nothing is turned away there is no heap, and tokens are only copied. */
static void copy_plain(QuernSampler *s, const float *logits) {
    const uint8_t *marks = s->marks;
    Candidate *next = s->kept.at + s->kept.n;
    for (int32_t id = 0, end = s->vocab_size; id < end; id++)
        if (logits[id] > -INFINITY && !marks[id])
            *next++ = (Candidate){MIN(logits[id], FLT_MAX), id};
    s->kept.n = (int32_t)(next - s->kept.at);
}

static void offer_plain(QuernSampler *s, const float *logits) {
    for (int64_t first = 0; first < s->vocab_size; first += SCAN) {
        const float least = s->kept.n == s->n_collected ? s->kept.at[0].logit : -INFINITY;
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

static size_t window_start(const QuernSampler *s, const Step *step) {
    const size_t window = s->params.base.repeat_window;
    return window && window < step->n_history ? step->n_history - window : 0;
}

static void count_window(QuernSampler *s, const Step *step, int32_t change) {
    for (size_t i = window_start(s, step); i < step->n_history; i++)
        if (is_allowed(s, step->history[i])) s->counts[step->history[i]] += change;
}

static float penalized(const QuernSampler *s, int32_t id, float logit) {
    const Sampling *p = &s->params;
    logit = logit > 0 ? logit / p->base.repeat_penalty : logit * p->base.repeat_penalty;
    if (s->counts) logit -= (float)s->counts[id] * p->frequency_penalty + p->presence_penalty;
    return logit;
}

static void offer_changed(QuernSampler *s, int32_t id, float logit) {
    offer(s, id, s->dry_first ? qn_dry_penalize(s->dry, id, logit) : logit);
}

static void offer_penalized(QuernSampler *s, const Step *step) {
    if (s->counts) count_window(s, step, 1);
    for (size_t i = window_start(s, step); i < step->n_history; i++) {
        const int32_t id = step->history[i];
        if (!is_allowed(s, id) || s->marks[id] & PENALIZED) continue;
        s->marks[id] |= PENALIZED;
        offer_changed(s, id, penalized(s, id, biased(s, step->logits, id)));
        if (s->counts) s->counts[id] = 0;
    }
}

/* Fills `kept` with the best allowed tokens. Those whose logits change are marked, and offered
 * apart from the rest. */
static void collect(QuernSampler *s, const Step *step) {
    int32_t n_repeats = 0;
    const int32_t *repeats = s->dry_first ? qn_dry_tokens(s->dry, &n_repeats) : NULL;
    s->kept.n = 0;
    if (s->penalizes_first) offer_penalized(s, step);
    for (int32_t i = 0; i < s->n_biased; i++) {
        const int32_t id = s->biased[i];
        if (s->marks[id] == BIASED && is_allowed(s, id))
            offer_changed(s, id, biased(s, step->logits, id));
    }
    for (int32_t i = 0; i < n_repeats; i++) {
        const int32_t id = repeats[i];
        if (!s->marks[id] && is_allowed(s, id)) offer_changed(s, id, step->logits[id]);
        s->marks[id] |= REPEATS;
    }
    if (s->n_collected == s->vocab_size && !s->mask)
        copy_plain(s, step->logits);
    else
        offer_plain(s, step->logits);

    for (int32_t i = 0; i < n_repeats; i++) s->marks[repeats[i]] &= ~REPEATS;
    for (size_t i = window_start(s, step); s->penalizes_first && i < step->n_history; i++)
        if (is_allowed(s, step->history[i])) s->marks[step->history[i]] &= ~PENALIZED;
}

/* The noise of a step is hash64() of this plus a token's id, or less a stage's place. */
static uint64_t noise_key(const QuernSampler *s, const Step *step) {
    return hash64(hash64(s->params.base.seed) ^ (step->n_history + s->n_dropped));
}

static double uniform(uint64_t bits) {
    return ((double)(bits >> 12) + 0.5) * 0x1p-52;
}

static double temperature_of(const QuernSampler *s) {
    const Sampling *p = &s->params;
    if (p->dynatemp_range <= 0) return p->base.temperature;
    return qn_dynamic_temperature(&s->kept, p->base.temperature, p->dynatemp_range,
                                  p->dynatemp_exponent);
}

static void penalize_kept(QuernSampler *s, const Step *step) {
    count_window(s, step, 1);
    for (Candidate *c = s->kept.at; c < s->kept.at + s->kept.n; c++)
        if (s->counts[c->id]) c->logit = as_logit(penalized(s, c->id, c->logit));
    count_window(s, step, -1);
}

static void run_stage(QuernSampler *s, const Step *step, int place) {
    const Sampling *p = &s->params;
    Candidates *kept = &s->kept;
    switch (s->order.stages[place]) {
    case STAGE_PENALTIES: penalize_kept(s, step); break;
    case STAGE_DRY:
        for (Candidate *c = kept->at; c < kept->at + kept->n; c++)
            c->logit = qn_dry_penalize(s->dry, c->id, c->logit);
        break;
    case STAGE_TOP_N_SIGMA: qn_top_n_sigma_stage(kept, p->top_n_sigma); break;
    case STAGE_TOP_K: qn_keep_best(kept, p->base.top_k); break;
    case STAGE_TYPICAL: qn_typical_stage(kept, p->typical_p, p->min_keep); break;
    case STAGE_TOP_P: {
        const bool min_p = place + 1 < s->order.count && s->order.stages[place + 1] == STAGE_MIN_P;
        qn_top_p_stage(kept, p->base.top_p, min_p ? p->base.min_p : 0, p->min_keep);
        break;
    }
    case STAGE_MIN_P: qn_min_p_stage(kept, top_logit(kept), p->base.min_p, p->min_keep); break;
    case STAGE_XTC:
        if (uniform(hash64(noise_key(s, step) - 1 - place)) < p->xtc_probability)
            qn_xtc_stage(kept, p->xtc_threshold, p->min_keep);
        break;
    case STAGE_INFILL: {
        const int32_t end = qn_vocab_eos(p->vocab);
        kept->n = qn_infill_stage(kept->at, kept->n, p->vocab, is_allowed(s, end) ? end : -1);
        break;
    }
    default: qn_temperature_stage(kept, temperature_of(s));
    }
}

/* Runs what collect() left of the stages, and returns the temperature of the draw. */
static double narrow(QuernSampler *s, const Step *step) {
    const Sampling *p = &s->params;
    for (int place = 0; place < s->order.count; place++) run_stage(s, step, place);
    if (p->mirostat == 1) qn_mirostat_1_stage(&s->kept, s->mu, s->vocab_size);
    if (p->mirostat == 2) qn_mirostat_2_stage(&s->kept, s->mu);
    if (s->adapts) { /* it aims past the target by as much as it has fallen short */
        const double target = 2.0 * p->adaptive_target - s->mean_chance;
        qn_adaptive_p_stage(&s->kept, MAX(MIN(target, 1), 0), s->kept_chances);
    }
    const double temperature = s->ends_with_temperature ? temperature_of(s) : 1;
    if (temperature > FLT_TRUE_MIN / 2.0) return temperature;
    qn_keep_best(&s->kept, 1);
    return 1;
}

static Candidate draw(const Candidates *kept, double top, double temperature, uint64_t key) {
    assert(kept->n > 0);
    double best_score = -INFINITY;
    Candidate best = kept->at[0];
    for (const Candidate *c = kept->at; c < kept->at + kept->n; c++) {
        const double scaled = (c->logit - top) / temperature;
        const uint64_t bits = hash64(key + c->id);
        /* The noise is at most -ln(1 - u), which u's leading ones bound. Few tokens get past. */
        if (scaled + 0.7 * (__builtin_clzll(~bits | 1) + 2) < best_score) continue;
        const double score = scaled - qn_log(-qn_log(uniform(bits)));
        if (score > best_score || (score == best_score && c->id < best.id)) {
            best_score = score;
            best = *c;
        }
    }
    return best;
}

/* Finds what narrow() and draw() would, without sorting a long list: the winner of a wider draw
 * also wins the narrower one, if it is in it. Gives -1 if that is too close to call. */
static int32_t draw_then_cut(QuernSampler *s, uint64_t key) {
    const QuernSamplerParams *p = &s->params.base;
    Candidates *kept = &s->kept;
    const float top = top_logit(kept);
    const double total = qn_quick_mass(kept->at, kept->n, top);
    const double temperature = s->ends_with_temperature ? p->temperature : 1;
    if (s->order.count > 1) qn_min_p_stage(kept, top, p->min_p, 0);
    for (;;) {
        const Candidate winner = draw(kept, top, temperature, key);
        int32_t n = 0;
        for (int32_t i = 0; i < kept->n; i++)
            if (worse(winner, kept->at[i])) kept->at[n++] = kept->at[i];
        kept->n = n;
        const double excess = qn_quick_mass(kept->at, n, top) / total - p->top_p;
        if (fabs(excess) <= 2 * QUICK_MASS_ERROR) return -1;
        if (excess < 0) return winner.id;
    }
}

/* For when no logit is a number, or bans leave nothing in the mask. A grammar that can only end
 * does so even under ignore_eos. */
static int32_t last_resort(const QuernSampler *s) {
    for (int32_t id = 0; id < s->vocab_size; id++)
        if (is_allowed(s, id)) return id;
    for (int32_t id = 0; id < s->vocab_size && s->mask && s->params.vocab; id++)
        if (mask_has(s->mask, id) && quern_token_ends_text(s->params.vocab, id)) return id;
    return -1;
}

static QuernStatus begin_step(QuernSampler *s, const Step *step, QuernError *err) {
    if (s->dry) TRY(qn_dry_scan(s->dry, step->history, step->n_history, err));
    collect(s, step);
    return QUERN_OK;
}

static int32_t pick(QuernSampler *s, const Step *step) {
    if (!s->kept.n) return last_resort(s);
    const uint64_t key = noise_key(s, step);
    if (s->only_cuts_tail && s->kept.n > SHORT_LIST) {
        const int32_t token = draw_then_cut(s, key);
        if (token >= 0) return token;
        collect(s, step);
    }
    const double temperature = narrow(s, step);
    if (s->kept.n == 1) return s->kept.at[0].id;
    return draw(&s->kept, top_logit(&s->kept), temperature, key).id;
}

/* Only DRY can fail, which quern.h does not offer. */
static Step step_of(const QuernSampler *s, const float *logits, const int32_t *history, size_t n) {
    const size_t skipped = MIN(s->n_skipped, n);
    return (Step){logits, skipped ? history + skipped : history, n - skipped};
}

int32_t quern_sample(QuernSampler *s, const float *logits, const int32_t *history,
                     size_t n_history) {
    const Step step = step_of(s, logits, history, n_history);
    s->mask = NULL;
    return begin_step(s, &step, NULL) ? -1 : pick(s, &step);
}

void qn_sampler_skip(QuernSampler *s, size_t n_skipped) {
    s->n_skipped = n_skipped;
}

void qn_sampler_drop(QuernSampler *s, size_t n_dropped) {
    s->n_dropped += n_dropped;
}

QuernStatus qn_sampler_narrow(QuernSampler *s, const float *logits, const int32_t *history,
                              size_t n_history, Candidates *list, double *temperature,
                              QuernError *err) {
    const Step step = step_of(s, logits, history, n_history);
    s->mask = NULL;
    TRY(begin_step(s, &step, err));
    *temperature = s->kept.n ? narrow(s, &step) : 1;
    *list = s->kept;
    return QUERN_OK;
}

void qn_sampler_accept(QuernSampler *s, int32_t token) {
    const Sampling *p = &s->params;
    if (!p->mirostat && !s->adapts) return;
    int32_t i = 0;
    while (i < s->kept.n && s->kept.at[i].id != token) i++;
    if (i == s->kept.n) return; /* it was the last resort */
    if (s->adapts) {
        s->mean_chance += (1.0 - p->adaptive_decay) * (s->kept_chances[i] - s->mean_chance);
        return;
    }
    const float top = top_logit(&s->kept);
    const double total = qn_quick_mass(s->kept.at, s->kept.n, top);
    const double surprise = (qn_log(total) + ((double)top - s->kept.at[i].logit)) * M_LOG2E;
    s->mu -= p->mirostat_eta * (surprise - p->mirostat_tau);
}

QuernStatus qn_sample_next(QuernSampler *s, const float *logits, const int32_t *history,
                           size_t n_history, int32_t *token, QuernError *err) {
    const Step step = step_of(s, logits, history, n_history);
    Matcher *matcher = s->params.matcher;
    s->mask = NULL;
    if (matcher) TRY(qn_matcher_mask(matcher, &s->mask, err));
    TRY(begin_step(s, &step, err));
    *token = pick(s, &step);
    if (*token < 0)
        return FAIL(err, QUERN_ERR_ARGUMENT, "grammar: every token that it allows is banned");
    if (matcher) TRY(qn_matcher_advance(matcher, *token, err));
    qn_sampler_accept(s, *token);
    return QUERN_OK;
}

static bool does_anything(const QuernSampler *s, SamplerStage stage) {
    const Sampling *p = &s->params;
    switch (stage) {
    case STAGE_PENALTIES:
        return p->base.repeat_penalty != 1 || p->presence_penalty != 0 || p->frequency_penalty != 0;
    case STAGE_DRY: return p->dry.multiplier != 0 && p->dry.base >= 1;
    case STAGE_TOP_N_SIGMA: return p->top_n_sigma > 0;
    case STAGE_TOP_K: return p->base.top_k > 0 && p->base.top_k < s->vocab_size;
    case STAGE_TYPICAL: return p->typical_p > 0 && p->typical_p < 1;
    case STAGE_TOP_P: return p->base.top_p < 1;
    case STAGE_MIN_P: return p->base.min_p > 0;
    case STAGE_XTC: return p->xtc_probability > 0 && p->xtc_threshold <= 0.5f;
    case STAGE_INFILL: return p->vocab;
    case STAGE_TEMPERATURE: return p->base.temperature != 1 || p->dynatemp_range > 0;
    default: return p->adaptive_target >= 0;
    }
}

static bool has_stage(const SamplerOrder *order, SamplerStage stage) {
    return memchr(order->stages, (int)stage, order->count);
}

static bool take_first(SamplerOrder *order, SamplerStage stage) {
    if (!order->count || order->stages[0] != stage) return false;
    memmove(order->stages, order->stages + 1, --order->count);
    return true;
}

/* Whether the order leaves only the best token, before any stage could prefer another. */
static bool is_greedy(const QuernSampler *s) {
    const Sampling *p = &s->params;
    for (int place = 0; place < s->order.count; place++) {
        const SamplerStage stage = s->order.stages[place];
        if (stage == STAGE_TEMPERATURE) return p->base.temperature == 0 && p->dynatemp_range <= 0;
        /* The best token always has this share. */
        if (stage == STAGE_TOP_P && p->base.top_p * s->vocab_size < 0.5 && p->min_keep <= 1)
            return true;
        if (stage != STAGE_TOP_N_SIGMA && stage != STAGE_TOP_K && stage != STAGE_TOP_P &&
            stage != STAGE_MIN_P)
            break;
    }
    return false;
}

static void plan_stages(QuernSampler *s) {
    Sampling *p = &s->params;
    if (p->base.top_p == 0) p->base.top_p = 1;
    if (p->base.repeat_penalty == 0) p->base.repeat_penalty = 1;
    if (p->mirostat) {
        p->order = (SamplerOrder){.given = true, .count = 1, .stages = {STAGE_TEMPERATURE}};
        p->dynatemp_range = 0;
    }
    const SamplerOrder all = qn_sampler_order(p);
    SamplerOrder *order = &s->order;
    for (const uint8_t *stage = all.stages; stage < all.stages + all.count; stage++) {
        if (!does_anything(s, *stage)) continue;
        if (*stage == STAGE_ADAPTIVE_P)
            s->adapts = true;
        else
            order->stages[order->count++] = *stage;
    }

    s->penalizes_first = take_first(order, STAGE_PENALTIES);
    s->dry_first = take_first(order, STAGE_DRY);
    s->n_collected = take_first(order, STAGE_TOP_K) ? p->base.top_k : s->vocab_size;
    if (is_greedy(s)) s->n_collected = 1;
    s->ends_with_temperature = !p->mirostat && !s->adapts && order->count &&
                               order->stages[order->count - 1] == STAGE_TEMPERATURE;
    order->count -= s->ends_with_temperature;

    SamplerOrder rest = *order;
    const bool has_top_p = take_first(&rest, STAGE_TOP_P);
    take_first(&rest, STAGE_MIN_P);
    s->only_cuts_tail =
        has_top_p && !rest.count && !s->adapts && p->min_keep <= 1 && p->dynatemp_range <= 0;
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
    plan_stages(s);
    const bool counts = p->presence_penalty != 0 || p->frequency_penalty != 0 ||
                        has_stage(&s->order, STAGE_PENALTIES);
    s->marks = calloc(s->vocab_size, sizeof(*s->marks));
    s->kept.at = malloc(s->n_collected * sizeof(*s->kept.at));
    if (counts) s->counts = calloc(s->vocab_size, sizeof(*s->counts));
    if (s->adapts) s->kept_chances = malloc(s->n_collected * sizeof(*s->kept_chances));
    if (!s->marks || !s->kept.at || (counts && !s->counts) || (s->adapts && !s->kept_chances))
        return FAIL_MEMORY(err);
    if (s->dry_first || has_stage(&s->order, STAGE_DRY))
        TRY(qn_dry_new(&s->dry, &p->dry, p->vocab, s->vocab_size, err));

    for (size_t i = 0; i < p->base.n_banned; i++) s->marks[p->base.banned[i]] = BANNED;
    for (int32_t id = 0; id < s->vocab_size && s->params.vocab; id++) {
        const bool ignored = p->ignore_eos && quern_token_ends_text(s->params.vocab, id);
        if (ignored || qn_vocab_suppresses(s->params.vocab, id)) s->marks[id] = BANNED;
    }
    if (p->n_biases) TRY(add_biases(s, p, err));
    if (last_resort(s) < 0) return FAIL(err, QUERN_ERR_ARGUMENT, "sampler: every token is banned");
    return QUERN_OK;
}

QuernStatus qn_sampler_new(QuernSampler **sampler, int32_t vocab_size, const Sampling *p,
                           QuernError *err) {
    *sampler = NULL;
    TRY(qn_sampling_check(p, vocab_size, err));
    QuernSampler *s = malloc(sizeof(*s));
    if (!s) return FAIL_MEMORY(err);
    *s = (QuernSampler){.params = *p, .vocab_size = vocab_size, .mu = 2.0 * p->mirostat_tau};
    s->params.base.banned = NULL;
    s->params.biases = NULL;
    s->params.dry.breakers = NULL;
    s->mean_chance = s->params.adaptive_target = MIN(p->adaptive_target, 1);
    s->params.adaptive_decay = MAX(MIN(p->adaptive_decay, 0.99f), 0);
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
    free(sampler->kept.at);
    free(sampler->kept_chances);
    qn_dry_free(sampler->dry);
    free(sampler);
}
