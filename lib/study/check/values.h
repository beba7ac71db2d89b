/* Compares the values of one tensor with their source. */
#pragma once

#include "base/pool.h"
#include "study/check/tolerance.h"
#include "study/check/trade.h"

/* A tensor of the checkpoint, and where the file has it. Their shapes are known to fit. */
typedef struct Pair {
    const GgufTensor *wanted, *found;
    int64_t rows;      /* to compare in each matrix */
    int64_t first_row; /* of them, in each of the file's */
    TypeLimits limits;
    const Trade *trade;
} Pair;

/* Adds to the result's tensors, and to its faults if need be. */
QuernStatus qn_compare_values(Check *check, Pool *pool, const Pair *pair, QuernError *err);
