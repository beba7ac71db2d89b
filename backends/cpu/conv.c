/* The conv op. A sequence's slot holds its latest inputs in a ring, by position. */
#include <string.h>

#include "cpu.h"

enum { BLOCK = 512 }; /* channels in a task */

typedef struct ConvJob {
    const CpuProgram *program;
    const Op *op;
    int channels, ring, n_blocks;
} ConvJob;

/* Some channels of one sequence. */
typedef struct Block {
    const ConvJob *job;
    float *ring;
    int first, n;
} Block;

static float *ring_row(const Block *b, int position) {
    return b->ring + (size_t)(position % b->job->ring) * ROUND_UP(b->job->channels, SPAN);
}

static const float *block_row(const Block *b, ValueId value, int row) {
    return stored_row(b->job->program, value, row) + b->first;
}

/* What a row gives the taps. Behind a gate, that has to be worked out in `room`. */
static const float *input_row(const Block *b, int row, float *restrict room) {
    const Conv *op = &b->job->op->conv;
    const float *in = block_row(b, op->in, row);
    if (!op->in_gate) return in;
    const float *gate = block_row(b, op->in_gate, row);
    for (int i = 0; i < b->n; i++) room[i] = in[i] * gate[i];
    return room;
}

/* `inputs` has a row for each tap, or NULL before the start of the sequence. */
static void convolve(const Block *b, const float *const *inputs, int row) {
    const CpuProgram *p = b->job->program;
    const Conv *op = &b->job->op->conv;
    const float *taps = (const float *)matrix_of(p, op->taps)->plain + b->first;
    float sums[BLOCK] = {0};
    if (op->bias) memcpy(sums, vector_of(p, op->bias) + b->first, b->n * sizeof(float));
    for (int tap = 0; tap < op->n_taps; tap++, taps += b->job->channels) {
        const float *in = inputs[tap];
        if (!in) continue;
        for (int i = 0; i < b->n; i++) sums[i] += taps[i] * in[i];
    }
    if (op->out_gate) {
        const float *gate = block_row(b, op->out_gate, row);
        for (int i = 0; i < b->n; i++) sums[i] *= gate[i];
    } else {
        p->kernels->activate(sums, NULL, ROUND_UP(b->n, SPAN), ACT_SILU, (Curve){0});
    }
    memcpy(stored_row(p, b->job->op->out, row) + b->first, sums, b->n * sizeof(float));
}

static void run_task(void *arg, int task, int thread) {
    const ConvJob *job = arg;
    const StepRow *rows = job->program->step->rows;
    const int first_row = step_firsts(job->program->step)[task / job->n_blocks];
    const int first = task % job->n_blocks * BLOCK, last_tap = job->op->conv.n_taps - 1;
    const Block b = {job, state_of(job->program, job->op, &rows[first_row]) + first, first,
                     MIN(BLOCK, job->channels - first)};
    float(*rooms)[BLOCK] = thread_scratch(job->program, thread); /* one for each tap */

    const float *inputs[MAX_TAPS] = {0};
    for (int back = 1; back <= MIN(last_tap, rows[first_row].position); back++)
        inputs[last_tap - back] = ring_row(&b, rows[first_row].position - back);
    for (int row = first_row; row >= 0; row = rows[row].next) {
        inputs[last_tap] = input_row(&b, row, rooms[rows[row].position % (last_tap + 1)]);
        convolve(&b, inputs, row);
        memmove(inputs, inputs + 1, last_tap * sizeof(*inputs));
    }
    for (int row = first_row; row >= 0; row = rows[row].next)
        if (rows[row].position >= rows[row].length - job->ring)
            memcpy(ring_row(&b, rows[row].position), input_row(&b, row, rooms[0]),
                   b.n * sizeof(float));
}

static void run(CpuProgram *p, const Op *op) {
    const int channels = value_of(p, op->out)->width;
    ConvJob job = {p, op, channels, conv_ring(&p->bound.plan->capacity, &op->conv),
                   DIV_UP(channels, BLOCK)};
    qn_pool_run(p->bound.pool, p->step->n_sequences * job.n_blocks, run_task, &job);
}

static ScratchSize scratch(const CpuProgram *p, const Op *op) {
    (void)p;
    return (ScratchSize){.thread = op->conv.n_taps * sizeof(float[BLOCK])};
}

const CpuOp qn_cpu_conv = {.scratch = scratch, .run = run};
