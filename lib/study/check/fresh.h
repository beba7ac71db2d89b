/* A fresh rounding: the checkpoint, rounded here and now to the file's types, with no importance
 * matrix. What it loses is the yardstick for what the file may lose. */
#pragma once

#include "base/pool.h"
#include "run/model.h"

/* Encodes whole blocks of a type that has an encoder. Values that it cannot hold are clamped, in
 * place. */
void qn_round_afresh(const WeightType *type, void *blocks, float *values, size_t n);

/* Loads a weight of a bare model in another type. If we cannot write that type, the weight keeps
 * its source's. */
QuernStatus qn_load_afresh(QuernModel *model, WeightId id, const WeightType *type, Pool *pool,
                           QuernError *err);
