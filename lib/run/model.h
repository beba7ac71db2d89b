/* A model on its devices: what the tools and contexts need beyond quern.h. */
#pragma once

#include "model/source/source.h"
#include "run/placement.h"

/* Takes over `source`, even on failure. */
QuernStatus qn_model_load(QuernModel **model, Source *source, const QuernModelParams *params,
                          QuernError *err);

/* Makes a model of a finished graph, which it takes over, even on failure. Each weight's origin
 * is its rows in memory, which are copied. */
QuernStatus qn_model_from_graph(QuernModel **model, Graph *graph, const QuernModelParams *params,
                                QuernError *err);

/* Likewise, of a graph that was built from `source`, which it borrows. Unless `lender` is NULL, it
 * also borrows the devices and threads of that model of the same source, and is closed first. */
QuernStatus qn_model_of_source(QuernModel **model, Graph *graph, const Source *source,
                               QuernModel *lender, const QuernModelParams *params, QuernError *err);

/* As qn_model_from_graph(), with its ops placed by the caller. It takes over the placement too. */
QuernStatus qn_model_placed(QuernModel **model, Graph *graph, Placement *placement,
                            const QuernModelParams *params, QuernError *err);

/* Gives a weight new rows, of any type that its uses allow. No context may be running. */
QuernStatus qn_model_replace_weight(QuernModel *model, WeightId id, const WeightType *type,
                                    const void *rows, QuernError *err);

/* A model that holds only its vectors, and borrows `source`. An op may run while its tables and
 * matrices are loaded, or replaced. */
QuernStatus qn_model_bare(QuernModel **model, const Source *source, const QuernModelParams *params,
                          QuernError *err);
QuernStatus qn_model_load_weight(QuernModel *model, WeightId id, QuernError *err);
void qn_model_drop_weight(QuernModel *model, WeightId id);
bool qn_model_holds_weight(const QuernModel *model, WeightId id);

/* Keeps the weights that lie in the host's memory from being swapped out. After a failure some are
 * locked, and the model runs as before. */
QuernStatus qn_model_lock(const QuernModel *model, QuernError *err);

/* The name of an adapter in use that was trained with changes to the vision tower, or NULL. */
const char *qn_model_tower_adapter(const QuernModel *model);

/* Makes the default length of its later contexts leave so much more of the host's memory, but no
 * more than half of what the cache would have had. */
void qn_model_set_aside(QuernModel *model, size_t bytes);

/* Lets a pass of its later contexts give the logits of so many rows, if that is more than usual.
 * Joined rows cannot be parted to get by with fewer. */
void qn_model_allow_wanted(QuernModel *model, int32_t n_rows);
int32_t qn_model_least_wanted(const QuernModel *model);

/* Sets Graph.fixed_point of a model that is no encoder with a cache of F32, between runs. */
void qn_model_allow_fixed_point(QuernModel *model, bool allowed);

/* Takes a reference, which quern_model_close() gives back. */
QuernModel *qn_model_retain(QuernModel *model);

/* The threads that loaded a model go on to run it, for one context at a time. A context that comes
 * beside that one, or wants other threads, gets a pool of its own. */
QuernStatus qn_model_take_pool(QuernModel *model, Pool **pool, const Affinity *affinity,
                               QuernError *err);
void qn_model_return_pool(QuernModel *model, Pool *pool);

const Source *qn_model_source(const QuernModel *model);
const QuernModel *qn_model_head(const QuernModel *model); /* NULL without qn_source_use_head() */
const Graph *qn_model_graph(const QuernModel *model);
const Placement *qn_model_placement(const QuernModel *model);
Device *qn_model_device(const QuernModel *model, int device); /* NULL if it has no ops */
DeviceWeight *const *qn_model_weights(const QuernModel *model, int device);

/* The bytes that this many tokens take in the cache of a context with these parameters. */
size_t qn_model_cache_bytes(const QuernModel *model, const QuernContextParams *params, int tokens);
