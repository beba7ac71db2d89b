/* The last stage: a model's outputs, a few positions at a time. */
#pragma once

#include "base/pool.h"
#include "study/check/reference.h"

typedef struct Outputs {
    const Reference *reference;
    Pool *pool;
    int32_t width; /* that both models have */
    bool are_distributions;
    struct Position *positions;
    float *rows; /* one of the reference for each thread */

    /* Their latest batches, which start at this position. */
    const QuernContext *checkpoint, *file, *fresh;
    int32_t first;
} Outputs;

/* Takes a struct with its first four fields set. Close it even on failure. */
QuernStatus qn_outputs_start(Outputs *o, QuernError *err);
void qn_outputs_close(Outputs *o);

void qn_outputs_add(Outputs *o, const QuernContext *checkpoint, const QuernContext *file,
                    const QuernContext *fresh, int32_t first, int32_t count);

/* Fills in all but the limits, and returns the number of positions that were compared. */
size_t qn_outputs_sum_up(const Outputs *o, LogitsResult *result);

/* The mean squared difference between a row and `scale` times another; infinite for a NaN. */
double qn_mean_square_error(const float *wanted, const float *found, double scale, int32_t width);

typedef struct Spread {
    double mean, variance;
} Spread;

Spread qn_spread(const float *row, int32_t width);

/* What the error of a row is measured against; never 0. */
double qn_row_variance(const float *row, int32_t width);
