/* The linear op: prepares the input, then shares out strips of output. */
#include "slab.h"

typedef struct LinearJob {
    Products products;
    int n_tasks;
    uint64_t number;
} LinearJob;

static ScratchSize scratch(const CpuProgram *p, const Op *op) {
    return (ScratchSize){.shared = inputs_bytes(p, op, MIN(op_max_rows(p, op), BAND)),
                         .thread = slab_space_bytes(p, op, TILE_ROWS)};
}

static void prepare_tile(void *arg, int tile, int thread) {
    const Products *job = arg;
    const Range rows = {tile * TILE_ROWS, MIN((tile + 1) * TILE_ROWS, job->n_rows)};
    qn_cpu_prepare_rows(job, rows, thread_scratch(job->program, thread));
}

static void run_task(void *arg, int task, int thread) {
    LinearJob *job = arg;
    Products *products = &job->products;
    uint64_t *prepared = thread_mark(products->program, thread);
    if (!products->inputs && *prepared != job->number) {
        prepare_tile(products, 0, thread);
        *prepared = job->number;
    }
    const Range strips = {(int)task_start(products->n_strips, job->n_tasks, task),
                          (int)task_start(products->n_strips, job->n_tasks, task + 1)};
    qn_cpu_run_strips(products, strips, thread_scratch(products->program, thread));
}

static void run(CpuProgram *p, const Op *op) {
    const int threads = qn_pool_threads(p->bound.pool);
    for (int first = 0; first < op_rows(p, op); first += BAND) {
        const int n_rows = MIN(BAND, op_rows(p, op) - first);
        /* With a single tile of rows, each thread prepares its own input, which saves a barrier. */
        uint8_t *inputs = n_rows > TILE_ROWS ? p->scratch : NULL;
        LinearJob job = {.products = {p, op, first, n_rows, .inputs = inputs},
                         .number = ++p->n_jobs};
        qn_cpu_lay_out(&job.products, 0, 1);
        job.n_tasks = threads > 1 ? MIN(threads * TASKS_PER_THREAD, job.products.n_strips) : 1;
        if (inputs)
            qn_pool_run(p->bound.pool, DIV_UP(n_rows, TILE_ROWS), prepare_tile, &job.products);
        qn_pool_run(p->bound.pool, job.n_tasks, run_task, &job);
    }
}

const CpuOp qn_cpu_linear = {.scratch = scratch, .run = run};
