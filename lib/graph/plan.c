#include "graph/plan.h"

#include <stdlib.h>

#include "graph/step.h"

enum { VALUE_ALIGNMENT = 256 };

typedef struct Lifetime {
    size_t size;
    int last_reader;
} Lifetime;

static void mark_inputs(Lifetime *lives, const Op *op, int index) {
    switch (op->kind) {
    case OP_LINEAR:
        lives[op->linear.in].last_reader = lives[op->linear.residual].last_reader = index;
        break;
    case OP_ROPE_STORE: lives[op->rope_store.in].last_reader = index; break;
    case OP_ATTEND: lives[op->attend.in].last_reader = index; break;
    default: break;
    }
}

/* The lowest offset at which op `index` can write without touching a value that is still needed. */
static size_t first_gap(const Graph *g, const Plan *plan, const Lifetime *lives, int index) {
    const size_t size = lives[g->ops[index].out].size;
    size_t offset = 0;
    for (int i = 0; i < index; i++) {
        const ValueId other = g->ops[i].out;
        const size_t start = plan->offsets[other], end = start + lives[other].size;
        if (lives[other].last_reader >= index && offset < end && start < offset + size) {
            offset = end;
            i = -1;
        }
    }
    return offset;
}

static void place_values(Plan *plan, const Graph *g, Lifetime *lives) {
    for (int i = 0; i < g->n_ops; i++) {
        const Value *value = &g->values[g->ops[i].out];
        const size_t rows = value->wanted_only ? plan->capacity.wanted : plan->capacity.rows;
        lives[g->ops[i].out].size = ROUND_UP(rows * value->width * sizeof(float), VALUE_ALIGNMENT);
        mark_inputs(lives, &g->ops[i], i);
    }
    for (int i = 0; i < g->n_ops; i++) {
        const ValueId out = g->ops[i].out;
        plan->offsets[out] = first_gap(g, plan, lives, i);
        plan->value_bytes = MAX(plan->value_bytes, plan->offsets[out] + lives[out].size);
    }
}

QuernStatus qn_plan_init(Plan *plan, const Graph *g, Capacity c, QuernError *err) {
    const size_t table_pages = (size_t)MIN(c.sequences, c.rows) * DIV_UP(c.positions, PAGE);
    *plan = (Plan){
        .capacity = c,
        .offsets = calloc(g->n_values, sizeof(size_t)),
        .step_bytes = step_bytes(c.rows, c.wanted, table_pages),
    };
    Lifetime *lives = calloc(g->n_values, sizeof(Lifetime));
    const bool allocated = plan->offsets && lives;
    if (allocated) place_values(plan, g, lives);
    free(lives);
    return allocated ? QUERN_OK : FAIL_MEMORY(err);
}

void qn_plan_free(Plan *plan) {
    free(plan->offsets);
    plan->offsets = NULL;
}
