/* Rounding a sample of a matrix's rows to every type, and what each then costs on some tokens. */
#pragma once

#include "graph/gradients.h"
#include "study/calibrate/metric.h"
#include "study/calibrate/survey.h"

enum { MAX_TRIED_ROWS = 64 };

/* Tokens come in texts. Every fourth text stays out of the metric, to be a fair test of it. */
typedef struct TrialTokens {
    FloatRows inputs;
    int n, text_length;
} TrialTokens;

static inline bool is_held(const TrialTokens *t, int token) {
    return token / t->text_length % 4 == 3;
}

typedef struct TrialRows {
    int n, cols;
    const float *weights;
    int indexes[MAX_TRIED_ROWS]; /* in the matrix */
    bool centered;               /* what all outputs miss alike costs nothing */

    /* What an error in a product costs in each token, over the energy of the row; and the squared
     * length of its input. Their product is the token's mass, by which texts stand for each other.
     */
    const float *token_weights, *token_lengths;
    FloatRows gradients;     /* of all rows' products; may have no data */
    const float *row_masses; /* by index: the rows were drawn in proportion to these */
} TrialRows;

typedef struct TypeErrors {
    double plain[N_TYPE_IDS]; /* with the columns' importance alone */
    double fed[N_TYPE_IDS];   /* with feedback */
} TypeErrors;

typedef struct TrialResults {
    TypeErrors own;      /* of the weights themselves, over their energy */
    TypeErrors products; /* summed over the tokens */
    double inputs[2];    /* likewise, from rounding inputs to bytes in blocks of 32 and of 256 */
} TrialResults;

/* A table has no tokens and no metric. */
QuernStatus qn_run_trials(TrialResults *results, Pool *pool, const TrialRows *rows,
                          const TrialTokens *tokens, const Metric *metric, QuernError *err);
