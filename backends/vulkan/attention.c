/* Records the attend op. */
#include "program.h"

enum { MAX_TILE_QUERIES = 16 };

/* As many as shared memory holds, with their scores and two vectors of bookkeeping. */
static uint32_t tile_queries(const Recorder *r, uint32_t padded_size, uint32_t useful) {
    const uint32_t fitting = limits_of(r)->shared / (sizeof(float) * (padded_size + THREADS + 8));
    uint32_t n = 1;
    while (n < useful && 2 * n <= MIN(fitting, MAX_TILE_QUERIES)) n *= 2;
    return n;
}

void qn_vk_attend(Recorder *r) {
    const Heads h = r->op->attend.heads;
    const uint32_t n_blocks = r->shape.n_blocks;
    AttendArgs args = qn_gpu_attend_args(r);
    Kernel kernel = qn_gpu_cache_kernel(r, SHADER_ATTEND, h);
    kernel.count =
        tile_queries(r, kernel.size, args.by_row ? h.n_query / h.n_kv : MAX_TILE_QUERIES);
    qn_gpu_attend_tiles(&args, kernel.count);
    for (; args.first_block < n_blocks; args.first_block = args.end_block) {
        args.end_block = r->n_rows <= FEW_ROWS ? n_blocks : args.first_block + BLOCKS_AT_ONCE;
        LAUNCH(r, kernel, args, (size_t)h.n_kv * args.n_tiles * args.n_parts);
        r->barrier(r);
    }
    qn_gpu_merge(r, &args);
}
