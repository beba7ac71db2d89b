/* A quickly rounded copy of a model in memory, which writes text several times as fast. */
#pragma once

#include "run/model.h"

/* Rounds a table or a matrix with no feedback. `importance` may be NULL. Release *blocks with
 * free(), even on failure. */
QuernStatus qn_round_roughly(uint8_t **blocks, const QuernModel *model, WeightId id,
                             const WeightType *type, const float *importance, Pool *pool,
                             QuernError *err);

/* Gives a bare model one weight, so rounded. */
QuernStatus qn_load_roughly(QuernModel *model, WeightId id, const WeightType *type, Pool *pool,
                            QuernError *err);

/* The most memory that making and keeping a copy takes. */
size_t qn_rough_bytes(const Graph *graph);

/* The source has to outlast the copy, and its weights have to be finite. */
QuernStatus qn_rough_model(QuernModel **model, const Source *source, Pool *pool, int threads,
                           QuernError *err);
