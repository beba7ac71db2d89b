/* A trainer's working space, and the steps that need none. */
#include <stdlib.h>

#include "base/pages.h"
#include "train.h"

QuernStatus qn_trainer_new(Trainer **trainer, Device *cpu, Pool *pool, QuernError *err) {
    Trainer *t = malloc(sizeof(*t));
    if (!t) return FAIL_MEMORY(err);
    *t = (Trainer){.inference = &((CpuDevice *)cpu)->kernels,
                   .pool = pool,
                   .n_threads = qn_pool_threads(pool)};
    qn_cpu_train_kernels(&t->kernels, t->inference->isa);
    *trainer = t;
    return QUERN_OK;
}

static void release(Space *space) {
    if (space->data) qn_pages_free(space->data, space->size);
    *space = (Space){0};
}

void qn_trainer_free(Trainer *trainer) {
    if (!trainer) return;
    release(&trainer->shared);
    release(&trainer->threads);
    release(&trainer->input);
    free(trainer);
}

QuernStatus qn_trainer_reserve(Space *space, size_t size, QuernError *err) {
    if (size <= space->size) return QUERN_OK;
    release(space);
    space->data = qn_pages_alloc(size);
    if (!space->data) return FAIL_MEMORY(err);
    space->size = size;
    return QUERN_OK;
}

QuernStatus qn_trainer_reserve_threads(Trainer *t, size_t bytes_each, QuernError *err) {
    /* It never shrinks, so a thread keeps to memory that its own cache has. */
    t->thread_bytes = MAX(t->thread_bytes, ROUND_UP(bytes_each, 4096));
    return qn_trainer_reserve(&t->threads, t->n_threads * t->thread_bytes, err);
}

void qn_train_lookup(const Trainer *t, const DeviceWeight *weight, int row, float *out) {
    const Matrix *m = matrix_in(weight);
    if (m->plain)
        qn_decode(m->type, out, m->plain + row * type_bytes(m->type, m->cols), m->cols);
    else
        t->inference->matrix.decode_row(out, &m->panels, row);
}

const float *qn_train_vector(const DeviceWeight *weight) {
    return (const float *)matrix_in(weight)->plain;
}

void qn_train_activate(const Trainer *t, float *out, float *slopes, const float *x, int n,
                       Activation activation, Curve curve) {
    t->kernels.activate(out, slopes, x, n, activation, curve);
}

float qn_train_exp(const Trainer *t, float *x, int n, float shift) {
    return t->kernels.exp(x, n, shift);
}
