/* Rounding rows of weights into blocks, so that their error costs little under a metric. */
#pragma once

#include "study/calibrate/metric.h"

/* One thread's working space. */
typedef struct Rounder Rounder;

/* Returns NULL if there is no memory. Release it with qn_rounder_free(), which accepts NULL. */
Rounder *qn_rounder_new(int cols);
void qn_rounder_free(Rounder *rounder);

/* Space for one of the metric's tiles, which qn_round_rows() overwrites. */
float *qn_rounder_tile(Rounder *rounder);

/* What a metric needs for a quantized type; and what suits all of them. */
Grain qn_grain(const WeightType *type);
#define COARSEST_GRAIN ((Grain){16, 8})

/* Whether n weights, a whole number of blocks, are those of a model that was trained for a binary
 * or ternary type. Such weights must not be moved. */
bool qn_is_trained_for(const WeightType *type, const float *weights, size_t n);

/* Takes up to TILE_WIDTH rows, within the type's limit, and a usable metric. */
void qn_round_rows(Rounder *rounder, const Metric *metric, const WeightType *type,
                   const float *rows, int n_rows, uint8_t *blocks);
