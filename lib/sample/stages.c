/* The stages that need nothing but a list. None sorts more of it than it must, since it may be the
 * whole vocabulary. */
#include "base/math.h"
#include "sample/candidates.h"

static void swap(Candidate *a, Candidate *b) {
    const Candidate c = *a;
    *a = *b;
    *b = c;
}

/* The others stay in the array, after the list's end. */
void qn_keep_best(Candidates *list, int32_t k) {
    if (k >= list->n) return;
    Candidate *heap = list->at;
    make_heap(heap, k);
    for (Candidate *c = heap + k; c < heap + list->n; c++) {
        if (!worse(heap[0], *c)) continue;
        swap(heap, c);
        sift_down(heap, k, 0, heap[0]);
    }
    list->n = k;
}

/* Keeps what is at most `gap` below the top, or else the min_keep best. */
static void keep_within(Candidates *list, double top, double gap, int32_t min_keep) {
    int32_t n = 0;
    for (Candidate *all = list->at, *c = all, *end = all + list->n; c < end; c++)
        if (top - c->logit <= gap) swap(&all[n++], c);
    if (n >= MAX(min_keep, 1))
        list->n = n;
    else
        qn_keep_best(list, MAX(min_keep, 1));
}

static double gap_of(double ratio) {
    return -qn_log(MIN(ratio, 1));
}

void qn_min_p_stage(Candidates *list, float top, double min_p, int32_t min_keep) {
    keep_within(list, top, gap_of(min_p), min_keep);
}

/* Tokens that are this many times as likely as the best, or less, have under 1 - p between them. */
static double negligible(const Candidates *list, double total, double p) {
    return (1 - p) * total / list->n;
}

/* Top-p and min-p each keep the head of one order, so either can go first, as long as top-p
 * measures against the whole list. */
void qn_top_p_stage(Candidates *list, double top_p, double min_p, int32_t min_keep) {
    const double top = top_logit(list);
    double total = 0, sum = 0;
    for (int32_t i = 0; i < list->n; i++) total += qn_exp(list->at[i].logit - top);
    keep_within(list, top, gap_of(MAX(min_p, negligible(list, total, top_p))), min_keep);
    sort_best_first(list->at, list->n);
    int32_t n = 0;
    while (n < list->n && (sum < top_p * total || n < min_keep))
        sum += qn_exp(list->at[n++].logit - top);
    list->n = n;
}

typedef struct Spread {
    double top, total; /* the second is the sum of exp(logit - top) */
    double gap;        /* how far below the top a drawn token is, on average */
} Spread;

static Spread spread_of(const Candidates *list) {
    Spread s = {.top = top_logit(list)};
    for (int32_t i = 0; i < list->n; i++) {
        const double gap = s.top - list->at[i].logit, weight = qn_exp(-gap);
        s.total += weight;
        s.gap += weight * gap;
    }
    s.gap /= s.total;
    return s;
}

/* A token's surprise is as far from the entropy as its logit is from the expected one. So those to
 * keep are a run of the sorted list, which grows from there in both directions. */
void qn_typical_stage(Candidates *list, double p, int32_t min_keep) {
    const Spread s = spread_of(list);
    keep_within(list, s.top, MAX(2 * s.gap, gap_of(negligible(list, s.total, p))), min_keep);
    sort_best_first(list->at, list->n);
    Candidate *const all = list->at, *const limit = all + list->n, *first = all;
    while (first < limit && s.top - first->logit < s.gap) first++;
    Candidate *end = first;
    for (double sum = 0; end - first < list->n && (sum <= p * s.total || end - first < min_keep);) {
        const double above = first > all ? s.gap - (s.top - first[-1].logit) : INFINITY;
        const double below = end < limit ? (s.top - end->logit) - s.gap : INFINITY;
        const Candidate *next = above <= below ? --first : end++;
        sum += qn_exp(next->logit - s.top);
    }
    list->n = (int32_t)(end - first);
    memmove(all, first, list->n * sizeof(*all));
}

void qn_top_n_sigma_stage(Candidates *list, double n_sigmas) {
    double mean = 0, squares = 0;
    for (int32_t i = 0; i < list->n; i++) mean += list->at[i].logit;
    mean /= list->n;
    for (int32_t i = 0; i < list->n; i++)
        squares += (list->at[i].logit - mean) * (list->at[i].logit - mean);
    keep_within(list, top_logit(list), n_sigmas * sqrt(squares / list->n), 1);
}

void qn_xtc_stage(Candidates *list, double threshold, int32_t min_keep) {
    const float top = top_logit(list);
    const double gap = -qn_log(MAX(threshold, 0) * qn_quick_mass(list->at, list->n, top));
    Candidate last = {.logit = INFINITY}; /* of those that reach the threshold */
    int32_t n_likely = 0, n = 0;
    for (const Candidate *c = list->at; c < list->at + list->n; c++) {
        if ((double)top - c->logit > gap) continue;
        if (worse(*c, last)) last = *c;
        n_likely++;
    }
    if (n_likely < 2 || list->n - (n_likely - 1) < min_keep) return;
    for (int32_t i = 0; i < list->n; i++)
        if (!worse(last, list->at[i])) list->at[n++] = list->at[i];
    list->n = n;
}

double qn_dynamic_temperature(const Candidates *list, double middle, double range,
                              double exponent) {
    if (list->n < 2) return 1;
    const Spread s = spread_of(list);
    const double entropy = (s.gap + qn_log(s.total)) / qn_log(list->n); /* from 0 to 1 */
    const double low = MAX(middle - range, 0), high = middle + range;
    return MIN(low + (high - low) * (exponent != 0 ? qn_pow(entropy, exponent) : 1), FLT_MAX);
}

void qn_temperature_stage(Candidates *list, double temperature) {
    /* If the best logit would overflow, the others are out of reach. */
    if (!(fabs((double)top_logit(list)) < temperature * FLT_MAX)) {
        qn_keep_best(list, 1);
        return;
    }
    for (int32_t i = 0; i < list->n; i++)
        list->at[i].logit = as_logit(list->at[i].logit / temperature);
}

/* Fits Zipf's law to the likeliest tokens, and keeps as many as would give a surprise of `mu` bits
 * under it (Basu et al., "Mirostat", 2021, algorithm 1). */
void qn_mirostat_1_stage(Candidates *list, double mu, int32_t vocab_size) {
    enum { FITTED = 100 };
    if (list->n < 2) return;
    Candidates best = *list;
    qn_keep_best(&best, FITTED);
    sort_best_first(best.at, best.n);
    double products = 0, squares = 0;
    for (int32_t rank = 1; rank < best.n; rank++) {
        const double step = qn_log((rank + 1.0) / rank);
        products += step * ((double)best.at[rank - 1].logit - best.at[rank].logit);
        squares += step * step;
    }
    const double slope = products / squares, excess = slope - 1;
    const double scale =
        fabs(excess) > 1e-9 ? excess / (1 - qn_pow(vocab_size, -excess)) : 1 / qn_log(vocab_size);
    const double k = qn_exp((qn_log(scale) + mu * M_LN2) / slope);
    qn_keep_best(list, k >= 1 ? (int32_t)MIN(k, list->n) : 1);
}

void qn_mirostat_2_stage(Candidates *list, double mu) {
    const float top = top_logit(list);
    keep_within(list, top, mu * M_LN2 - qn_log(qn_quick_mass(list->at, list->n, top)), 1);
}

/* The curve and its constants are llama.cpp's: a parabola near the target, and a line far off. */
void qn_adaptive_p_stage(Candidates *list, double target, float *chances) {
    const double width = 0.3, sharpness = 10;
    const Spread s = spread_of(list);
    for (int32_t i = 0; i < list->n; i++) {
        chances[i] = (float)(qn_exp(list->at[i].logit - s.top) / s.total);
        const double distance = fabs(chances[i] - target) / width;
        list->at[i].logit = (float)(-sharpness * distance * distance / (1 + distance));
    }
}
