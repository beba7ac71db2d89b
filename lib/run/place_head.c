/* The placement of a prediction head, which follows its target's. */
#include <stdlib.h>
#include <string.h>

#include "graph/cache_types.h"
#include "run/placement.h"

WeightId qn_same_weight(const Graph *g, const Weight *weight) {
    for (WeightId id = 1; weight->origin && id < g->n_weights; id++) {
        const Weight *w = &g->weights[id];
        if (w->origin == weight->origin && w->rows == weight->rows && !(weight->uses & ~w->uses))
            return id;
    }
    return 0;
}

size_t qn_head_bytes(const Graph *head, const Graph *target) {
    size_t bytes = 0;
    for (const Weight *w = head->weights + 1; w < head->weights + head->n_weights; w++)
        if (!qn_same_weight(target, w)) bytes += weight_bytes(w);
    return bytes;
}

void qn_reserve_for_head(Placement *placement, const Graph *target, const Graph *head,
                         const Capacity *c) {
    const size_t bytes =
        qn_head_bytes(head, target) + qn_state_bytes(head, c, c->tokens, c->sequences);
    for (int i = HOST + 1; i < placement->n_devices; i++) {
        size_t *free_memory = &placement->devices[i].info.free_memory;
        *free_memory -= MIN(*free_memory / 2, bytes);
    }
}

static CacheId last_kv_cache(const Graph *g) {
    CacheId id = MAX(g->n_caches - 1, 0);
    while (id && g->caches[id].kind >= N_PAGE_KINDS) id--;
    return id;
}

/* Attention goes where the target's has found room, and the types of its cache. */
static int choose_device(const Placement *beside, const Graph *target, const Graph *head,
                         int index) {
    const Op *op = &head->ops[index];
    if (!op->cache && takes_cache_types(op->kind)) /* it only rotates the next one's queries */
        return choose_device(beside, target, head, index + 1);
    if (op->cache) {
        const CacheId borrowed = head->caches[op->cache].borrowed;
        const CacheId like = borrowed ? borrowed : last_kv_cache(target);
        return like ? cache_placed_on(beside, target, like) : HOST;
    }
    const int device = beside->op_devices[op->kind == OP_EMBED ? 0 : target->n_ops - 1];
    const Backend *backend = beside->devices[device].backend;
    return !backend->supports || backend->supports(head, op, NULL) ? device : HOST;
}

QuernStatus qn_place_head(Placement *placement, const Graph *head, const Placement *beside,
                          const Graph *target, QuernError *err) {
    memcpy(placement->devices, beside->devices, sizeof(beside->devices));
    placement->n_devices = beside->n_devices;
    placement->op_devices = calloc(head->n_ops, 1);
    placement->users = calloc(head->n_weights + 1, sizeof(DeviceSet));
    uint8_t *chosen = malloc(head->n_ops);
    QuernStatus status =
        placement->op_devices && placement->users && chosen ? QUERN_OK : FAIL_MEMORY(err);
    for (int i = 0; !status && i < head->n_ops; i++)
        chosen[i] = (uint8_t)choose_device(beside, target, head, i);
    if (!status) status = qn_place_ops(placement, head, chosen, err);
    free(chosen);
    return status;
}
