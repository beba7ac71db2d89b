/* Picks a token: bans, the repeat penalty, top-k, top-p, min-p, then temperature, in llama.cpp's
 * order. The draw is the Gumbel-max trick, with noise fixed by (seed, position, token). */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/math.h"

typedef struct Candidate {
    float logit;
    int32_t id;
} Candidate;

typedef enum Mark { PLAIN, BANNED, PENALIZED } Mark;

struct QuernSampler {
    QuernSamplerParams params; /* with top_k from 1 to vocab_size, and top_p above 0 */
    int32_t vocab_size;
    int32_t first_allowed;
    uint8_t *marks; /* by token */
    Candidate *kept;
    int32_t n_kept;
};

/* Ties go to the lower id. */
static bool worse(Candidate a, Candidate b) {
    return a.logit < b.logit || (a.logit == b.logit && a.id > b.id);
}

/* The heap has its worst candidate at the root. */
static void sift_down(Candidate *heap, int64_t n, int64_t at, Candidate c) {
    for (int64_t child; (child = 2 * at + 1) < n; at = child) {
        if (child + 1 < n && worse(heap[child + 1], heap[child])) child++;
        if (!worse(heap[child], c)) break;
        heap[at] = heap[child];
    }
    heap[at] = c;
}

static void make_heap(Candidate *heap, int32_t n) {
    for (int32_t i = n / 2; i-- > 0;) sift_down(heap, n, i, heap[i]);
}

/* A heapsort, because qsort() may allocate. */
static void sort_best_first(Candidate *list, int32_t n) {
    make_heap(list, n);
    while (n-- > 1) {
        const Candidate last = list[n];
        list[n] = list[0];
        sift_down(list, n, 0, last);
    }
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

enum { SCAN = 64 };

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
        if (end - first == SCAN && !any_reaches(logits + first, least)) continue;
        for (int32_t id = (int32_t)first; id < end; id++)
            if (logits[id] >= least && s->marks[id] == PLAIN) offer(s, id, logits[id]);
    }
}

static bool has_mark(const QuernSampler *s, int32_t id, Mark mark) {
    return id >= 0 && id < s->vocab_size && s->marks[id] == mark;
}

static void collect(QuernSampler *s, const float *logits, const int32_t *history, size_t end) {
    const float penalty = s->params.repeat_penalty;
    const size_t window = s->params.repeat_window;
    const size_t first = penalty == 0 || penalty == 1 ? end
                         : window && window < end     ? end - window
                                                      : 0;
    s->n_kept = 0;
    for (size_t i = first; i < end; i++) {
        const int32_t id = history[i];
        if (!has_mark(s, id, PLAIN)) continue;
        s->marks[id] = PENALIZED;
        offer(s, id, logits[id] > 0 ? logits[id] / penalty : logits[id] * penalty);
    }
    offer_plain(s, logits);
    for (size_t i = first; i < end; i++)
        if (has_mark(s, history[i], PENALIZED)) s->marks[history[i]] = PLAIN;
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

static int32_t draw(const QuernSampler *s, double top, size_t position) {
    const uint64_t key = hash64(hash64(s->params.seed) ^ position);
    double best_score = -INFINITY;
    int32_t best = s->kept[0].id;
    for (const Candidate *c = s->kept; c < s->kept + s->n_kept; c++) {
        const double scaled = (c->logit - top) / s->params.temperature;
        const uint64_t bits = hash64(key + c->id);
        /* The noise is at most -ln(1 - u), which u's leading ones bound. Few tokens get past. */
        if (scaled + 0.7 * (__builtin_clzll(~bits | 1) + 2) < best_score) continue;
        const double u = ((double)(bits >> 12) + 0.5) * 0x1p-52;
        const double score = scaled - qn_log(-qn_log(u));
        if (score > best_score || (score == best_score && c->id < best)) {
            best_score = score;
            best = c->id;
        }
    }
    return best;
}

int32_t quern_sample(QuernSampler *s, const float *logits, const int32_t *history,
                     size_t n_history) {
    collect(s, logits, history, n_history);
    if (s->n_kept <= 1) return s->n_kept ? s->kept[0].id : s->first_allowed;
    float top = -INFINITY;
    for (int32_t i = 0; i < s->n_kept; i++) top = MAX(top, s->kept[i].logit);
    cut_tail(s, top);
    return draw(s, top, n_history);
}

static QuernStatus check_params(const QuernSamplerParams *p, int32_t vocab_size, QuernError *err) {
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
    return QUERN_OK;
}

static QuernStatus set_up(QuernSampler *s, QuernError *err) {
    QuernSamplerParams *p = &s->params;
    if (p->temperature == 0) p->top_k = 1;
    if (p->top_k == 0 || p->top_k > s->vocab_size) p->top_k = s->vocab_size;
    if (p->top_p == 0) p->top_p = 1;
    s->marks = calloc(s->vocab_size, sizeof(*s->marks));
    s->kept = calloc(p->top_k, sizeof(*s->kept));
    if (!s->marks || !s->kept) return FAIL_MEMORY(err);

    for (size_t i = 0; i < p->n_banned; i++) s->marks[p->banned[i]] = BANNED;
    p->banned = NULL;
    while (has_mark(s, s->first_allowed, BANNED)) s->first_allowed++;
    if (s->first_allowed == s->vocab_size)
        return FAIL(err, QUERN_ERR_ARGUMENT, "sampler: every token is banned");
    return QUERN_OK;
}

QuernStatus quern_sampler_new(QuernSampler **sampler, int32_t vocab_size,
                              const QuernSamplerParams *params, QuernError *err) {
    const QuernSamplerParams chosen = params ? *params : (QuernSamplerParams){0};
    *sampler = NULL;
    TRY(check_params(&chosen, vocab_size, err));
    QuernSampler *s = malloc(sizeof(*s));
    if (!s) return FAIL_MEMORY(err);
    *s = (QuernSampler){.params = chosen, .vocab_size = vocab_size};
    const QuernStatus status = set_up(s, err);
    if (status)
        quern_sampler_free(s);
    else
        *sampler = s;
    return status;
}

void quern_sampler_free(QuernSampler *sampler) {
    if (!sampler) return;
    free(sampler->marks);
    free(sampler->kept);
    free(sampler);
}
