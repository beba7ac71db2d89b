/* What the tools need of a model beyond quern.h. */
#pragma once

#include "model/source.h"

/* Takes over `source`, even on failure. */
QuernStatus qn_model_load(QuernModel **model, Source *source, const QuernModelParams *params,
                          QuernError *err);

const Source *qn_model_source(const QuernModel *model);
const Graph *qn_model_graph(const QuernModel *model);

/* The bytes that one token takes in the cache of a context with these parameters. */
size_t qn_model_cache_bytes(const QuernModel *model, const QuernContextParams *params);
