/* The inside of a context, for the files of this folder. */
#pragma once

#include "run/cache.h"
#include "run/context.h"
#include "run/executor.h"

/* Memory that only grows. */
typedef struct Allocation {
    void *data;
    size_t size;
} Allocation;

struct QuernContext {
    QuernModel *model;
    const Graph *graph;
    const EntryPoint *entry; /* that its batches run */
    Plan plan;
    Cache cache;
    Executor executor;
    Pools pools;
    bool borrows_pools; /* from another context, rather than from the model */

    struct Head *head; /* that follows its passes; or NULL */

    Step *step;
    int32_t *per_sequence; /* working space */

    Allocation answers, encoding; /* likewise, for encoder.c */
    Allocation patched;           /* and for supply.c */

    /* The latest batch. */
    int32_t n_rows;
    Allocation output_rows; /* an int32_t for each row: which row of the outputs it has, or -1 */
    Allocation outputs[MAX_PORTS]; /* floats */
};
