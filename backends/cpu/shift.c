/* The two halves of a token shift. A sequence's slot holds its latest rows in a ring, by position.
 */
#include <string.h>

#include "cpu.h"

enum { BLOCK = 512 }; /* channels in a task */

typedef struct ShiftJob {
    const CpuProgram *program;
    const Op *op;
    int channels, n_blocks;
} ShiftJob;

static void shift_block(void *arg, int task, int thread) {
    static const float zeros[BLOCK];
    const ShiftJob *job = arg;
    const CpuProgram *p = job->program;
    const StepRow *rows = p->step->rows;
    const int first_row = step_firsts(p->step)[task / job->n_blocks];
    const int first = task % job->n_blocks * BLOCK, start = rows[first_row].position;
    const int ring = shift_ring(&p->bound.plan->capacity);
    const size_t stride = ROUND_UP(job->channels, SPAN);
    const size_t bytes = MIN(BLOCK, job->channels - first) * sizeof(float);
    float *kept = state_of(p, job->op, &rows[first_row]) + first;
    (void)thread;

    const float *before = start ? kept + (start - 1) % ring * stride : zeros;
    for (int row = first_row; row >= 0; row = rows[row].next) {
        memcpy(stored_row(p, job->op->out, row) + first, before, bytes);
        before = stored_row(p, job->op->shift.in, row) + first;
        if (rows[row].position >= rows[row].length - ring)
            memcpy(kept + rows[row].position % ring * stride, before, bytes);
    }
}

static void run_shift(CpuProgram *p, const Op *op) {
    const int channels = value_of(p, op->out)->width;
    ShiftJob job = {p, op, channels, DIV_UP(channels, BLOCK)};
    /* One row is copied sooner than threads can be woken. */
    if (p->step->n_rows == 1)
        for (int block = 0; block < job.n_blocks; block++) shift_block(&job, block, 0);
    else
        qn_pool_run(p->bound.pool, p->step->n_sequences * job.n_blocks, shift_block, &job);
}

/* `zeros` stands in for the parts that the op lacks, so that one loop serves all. */
static void mix_row(const CpuProgram *p, const Op *op, int row, float *restrict out, float *zeros) {
    const Mix *m = &op->mix;
    const int width = value_of(p, m->from)->width;
    const float share = m->share;
    const float *from = value_row(p, op, m->from, row);
    const float *to = m->to ? value_row(p, op, m->to, row) : zeros;
    memset(zeros, 0, width * sizeof(float));
    for (int first = 0; first < value_of(p, op->out)->width; first += width) {
        const float *shares = m->shares ? vector_of(p, m->shares) + first : zeros;
        const float *extra = m->extra ? value_row(p, op, m->extra, row) + first : zeros;
        for (int i = 0; i < width; i++)
            out[first + i] = from[i] + (to[i] - from[i]) * (share + shares[i] + extra[i]);
    }
}

static ScratchSize mix_scratch(const CpuProgram *p, const Op *op) {
    return (ScratchSize){.thread = value_of(p, op->mix.from)->width * sizeof(float)};
}

const CpuOp qn_cpu_shift = {.run = run_shift};
const CpuOp qn_cpu_mix = {.scratch = mix_scratch, .row = mix_row};
