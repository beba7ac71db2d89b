/* What the linear and experts ops share: preparing rows of input, multiplying them by strips of the
 * op's parts, and finishing the outputs while they are still in cache. */
#pragma once

#include "cpu.h"

enum {
    BAND = 512,      /* the most rows that go through a matrix together */
    SLAB = BAND * 2, /* rows times strips that are multiplied before they are finished */
    OWN_ROWS = 128,  /* the most that a thread prepares for itself */
    TASKS_PER_THREAD = 6,
};

typedef struct Part {
    const Matrix *matrix;
    const float *bias;
    ValueId extra;
    Range rows;                /* of the matrix */
    Range extra_rows;          /* those that `extra` has a value for */
    int first_strip, n_strips; /* numbered through all parts */
    int first_output;
    InputForm form;
    size_t input_at;
    bool prepares; /* false if an earlier part takes the same form of input */
} Part;

/* A row of an experts op, and which of its chosen experts is meant. */
typedef struct Choice {
    int32_t row, rank;
} Choice;

/* Some rows of an op, through all of its parts, or through one expert's or head's share of them. */
typedef struct Products {
    const CpuProgram *program;
    const Op *op;
    int first_row, n_rows;
    const Choice *choices; /* the rows, if they are not consecutive */
    int head;              /* of a product by heads */
    uint8_t *inputs;       /* where they are prepared; NULL if each thread has its own */
    float *held;           /* takes the outputs in place of the op's value, by row and rank */

    /* From qn_cpu_lay_out(). */
    Part parts[MAX_PARTS];
    int n_parts, n_strips, cols, width;
    int first_tile, n_tiles; /* of the prepared rows: where these start, and all that there are */
} Products;

typedef struct SlabSpace {
    float sums[2][SLAB * STRIP];
    uint8_t rest[]; /* the product's scratch, which first holds a normalized row; own inputs */
} SlabSpace;

/* What a matrix asks of its input, unless that is to be rounded to BF16. */
InputForm qn_cpu_input_form(const Kernels *k, const WeightType *type, bool is_output);

void qn_cpu_lay_out(Products *job, int expert, int n_experts);
void qn_cpu_prepare_rows(const Products *job, Range rows, SlabSpace *space);
void qn_cpu_run_strips(const Products *job, Range strips, SlabSpace *space);

static inline int linear_cols(const CpuProgram *p, const Op *op) {
    return p->bound.graph->weights[op->linear.parts[0].weight].cols;
}

_Static_assert(2 * sizeof(InputTile) <= sizeof(FloatTile), "floats take the most room");

static inline size_t inputs_bytes(const CpuProgram *p, const Op *op, int n_rows) {
    return linear_parts(&op->linear) * input_bytes((InputForm){0}, linear_cols(p, op), n_rows);
}

static inline size_t slab_space_bytes(const CpuProgram *p, const Op *op, int own_rows) {
    return sizeof(SlabSpace) + product_scratch_bytes(linear_cols(p, op)) +
           inputs_bytes(p, op, own_rows);
}

/* Each thread gets an equal share of some work, in several tasks. */
typedef struct Shares {
    int64_t work;
    int n_shares, tasks_each;
} Shares;

static inline Shares share_out(int64_t work, int threads) {
    const int n_shares = (int)MAX(MIN(threads, work), 1);
    return (Shares){work, n_shares, threads > 1 ? (int)MIN(work / n_shares, TASKS_PER_THREAD) : 1};
}

/* A share's tasks shrink steadily: long ones read memory well, and short ones let threads that take
 * them over end together. */
static inline int64_t task_start(Shares s, int task) {
    const int64_t share = task / s.tasks_each, all = s.tasks_each, left = all - task % all;
    const int64_t first = s.work * share / s.n_shares, end = s.work * (share + 1) / s.n_shares;
    return end - (left + (end - first - all) * left * left / (all * all));
}
