/* What a model's matrices are multiplied by: the rows that enter linear and experts ops, after the
 * op's norm. */
#pragma once

#include "run/context.h"

/* Every part of op->linear multiplies these rows. */
typedef struct Inputs {
    const Op *op;
    int expert; /* in a linear op, the head or 0 */
    const float *rows;
    int n_rows, cols;
} Inputs;

/* Run with (Probe){.observe = qn_watch_inputs, .arg = &watch}, and check `failure` afterwards. Ops
 * near the end of a model see only the wanted rows. */
typedef struct InputWatch {
    QuernContext *ctx;
    void (*take)(void *arg, const Inputs *inputs); /* not called for an expert that has no rows */
    void *arg;
    QuernError failure; /* the first; nothing is handed over after it */
} InputWatch;

void qn_watch_inputs(void *watch, const Op *op, const float *rows, int n_rows);

static inline bool has_matrices(const Op *op) {
    return op->kind == OP_LINEAR || op->kind == OP_EXPERTS;
}

/* The heads of a product by heads count as experts that every row chooses. */
static inline int op_experts(const Op *op) {
    return op->kind == OP_EXPERTS ? op->experts.n_experts : MAX(op->linear.n_heads, 1);
}

/* Rows of any weight of a model that has a source, as floats. Threads may call it at once. */
QuernStatus qn_weight_rows(const QuernModel *model, WeightId id, int first_row, int n_rows,
                           float *out, QuernError *err);

/* One row of a matrix's input. */
typedef struct Pick {
    int token;
    float share; /* the router's weight for the expert; 1 in a linear op */
} Pick;

/* Copies the rows that reach an expert to `rows`, normalized, and returns their number in
 * *n_picked. `in` and `routes` hold the op's operands for n_tokens; `rows` and `picks` have room
 * for as many. */
QuernStatus qn_pick_inputs(const QuernModel *model, const Op *op, int expert, const float *in,
                           const float *routes, int n_tokens, float *rows, Pick *picks,
                           int *n_picked, QuernError *err);
