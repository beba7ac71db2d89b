/* Shapes of steps, and the walk over a range of ops. */
#include "record.h"

#include <assert.h>
#include <string.h>

#include "ops.h"

int qn_gpu_blocks(int length) {
    int n = 1;
    while (n * THREADS < length) n *= 2;
    return n;
}

size_t qn_gpu_scratch_bytes(const Graph *g, const Capacity *c) {
    size_t bytes = 1;
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++) {
        const int n_rows = g->values[op->out].wanted_only ? c->wanted : c->rows;
        if (op->kind == OP_ATTEND) bytes = MAX(bytes, qn_gpu_attend_scratch(op, n_rows));
        if (op->kind == OP_LINEAR || op->kind == OP_EXPERTS)
            bytes = MAX(bytes, qn_gpu_product_layout(g, op, n_rows).size);
    }
    return bytes;
}

Shape qn_gpu_shape(const Bindings *bound, int first_op, int end_op) {
    const Step *step = (const Step *)((const GpuBuffer *)bound->step)->copy;
    int longest = 0;
    for (int i = 0; i < step->n_sequences; i++)
        longest = MAX(longest, step->rows[step_firsts(step)[i]].length);
    return (Shape){
        first_op, end_op, step->n_rows, step->n_wanted, step->n_sequences, qn_gpu_blocks(longest)};
}

static bool has_shape(const Recording *recording, Shape shape) {
    return recording->ticket && memcmp(&recording->shape, &shape, sizeof(shape)) == 0;
}

int qn_gpu_find(const Bindings *bound, const Recording *recordings, Shape shape) {
    int range = 0;
    while (bound->ranges[range].end < shape.end_op) range++;
    assert(range < bound->n_ranges && bound->ranges[range].first <= shape.first_op);

    int oldest = range * N_SHAPES;
    for (int i = oldest; i < (range + 1) * N_SHAPES; i++) {
        if (has_shape(&recordings[i], shape)) return i;
        if (recordings[i].ticket < recordings[oldest].ticket) oldest = i;
    }
    return oldest;
}

bool qn_gpu_is_current(const Recording *recording, Shape shape, uint64_t n_freed_weights) {
    return has_shape(recording, shape) && recording->n_freed_weights == n_freed_weights;
}

static void point_at_step(Push *push, const GpuBuffer *buffer) {
    const Step *step = (const Step *)buffer->copy;
    const uint64_t shift = buffer->spread.first - (uintptr_t)step;
    push->rows = shift + (uintptr_t)step->rows;
    push->wanted = shift + (uintptr_t)step_wanted(step);
    push->firsts = shift + (uintptr_t)step_firsts(step);
    push->pages = shift + (uintptr_t)step_pages(step);
}

void qn_gpu_record(Recorder *r) {
    const Graph *g = r->bound->graph;
    point_at_step(&r->push, (const GpuBuffer *)r->bound->step);
    for (r->op = g->ops + r->shape.first_op; r->op < g->ops + r->shape.end_op; r->op++) {
        r->push.wanted_only = g->values[r->op->out].wanted_only;
        r->n_rows = r->push.wanted_only ? r->shape.n_wanted : r->shape.n_rows;
        if (!r->n_rows) continue;
        qn_gpu_record_op(r);
        r->barrier(r);
    }
}
