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
    if (op->linear.n_heads)
        return (ScratchSize){.thread = slab_space_bytes(p, op, MIN(op_max_rows(p, op), OWN_ROWS))};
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

/* A product by heads has a task for each head, block of rows, and cut of the head's strips. Its
 * inputs are short, so each task prepares its own. */
typedef struct HeadsJob {
    const CpuProgram *program;
    const Op *op;
    int n_blocks, n_cuts;
} HeadsJob;

static void run_head(void *arg, int task, int thread) {
    const HeadsJob *job = arg;
    const CpuProgram *p = job->program;
    const int cut = task % job->n_cuts, first = task / job->n_cuts % job->n_blocks * OWN_ROWS;
    Products block = {p, job->op, first, MIN(OWN_ROWS, op_rows(p, job->op) - first),
                      .head = task / job->n_cuts / job->n_blocks};
    qn_cpu_lay_out(&block, block.head, job->op->linear.n_heads);
    const Range strips = {cut * block.n_strips / job->n_cuts,
                          (cut + 1) * block.n_strips / job->n_cuts};
    qn_cpu_prepare_rows(&block, (Range){0, block.n_rows}, thread_scratch(p, thread));
    qn_cpu_run_strips(&block, strips, thread_scratch(p, thread));
}

static void run_heads(const CpuProgram *p, const Op *op) {
    const int n_heads = op->linear.n_heads, n_blocks = DIV_UP(op_rows(p, op), OWN_ROWS);
    const int n_strips = DIV_UP(value_of(p, op->out)->width / n_heads, STRIP);
    const int cuts_wanted = DIV_UP(2 * qn_pool_threads(p->bound.pool), n_heads * n_blocks);
    HeadsJob job = {p, op, n_blocks, MIN(cuts_wanted, n_strips)};
    qn_pool_run(p->bound.pool, n_heads * n_blocks * job.n_cuts, run_head, &job);
}

static void run(CpuProgram *p, const Op *op) {
    if (op->linear.n_heads) {
        run_heads(p, op);
        return;
    }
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
