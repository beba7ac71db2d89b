/* A quickly rounded copy of a model in memory, which writes text several times as fast. */
#pragma once

#include "run/model.h"

/* The most memory that making and keeping one takes. */
size_t qn_rough_bytes(const Graph *graph);

/* The source has to outlast the copy, and its weights have to be finite. */
QuernStatus qn_rough_model(QuernModel **model, const Source *source, Pool *pool, int threads,
                           QuernError *err);
