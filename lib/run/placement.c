/* A model is placed in stages: the ops before the layers, each layer, and the ops after them.
 * Stages are offloaded from the last backwards, since the output matrix gains the most and the
 * table of tokens the least. A stage stays on the host if the device refuses any of its ops. */
#include "run/placement.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"

/* For the driver, and for rounding up small allocations. */
#define RESERVED_SHARE 0.05

/* Of the host's memory: what a default context leaves to all else, and the least that it may take.
 */
#define HOST_RESERVED_SHARE 0.15
#define LEAST_SHARE 0.125

typedef struct Placer {
    Placement *placement;
    const Graph *g;
    Plan plan;
    QuernError refusal; /* of the first op that the device does not support */
    int joined; /* the earliest layer that kept the readers of its cache on the host, or -1 */
} Placer;

/* Stage 0 is before the layers. */
static int stage_start(const Graph *g, int stage) {
    if (!stage) return 0;
    if (stage <= g->n_layers) return g->layers[stage - 1].first_op;
    return g->n_layers && stage == g->n_layers + 1 ? g->layers[g->n_layers - 1].end_op : g->n_ops;
}

static void set_side(Placer *p, int stage, Side side) {
    for (int i = stage_start(p->g, stage); i < stage_start(p->g, stage + 1); i++)
        p->placement->sides[i] = side;
}

static bool is_supported(Placer *p, int stage) {
    QuernError *why = p->refusal.status ? NULL : &p->refusal;
    for (int i = stage_start(p->g, stage); i < stage_start(p->g, stage + 1); i++)
        if (!p->placement->backend->supports(p->g, &p->g->ops[i], why)) return false;
    return true;
}

/* Layers that share a cache go to the host together if one of them has to. */
static void join_caches(Placer *p) {
    for (int round = 0; round < 2; round++)
        for (const Op *op = p->g->ops; op < p->g->ops + p->g->n_ops; op++) {
            if (!op->cache) continue;
            const int source = p->g->ops[p->g->caches[op->cache].writer].layer;
            if (layer_side(p->placement, p->g, source) == layer_side(p->placement, p->g, op->layer))
                continue;
            if (p->joined < 0 || source < p->joined) p->joined = source;
            set_side(p, source + 1, HOST);
            set_side(p, op->layer + 1, HOST);
        }
}

static void summarize(Placement *placement, const Graph *g) {
    WeightId ids[MAX_OP_WEIGHTS];
    memset(placement->users, 0, g->n_weights);
    placement->in_use = placement->n_offloaded = 0;
    for (int i = 0; i < g->n_ops; i++) {
        placement->in_use |= 1 << placement->sides[i];
        for (int n = qn_op_tensors(&g->ops[i], ids); n--;)
            if (ids[n]) placement->users[ids[n]] |= 1 << placement->sides[i];
    }
    for (int i = 0; i < g->n_layers; i++) placement->n_offloaded += layer_side(placement, g, i);
}

static void offload_from(Placer *p, int first_stage) {
    p->refusal.status = QUERN_OK;
    p->joined = -1;
    for (int stage = 0; stage < p->g->n_layers + 2; stage++)
        set_side(p, stage, stage >= first_stage && is_supported(p, stage) ? OFFLOAD : HOST);
    join_caches(p);
    summarize(p->placement, p->g);
}

static size_t allocated(size_t size, size_t granule) {
    return granule && size > granule / 2 ? DIV_UP(size, granule) * granule : size;
}

static Footprint footprint(const Placement *placement, const Graph *g, const Plan *plan,
                           Side side) {
    if (!(placement->in_use >> side & 1)) return (Footprint){0};
    const size_t granule = side == OFFLOAD ? placement->device.granule : 0;
    Footprint f = {.fixed = allocated(plan->value_bytes, granule) +
                            allocated(plan->step_bytes, granule)};
    if (side == OFFLOAD)
        f.fixed += allocated(placement->backend->program_bytes(g, &plan->capacity), granule);
    for (WeightId id = 1; id < g->n_weights; id++)
        if (placement->users[id] >> side & 1)
            f.fixed += allocated(weight_bytes(&g->weights[id]), granule);
    for (CacheId id = 1; id < g->n_caches; id++) {
        if (cache_side(placement, g, id) != side) continue;
        size_t *total = g->caches[id].kind == STATE_FULL ? &f.history : &f.fixed;
        *total += allocated(cache_bytes(plan, g, id), granule);
    }
    return f;
}

static double device_room(const Placement *placement) {
    return (double)placement->device.free_memory * (1 - RESERVED_SHARE);
}

static bool fits_device(const Placement *placement, const Graph *g, const Plan *plan) {
    const Footprint f = footprint(placement, g, plan, OFFLOAD);
    return (double)(f.fixed + f.history) <= device_room(placement);
}

bool qn_placement_fits(const Placement *placement, const Graph *g, const Plan *plan,
                       Footprint beside) {
    const Footprint own = footprint(placement, g, plan, HOST);
    const double fixed = (double)(own.fixed + beside.fixed);
    double memory = (double)placement->host_memory;
    if (!placement->is_placed && placement->device.is_discrete) memory += device_room(placement);

    /* Weights that do not fit are read from their file on each use, so history always gets a share.
     */
    double room = MAX(memory * (1 - HOST_RESERVED_SHARE) - fixed, memory * LEAST_SHARE);
    /* Threads and their heaps take much address space that nothing here counts. */
    room = MIN(room, MAX((double)placement->host_mappable - fixed, 0) / 2);
    return (double)(own.history + beside.history) <= room && fits_device(placement, g, plan);
}

static void explain(const Placer *p, bool short_of_memory) {
    Placement *placement = p->placement;
    char why[160] = "";
    if (p->joined >= 0)
        snprintf(why, sizeof(why), "later layers read the cache of layer %d, which takes -ngl %d",
                 p->joined, p->g->n_layers - p->joined);
    if (p->refusal.status) snprintf(why, sizeof(why), "%.159s", p->refusal.message);
    if (short_of_memory)
        snprintf(why, sizeof(why), "its %zu MiB hold no more with a context of %d tokens",
                 placement->device.free_memory >> 20, p->plan.capacity.tokens);
    if (*why)
        qn_notice_add(placement->notice, "%s has %d of %d layers and the CPU runs the rest: %s",
                      placement->device.name, placement->n_offloaded, p->g->n_layers, why);
}

static QuernStatus offload(Placer *p, int n_layers, const Capacity *capacity, QuernError *err) {
    const int all = p->g->n_layers;
    int first_stage = n_layers && n_layers < all ? all + 1 - n_layers : 0;
    offload_from(p, first_stage);
    if (!n_layers) TRY(qn_plan_init(&p->plan, p->g, *capacity, err));
    while (!n_layers && p->placement->in_use >> OFFLOAD &&
           !fits_device(p->placement, p->g, &p->plan))
        offload_from(p, ++first_stage);
    explain(p, !n_layers && first_stage);
    return QUERN_OK;
}

QuernStatus qn_placement_init(Placement *placement, const Graph *g, const QuernModelParams *params,
                              QuernError *err) {
    *placement = (Placement){.sides = calloc(g->n_ops, 1), .users = calloc(g->n_weights, 1)};
    if (!placement->sides || !placement->users) return FAIL_MEMORY(err);
    if (params->gpu_layers < 0)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%d layers on the GPU: not a count",
                    params->gpu_layers);
    summarize(placement, g);
    DeviceChoice choice;
    TRY(qn_choose_device(&choice, params, NULL, err));
    placement->device = choice.device;
    placement->backend = choice.backend;
    memcpy(placement->notice, choice.notice, NOTICE_SIZE);
    placement->host_memory = qn_memory_available();
    placement->host_mappable = qn_memory_mappable();
    return QUERN_OK;
}

QuernStatus qn_place(Placement *placement, const Graph *g, int gpu_layers, const Capacity *capacity,
                     QuernError *err) {
    placement->is_placed = true;
    if (!placement->backend->supports) return QUERN_OK;
    Placer p = {.placement = placement, .g = g};
    const QuernStatus status = offload(&p, gpu_layers, capacity, err);
    qn_plan_free(&p.plan);
    return status;
}

void qn_placement_free(Placement *placement) {
    free(placement->sides);
    free(placement->users);
}
