/* How much memory a graph needs and where each value lives, worked out without allocating it. */
#pragma once

#include "graph/graph.h"

/* A KV cache is an array of pages. A page holds PAGE positions of one sequence, starting at a
 * multiple of PAGE; what lies where inside it is the back end's affair. Attention takes one softmax
 * for each SEGMENT positions and merges them from left to right, however the rows are batched. */
enum { PAGE = 32, SEGMENT = 256 };

/* A sequence can be cut back by this many tokens. To allow it a recurrent op keeps, beside its
 * state, the states at the last two multiples of ROLLBACK and its last LOGGED inputs. After a cut
 * it runs those inputs again, which costs far less memory and traffic than a state for every token.
 */
enum { ROLLBACK = 16, LOGGED = 2 * ROLLBACK };

typedef struct Capacity {
    int rows, wanted; /* in a pass */
    int positions;    /* in a sequence */
    int tokens;       /* over all sequences */
    int sequences;
    int pages[N_PAGE_KINDS]; /* in a KV cache, by its StateKind */
    bool rollback, bf16_inputs;
    const WeightType *key_type, *value_type;
} Capacity;

typedef struct Plan {
    Capacity capacity;
    size_t *offsets; /* of each value, in one buffer of value_bytes */
    size_t value_bytes, step_bytes;
    size_t *state_offsets; /* of each recurrent op, in a sequence's slot in its cache */
    size_t *slot_bytes;    /* by cache */
} Plan;

QuernStatus qn_plan_init(Plan *plan, const Graph *graph, Capacity capacity, QuernError *err);
void qn_plan_free(Plan *plan);

/* One head's keys or values in a page. Heads are padded to whole spans, so any size takes any type.
 */
static inline size_t page_head_bytes(const WeightType *type, int head_size) {
    return type_bytes(type, (size_t)PAGE * ROUND_UP(head_size, SPAN));
}

static inline size_t page_bytes(const Capacity *capacity, const GraphCache *cache) {
    if (cache->kind >= N_PAGE_KINDS) return 0;
    if (cache->latent) return page_head_bytes(capacity->key_type, cache->heads.size);
    return cache->heads.n_kv * (page_head_bytes(capacity->key_type, cache->heads.size) +
                                page_head_bytes(capacity->value_type, cache->heads.value_size));
}

/* A cache is an array of units: pages, or a slot for each sequence. */
static inline size_t cache_unit(const Plan *plan, const Graph *g, CacheId id) {
    return page_bytes(&plan->capacity, &g->caches[id]) + plan->slot_bytes[id];
}

static inline size_t cache_bytes(const Plan *plan, const Graph *g, CacheId id) {
    const StateKind kind = g->caches[id].kind;
    const int count = kind < N_PAGE_KINDS ? plan->capacity.pages[kind] : plan->capacity.sequences;
    return count * cache_unit(plan, g, id);
}

/* A scan or delta op is so many independent units, each with a state and, for each token, an input.
 * Sizes are in floats, and are whole spans. */
typedef struct Recurrence {
    int units;
    size_t state, input;
} Recurrence;

Recurrence qn_recurrence(const Graph *graph, const Op *op);

static inline size_t unit_floats(const Capacity *capacity, Recurrence r) {
    return capacity->rollback ? 3 * r.state + LOGGED * r.input : r.state;
}

/* A conv op keeps this many of its last inputs, in a ring. */
static inline int conv_ring(const Capacity *capacity, const Conv *op) {
    return op->n_taps + (capacity->rollback ? LOGGED : 0);
}

/* And so does a shift op. */
static inline int shift_ring(const Capacity *capacity) {
    return 1 + (capacity->rollback ? LOGGED : 0);
}

/* What the caches take for this many tokens, over this many sequences of equal length. */
size_t qn_state_bytes(const Graph *graph, const Capacity *capacity, int tokens, int sequences);
