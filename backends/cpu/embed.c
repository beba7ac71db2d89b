#include "cpu.h"

typedef struct Job {
    const CpuProgram *program;
    const Op *op;
} Job;

/* A table that also serves as the output matrix exists only as panels. */
static void look_up(float *out, const Matrix *m, int row, uint8_t *blocks) {
    if (!m->plain) qn_panels_row(&m->panels, row, blocks);
    qn_decode(m->type, out, m->plain ? m->plain + row * type_bytes(m->type, m->cols) : blocks,
              m->cols);
}

static void embed_row(void *arg, int row, int thread) {
    const CpuProgram *p = ((Job *)arg)->program;
    const Op *op = ((Job *)arg)->op;
    const StepRow *token = &p->step->rows[step_row(p, op, row)];
    const int width = value_of(p, op->out)->width;
    float *out = value_row(p, op, op->out, row), *position = thread_scratch(p, thread);
    uint8_t *blocks = (uint8_t *)(position + width);

    look_up(out, matrix_of(p, op->embed.tokens), token->token, blocks);
    if (!op->embed.positions) return;
    look_up(position, matrix_of(p, op->embed.positions), token->position, blocks);
    for (int i = 0; i < width; i++) out[i] += position[i];
}

static void run(CpuProgram *p, const Op *op) {
    qn_pool_run(p->pool, op_rows(p, op), embed_row, &(Job){p, op});
}

static ScratchSize scratch(const CpuProgram *p, const Op *op) {
    return (ScratchSize){.thread = 2 * sizeof(float) * value_of(p, op->out)->width};
}

const CpuOp qn_cpu_embed = {scratch, run};
