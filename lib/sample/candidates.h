/* Lists of tokens with their logits, for the sampler's stages. */
#pragma once

#include "base/error.h"

typedef struct Candidate {
    float logit;
    int32_t id;
} Candidate;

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

/* Narrows a list that is not empty, leaves it best first, and returns its new length, which is at
 * least 1. `end` is a token that may end the text, or -1. */
int32_t qn_infill_stage(Candidate *list, int32_t n, const QuernVocab *vocab, int32_t end);
