/* The costly steps of training, which the CPU's back end provides. Threads divide outputs, never a
 * sum, and each instruction set gives the scalar path's bits. Rows lie in the host's memory. */
#pragma once

#include "graph/backend.h"

/* Rows of floats, which may be a slice of wider ones. */
typedef struct FloatRows {
    float *data;
    size_t stride;
} FloatRows;

/* A product with rows first_output to first_output + n_outputs of a weight that has USE_MATRIX: all
 * of it, one expert, or a piece of the vocabulary. */
typedef struct WeightProduct {
    const DeviceWeight *weight;
    int first_output, n_outputs;
    FloatRows in, out; /* as wide as the weight; n_outputs wide */
    int n_rows;

    /* For the forward product alone. */
    bool is_output;  /* it gives the logits, whose inputs a linear op rounds more finely */
    bool same_input; /* `in` and n_rows are the last product's, unchanged, so are rounded already */
    /* Allows the arithmetic of the transposed product where that is faster: twice as fast with
     * Q8_0. A row's rounding errors then depend on the other rows. It is for the passes that lead
     * to a gradient. */
    bool rough;
} WeightProduct;

/* c += scale * a b, for the thin matrices of an adapter. `a` is m by k, and `b` k by n. */
typedef struct Gemm {
    FloatRows a, b, c;
    bool a_transposed, b_transposed; /* it is stored so */
    int m, n, k;
    float scale;
} Gemm;

/* Causal attention within each of some texts that lie one after another, with no cache. */
typedef struct TextAttention {
    Heads heads;
    int n_texts;
    float scale, score_limit; /* these and the next two as in Attend */
    int window;
    const float *sinks;
    const int32_t *lengths; /* of each text */
    FloatRows queries, keys, values, out;
    float *log_sums; /* [row][query head]; the forward pass leaves them for the backward one */
} TextAttention;

typedef struct AttentionGradients {
    FloatRows out;                   /* given */
    FloatRows queries, keys, values; /* written */
} AttentionGradients;

/* Holds the threads' working space, which grows as it is needed. Only memory can fail. */
typedef struct Trainer Trainer;

QuernStatus qn_trainer_new(Trainer **trainer, Device *cpu, Pool *pool, QuernError *err);
void qn_trainer_free(Trainer *trainer);

/* out = W in, with the bits of a linear op; and in += W' out. With quantized weights the second
 * rounds both factors to bytes, in groups of 64 outputs, for an NMSE of about 2e-4. An outlier, as
 * among the logits' gradients, coarsens only its own group. */
QuernStatus qn_train_product(Trainer *t, const WeightProduct *product, QuernError *err);
QuernStatus qn_train_transposed(Trainer *t, const WeightProduct *product, QuernError *err);

QuernStatus qn_train_gemm(Trainer *t, const Gemm *gemm, QuernError *err);

QuernStatus qn_train_attend(Trainer *t, const TextAttention *attention, QuernError *err);
QuernStatus qn_train_attend_backward(Trainer *t, const TextAttention *attention,
                                     const AttentionGradients *gradients, QuernError *err);

/* One row of a table or a matrix, and the floats of one that has USE_VECTOR. Any thread
 * may call these and the rest. */
void qn_train_lookup(const Trainer *t, const DeviceWeight *weight, int row, float *out);
const float *qn_train_vector(const DeviceWeight *weight);

/* Each of these takes any n. The first gives activation(x) and, unless `slopes` is NULL, its
 * derivative; for ACT_CLAMPED_SILU that is the gate's factor alone. The second replaces x with
 * e^(x - shift), where that power is at most 88, and returns the sum. */
void qn_train_activate(const Trainer *t, float *out, float *slopes, const float *x, int n,
                       Activation activation, Curve curve);
float qn_train_exp(const Trainer *t, float *x, int n, float shift);
