/* How much memory a graph needs and where each value lives, worked out without allocating it. */
#pragma once

#include "graph/graph.h"

/* A layer's cache is an array of pages. A page holds PAGE positions of one sequence, starting at a
 * multiple of PAGE; what lies where inside it is the back end's affair. Attention takes one softmax
 * for each SEGMENT positions and merges them from left to right, however the rows are batched. */
enum { PAGE = 32, SEGMENT = 256 };

typedef struct Capacity {
    int rows, wanted; /* in a pass */
    int positions;    /* in a sequence */
    int tokens;       /* over all sequences */
    int sequences;
    int pages; /* in a layer's cache */
    const WeightType *key_type, *value_type;
} Capacity;

typedef struct Plan {
    Capacity capacity;
    size_t *offsets; /* of each value, in one buffer of value_bytes */
    size_t value_bytes, step_bytes;
} Plan;

QuernStatus qn_plan_init(Plan *plan, const Graph *graph, Capacity capacity, QuernError *err);
void qn_plan_free(Plan *plan);

/* One head's keys or values in a page. Heads are padded to whole spans, so any size takes any type.
 */
static inline size_t page_head_bytes(const WeightType *type, int head_size) {
    return type_bytes(type, (size_t)PAGE * ROUND_UP(head_size, SPAN));
}

static inline size_t page_bytes(const Capacity *capacity, const Layer *layer) {
    if (layer->state == STATE_NONE) return 0;
    return layer->heads.n_kv * (page_head_bytes(capacity->key_type, layer->heads.size) +
                                page_head_bytes(capacity->value_type, layer->heads.size));
}
