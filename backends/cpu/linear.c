/* The linear op: prepares the input, then shares out strips of output. */
#include "slab.h"

/* Where there are too few strips to share out evenly, each is cut into blocks of rows. */
enum { STRIPS_PER_THREAD = 4, LEAST_BLOCK_ROWS = 64 };

typedef struct LinearJob {
    Products products;
    Shares strips;
    int block_rows, n_blocks;
} LinearJob;

static ScratchSize scratch(const CpuProgram *p, const Op *op) {
    return (ScratchSize){.shared = inputs_bytes(p, op, MIN(op_max_rows(p, op), BAND)),
                         .thread = slab_space_bytes(p, op, 0)};
}

static void prepare_tile(void *arg, int tile, int thread) {
    const Products *job = arg;
    const Range rows = {tile * TILE_ROWS, MIN((tile + 1) * TILE_ROWS, job->n_rows)};
    qn_cpu_prepare_rows(job, rows, thread_scratch(job->program, thread));
}

static void run_strips(void *arg, int task, int thread) {
    const LinearJob *job = arg;
    const Range strips = {(int)task_start(job->strips, task),
                          (int)task_start(job->strips, task + 1)};
    qn_cpu_run_strips(&job->products, strips, thread_scratch(job->products.program, thread));
}

static void run_block(void *arg, int task, int thread) {
    const LinearJob *job = arg;
    const int strip = task / job->n_blocks, first = task % job->n_blocks * job->block_rows;
    Products block = job->products;
    block.first_row += first;
    block.first_tile = first / TILE_ROWS;
    block.n_rows = MIN(job->block_rows, block.n_rows - first);
    qn_cpu_run_strips(&block, (Range){strip, strip + 1}, thread_scratch(block.program, thread));
}

static void multiply(Pool *pool, LinearJob *job) {
    const int threads = qn_pool_threads(pool);
    const int n_strips = job->products.n_strips, n_rows = job->products.n_rows;
    const int blocks_wanted = DIV_UP(threads * STRIPS_PER_THREAD, n_strips);
    job->block_rows = ROUND_UP(DIV_UP(n_rows, blocks_wanted), LEAST_BLOCK_ROWS);
    job->n_blocks = DIV_UP(n_rows, job->block_rows);
    job->strips = share_out(n_strips, threads);
    if (job->n_blocks > 1)
        qn_pool_run(pool, n_strips * job->n_blocks, run_block, job);
    else
        qn_pool_run(pool, job->strips.n_shares * job->strips.tasks_each, run_strips, job);
}

static void run(CpuProgram *p, const Op *op) {
    for (int first = 0; first < op_rows(p, op); first += BAND) {
        const int n_rows = MIN(BAND, op_rows(p, op) - first);
        LinearJob job = {.products = {p, op, first, n_rows, .inputs = p->scratch}};
        qn_cpu_lay_out(&job.products, 0, 1);
        /* A single tile is prepared by the caller, with no barrier. */
        qn_pool_run(p->bound.pool, job.products.n_tiles, prepare_tile, &job.products);
        multiply(p->bound.pool, &job);
    }
}

const CpuOp qn_cpu_linear = {.scratch = scratch, .run = run};
