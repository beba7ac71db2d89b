/* The passes that an export makes over every weight, besides encoding it. */
#pragma once

#include "export/export.h"

enum { MAX_SCANNED = 512 }; /* weights in one call */

/* Every variant gives the same results, but for the payloads of NaNs. */
typedef struct Scanner {
    /* Decodes n weights. Returns the place of the first whose magnitude is not within the limit, or
     * n if there is none. */
    size_t (*read)(const WeightType *type, float *out, const void *blocks, size_t n, float limit);

    /* Adds what `blocks` lose of n values to `sums`. `importance` may be NULL. */
    void (*measure)(const WeightType *type, TensorError *sums, const void *blocks,
                    const float *values, const float *importance, size_t n);
} Scanner;

extern const Scanner qn_scanner_base, qn_scanner_avx2;

/* The fastest that this CPU can run. Asking is slow in a virtual machine. */
const Scanner *qn_best_scanner(void);
