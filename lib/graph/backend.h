/* What a back end provides. Everything that it is given has been checked already. */
#pragma once

#include "base/pool.h"
#include "graph/devices.h"
#include "graph/plan.h"

/* Each back end extends this with what it needs. */
typedef struct Device {
    const Backend *backend;
} Device;

/* Opaque: only the back end that made one knows what it points to. */
typedef struct DeviceBuffer DeviceBuffer;
typedef struct DeviceWeight DeviceWeight;
typedef struct Program Program;

/* A weight's rows, in its own type. */
typedef struct WeightData {
    const uint8_t *mapped; /* in a mapped file that outlives the weight; or NULL */
    void (*read)(const void *arg, int first_row, int n_rows, void *out); /* from any thread */
    const void *arg;
    Pool *pool; /* to load it with */

    const Graph *graph; /* whose ops tell which threads will read which rows */
    WeightId id;
} WeightData;

typedef struct OpRange {
    int first, end;
} OpRange;

/* A context's threads. The two are mostly the same pool. */
typedef struct Pools {
    Pool *single; /* for passes of one row */
    Pool *batch;
} Pools;

/* What a program works on. It keeps the arrays, so a weight can be replaced between runs. */
typedef struct Bindings {
    const Graph *graph;
    const Plan *plan;
    const OpRange *ranges; /* the device's ops, ascending; each run() lies inside one */
    int n_ranges;
    DeviceWeight *const *weights; /* by WeightId; only those of its ops */
    DeviceBuffer *const *caches;  /* by CacheId; likewise */
    DeviceBuffer *values, *step;
    Pools pools; /* the context's, which its devices share */
    Pool *pool;  /* a back end's own copy names the one for the pass that it is running */
} Bindings;

struct Backend {
    bool (*describe)(int index, DeviceInfo *info);
    const char *(*why_none)(void); /* if it describes no device; optional */

    /* For placing ops; the CPU, which runs any op and takes what is left, has neither.
     * supports() judges an op's kind, its fields and its weights' types, and run() gets no op that
     * it refused. `why` may be NULL, and reads "it cannot run ...". The bytes are those that
     * program_new() takes beside its bindings. */
    bool (*supports)(const Graph *graph, const Op *op, QuernError *why);
    size_t (*program_bytes)(const Graph *graph, const Capacity *capacity);

    /* `weight_bytes` is the size of all the weights that will be placed on the device. */
    QuernStatus (*open)(Device **device, int index, const QuernModelParams *params,
                        size_t weight_bytes, QuernError *err);
    void (*close)(Device *device);
    QuernStatus (*measure)(Device *device, Pool *pool, DeviceLimits *limits, QuernError *err);

    QuernStatus (*weight_new)(Device *device, DeviceWeight **out, const Weight *weight,
                              const WeightData *data, QuernError *err);
    void (*weight_free)(Device *device, DeviceWeight *weight);
    /* Keeps it from being swapped out, or sets errno. Only a device in the host's memory has it. */
    bool (*weight_lock)(const DeviceWeight *weight);

    /* Transfers and runs take effect in order. A failure among them surfaces in the next read.
     * A buffer may be stored in pieces, but none cuts a `unit`, and a copy stays inside units. */
    QuernStatus (*buffer_new)(Device *device, DeviceBuffer **buffer, size_t size, size_t unit,
                              QuernError *err);
    void (*buffer_free)(Device *device, DeviceBuffer *buffer);
    void (*write)(DeviceBuffer *buffer, size_t offset, const void *data, size_t size);
    void (*copy)(DeviceBuffer *buffer, size_t to, size_t from, size_t size);
    QuernStatus (*read)(DeviceBuffer *buffer, size_t offset, void *data, size_t size,
                        QuernError *err);

    QuernStatus (*program_new)(Device *device, Program **program, const Bindings *bindings,
                               QuernError *err);
    void (*program_free)(Program *program);
    void (*run)(Program *program, int first_op, int end_op);
};

/* Opens the device that `params` name. */
QuernStatus qn_device_open(Device **device, const QuernModelParams *params, size_t weight_bytes,
                           QuernError *err);
