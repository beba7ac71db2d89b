/* Running a schedule, and sharing an op's rows among the threads. */
#include <string.h>

#include "train/schedule.h"

enum { TASK_ROWS = 4 };

typedef struct RowsJob {
    const Pass *p;
    RowStep *step;
    const void *job;
    int n_rows;
} RowsJob;

static void run_rows(void *arg, int task, int thread) {
    const RowsJob *rows = arg;
    for (int row = task * TASK_ROWS; row < MIN((task + 1) * TASK_ROWS, rows->n_rows); row++)
        rows->step((PassRow){rows->p, rows->job, row, thread_space(rows->p, thread)});
}

void qn_each_row(const Pass *p, int n_rows, RowStep *step, const void *job) {
    qn_pool_run(p->pool, DIV_UP(n_rows, TASK_ROWS), run_rows, &(RowsJob){p, step, job, n_rows});
}

static void clear_row(PassRow r) {
    const FloatRows *rows = r.job;
    memset(rows->data + r.index * rows->stride, 0, rows->stride * sizeof(float));
}

static QuernStatus run_step(Pass *p, bool backward) {
    const TrainOp *op = p->node->steps;
    RowStep *row = backward ? op->backward_row : op->forward_row;
    if (!row) return (backward ? op->backward : op->forward)(p);
    qn_each_row(p, p->batch->n_rows, row, NULL);
    return QUERN_OK;
}

static QuernStatus hold_weights(const Pass *p, bool needed) {
    return p->observer ? p->observer->hold(p->observer->arg, p->op, needed, p->err) : QUERN_OK;
}

QuernStatus qn_schedule_run(const Schedule *s, Pass *p, float *memory) {
    const OpBuffer *b = s->buffers;
    for (int i = 0; i < s->n_steps; i++) {
        for (; b < s->buffers + s->n_buffers && b->first_step == i; b++) {
            FloatRows *rows = &p->nodes[b->op].buffers[b->kind];
            *rows = (FloatRows){memory + b->offset, b->stride};
            if (p->for_gradient && (b->kind == BUF_D_OUT || b->kind == BUF_D_CACHE))
                qn_each_row(p, p->batch->n_rows, clear_row, rows);
        }
        const OpStep *step = &s->steps[i];
        p->op = &p->g->ops[step->op];
        p->node = &p->nodes[step->op];
        p->wants_out = step->wants_out;
        if (step->backward && !p->for_gradient) return run_step(p, false); /* the loss */
        TRY(hold_weights(p, true));
        TRY(run_step(p, step->backward));
        TRY(hold_weights(p, false));
    }
    return QUERN_OK;
}
