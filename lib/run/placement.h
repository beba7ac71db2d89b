/* Which device runs each op: the host's CPU, or the one that layers are offloaded to. */
#pragma once

#include "graph/backend.h"
#include "run/choose.h"

typedef enum Side { HOST, OFFLOAD, N_SIDES } Side;

typedef struct Placement {
    uint8_t *sides;  /* by op */
    uint8_t *users;  /* by weight: a bit for each side whose ops read it */
    unsigned in_use; /* a bit for each side that has an op */
    int n_offloaded; /* layers */
    bool is_placed;  /* until then every op counts as the host's */
    DeviceInfo device;
    const Backend *backend;
    size_t host_memory, host_mappable; /* before any weight was loaded */
    char notice[NOTICE_SIZE]; /* why a GPU got less than was asked for, or nothing; or empty */
} Placement;

/* Chooses the device that the parameters ask for, which it opens only for its self-test. */
QuernStatus qn_placement_init(Placement *placement, const Graph *graph,
                              const QuernModelParams *params, QuernError *err);
void qn_placement_free(Placement *placement);

/* Offloads so many layers, or with 0 as many as leave room for a context of this capacity. */
QuernStatus qn_place(Placement *placement, const Graph *graph, int gpu_layers,
                     const Capacity *capacity, QuernError *err);

/* Bytes: those that grow with a context's length, and all the others. */
typedef struct Footprint {
    size_t history, fixed;
} Footprint;

/* Whether the weights and a context fit, with more `beside` them on the host. Before qn_place() the
 * question is whether they fit in the memory of the host and the device together. */
bool qn_placement_fits(const Placement *placement, const Graph *graph, const Plan *plan,
                       Footprint beside);

static inline Side layer_side(const Placement *placement, const Graph *g, int layer) {
    return placement->sides[g->layers[layer].first_op];
}

static inline Side cache_side(const Placement *placement, const Graph *g, CacheId id) {
    return placement->sides[g->caches[id].writer];
}

static inline const char *op_backend_name(const Placement *placement, int op) {
    return placement->sides[op] == HOST ? "CPU" : placement->device.backend;
}
