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
    DeviceInfo device;
    char notice[NOTICE_SIZE]; /* why a GPU got less than was asked for, or nothing; or empty */
} Placement;

/* Reads `device` and `gpu_layers` of the parameters. Without a number of layers, it leaves room for
 * a context of this capacity. It opens a device only for its self-test. */
QuernStatus qn_place(Placement *placement, const Graph *graph, const QuernModelParams *params,
                     const Capacity *capacity, QuernError *err);
void qn_placement_free(Placement *placement);

static inline Side layer_side(const Placement *placement, const Graph *g, int layer) {
    return placement->sides[g->layers[layer].first_op];
}
