/* The check's test of a tensor's values, for one who is still making them. */
#pragma once

#include "base/pool.h"
#include "model/source/source.h"
#include "study/check/check.h"

/* Some rows of a source's tensor, as calibration has rounded them. */
typedef struct RoundedRows {
    const Source *source;
    const GgufTensor *tensor;
    int64_t first, count;
    const WeightType *type;
    const uint8_t *bytes; /* of the whole tensor */
    double coarsest;      /* the largest typical error among the file's types */
} RoundedRows;

/* Judges them as if the tensor's other rows were like them. */
QuernStatus qn_vet_rows(TensorResult *result, const RoundedRows *rows, Pool *pool, QuernError *err);
