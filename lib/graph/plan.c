#include "graph/plan.h"

#include <stdlib.h>

#include "graph/op_table.h"
#include "graph/step.h"

enum { VALUE_ALIGNMENT = 256 };

typedef struct Lifetime {
    size_t size;
    int last_reader;
    ValueId next; /* of the values in use, by offset; the list starts at value 0 */
} Lifetime;

static void mark_inputs(Lifetime *lives, const Graph *g, int index) {
    ValueId inputs[MAX_INPUTS];
    for (int i = qn_op_inputs(&g->ops[index], inputs); i--;)
        lives[g->values[inputs[i]].whole].last_reader = index;
}

/* Puts a value at the lowest offset where it touches none that op `index` or a later one needs. */
static void place_value(Plan *plan, Lifetime *lives, ValueId out, int index) {
    ValueId *link = &lives[0].next;
    size_t offset = 0;
    while (*link) {
        Lifetime *other = &lives[*link];
        if (other->last_reader < index) {
            *link = other->next;
            continue;
        }
        if (offset + lives[out].size <= plan->offsets[*link]) break;
        offset = plan->offsets[*link] + other->size;
        link = &other->next;
    }
    plan->offsets[out] = offset;
    lives[out].next = *link;
    *link = out;
    plan->value_bytes = MAX(plan->value_bytes, offset + lives[out].size);
}

static void keep_tail_inputs(Lifetime *lives, const Graph *g) {
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++) {
        ValueId inputs[MAX_INPUTS];
        for (int i = g->values[op->out].wanted_only ? qn_op_inputs(op, inputs) : 0; i--;) {
            const Value *in = &g->values[inputs[i]];
            if (!in->wanted_only) lives[in->whole].last_reader = g->n_ops;
        }
    }
}

/* No value outlives a pass, so each entry has the whole buffer. */
static void place_entry(Plan *plan, const Graph *g, const EntryPoint *entry, Lifetime *lives) {
    lives[0].next = 0;
    for (int i = entry->first_op; i < entry->end_op; i++) mark_inputs(lives, g, i);
    if (g->repeats_tail) keep_tail_inputs(lives, g);
    for (int i = 0; i < entry->n_outputs; i++)
        lives[g->values[entry->outputs[i]].whole].last_reader = entry->end_op;

    for (int i = 0; i < entry->n_inputs; i++) place_value(plan, lives, entry->inputs[i], 0);
    for (int i = entry->first_op; i < entry->end_op; i++)
        place_value(plan, lives, g->ops[i].out, i);
}

static void place_values(Plan *plan, const Graph *g, Lifetime *lives) {
    for (ValueId id = 1; id < g->n_values; id++) {
        const Value *value = &g->values[id];
        const size_t rows = value->wanted_only ? plan->capacity.wanted : plan->capacity.rows;
        lives[id].size = ROUND_UP(rows * value->width * sizeof(float), VALUE_ALIGNMENT);
    }
    for (EntryKind kind = 0; kind < N_ENTRIES; kind++)
        place_entry(plan, g, &g->entries[kind], lives);
}

static size_t op_state_bytes(const Graph *g, const Capacity *c, const Op *op) {
    return sizeof(float) * qn_op_state(g, op, c).slot_floats;
}

size_t qn_state_bytes(const Graph *g, const Capacity *c, int tokens, int sequences) {
    size_t bytes = 0;
    for (int i = 0; i < g->n_ops; i++) bytes += sequences * op_state_bytes(g, c, &g->ops[i]);
    for (CacheId id = 1; id < g->n_caches; id++) {
        size_t kept = g->caches[id].borrowed ? 0 : tokens;
        if (g->caches[id].kind == STATE_WINDOW) kept = MIN(kept, (size_t)sequences * g->window);
        bytes += kept * page_bytes(c, &g->caches[id]) / PAGE;
    }
    return bytes;
}

static void place_states(Plan *plan, const Graph *g) {
    for (int i = 0; i < g->n_ops; i++) {
        const Op *op = &g->ops[i];
        plan->state_offsets[i] = plan->slot_bytes[op->cache];
        plan->slot_bytes[op->cache] += op_state_bytes(g, &plan->capacity, op);
    }
}

QuernStatus qn_plan_init(Plan *plan, const Graph *g, Capacity c, QuernError *err) {
    const int sequences = MIN(c.sequences, c.rows), n_tables = g->window ? 2 : 1;
    const size_t table_pages = (size_t)sequences * n_tables * DIV_UP(c.positions, PAGE);
    *plan = (Plan){
        .capacity = c,
        .offsets = calloc(g->n_values, sizeof(size_t)),
        .step_bytes = step_bytes(c.rows, c.wanted, sequences, table_pages),
        .state_offsets = calloc(g->n_ops, sizeof(size_t)),
        .slot_bytes = calloc(g->n_caches + 1, sizeof(size_t)),
    };
    Lifetime *lives = calloc(g->n_values, sizeof(Lifetime));
    const bool allocated = plan->offsets && plan->state_offsets && plan->slot_bytes && lives;
    if (allocated) place_values(plan, g, lives);
    if (allocated) place_states(plan, g);
    free(lives);
    return allocated ? QUERN_OK : FAIL_MEMORY(err);
}

void qn_plan_free(Plan *plan) {
    free(plan->offsets);
    free(plan->state_offsets);
    free(plan->slot_bytes);
    *plan = (Plan){0};
}
