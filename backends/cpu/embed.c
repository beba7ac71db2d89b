#include "cpu.h"

typedef struct Job {
    const CpuProgram *program;
    const Op *op;
} Job;

/* A table that also serves as the output matrix exists only as panels. */
static void look_up(const CpuProgram *p, float *out, WeightId table, int row) {
    const Matrix *m = matrix_of(p, table);
    if (m->plain)
        qn_decode(m->type, out, m->plain + row * type_bytes(m->type, m->cols), m->cols);
    else
        p->kernels->decode_row(out, &m->panels, row);
}

static void embed_row(void *arg, int row, int thread) {
    const CpuProgram *p = ((Job *)arg)->program;
    const Op *op = ((Job *)arg)->op;
    const StepRow *token = &p->step->rows[step_row(p, op, row)];
    const int width = value_of(p, op->out)->width;
    float *out = value_row(p, op, op->out, row), *position = thread_scratch(p, thread);

    look_up(p, out, op->embed.tokens, token->token);
    if (!op->embed.positions) return;
    look_up(p, position, op->embed.positions, token->position);
    for (int i = 0; i < width; i++) out[i] += position[i];
}

static void run(CpuProgram *p, const Op *op) {
    qn_pool_run(p->pool, op_rows(p, op), embed_row, &(Job){p, op});
}

static ScratchSize scratch(const CpuProgram *p, const Op *op) {
    return (ScratchSize){.thread = sizeof(float) * value_of(p, op->out)->width};
}

const CpuOp qn_cpu_embed = {scratch, run};
