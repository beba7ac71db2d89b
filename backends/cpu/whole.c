/* The attend op of a graph in fixed point, over one sequence whose rows all see each other. One
 * stage rounds each head's keys and values, and a second shares out bundles of queries. */
#include "cpu.h"

typedef struct WholeOp {
    const CpuProgram *program;
    const Op *op;
    int n_bundles; /* of a query head */
} WholeOp;

bool qn_cpu_attends_whole(const CpuProgram *p, const Op *op) {
    const Graph *g = p->bound.graph;
    const Capacity *c = &p->bound.plan->capacity;
    const Attend *a = &op->attend;
    const bool is_plain = !a->window && !a->sinks && !a->gates && !a->score_limit && !a->biases &&
                          !a->growth && !a->turned;
    return g->fixed_point && g->kind == MODEL_ENCODER && a->bidirectional && is_plain &&
           c->sequences == 1 && c->key_type->id == TYPE_F32 && c->value_type->id == TYPE_F32;
}

/* Of so many rounded columns, each with n values, in panels of any instruction set. */
static size_t columns_bytes(int n_columns, int n) {
    return ROUND_UP(n_columns, SPAN) * fixed_lines(n) * sizeof(uint32_t);
}

static size_t head_bytes(Heads h, int n_keys) {
    return columns_bytes(n_keys, h.size) + columns_bytes(h.value_size, n_keys);
}

static size_t floats_bytes(int n_keys) {
    return WHOLE_BUNDLE * whole_stride(n_keys) * sizeof(float);
}

ScratchSize qn_cpu_whole_scratch(const CpuProgram *p, const Op *op) {
    const Heads h = op->attend.heads;
    const int n_keys = p->bound.plan->capacity.positions;
    const size_t n_tiles = WHOLE_BUNDLE / TILE_ROWS * DIV_UP(MAX(n_keys, h.size), FIXED_GROUP);
    return (ScratchSize){.shared = h.n_kv * head_bytes(h, n_keys),
                         .thread = floats_bytes(n_keys) + n_tiles * sizeof(FixedTile)};
}

static WholeHead head_at(const WholeOp *w, int index) {
    const CpuProgram *p = w->program;
    const Heads h = w->op->attend.heads;
    const int n_keys = p->step->n_rows;
    uint8_t *keys = p->scratch + index * head_bytes(h, n_keys);
    return (WholeHead){.history = qn_cpu_history(p, w->op->cache, index, p->step->rows),
                       .n_keys = n_keys,
                       .keys = keys,
                       .values = keys + columns_bytes(n_keys, h.size)};
}

static void round_task(void *arg, int task, int thread) {
    const WholeOp *w = arg;
    const WholeHead head = head_at(w, task);
    (void)thread;
    w->program->kernels->round_whole(&head);
}

static void bundle_task(void *arg, int task, int thread) {
    const WholeOp *w = arg;
    const CpuProgram *p = w->program;
    const Attend *a = &w->op->attend;
    const int head = task / w->n_bundles, first = task % w->n_bundles * WHOLE_BUNDLE;
    uint8_t *space = thread_scratch(p, thread);
    WholeJob job = {.head = head_at(w, head / (a->heads.n_query / a->heads.n_kv)),
                    .n_queries = MIN(op_rows(p, w->op) - first, WHOLE_BUNDLE),
                    .scale = a->scale,
                    .floats = (float *)space,
                    .tiles = (FixedTile *)(space + floats_bytes(p->step->n_rows))};
    for (int q = 0; q < job.n_queries; q++) {
        job.queries[q] = value_row(p, w->op, a->in, first + q) + head * a->heads.size;
        job.out[q] = value_row(p, w->op, w->op->out, first + q) + head * a->heads.value_size;
    }
    p->kernels->attend_whole(&job);
}

void qn_cpu_attend_whole(CpuProgram *p, const Op *op) {
    WholeOp w = {p, op, DIV_UP(op_rows(p, op), WHOLE_BUNDLE)};
    qn_pool_run(p->bound.pool, op->attend.heads.n_kv, round_task, &w);
    qn_pool_run(p->bound.pool, op->attend.heads.n_query * w.n_bundles, bundle_task, &w);
}
