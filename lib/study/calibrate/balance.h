/* Taming outliers in the input of the output matrix.
 *
 * A channel that is a hundred times the others multiplies the error of its column by as much, and
 * sets the step to which engines round every activation of its block. No choice of codes helps
 * with that. But the norm before the matrix can shrink the channel, and the column can grow to
 * match. A column grows around its mean, which moves all logits alike and so no probability.
 *
 * The result is another model to a repeat penalty and to an adapter, so it is made only on request.
 */
#pragma once

#include "study/calibrate/moments.h"

/* The KL divergence, roughly, for each unit of relative squared error in looked-up rows. */
#define LOOKUP_COST 1.0

typedef struct Balance {
    float *factors, *centers; /* by column; NULL changes nothing */
} Balance;

/* Whether this op gives a decoder's logits, through a norm of its own that can be rewritten. */
bool qn_can_balance(const Graph *g, const Op *op);

/* `sample` has n_rows of the matrix, which is to have this type. Free the balance even on failure.
 */
QuernStatus qn_balance_init(Balance *balance, const Op *op, const Moments *moments,
                            const WeightType *type, const float *sample, int n_rows,
                            QuernError *err);
void qn_balance_free(Balance *balance);

void qn_balance_rows(const Balance *balance, float *rows, int n_rows, int cols);

/* The mean over rows of the sum of their squares. */
double qn_row_energy(const float *rows, int n_rows, int cols);

/* How many inputs share an 8-bit scale when llama.cpp multiplies them by this type. */
static inline int input_block(const WeightType *type) {
    return type->block_values == MAX_BLOCK_VALUES ? MAX_BLOCK_VALUES : SPAN;
}
