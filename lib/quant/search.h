/* The search for the scales and codes that best stand for 256 weights, in any of the types whose
 * levels are evenly spaced. Packing them into blocks is a separate step. */
#pragma once

#include "quant/types.h"

/* Evenly spaced candidates. */
typedef struct Sweep {
    float first, step;
    int count;
} Sweep;

typedef struct SearchParams {
    int group;           /* weights that share a scale; 16 only without a min */
    int lowest, highest; /* codes */
    bool has_min;
    int max_factor; /* scales and mins are multiples, up to this, of one half each; 0 if halves */

    Sweep overhang; /* by how many steps the outermost weights may pass the outermost codes */
    int scale_tries, min_tries; /* multiples to try around the best scale and min */
} SearchParams;

/* For the types that have an encoder. */
extern const SearchParams qn_search_params[N_TYPE_IDS];

typedef struct Found {
    int8_t code[MAX_BLOCK_VALUES];
    uint16_t d[8],
        m[8]; /* halves: one for each group, or the first alone where there are factors */
    int8_t scale[16], min[8]; /* the factors; the min is -(m * factor) */
} Found;

/* Weights must be finite. Every variant gives the same result. */
typedef void Search(Found *found, const float *weights, const SearchParams *params);
Search qn_search_base, qn_search_avx2;

/* The fastest that this CPU can run. */
Search *qn_best_search(void);
