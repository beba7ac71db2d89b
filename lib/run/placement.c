#include "run/placement.h"

#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "graph/cache_types.h"

/* For the driver, and for rounding up small allocations. */
#define RESERVED_SHARE 0.05

/* Of the host's memory: what a default context leaves to all else, and the least that it may take.
 */
#define HOST_RESERVED_SHARE 0.15
#define LEAST_SHARE 0.125

static void summarize(Placement *placement, const Graph *g) {
    memset(placement->users, 0, g->n_weights * sizeof(DeviceSet));
    placement->in_use = placement->n_offloaded = 0;
    for (int i = 0, counted_layer = -1; i < g->n_ops; i++) {
        const int device = placement->op_devices[i];
        WeightId ids[MAX_OP_WEIGHTS];
        placement->in_use |= only_device(device);
        for (int n = qn_op_tensors(&g->ops[i], ids); n--;)
            if (ids[n]) placement->users[ids[n]] |= only_device(device);
        if (device == HOST || g->ops[i].layer <= counted_layer) continue;
        counted_layer = g->ops[i].layer;
        placement->n_offloaded++;
    }
}

QuernStatus qn_placement_add(Placement *placement, const char *name, QuernError *err) {
    if (placement->n_devices == MAX_DEVICES)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: a model takes up to %d devices", name,
                    MAX_DEVICES);
    PlacedDevice *device = &placement->devices[placement->n_devices];
    TRY(qn_device_find(&device->info, &device->backend, name, err));
    placement->n_devices++;
    return QUERN_OK;
}

QuernStatus qn_placement_init(Placement *placement, const Graph *g, const QuernModelParams *params,
                              QuernError *err) {
    *placement = (Placement){.op_devices = calloc(g->n_ops, 1),
                             .users = calloc(g->n_weights + 1, sizeof(DeviceSet))};
    if (!placement->op_devices || !placement->users) return FAIL_MEMORY(err);
    if (params->gpu_layers < 0)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%d layers on the GPU: not a count",
                    params->gpu_layers);
    summarize(placement, g);
    DeviceChoice choice;
    TRY(qn_choose_device(&choice, params, NULL, err));
    if (strcmp(choice.device.name, "cpu") != 0) TRY(qn_placement_add(placement, "cpu", err));
    placement->devices[placement->n_devices++] = (PlacedDevice){choice.device, choice.backend};
    memcpy(placement->notice, choice.notice, NOTICE_SIZE);
    placement->host_memory = qn_memory_available();
    placement->host_mappable = qn_memory_mappable();
    return QUERN_OK;
}

void qn_placement_free(Placement *placement) {
    free(placement->op_devices);
    free(placement->users);
}

static QuernStatus check_op(const Placement *placement, const Graph *g, const uint8_t *op_devices,
                            int index, QuernError *err) {
    const Op *op = &g->ops[index];
    if (op_devices[index] >= placement->n_devices)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: there is no device %d", op->name,
                    op_devices[index]);
    const PlacedDevice *device = &placement->devices[op_devices[index]];
    QuernError why;
    if (device->backend->supports && !device->backend->supports(g, op, &why))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: %s", device->info.name, why.message);
    const int writer = op->cache ? g->caches[op->cache].writer : index;
    if (op_devices[writer] != op_devices[index])
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: it shares a cache with %s, on another device",
                    op->name, g->ops[writer].name);
    return QUERN_OK;
}

QuernStatus qn_place_ops(Placement *placement, const Graph *g, const uint8_t *op_devices,
                         QuernError *err) {
    for (int i = 0; i < g->n_ops; i++) TRY(check_op(placement, g, op_devices, i, err));
    memcpy(placement->op_devices, op_devices, g->n_ops);
    summarize(placement, g);
    placement->is_placed = true;
    return QUERN_OK;
}

const WeightType *qn_cpu_only_cache(const Capacity *c) {
    if (cache_types[c->key_type->id].cpu_only) return c->key_type;
    return cache_types[c->value_type->id].cpu_only ? c->value_type : NULL;
}

QuernStatus qn_placement_check_cache(const Placement *placement, const Graph *g,
                                     const Capacity *capacity, QuernError *err) {
    const WeightType *type = qn_cpu_only_cache(capacity);
    for (int i = 0; type && i < g->n_ops; i++) {
        const PlacedDevice *device = &placement->devices[placement->op_devices[i]];
        if (!takes_cache_types(g->ops[i].kind) || !device->backend->supports) continue;
        return FAIL(
            err, QUERN_ERR_UNSUPPORTED,
            "%s cannot keep a %s cache: name the type in the `context` of the model's parameters, "
            "which leaves attention to the CPU",
            device->info.name, type->name);
    }
    return QUERN_OK;
}

/* Memory */

static size_t allocated(size_t size, size_t granule) {
    return granule && size > granule / 2 ? DIV_UP(size, granule) * granule : size;
}

static Footprint footprint(const Placement *placement, const Graph *g, const Plan *plan,
                           int device) {
    if (!has_device(placement->in_use, device)) return (Footprint){0};
    const Backend *backend = placement->devices[device].backend;
    const size_t granule = placement->devices[device].info.granule;
    Footprint f = {.fixed = allocated(plan->value_bytes, granule) +
                            allocated(plan->step_bytes, granule)};
    if (backend->program_bytes)
        f.fixed += allocated(backend->program_bytes(g, &plan->capacity), granule);
    for (WeightId id = 1; id < g->n_weights; id++)
        if (has_device(placement->users[id], device))
            f.fixed += allocated(weight_bytes(&g->weights[id]), granule);
    for (CacheId id = 1; id < g->n_caches; id++) {
        if (cache_placed_on(placement, g, id) != device) continue;
        size_t *total = g->caches[id].kind == STATE_FULL ? &f.history : &f.fixed;
        *total += allocated(cache_bytes(plan, g, id), granule);
    }
    return f;
}

static double device_room(const Placement *placement, int device) {
    return (double)placement->devices[device].info.free_memory * (1 - RESERVED_SHARE);
}

bool qn_placement_fits_devices(const Placement *placement, const Graph *g, const Plan *plan) {
    for (int device = HOST + 1; device < placement->n_devices; device++) {
        const Footprint f = footprint(placement, g, plan, device);
        if ((double)(f.fixed + f.history) > device_room(placement, device)) return false;
    }
    return true;
}

bool qn_placement_fits(const Placement *placement, const Graph *g, const Plan *plan,
                       Footprint beside) {
    const Footprint own = footprint(placement, g, plan, HOST);
    const double fixed = (double)(own.fixed + beside.fixed);
    double memory = (double)placement->host_memory;
    for (int device = 0; !placement->is_placed && device < placement->n_devices; device++)
        if (placement->devices[device].info.is_discrete) memory += device_room(placement, device);

    /* Weights that do not fit are read from their file on each use, so history always gets a share.
     */
    double room = MAX(memory * (1 - HOST_RESERVED_SHARE) - fixed, memory * LEAST_SHARE);
    /* Threads and their heaps take much address space that nothing here counts. */
    room = MIN(room, MAX((double)placement->host_mappable - fixed, 0) / 2);
    /* A tower's largest tile may never come, and must not starve the text. */
    room = MAX(room - (double)placement->set_aside, room / 2);
    return (double)(own.history + beside.history) <= room &&
           qn_placement_fits_devices(placement, g, plan);
}
