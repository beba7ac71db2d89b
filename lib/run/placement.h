/* Which of a model's devices runs each op, and what memory that takes. */
#pragma once

#include "graph/backend.h"
#include "run/choose.h"

enum { HOST, MAX_DEVICES = 32 }; /* the first device is always the CPU */

typedef uint32_t DeviceSet; /* a bit for each */

typedef struct PlacedDevice {
    DeviceInfo info;
    const Backend *backend;
} PlacedDevice;

typedef struct Placement {
    PlacedDevice devices[MAX_DEVICES];
    int n_devices;
    uint8_t *op_devices;               /* by op */
    DeviceSet *users;                  /* by weight: the devices whose ops read it */
    DeviceSet in_use;                  /* those that have an op */
    int n_offloaded;                   /* layers with an op off the host */
    bool is_placed;                    /* until then every op counts as the host's */
    size_t host_memory, host_mappable; /* before any weight was loaded */
    size_t set_aside;                  /* of the host's memory, for what is loaded later */
    char notice[NOTICE_SIZE]; /* why a GPU got less than was asked for, or nothing; or empty */
} Placement;

/* Lists the CPU, and any other device that the parameters ask for, which it opens only for its
 * self-test. */
QuernStatus qn_placement_init(Placement *placement, const Graph *graph,
                              const QuernModelParams *params, QuernError *err);
QuernStatus qn_placement_add(Placement *placement, const char *device, QuernError *err);
void qn_placement_free(Placement *placement);

/* Takes a device for each op. It has to support the op, and have all ops that share its cache. */
QuernStatus qn_place_ops(Placement *placement, const Graph *graph, const uint8_t *op_devices,
                         QuernError *err);

/* The type of a context's keys or values that only the CPU has, or NULL. */
const WeightType *qn_cpu_only_cache(const Capacity *capacity);

/* Refuses a context whose KV cache would have such a type on another device. */
QuernStatus qn_placement_check_cache(const Placement *placement, const Graph *graph,
                                     const Capacity *capacity, QuernError *err);

/* offload.c. Gives the second device, if there is one, so many layers; or with 0 as many as leave
 * room for a context of this capacity. Its cache types may keep attention on the host. */
QuernStatus qn_offload(Placement *placement, const Graph *graph, int gpu_layers,
                       const Capacity *capacity, QuernError *err);

/* place_head.c. A prediction head goes where its target is, so that they can share weights. */

/* The weight of `graph` that a device can hold in the place of `weight`, of another graph; or 0. */
WeightId qn_same_weight(const Graph *graph, const Weight *weight);

/* The size of the weights that a head does not share. */
size_t qn_head_bytes(const Graph *head, const Graph *target);

/* Before the target is placed: keeps it from filling a GPU. */
void qn_reserve_for_head(Placement *placement, const Graph *target, const Graph *head,
                         const Capacity *capacity);

/* Starts from a zeroed placement, which has to be freed even on failure. */
QuernStatus qn_place_head(Placement *placement, const Graph *head, const Placement *beside,
                          const Graph *target, QuernError *err);

/* Bytes: those that grow with a context's length, and all the others. */
typedef struct Footprint {
    size_t history, fixed;
} Footprint;

/* Whether the weights and a context fit the devices other than the host. */
bool qn_placement_fits_devices(const Placement *placement, const Graph *graph, const Plan *plan);

/* Whether they fit the host too, with more `beside` them. Before the ops are placed, the question
 * is whether they fit in the memory of all devices together. */
bool qn_placement_fits(const Placement *placement, const Graph *graph, const Plan *plan,
                       Footprint beside);

static inline DeviceSet only_device(int device) {
    return (DeviceSet)1 << device;
}

static inline bool has_device(DeviceSet set, int device) {
    return set & only_device(device);
}

static inline int cache_placed_on(const Placement *placement, const Graph *g, CacheId id) {
    return placement->op_devices[g->caches[id].writer];
}

static inline const char *op_backend_name(const Placement *placement, int op) {
    return placement->devices[placement->op_devices[op]].info.backend;
}
