/* What the ops that hold a Linear share: the products with its parts and their adapters, and the
 * way from their sums to its activated output. */
#pragma once

#include "train/ops/ops.h"

enum { SAVED_LOW, SAVED_SUMS };          /* the inputs through each part's A; and through all */
enum { TEMP_IN, TEMP_D_IN, TEMP_D_LOW }; /* the first two are after the norm */

/* The sizes of one expert, or of all that there is. */
typedef struct LinearSizes {
    int cols, sums, out;
    int low; /* the ranks of its parts together */
} LinearSizes;

LinearSizes qn_linear_sizes(const Pass *p, const Op *op);

/* With every buffer above, and enough space for the activation. */
OpNeeds qn_projection_needs(const Pass *p, const Op *op);

/* Some rows through the running op's matrices, or through one expert's. */
typedef struct Projection {
    int expert, n_rows;
    FloatRows in, low, sums; /* going backward, `sums` holds their gradient */
    FloatRows d_in, d_low;   /* the first is added to, if it exists */
} Projection;

/* The first gives only `low`. The second gives that, and the sums before their scale and bias. */
QuernStatus qn_project_low(const Pass *p, const Projection *x);
QuernStatus qn_project_forward(const Pass *p, const Projection *x);

/* Whether a backward step needs the op's input after its norm. */
static inline bool reads_input(const Pass *p, const LinearSizes *sizes) {
    return sizes->low || p->observer;
}

/* The last is the other two. An observer stands in for the adapters. */
QuernStatus qn_adapters_backward(const Pass *p, const Projection *x);
QuernStatus qn_weights_backward(const Pass *p, const Projection *x);
QuernStatus qn_project_backward(const Pass *p, const Projection *x);

/* These take one row. The first brings in the scale and the biases. The last replaces the sums with
 * the gradient of what they were before that. With no activation or gate, the sums may be the
 * output or its gradient. */
void qn_bias_sums(const Pass *p, float *sums, int expert);
void qn_activate_sums(const Pass *p, const LinearSizes *sizes, float *out, const float *sums);
void qn_sums_backward(const Pass *p, const LinearSizes *sizes, float *sums, const float *d_out,
                      float *space);

/* The part of a thread's space that the last of those leaves alone; it holds one output. */
static inline float *spare_row(float *space, const LinearSizes *sizes) {
    return space + 2 * (size_t)sizes->out;
}

/* The second half of an adapter: out += scale * B low. */
typedef struct Widening {
    float *b, *d_b;
    float scale;
    FloatRows low;
    int rank, width, n_rows;
} Widening;

QuernStatus qn_widen(const Pass *p, Widening w, FloatRows out);
QuernStatus qn_widen_backward(const Pass *p, Widening w, FloatRows d_low, FloatRows d_out);
