/* Turning what a model's tables and matrices meet in one pass into their prices.
 *
 * An error e in row r of a matrix costs half the mean over tokens of (g e'x)^2, where x is the
 * token's input and g the gradient of that row's product. A row's errors grow with its energy, so
 * g^2 times that energy is summed for each token and for each row. The first sums weigh the tokens,
 * and rows are drawn by the second, to be rounded to every type. */
#pragma once

#include "graph/gradients.h"
#include "study/calibrate/survey.h"

typedef struct Pricer Pricer;

/* Free it even on failure. */
QuernStatus qn_pricer_new(Pricer **pricer, const Survey *survey, QuernError *err);
void qn_pricer_free(Pricer *pricer);

/* Gradients may have no data. Each token then counts alike, and costs are relative errors. */

/* Takes the next n of the `total` tokens that go through an op, or through one expert. */
QuernStatus qn_price_matrices(Pricer *pricer, const Op *op, int expert, FloatRows inputs,
                              FloatRows gradients, int n, int total, QuernError *err);

/* Takes all tokens of the survey's priced excerpt. */
QuernStatus qn_price_table(Pricer *pricer, const Op *op, const int32_t *tokens, FloatRows gradients,
                           QuernError *err);

/* Writes the survey's prices. */
void qn_pricer_finish(const Pricer *pricer);
