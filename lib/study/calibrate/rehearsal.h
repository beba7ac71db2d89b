/* Measuring the divergence of a model whose tensors are rounded quickly, with no feedback. Each is
 * rounded as its op's turn comes, so that only one op's are in memory. */
#pragma once

#include "study/calibrate/survey.h"

/* `types` has an entry for each tensor, and NULL leaves one as it is. */
typedef struct Rehearsal {
    const WeightType *const *types;
    Tape tape; /* has what the first op to be run needs */
    double divergence;
} Rehearsal;

/* Runs n of them side by side from op `first` to the end, so that they share what they round alike.
 * `original` has the model's output for the same tokens. The tapes are left empty. Progress is
 * shown as `stage`, unless that is NULL. */
QuernStatus qn_rehearse(const Survey *s, Rehearsal *runs, int n, int first, const Tape *original,
                        const char *stage, QuernError *err);
