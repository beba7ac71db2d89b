/* Compares the values of one tensor with their source. */
#pragma once

#include <string.h>

#include "study/check/rescale.h"
#include "study/check/tolerance.h"
#include "study/check/vetting.h"

/* A tensor of the checkpoint, and where the file has it. Their shapes are known to fit. */
typedef struct TensorPair {
    const GgufTensor *wanted, *found;
    int64_t rows;      /* to compare in each matrix */
    int64_t first_row; /* of them, in each of the file's */
    TypeLimits limits;
    const NormRescale *rescale;
    bool undoes_rescale; /* it reads rescaled embeddings, and was fitted to make up for that */
} TensorPair;

/* TypeLimits.upstream. Nothing comes before the embeddings, so they have no errors to make up for.
 */
static inline double upstream_of(const GgufTensor *t, double coarsest) {
    return strcmp(t->name, "token_embd.weight") == 0 ? 0 : coarsest;
}

/* Adds to the result's tensors, and to its faults if need be. */
QuernStatus qn_compare_values(Check *check, const TensorPair *pair, QuernError *err);

/* The rest is shared by values.c and diagnosis.c. Rows are counted through all the matrices. */

typedef struct Sums {
    double error, energy, shift, along; /* of d * d, w * w, d and d * w, where d is found - w */
} Sums;

Sums qn_sum_up(const float *wanted, const float *found, int64_t n);

/* One value of the tensor, on both sides. */
typedef struct Spot {
    int64_t row, column;
    float wanted, found;
} Spot;

typedef struct Tally {
    Sums sums;
    double fresh_error;

    double block_error,
        block_limit; /* of the block that is nearest to its limit, or furthest past */
    int64_t n_bad_rows, first_bad_row;

    double loss; /* of the worst lost value, over the most that is allowed */
    Spot lost;

    int64_t n_misplaced; /* see order.h */
    Spot misplaced;      /* the first */
} Tally;

typedef struct Comparer {
    Check *check;
    const RoundedRows *rounded; /* in the place of the check and its files, or NULL */
    TensorPair pair;
    int64_t band_rows, bands; /* in each matrix */
    size_t band_values;
    float *space; /* for each thread, some bands */
    Tally *tallies;
} Comparer;

/* Up to a band of rows, from one matrix. They last until the thread next reads that side. */
float *qn_read_rows(const Comparer *c, int thread, bool of_file, int64_t first, int64_t count);

/* Adds the fault of a tensor that has failed, with its likeliest cause. */
void qn_diagnose(const Comparer *c, const Tally *tally, const TensorResult *result, double count);
