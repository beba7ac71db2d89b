/* What every rounding keeps, however its scales were chosen.
 *
 * Among weights that share a scale, a larger one never gets a lower level than a smaller one. The
 * codebook types round several weights at once and so do not keep that order, but they keep signs.
 * An importance matrix only moves scales, and a detour through F16, BF16 or Q8_0 keeps order too.
 * So this shows a file that was made from other weights, even where they differ by far less than
 * the rounding. Error feedback keeps neither. */
#pragma once

#include "quant/types.h"

/* Counts the groups in `n` values, a whole number of blocks, that no rounding of `wanted` to a
 * quantized type can have given. *first is set to a misplaced value of the first of them. */
int64_t qn_count_misplaced(const WeightType *type, const float *wanted, const float *found,
                           int64_t n, int64_t *first);
