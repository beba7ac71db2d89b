#include <stdlib.h>

#include "base/pages.h"
#include "cpu.h"

enum { SCRATCH_ALIGNMENT = 4096 };

#define ENTRY(kind, name, Type) [kind] = &qn_cpu_##name,
static const CpuOp *const ops[N_OP_KINDS] = {EACH_OP(ENTRY)};

static void reserve_scratch(CpuProgram *p, const Op *op) {
    const CpuOp *code = ops[op->kind];
    const ScratchSize size = code->scratch ? code->scratch(p, op) : (ScratchSize){0};
    p->shared_bytes = MAX(p->shared_bytes, ROUND_UP(size.shared, SCRATCH_ALIGNMENT));
    p->thread_bytes = MAX(p->thread_bytes, ROUND_UP(CACHE_LINE + size.thread, SCRATCH_ALIGNMENT));
}

static QuernStatus allocate_scratch(CpuProgram *p, QuernError *err) {
    const Bindings *b = &p->bound;
    for (const OpRange *r = b->ranges; r < b->ranges + b->n_ranges; r++)
        for (int i = r->first; i < r->end; i++) reserve_scratch(p, &b->graph->ops[i]);
    p->scratch_bytes = p->shared_bytes + qn_pool_threads(b->pool) * p->thread_bytes;
    p->scratch = qn_pages_alloc(p->scratch_bytes);
    return p->scratch ? QUERN_OK : FAIL_MEMORY(err);
}

QuernStatus qn_cpu_program_new(Device *device, Program **out, const Bindings *bindings,
                               QuernError *err) {
    CpuProgram *p = calloc(1, sizeof(*p));
    if (!p) return FAIL_MEMORY(err);
    p->bound = *bindings;
    /* Ops size their scratch for the larger pool. */
    const Pools pools = bindings->pools;
    const bool single_is_larger = qn_pool_threads(pools.single) > qn_pool_threads(pools.batch);
    p->bound.pool = single_is_larger ? pools.single : pools.batch;
    p->kernels = &((CpuDevice *)device)->kernels;
    p->step = (const Step *)((CpuBuffer *)bindings->step)->data;
    const QuernStatus status = allocate_scratch(p, err);
    if (status)
        qn_cpu_program_free((Program *)p);
    else
        *out = (Program *)p;
    return status;
}

void qn_cpu_program_free(Program *program) {
    CpuProgram *p = (CpuProgram *)program;
    if (!p) return;
    if (p->scratch) qn_pages_free(p->scratch, p->scratch_bytes);
    free(p);
}

void qn_cpu_run(Program *program, int first_op, int end_op) {
    CpuProgram *p = (CpuProgram *)program;
    p->bound.pool = p->step->n_rows > 1 ? p->bound.pools.batch : p->bound.pools.single;
    qn_pool_enter(p->bound.pool);
    for (int i = first_op; i < end_op; i++) {
        const Op *op = &p->bound.graph->ops[i];
        const CpuOp *code = ops[op->kind];
        assert(!code->run != !code->row);
        if (!op_rows(p, op)) continue;
        if (code->run)
            code->run(p, op);
        else
            qn_cpu_run_rows(p, op, code->row);
    }
    qn_pool_leave(p->bound.pool);
}
