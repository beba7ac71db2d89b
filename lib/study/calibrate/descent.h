/* Choosing the scale, min and codes of one group of columns in each row of a tile. */
#pragma once

#include "study/calibrate/metric.h"

/* Places count from the group's first. */
typedef struct Descent {
    const WeightType *type; /* its codes are free of each other, and each group has its scale */
    int n_rows;
    float feeds[SPAN][SPAN]; /* [j][i] is the metric's M[i][j] */
    const float *pivots;
    float aims[SPAN][TILE_WIDTH];                       /* the weights that would cost nothing */
    float scale_unit[TILE_WIDTH], min_unit[TILE_WIDTH]; /* of the block, if the type has factors */

    float codes[SPAN][TILE_WIDTH], scale[TILE_WIDTH], min[TILE_WIDTH];
} Descent;

/* Every variant gives the same result. */
void qn_descend_base(Descent *d);
void qn_descend_avx2(Descent *d);
