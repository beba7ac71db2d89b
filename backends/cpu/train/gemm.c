/* Products of float matrices of which one side is thin. They are bound by reading the one large
 * matrix, so that is never copied, and is walked along its rows. */
#include "train.h"

enum {
    BLOCK_FLOATS = 6144, /* of sums, which stay in the nearest cache */
    TILE_HEIGHT = 6,
    MOST_ROWS = 4 * TILE_HEIGHT,
    THIN = 32,
    COPY_ROWS = 512, /* of b as it is stored, in a task */
};

typedef struct GemmJob {
    const Trainer *trainer;
    Gemm g;
    bool c_transposed;
    FloatRows b; /* k by n, with whole vectors */
    int block_rows, block_cols, depth, n_cuts;
} GemmJob;

/* c' = b'a', which puts the lanes along the rows of a transposed `a`. */
static Gemm flipped(const Gemm *g) {
    return (Gemm){.a = g->b,
                  .b = g->a,
                  .c = g->c,
                  .a_transposed = !g->b_transposed,
                  .b_transposed = !g->a_transposed,
                  .m = g->n,
                  .n = g->m,
                  .k = g->k,
                  .scale = g->scale};
}

static int stored_rows(const Gemm *g) {
    return g->b_transposed ? g->n : g->k;
}

static void copy_b(void *arg, int task, int thread) {
    const GemmJob *job = arg;
    const Gemm *g = &job->g;
    const int first = task * COPY_ROWS, n = MIN(COPY_ROWS, stored_rows(g) - first);
    const FloatRows from = rows_from(g->b, first, 0);
    (void)thread;
    if (g->b_transposed)
        job->trainer->kernels.transpose(rows_from(job->b, 0, first), from, n, g->k);
    else
        copy_rows(rows_from(job->b, first, 0), from, n, g->n);
}

static QuernStatus lay_out_b(Trainer *t, GemmJob *job, QuernError *err) {
    const Gemm *g = &job->g;
    const int width = ROUND_UP(g->n, t->kernels.lanes);
    job->b = g->b;
    if (!g->b_transposed && width == g->n && g->k > g->m) return QUERN_OK;
    job->b.stride = width > THIN ? odd_stride(width) : (size_t)width;
    const size_t bytes = g->k * job->b.stride * sizeof(float);
    TRY(qn_trainer_reserve(&t->shared, bytes, err));
    job->b.data = (float *)t->shared.data;
    if (width > g->n) memset(job->b.data, 0, bytes); /* what was left there might be subnormal */
    qn_pool_run(t->pool, DIV_UP(stored_rows(g), COPY_ROWS), copy_b, job);
    return QUERN_OK;
}

static void run_block(void *arg, int task, int thread) {
    const GemmJob *job = arg;
    const Gemm *g = &job->g;
    const TrainKernels *k = &job->trainer->kernels;
    const int row = task / job->n_cuts * job->block_rows,
              col = task % job->n_cuts * job->block_cols;
    FloatRows sums = {thread_space(job->trainer, thread), odd_stride(job->block_cols)};
    FloatBlock block = {.a_row = g->a_transposed ? 1 : g->a.stride,
                        .a_step = g->a_transposed ? g->a.stride : 1,
                        .b_stride = job->b.stride,
                        .c = sums.data,
                        .c_stride = sums.stride,
                        .m = MIN(job->block_rows, g->m - row),
                        .n = MIN(job->block_cols, g->n - col)};
    const bool in_place = g->k <= job->depth && !job->c_transposed && block.n % k->lanes == 0;
    if (in_place) {
        block.c = rows_from(g->c, row, col).data;
        block.c_stride = g->c.stride;
        block.scale = g->scale;
    }
    for (int first = 0; first < g->k; first += job->depth) {
        block.a = g->a.data + row * block.a_row + first * block.a_step;
        block.b = rows_from(job->b, first, col).data;
        block.k = MIN(job->depth, g->k - first);
        block.chains = in_place ? CHAINS_ADD : first ? CHAINS_GO_ON : CHAINS_START;
        k->multiply(&block);
    }
    if (job->c_transposed) {
        const FloatRows turned = {sums.data + block.m * sums.stride, block.m};
        k->transpose(turned, sums, block.m, block.n);
        k->add_scaled(rows_from(g->c, col, row), turned, block.n, block.m, g->scale);
    } else if (!in_place) {
        k->add_scaled(rows_from(g->c, row, col), sums, block.m, block.n, g->scale);
    }
}

static int divide(GemmJob *job) {
    const Gemm *g = &job->g;
    const int most_cols = g->k <= THIN ? 1024 : g->m <= 2 * TILE_HEIGHT ? 512 : 256;
    const int fit = BLOCK_FLOATS / MIN(g->n, most_cols) / TILE_HEIGHT * TILE_HEIGHT;
    job->block_rows = MIN(fit, MOST_ROWS);
    const int n_blocks = DIV_UP(g->m, job->block_rows), threads = job->trainer->n_threads;
    int n_cuts = DIV_UP(g->n, most_cols);
    if (n_blocks < threads) n_cuts = ROUND_UP(n_cuts, DIV_UP(threads, n_blocks));
    job->block_cols = ROUND_UP(DIV_UP(g->n, n_cuts), SPAN);
    job->n_cuts = DIV_UP(g->n, job->block_cols);
    /* Rows that lie far apart are read a few at a time, which the prefetcher can follow. */
    const bool far_apart = job->b.data == g->b.data && job->b.stride > 256;
    job->depth = far_apart ? (g->m > THIN ? 32 : 8) : g->n <= THIN ? g->k : 128;
    return n_blocks * job->n_cuts;
}

QuernStatus qn_train_gemm(Trainer *t, const Gemm *gemm, QuernError *err) {
    if (!gemm->m || !gemm->n || !gemm->k) return QUERN_OK;
    const bool flips = gemm->a_transposed && gemm->n < gemm->m;
    GemmJob job = {.trainer = t, .g = flips ? flipped(gemm) : *gemm, .c_transposed = flips};
    TRY(lay_out_b(t, &job, err));
    const int n_tasks = divide(&job);
    const size_t floats = 2 * odd_stride(job.block_cols) * job.block_rows;
    TRY(qn_trainer_reserve_threads(t, floats * sizeof(float), err));
    qn_pool_run(t->pool, n_tasks, run_block, &job);
    return QUERN_OK;
}
