/* The placement that -ngl asks for. It goes by stages: the ops before the layers, each layer, and
 * the ops after them. Stages are offloaded from the last backwards, since the output matrix gains
 * the most and the table of tokens the least. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "graph/cache_types.h"
#include "run/placement.h"

enum { GPU = HOST + 1 };

typedef struct Offloader {
    Placement *placement;
    const Graph *g;
    uint8_t *op_devices;
    const WeightType *host_cache; /* a type of the KV cache that the GPU lacks, or NULL */
    Plan plan;
    /* Of the first op that the GPU refused and that took its stage along, or went alone. */
    QuernError stage_refusal, op_refusal;
    int joined; /* the earliest layer that kept the readers of its cache on the host, or -1 */
} Offloader;

/* Stage 0 is before the layers. */
static int stage_start(const Graph *g, int stage) {
    if (!stage) return 0;
    if (stage <= g->n_layers) return g->layers[stage - 1].first_op;
    return g->n_layers && stage == g->n_layers + 1 ? g->layers[g->n_layers - 1].end_op : g->n_ops;
}

static void move_stage(Offloader *o, int stage, int device) {
    const int first = stage_start(o->g, stage);
    memset(o->op_devices + first, device, stage_start(o->g, stage + 1) - first);
}

static bool reads_matrix(const Graph *g, const Op *op) {
    WeightId ids[MAX_OP_WEIGHTS];
    for (int i = qn_op_tensors(op, ids); i--;)
        if (ids[i] && g->weights[ids[i]].uses != USE_VECTOR) return true;
    return false;
}

static bool gpu_takes(const Offloader *o, const Op *op, QuernError *why) {
    if (!o->host_cache || !takes_cache_types(op->kind))
        return o->placement->devices[GPU].backend->supports(o->g, op, why);
    qn_error_set(why, QUERN_ERR_UNSUPPORTED,
                 "it cannot run attention over a %s cache; q8_0 would stay on it",
                 o->host_cache->name);
    return false;
}

/* An op that the GPU refuses runs on the host. If it reads a matrix, its whole stage does: what is
 * left would not pay for the transfers. A product by heads is small, and lies beside attention. */
static void offload_stage(Offloader *o, int stage) {
    for (int i = stage_start(o->g, stage); i < stage_start(o->g, stage + 1); i++) {
        const Op *op = &o->g->ops[i];
        const bool takes_stage =
            reads_matrix(o->g, op) && !(op->kind == OP_LINEAR && op->linear.n_heads);
        QuernError *why = takes_stage ? &o->stage_refusal : &o->op_refusal;
        if (gpu_takes(o, op, why->status ? NULL : why)) {
            o->op_devices[i] = GPU;
        } else if (takes_stage) {
            move_stage(o, stage, HOST);
            return;
        }
    }
}

/* A KV cache over which the GPU can run no attention is on the host, with no more than its ops. */
static void follow_refusals(Offloader *o, CacheId id) {
    const Op *ops = o->g->ops;
    for (int i = 0; i < o->g->n_ops; i++)
        if (ops[i].cache == id && ops[i].kind == OP_ATTEND && gpu_takes(o, &ops[i], NULL)) return;
    for (int i = 0; i < o->g->n_ops; i++)
        if (ops[i].cache == id) o->op_devices[i] = HOST;
}

/* Ops that share a cache go to the host together if one of them has to, and where they lie in two
 * layers, both layers do. Returns whether any moved. */
static bool join_caches(Offloader *o) {
    bool moved = false;
    for (int i = 0; i < o->g->n_ops; i++) {
        const Op *op = &o->g->ops[i];
        const int writer = op->cache ? o->g->caches[op->cache].writer : i;
        if (o->op_devices[writer] == o->op_devices[i]) continue;
        o->op_devices[writer] = o->op_devices[i] = HOST;
        moved = true;

        const int source = o->g->ops[writer].layer;
        if (source == op->layer) continue;
        if (o->joined < 0 || source < o->joined) o->joined = source;
        move_stage(o, source + 1, HOST);
        move_stage(o, op->layer + 1, HOST);
    }
    return moved;
}

static QuernStatus offload_from(Offloader *o, int first_stage, QuernError *err) {
    o->stage_refusal.status = o->op_refusal.status = QUERN_OK;
    o->joined = -1;
    memset(o->op_devices, HOST, o->g->n_ops);
    for (int stage = first_stage; stage < o->g->n_layers + 2; stage++) offload_stage(o, stage);
    for (CacheId id = 1; id < o->g->n_caches; id++)
        if (o->g->caches[id].is_read) follow_refusals(o, id);
    while (join_caches(o)) continue;
    return qn_place_ops(o->placement, o->g, o->op_devices, err);
}

static void explain(const Offloader *o, bool short_of_memory) {
    Placement *placement = o->placement;
    const DeviceInfo *gpu = &placement->devices[GPU].info;
    char why[160] = "";
    if (o->joined >= 0)
        snprintf(why, sizeof(why), "later layers read the cache of layer %d, which takes -ngl %d",
                 o->joined, o->g->n_layers - o->joined);
    if (o->stage_refusal.status) snprintf(why, sizeof(why), "%.159s", o->stage_refusal.message);
    if (short_of_memory)
        snprintf(why, sizeof(why), "its %zu MiB hold no more with a context of %d tokens",
                 gpu->free_memory >> 20, o->plan.capacity.tokens);
    if (*why)
        qn_notice_add(placement->notice, "%s has %d of %d layers and the CPU runs the rest: %s",
                      gpu->name, placement->n_offloaded, o->g->n_layers, why);
    if (o->op_refusal.status)
        qn_notice_add(placement->notice, "%s leaves some ops to the CPU: %s", gpu->name,
                      o->op_refusal.message);
}

static QuernStatus offload_layers(Offloader *o, int n_layers, QuernError *err) {
    const int all = o->g->n_layers;
    TRY(offload_from(o, n_layers < all ? all + 1 - n_layers : 0, err));
    explain(o, false);
    return QUERN_OK;
}

static QuernStatus offload_what_fits(Offloader *o, const Capacity *capacity, QuernError *err) {
    TRY(qn_plan_init(&o->plan, o->g, *capacity, err));
    int first_stage = 0;
    TRY(offload_from(o, first_stage, err));
    while (!qn_placement_fits_devices(o->placement, o->g, &o->plan))
        TRY(offload_from(o, ++first_stage, err));
    explain(o, first_stage > 0);
    return QUERN_OK;
}

QuernStatus qn_offload(Placement *placement, const Graph *g, int gpu_layers,
                       const Capacity *capacity, QuernError *err) {
    placement->is_placed = true;
    if (placement->n_devices <= GPU) return QUERN_OK;
    Offloader o = {.placement = placement,
                   .g = g,
                   .op_devices = malloc(g->n_ops),
                   .host_cache = qn_cpu_only_cache(capacity)};
    if (!o.op_devices) return FAIL_MEMORY(err);
    const QuernStatus status =
        gpu_layers ? offload_layers(&o, gpu_layers, err) : offload_what_fits(&o, capacity, err);
    qn_plan_free(&o.plan);
    free(o.op_devices);
    return status;
}
