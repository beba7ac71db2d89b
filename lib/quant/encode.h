/* Encoding in its three steps: finding scales, rounding to codes, and packing. Error feedback needs
 * them apart, since it changes weights after their scales are fixed.
 *
 * These take the quantized types. They allocate nothing, threads may call
 * them at once, and the results do not depend on the CPU. Weights must be within the type's limit.
 *
 * `importance` has a finite, non-negative factor for each weight's squared error. Only the ratios
 * inside a block matter. NULL, or a block of zeros, makes all the same. */
#pragma once

#include "quant/types.h"

enum { MAX_GROUPS = MAX_BLOCK_VALUES / 16 };

/* 256 weights: one large block, or up to eight smaller ones, which need not be neighbours in a
 * matrix. With g = i / type->group, weight i decodes to exactly scale[g] * code[i] + min[g]. */
typedef struct Found {
    int8_t code[MAX_BLOCK_VALUES]; /* as in a Span */
    float scale[MAX_GROUPS];       /* may be zero or negative */
    float min[MAX_GROUPS];         /* zero if the type has none */

    /* The same as they are stored. */
    uint16_t d[8], m[8]; /* one for each block */
    int8_t scale_factor[MAX_GROUPS], min_factor[MAX_GROUPS];
} Found;

/* The codes that a type allows, whatever its scales. */
typedef struct Codes {
    int lowest, highest;
    const int8_t *levels; /* ascending; NULL if every whole number in the range is one */
    int n_levels;
    int unit; /* 1; or 4, 8 or 32 where a codebook allows only some runs of that many levels */
} Codes;

const Codes *qn_codes(const WeightType *type);

/* Whether it is a binary or ternary type, Q2_0 included: one that models are trained for, and that
 * every quantizer then stores exactly. */
bool qn_is_ternary(const WeightType *type);

static inline bool is_iq1(TypeId id) {
    return id == TYPE_IQ1_S || id == TYPE_IQ1_M;
}

/* Fills all of `found` for 256 weights. */
void qn_find_scales(const WeightType *type, Found *found, const float *weights,
                    const float *importance);

/* The allowed codes nearest to `steps`, which are (weight - min) / scale and may be out of range.
 * `n` is a multiple of the unit, and importance matters only inside one. */
void qn_round_codes(const WeightType *type, int8_t *codes, const float *steps,
                    const float *importance, size_t n);

/* Writes block number `index` of `found`, whose codes may have been replaced by any allowed ones.
 */
void qn_pack_block(const WeightType *type, void *block, const Found *found, int index);

/* All three steps. It takes any type that has an `encode`, and any whole number of blocks. Without
 * importance, K and IQ types under four bits get scales a little above those that were found. */
void qn_encode_weighted(const WeightType *type, void *blocks, const float *weights,
                        const float *importance, size_t n);
