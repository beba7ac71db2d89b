/* Lists of tokens with their logits, for the sampler's stages. */
#pragma once

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/error.h"

typedef struct Candidate {
    float logit;
    int32_t id;
} Candidate;

/* In any order. The logits are finite. */
typedef struct Candidates {
    Candidate *at;
    int32_t n;
} Candidates;

static inline float as_logit(double x) {
    return (float)MAX(MIN(x, FLT_MAX), -FLT_MAX);
}

static inline float top_logit(const Candidates *list) {
    float top = -INFINITY;
    for (int32_t i = 0; i < list->n; i++) top = MAX(top, list->at[i].logit);
    return top;
}

/* Ties go to the lower id. */
static inline bool worse(Candidate a, Candidate b) {
    return a.logit < b.logit || (a.logit == b.logit && a.id > b.id);
}

/* The heap has its worst candidate at the root. */
static inline void sift_down(Candidate *heap, int64_t n, int64_t at, Candidate c) {
    for (int64_t child; (child = 2 * at + 1) < n; at = child) {
        if (child + 1 < n && worse(heap[child + 1], heap[child])) child++;
        if (!worse(heap[child], c)) break;
        heap[at] = heap[child];
    }
    heap[at] = c;
}

static inline void make_heap(Candidate *heap, int32_t n) {
    for (int32_t i = n / 2; i-- > 0;) sift_down(heap, n, i, heap[i]);
}

/* A heapsort, because qsort() may allocate. */
static inline void sort_best_first(Candidate *list, int32_t n) {
    make_heap(list, n);
    while (n-- > 1) {
        const Candidate last = list[n];
        list[n] = list[0];
        sift_down(list, n, 0, last);
    }
}

/* The sum of exp(logit - top), off by less than QUICK_MASS_ERROR of that of the whole list. */
double qn_quick_mass(const Candidate *list, int32_t n, float top);
#define QUICK_MASS_ERROR 1e-5

/* Each of these takes a list that is not empty, and leaves one. */
void qn_keep_best(Candidates *list, int32_t k);
void qn_min_p_stage(Candidates *list, float top, double min_p, int32_t min_keep);
void qn_typical_stage(Candidates *list, double p, int32_t min_keep);
void qn_top_n_sigma_stage(Candidates *list, double n_sigmas);
void qn_xtc_stage(Candidates *list, double threshold, int32_t min_keep);
void qn_temperature_stage(Candidates *list, double temperature);
void qn_mirostat_1_stage(Candidates *list, double mu, int32_t vocab_size);
void qn_mirostat_2_stage(Candidates *list, double mu);

/* Also does the work of a min-p that follows, which leaves it less to sort. */
void qn_top_p_stage(Candidates *list, double top_p, double min_p, int32_t min_keep);

/* Favours the tokens whose probabilities, which go to `chances`, are near the target. */
void qn_adaptive_p_stage(Candidates *list, double target, float *chances);

/* Within `range` of `middle`, and the higher the more entropy the list has. */
double qn_dynamic_temperature(const Candidates *list, double middle, double range, double exponent);

/* Narrows a list that is not empty, leaves it best first, and returns its new length, which is at
 * least 1. `end` is a token that may end the text, or -1. */
int32_t qn_infill_stage(Candidate *list, int32_t n, const QuernVocab *vocab, int32_t end);
