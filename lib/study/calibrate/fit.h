/* Quantizing the weights of one op, given the inputs on a tape. */
#pragma once

#include "study/calibrate/tape.h"

/* How a tensor fared. Errors are squared, over a sample of its rows and tokens that were held out.
 */
typedef struct Outcome {
    double plain_error, error; /* with the columns' importance alone, and as it was made */
    int n_matrices;            /* its experts, or 1; 0 for a table that is only looked up */
    int n_plain;               /* of those, rounded without feedback */
    int n_unreached;           /* of those, by any token */
} Outcome;

typedef struct FitPart {
    const WeightType *type; /* quantized; NULL leaves the part out */
    uint8_t *bytes;
    Outcome outcome;
} FitPart;

typedef struct Fitting {
    int op;
    Tape *tape;     /* holds the op's inputs, and its output too if there is no original */
    Tape *original; /* what to aim at, or NULL. It has run the op, and forgets it here. */
    bool rescale_norms;
    double coarsest;          /* the largest typical error among the file's types */
    FitPart parts[MAX_PARTS]; /* as in qn_op_weights() */
    float *norm;              /* the norm's new weight and then its bias, or NULL */
} Fitting;

/* Set the parts' types first. Free the fitting even on failure. No tape need run the op that gives
 * the model's output. */
QuernStatus qn_fit(Fitting *fitting, QuernError *err);
void qn_fitting_free(Fitting *fitting);

static inline bool suits_rows(const WeightType *type, int64_t cols) {
    return type && type->unpack && cols % type->block_values == 0;
}
