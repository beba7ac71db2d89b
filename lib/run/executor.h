/* Runs a model's ops where they were placed, and carries values between the devices. All lay
 * values out by the same plan. Everything takes effect in order, and a failure surfaces in the next
 * read. */
#pragma once

#include "graph/step.h"
#include "run/model.h"

/* What a context has on one device. */
typedef struct DeviceState {
    Device *device; /* NULL if it has no ops */
    OpRange *ranges;
    int n_ranges;
    DeviceBuffer *values, *step;
    Program *program;
} DeviceState;

typedef struct Executor {
    const Graph *graph;
    const Plan *plan;
    const Placement *placement;
    const Step *step;
    DeviceState devices[MAX_DEVICES];
    DeviceBuffer **caches; /* by CacheId, each on the device of its ops */
    DeviceSet *holders;    /* by value: the devices that have it */
    void *carried;         /* a value on its way */
    QuernError failure;
    const struct Executor *lender; /* of the caches that the graph borrows */
} Executor;

/* Starts from a struct that is zeroed but for its lender, and has to be freed even on failure. */
QuernStatus qn_executor_init(Executor *e, const QuernModel *model, const Plan *plan, Pools pools,
                             QuernError *err);
void qn_executor_free(Executor *e);

/* `step` has to last as long as its pass. */
void qn_executor_start(Executor *e, const Step *step);
void qn_execute(Executor *e, int first_op, int end_op);

/* These take an input or an op's output, and count bytes from its start. */
void qn_executor_write(Executor *e, ValueId value, size_t offset, const void *data, size_t size);
QuernStatus qn_executor_read(Executor *e, ValueId value, size_t offset, void *data, size_t size,
                             QuernError *err);

bool qn_executor_is_healthy(Executor *e);

/* Copies one page or slot to another, in every cache of a kind. */
void qn_executor_copy(Executor *e, StateKind kind, int to, int from);

static inline Device *cache_device(const Executor *e, CacheId id) {
    return e->devices[cache_placed_on(e->placement, e->graph, id)].device;
}
