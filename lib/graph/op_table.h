/* What code that handles any op needs to know of each. The answers come from one table. */
#pragma once

#include "graph/plan.h"

extern const char *const qn_op_names[N_OP_KINDS];

/* What ties an op's rows to other rows. */
typedef struct OpState {
    StateKind kind;      /* what it writes to its cache */
    size_t slot_floats;  /* its part of a sequence's slot, if STATE_RECURRENT */
    bool reads_all_rows; /* of its input, even if it runs only for the wanted ones */
} OpState;

/* Only `slot_floats` depends on the capacity. */
OpState qn_op_state(const Graph *graph, const Op *op, const Capacity *capacity);

/* The least work that ops take: reading weights and state once, and multiplying by them. */
typedef struct OpCost {
    double bytes, int8_macs, f32_macs;
} OpCost;

/* The last `rows` of one sequence's `length` positions. */
typedef struct Workload {
    int rows, length;
    double key_bytes, value_bytes; /* of one dimension in the KV cache */
} Workload;

void qn_op_add_cost(OpCost *sum, const Graph *graph, const Op *op, Workload load);
