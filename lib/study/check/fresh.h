/* A fresh rounding: the checkpoint, rounded here and now to the file's types, with no importance
 * matrix. What it loses is the yardstick for what the file may lose. */
#pragma once

#include <stdatomic.h>

#include "run/model.h"
#include "study/check/stages.h"

/* Encodes whole blocks of a type that has an encoder. Values that it cannot hold are clamped, in
 * place. */
void qn_round_afresh(const WeightType *type, void *blocks, float *values, size_t n);

/* Loads a weight of a bare model in another type. If that is F64 or a type of integers, the weight
 * keeps its source's. */
QuernStatus qn_load_afresh(QuernModel *model, WeightId id, const WeightType *type, Pool *pool,
                           QuernError *err);

/* The type that the file gives a tensor of the checkpoint; NULL if it lacks it. Tied embeddings may
 * be there twice, the second time as the output matrix. */
const WeightType *qn_type_in_file(const CheckResult *result, const GgufTensor *source,
                                  bool as_output);

/* The whole checkpoint in the file's types, rounded as it is read. It borrows the checkpoint, and
 * follows the stage of tensors. A read that finds no memory gives zeros, and sets the flag. */
QuernStatus qn_source_afresh(Source **source, const Check *c, atomic_bool *lacked_memory,
                             QuernError *err);
