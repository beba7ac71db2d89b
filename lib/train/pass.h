/* What the ops of a training pass work with. The graph is the frozen model's own; the ops that read
 * a matrix add its adapter themselves. A name that starts with d_ is the gradient of the loss. */
#pragma once

#include "train/observer.h"
#include "train/pairs.h"

enum { MAX_SAVED = 2, MAX_TEMPS = 4, MAX_READS = 4 };

/* The rows of floats that an op may have. */
typedef enum BufferKind {
    BUF_OUT,
    BUF_CACHE, /* that it writes: in each row the keys, and then the values */
    BUF_D_OUT,
    BUF_D_CACHE,
    BUF_SAVED,                        /* left by its forward step for its backward one */
    BUF_TEMP = BUF_SAVED + MAX_SAVED, /* for the length of either step */
    N_BUFFER_KINDS = BUF_TEMP + MAX_TEMPS
} BufferKind;

typedef struct OpNeeds {
    int saved[MAX_SAVED], temps[MAX_TEMPS]; /* their widths */
    int rows;                               /* of those, unless it is the batch's */
    size_t space;                           /* floats for each thread */
    ValueId reads[MAX_READS];               /* in the backward step, beside any cache */
} OpNeeds;

typedef struct Pass Pass;

/* One row of the running op, on some thread. */
typedef struct PassRow {
    const Pass *p;
    const void *job;
    int index;
    float *space;
} PassRow;

typedef void RowStep(PassRow r);

/* A backward step adds to the gradients of the op's inputs and adapters. It may overwrite that of
 * its output, and what was saved. Each step is given either whole or for one row. */
typedef struct TrainOp {
    OpNeeds (*needs)(const Pass *p, const Op *op);
    QuernStatus (*forward)(Pass *p), (*backward)(Pass *p);
    RowStep *forward_row, *backward_row;
} TrainOp;

typedef struct OpNode {
    const TrainOp *steps;
    OpNeeds needs;
    bool trains; /* its output has a gradient: it is observed, or depends on an adapter */
    FloatRows buffers[N_BUFFER_KINDS];
} OpNode;

/* A row's place in its text. */
typedef struct TextPlace {
    int32_t position, length;
} TextPlace;

struct Pass {
    const Graph *g;
    const TrainedPair *pairs; /* by WeightId */
    const Observer *observer; /* or NULL */
    OpNode *nodes;            /* by op */
    int *producers;           /* by ValueId, the op that gives it */
    int max_rows;

    Trainer *trainer;
    Pool *pool;
    DeviceWeight *const *weights;
    float *spaces; /* each thread's */
    size_t space_floats;
    int *indexes; /* for an op's own use: one for each row of its buffers, or of the batch */

    const TrainBatch *batch;
    TextPlace *places;
    bool for_gradient; /* or else the pass ends with the loss */
    float weight;      /* of the loss, in the gradient */
    double *losses;    /* by row */
    QuernError *err;

    const Op *op; /* that is running */
    OpNode *node;
    bool wants_out; /* if not, a forward step is run only for what it saves */
};

/* Gives each op its steps, or refuses one that has none. `nodes` may be NULL. */
QuernStatus qn_find_train_ops(OpNode *nodes, const Graph *g, QuernError *err);

void qn_each_row(const Pass *p, int n_rows, RowStep *step, const void *job);

static inline float *thread_space(const Pass *p, int thread) {
    return p->spaces + thread * p->space_floats;
}

static inline int width_of(const Pass *p, ValueId id) {
    return p->g->values[id].width;
}

static inline const float *vector_of(const Pass *p, WeightId id) {
    return id ? qn_train_vector(p->weights[id]) : NULL;
}

static inline FloatRows values_of(const Pass *p, ValueId id) {
    const FloatRows whole = p->nodes[p->producers[id]].buffers[BUF_OUT];
    return (FloatRows){whole.data + p->g->values[id].first, whole.stride};
}

/* Rows that do not exist have no data, and these pass that on. */

static inline FloatRows rows_from(FloatRows rows, int row, int column) {
    if (rows.data) rows.data += row * rows.stride + column;
    return rows;
}

static inline float *row_of(FloatRows rows, int row) {
    return rows_from(rows, row, 0).data;
}

static inline bool has_gradient(const Pass *p, ValueId id) {
    return id && p->nodes[p->producers[id]].trains;
}

static inline FloatRows gradients_of(const Pass *p, ValueId id) {
    if (!has_gradient(p, id)) return (FloatRows){0};
    return rows_from(p->nodes[p->producers[id]].buffers[BUF_D_OUT], 0, p->g->values[id].first);
}

static inline FloatRows saved_rows(const Pass *p, int which) {
    return p->node->buffers[BUF_SAVED + which];
}

static inline FloatRows temp_rows(const Pass *p, int which) {
    return p->node->buffers[BUF_TEMP + which];
}

static inline float *value(PassRow r, ValueId id) {
    return id ? row_of(values_of(r.p, id), r.index) : NULL;
}

static inline float *gradient(PassRow r, ValueId id) {
    return row_of(gradients_of(r.p, id), r.index);
}

static inline float *saved(PassRow r, int which) {
    return row_of(saved_rows(r.p, which), r.index);
}

static inline float *temp(PassRow r, int which) {
    return row_of(temp_rows(r.p, which), r.index);
}
