/* The CPU back end's own types. */
#pragma once

#include <assert.h>

#include "graph/backend.h"
#include "graph/step.h"
#include "kernels.h"

typedef struct Arena Arena;

typedef struct CpuDevice {
    Device base;
    Kernels kernels;
    size_t pack_budget; /* bytes that may still be packed rather than read from the file */
    size_t expected;    /* bytes of weights still to come */
    Arena *arena;
} CpuDevice;

typedef struct CpuBuffer {
    uint8_t *data;
    size_t size;
} CpuBuffer;

typedef struct CpuWeight {
    Matrix matrix;
    Arena *arena; /* NULL if it is read from the file */
} CpuWeight;

typedef struct CpuProgram {
    Bindings bound;
    const Kernels *kernels;
    const Step *step;
    uint64_t n_jobs; /* so far; threads mark the one that they have prepared for */

    /* Working space, which ops use in turn: one shared part, and one for each thread. */
    uint8_t *scratch;
    size_t scratch_bytes, shared_bytes, thread_bytes;
} CpuProgram;

typedef struct ScratchSize {
    size_t shared, thread;
} ScratchSize;

/* Computes one row of an op into `out`. `space` is the thread's scratch. */
typedef void RowFunction(const CpuProgram *p, const Op *op, int row, float *out, float *space);

/* Each op says how much working space it needs at most, if any. It has either `run`, which gets one
 * row or more and divides the work itself, or `row`, which the threads call for each. */
typedef struct CpuOp {
    ScratchSize (*scratch)(const CpuProgram *p, const Op *op);
    void (*run)(CpuProgram *p, const Op *op);
    RowFunction *row;
} CpuOp;

#define AS_CPU_OP(kind, name, Type) extern const CpuOp qn_cpu_##name;
EACH_OP(AS_CPU_OP)

void qn_cpu_run_rows(CpuProgram *p, const Op *op, RowFunction *function);

QuernStatus qn_cpu_weight_new(Device *device, DeviceWeight **out, const Weight *weight,
                              const WeightData *data, QuernError *err);
void qn_cpu_weight_free(Device *device, DeviceWeight *weight);
bool qn_cpu_weight_lock(const DeviceWeight *weight);
void qn_cpu_arena_release(Arena *arena);

QuernStatus qn_cpu_program_new(Device *device, Program **out, const Bindings *bindings,
                               QuernError *err);
void qn_cpu_program_free(Program *program);
void qn_cpu_run(Program *program, int first_op, int end_op);

QuernStatus qn_cpu_measure(Device *device, Pool *pool, DeviceLimits *limits, QuernError *err);

/* One key head's part of a KV cache, for the sequence of a row. */
History qn_cpu_history(const CpuProgram *p, CacheId id, int head, const StepRow *row);

/* whole.c. The other two take the attend op's place where the first says so. */
bool qn_cpu_attends_whole(const CpuProgram *p, const Op *op);
ScratchSize qn_cpu_whole_scratch(const CpuProgram *p, const Op *op);
void qn_cpu_attend_whole(CpuProgram *p, const Op *op);

/* A thread's own word, which outlasts ops. Its scratch starts a cache line later. */
static inline uint64_t *thread_mark(const CpuProgram *p, int thread) {
    return (uint64_t *)(p->scratch + p->shared_bytes + thread * p->thread_bytes);
}

static inline void *thread_scratch(const CpuProgram *p, int thread) {
    return (uint8_t *)thread_mark(p, thread) + CACHE_LINE;
}

static inline const Matrix *matrix_of(const CpuProgram *p, WeightId id) {
    return &((const CpuWeight *)p->bound.weights[id])->matrix;
}

static inline const float *vector_of(const CpuProgram *p, WeightId id) {
    return id ? (const float *)matrix_of(p, id)->plain : NULL;
}

static inline NormArgs norm_args(const CpuProgram *p, Norm norm) {
    return (NormArgs){vector_of(p, norm.weight), vector_of(p, norm.bias), norm.centered,
                      norm.epsilon};
}

static inline const Value *value_of(const CpuProgram *p, ValueId id) {
    return &p->bound.graph->values[id];
}

static inline int op_rows(const CpuProgram *p, const Op *op) {
    return value_of(p, op->out)->wanted_only ? p->step->n_wanted : p->step->n_rows;
}

static inline int op_max_rows(const CpuProgram *p, const Op *op) {
    const Capacity *c = &p->bound.plan->capacity;
    return value_of(p, op->out)->wanted_only ? c->wanted : c->rows;
}

/* Which row of the step an op's row is. */
static inline int step_row(const CpuProgram *p, const Op *op, int row) {
    return value_of(p, op->out)->wanted_only ? step_wanted(p->step)[row] : row;
}

static inline float *stored_row(const CpuProgram *p, ValueId id, int row) {
    const Value *value = value_of(p, id);
    uint8_t *rows = ((CpuBuffer *)p->bound.values)->data + p->bound.plan->offsets[value->whole];
    return (float *)rows + (size_t)row * value_of(p, value->whole)->width + value->first;
}

/* The plan keeps a value only for the ops whose rows in the table of ops list it. */
static inline bool is_operand(const Op *op, ValueId id) {
    ValueId inputs[MAX_INPUTS];
    for (int i = qn_op_inputs(op, inputs); i--;)
        if (inputs[i] == id) return true;
    return id == op->out;
}

/* The row of a value that goes with an op's row. */
static inline float *value_row(const CpuProgram *p, const Op *op, ValueId id, int row) {
    assert(is_operand(op, id));
    return stored_row(p, id, value_of(p, id)->wanted_only ? row : step_row(p, op, row));
}

/* A recurrent op's part of the slot of a row's sequence. */
static inline float *state_of(const CpuProgram *p, const Op *op, const StepRow *row) {
    const Plan *plan = p->bound.plan;
    uint8_t *slots = ((CpuBuffer *)p->bound.caches[op->cache])->data;
    return (float *)(slots + row->sequence * plan->slot_bytes[op->cache] +
                     plan->state_offsets[op - p->bound.graph->ops]);
}
