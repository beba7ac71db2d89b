/* Comparing a run of weights with a cell's neighbours, one to a lane. */
#pragma once

#include <math.h>

#include "quant/codebook.h"
#include "quant/lanes.h"

/* Returns tagged costs, the least of which is the best neighbour's. */
static ALWAYS_INLINE Floats compare_neighbours(const int8_t *near, int run, const float *targets,
                                               const float *importance) {
    const int n_near = run * NEIGHBOURS_PER_WEIGHT;

    Floats best = splat(INFINITY);
    for (int k = 0; k < n_near; k += LANES) {
        Floats cost = splat(0x1p-40f); /* so that a tagged zero is not subnormal, and slow */
        for (int i = 0; i < run; i++) {
            const Floats e = widen_bytes(near + i * n_near + k) - targets[i];
            cost += e * e * importance[i];
        }
        best = lesser(tagged(cost, k), best);
    }
    return best;
}
