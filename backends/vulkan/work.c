/* How much work a dispatch is. The counts need only be in proportion for each shader. */
#include "program.h"

/* A workgroup that handles a row or a head does about this much for each invocation. */
enum { ROW_WORK = 32 };

/* Where nothing is shared, reading a weight or a key takes as long as this many multiply-adds. */
enum { READ_WORK = 3 };

double qn_vk_attend_work(const Bindings *bound, const Op *op, int first_block, int end_block) {
    const Step *step = (const Step *)((const GpuBuffer *)bound->step)->copy;
    const Attend *attend = &op->attend;
    const bool wanted_only = bound->graph->values[op->out].wanted_only;
    const int n_rows = wanted_only ? step->n_wanted : step->n_rows;
    double positions = 0;
    for (int i = 0; i < n_rows; i++) {
        const StepRow *row = &step->rows[wanted_only ? step_wanted(step)[i] : i];
        const int end = seen_end(row, attend);
        const int first = seen_first(row, attend);
        positions += MAX(MIN(end, end_block * THREADS) - MAX(first, first_block * THREADS), 0);
    }
    const int reading = attends_by_row(n_rows, step->n_sequences) * READ_WORK;
    return positions * 2 * attend->heads.size * attend->heads.n_query * (1 + reading);
}

static double columns(const Recorder *r) {
    return r->bound->graph->weights[r->op->linear.parts[0].weight].cols;
}

/* One workgroup's. */
static double group_work(const Recorder *r, Kernel kernel) {
    const double tokens = (double)r->n_rows / r->shape.n_sequences;
    switch (kernel.id) {
    case SHADER_MATVEC:
    case SHADER_MATVEC_DOT: return columns(r) * 2 * THREADS / r->team * (kernel.count + READ_WORK);
    case SHADER_TILE: return columns(r) * 2 * TILE_PAIRS * TILE_ITEMS;
    case SHADER_COOP: return columns(r) * 2 * COOP_PAIRS * COOP_ITEMS;
    case SHADER_PREPARE: return columns(r) * READ_WORK;
    case KERNEL_CONV: return tokens * THREADS * kernel.count * READ_WORK;
    case KERNEL_SCAN: return tokens * THREADS * kernel.size * ROW_WORK;
    case KERNEL_DELTA: return tokens * THREADS / r->team * kernel.size * ROW_WORK;
    default: return THREADS * ROW_WORK;
    }
}

/* However rows are routed, their items need room, and a row's items are in different tiles. */
static size_t certain_groups(const Recorder *r, Kernel kernel, const void *args, size_t n_groups) {
    const bool coop = kernel.id == SHADER_COOP;
    if ((!coop && kernel.id != SHADER_TILE) || r->op->kind != OP_EXPERTS) return n_groups;
    const ProductArgs *product = args;
    const size_t n_tiles =
        MAX(DIV_UP(product->n_items, coop ? COOP_ITEMS : TILE_ITEMS), product->n_chosen);
    return n_tiles * DIV_UP(product->n_pairs, coop ? COOP_PAIRS : TILE_PAIRS);
}

Grid qn_vk_grid(const Recorder *r, Kernel kernel, const void *args, size_t n_groups) {
    Grid grid = {n_groups, certain_groups(r, kernel, args, n_groups),
                 group_work(r, kernel) * (double)n_groups};
    if (kernel.id != SHADER_ATTEND) return grid;
    const AttendArgs *attend = args;
    grid.work =
        qn_vk_attend_work(r->bound, r->op, (int)attend->first_block, (int)attend->end_block);
    return grid;
}
