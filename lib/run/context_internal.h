/* The inside of a context, for the files of this folder. */
#pragma once

#include "run/cache.h"
#include "run/context.h"
#include "run/executor.h"

struct QuernContext {
    QuernModel *model;
    const Graph *graph;
    Plan plan;
    Cache cache;
    Executor executor;

    Step *step;
    int32_t *per_sequence; /* working space */

    /* The latest batch. */
    int32_t n_rows;
    int32_t *outputs; /* for each row, which row of `logits` it has, or -1 */
    float *logits;
    size_t outputs_size, logits_size;
};
