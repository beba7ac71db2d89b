/* Calibration may shrink channels of the last norm, and grow the same columns of the output matrix
 * around their means. That changes no probability, so the check expects it of such a file, as far
 * as the norm and the matrix agree on it. */
#pragma once

#include "study/check/stages.h"

typedef struct Trade {
    const GgufTensor *norm, *bias, *matrix; /* the file's */
    float *factors, *offsets;               /* by column; NULL if nothing was traded */
    int count;
} Trade;

/* Whether a file says that its weights were fitted to a text, and not just rounded. */
bool qn_is_calibrated(const Gguf *file);

/* Release trade->factors with free(), even on failure. */
QuernStatus qn_trade_find(Trade *trade, const Check *c, QuernError *err);

/* Turns rows of the checkpoint into what `tensor` of the file should hold. */
void qn_trade_apply(const Trade *trade, const GgufTensor *tensor, float *rows, int64_t n_rows);
