/* What the CPU's steps of training share. Their kernels have a table of their own, so a program
 * that does not train links none of them. docs/architecture.md defines the arithmetic. */
#pragma once

#include <string.h>

#include "../cpu.h"
#include "graph/gradients.h"

enum { MAX_LANES = 16 };

/* c = a b, with a chain of `fma` for each element. `a` may lie either way. The rows of b
 * and c have room for n rounded up to whole vectors. */
typedef struct FloatBlock {
    const float *a, *b;
    float *c;
    size_t a_row, a_step; /* to the next row of `a`, and to the next element in one */
    size_t b_stride, c_stride;
    int m, n, k;
    enum {
        CHAINS_GO_ON, /* from what c holds */
        CHAINS_START,
        CHAINS_ADD, /* they start, and c += scale * a b */
    } chains;
    float scale;
} FloatBlock;

/* Integer products
 *
 * Both factors are rounded in groups of GROUP along the sum, each with its own scale. A word holds
 * elements i, i + 16, i + 32 and i + 48 of a group. The scale keeps the codes of each half of a
 * group shorter than 181 as a vector, so that by Cauchy's inequality the dot product of two halves
 * fits 16 bits. AVX2 then needs one multiplication for 32 products, rather than two. */

enum { GROUP = 64, GROUP_WORDS = GROUP / 4 };

/* A group of each of SPAN rows or columns. */
typedef struct Rounded {
    uint32_t codes[GROUP_WORDS][SPAN];
    float scale[SPAN];
    int32_t start[SPAN]; /* cancels the weights' offset; they have none themselves */
} Rounded;

/* Part of a matrix as floats, [span of results][along the sum][SPAN]. Both ranges start at
 * multiples of SPAN. */
typedef struct WeightTile {
    float *floats;
    size_t span_stride;
    Range outputs, cols;
    bool transposed; /* the sum runs over the outputs */
} WeightTile;

/* Attention */

/* The scores of SPAN queries, as [key][query]. Key i lies at `first_key` + i, where the first query
 * lies at 0. */
typedef struct Scores {
    float *scores;
    int first_key, n_keys, window;
    float limit;
} Scores;

typedef struct RunningSoftmax {
    float max[SPAN], sum[SPAN];
} RunningSoftmax;

typedef struct TrainKernels {
    int lanes;
    void (*multiply)(const FloatBlock *block);
    /* out[j][i] = in[i][j], where `in` has this many rows and columns. */
    void (*transpose)(FloatRows out, FloatRows in, int rows, int cols);
    void (*add_scaled)(FloatRows out, FloatRows in, int rows, int cols, float scale);
    float (*dot)(const float *a, const float *b, int n);

    /* Only where matrices are packed. It may write the whole of a panel and of a span. */
    void (*decode)(const WeightTile *tile, const Panels *panels);
    /* `in` is [GROUP][SPAN]. Unless `factors` is NULL, its rows are first multiplied by those. */
    void (*round)(Rounded *out, float *in, const float *factors, bool is_weights);
    /* Adds to [row][SPAN], which has room for SPAN rows. */
    void (*multiply_rounded)(float *sums, const Rounded *rows, const Rounded *weights, int n_groups,
                             int n_rows);

    void (*activate)(float *out, float *slopes, const float *x, int n, Activation activation,
                     Curve curve);
    float (*exp)(float *x, int n, float shift);
    /* Turns scores into weights under the new maximum, and scales [size][SPAN] `out` to match. */
    void (*weigh)(const Scores *s, RunningSoftmax *softmax, float *out, int size);
    /* Turns scores into probabilities, and the gradients of those into the scores' own. `means` are
     * each query's mean of the given gradients under its probabilities. */
    void (*weigh_backward)(const Scores *s, float *gradients, const float *log_sums,
                           const float *means);

    /* As qn_train_update() and qn_train_recall(). */
    void (*update)(float *state, int size, float decay, const float *a, const float *b);
    void (*recall)(float *out, const float *state, int size, const float *x);
} TrainKernels;

/* For one of the names that Kernels may have. */
void qn_cpu_train_kernels(TrainKernels *kernels, const char *isa);

#define DECLARE_TRAIN_ISA(isa)                                                                     \
    void qn_cpu_floats_##isa(TrainKernels *), qn_cpu_rounded_##isa(TrainKernels *),                \
        qn_cpu_slopes_##isa(TrainKernels *), qn_cpu_state_##isa(TrainKernels *);                   \
    static inline void fill_train_##isa(TrainKernels *k) {                                         \
        qn_cpu_floats_##isa(k);                                                                    \
        qn_cpu_rounded_##isa(k);                                                                   \
        qn_cpu_slopes_##isa(k);                                                                    \
        qn_cpu_state_##isa(k);                                                                     \
    }
DECLARE_TRAIN_ISA(scalar)
DECLARE_TRAIN_ISA(avx2)
DECLARE_TRAIN_ISA(avx512)
DECLARE_TRAIN_ISA(neon)

typedef struct Space {
    uint8_t *data;
    size_t size;
} Space;

struct Trainer {
    const Kernels *inference;
    TrainKernels kernels;
    Pool *pool;
    int n_threads;

    Space shared, threads;
    size_t thread_bytes;

    /* The last product's rows as it rounded them, which the next may use again. */
    Space input;
    enum { HOLDS_NOTHING, HOLDS_SPANS, HOLDS_GROUPS } holds;
    InputForm form; /* of spans */
};

/* Growing loses what a space held. */
QuernStatus qn_trainer_reserve(Space *space, size_t size, QuernError *err);
QuernStatus qn_trainer_reserve_threads(Trainer *t, size_t bytes_each, QuernError *err);

/* A product by tiles of decoded weights: the transposed one, or the rough forward one. */
QuernStatus qn_trainer_tiled(Trainer *t, const WeightProduct *product, bool transposed,
                             QuernError *err);

static inline void *thread_space(const Trainer *t, int thread) {
    return t->threads.data + thread * t->thread_bytes;
}

static inline const Matrix *matrix_in(const DeviceWeight *weight) {
    return &((const CpuWeight *)weight)->matrix;
}

static inline FloatRows rows_from(FloatRows rows, size_t row, size_t col) {
    return (FloatRows){rows.data + row * rows.stride + col, rows.stride};
}

static inline void copy_rows(FloatRows out, FloatRows in, int rows, int cols) {
    for (int row = 0; row < rows; row++)
        memcpy(out.data + row * out.stride, in.data + row * in.stride, cols * sizeof(float));
}

/* Rows this far apart have room for whole vectors, and stay out of each other's cache sets. */
static inline size_t odd_stride(int width) {
    return ROUND_UP(width, MAX_LANES) | MAX_LANES;
}

/* Enough for threads that take over each other's tasks to end together. */
static inline int tasks_wanted(const Trainer *t) {
    return t->n_threads > 1 ? 3 * t->n_threads : 1;
}
