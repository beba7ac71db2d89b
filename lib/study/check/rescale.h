/* With --rescale-norms, calibration may shrink channels of the last norm, and grow the same columns
 * of the output matrix around their means. That changes no probability, so the check expects it of
 * such a file, as far as the norm and the matrix agree on it. It does move the logits, which the
 * last stage judges. */
#pragma once

#include "study/check/stages.h"

typedef struct NormRescale {
    const GgufTensor *norm, *bias, *matrix; /* the file's */
    float *factors, *offsets;               /* by column; NULL if nothing was rescaled */
    int count;
} NormRescale;

/* Release rescale->factors with free(), even on failure. */
QuernStatus qn_rescale_find(NormRescale *rescale, const Check *c, QuernError *err);

/* Turns rows of the checkpoint into what `tensor` of the file should hold. */
void qn_rescale_apply(const NormRescale *rescale, const GgufTensor *tensor, float *rows,
                      int64_t n_rows);
