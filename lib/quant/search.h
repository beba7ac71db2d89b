/* The search for the scales and codes that best stand for 256 weights, and what it has to know of
 * each type. */
#pragma once

#include "base/half.h"
#include "quant/encode.h"

/* No weight counts for less than this share of its group's most important one. */
#define LEAST_IMPORTANCE 0x1p-20f

/* Evenly spaced candidates. */
typedef struct Sweep {
    float first, step;
    int count;
} Sweep;

/* Where to look. */
typedef struct Effort {
    Sweep overhang;             /* by how much the outermost weights may pass the outermost codes */
    bool flip;                  /* try the largest weight at the highest code too */
    int scale_tries, min_tries; /* factors to try around the best scale and min */
} Effort;

/* How a group's scale and min are stored. */
typedef enum Scaling {
    AS_HALVES,
    AS_POWER,   /* of two */
    AS_FACTORS, /* whole multiples of the block's two halves */
    AS_E4M3,
    AS_BLOCK_HALF, /* all the groups of a block have the same */
} Scaling;

typedef struct Scheme {
    void (*pack)(void *block, const Found *found, int index);
    Codes codes;
    Scaling scaling;
    int lowest_factor, highest_factor;
    float odd_unit;   /* if set, a scale is d * odd_unit * (2 * factor + 1) */
    Effort effort[2]; /* without importance, and with it */

    /* Without importance, how much more a group's largest weight counts than a zero. Large weights
     * tend to meet large inputs, above all in the output matrix. */
    float peak_bonus;
} Scheme;

/* For the quantized types. */
extern const Scheme qn_schemes[N_TYPE_IDS];

static inline uint16_t finite_half(float value) {
    return f32_to_f16(MAX(-F16_MAX, MIN(value, F16_MAX)));
}

/* For a type with an odd unit. */
static inline float scale_of_factor(const Scheme *scheme, uint16_t d, int factor) {
    return f16_to_f32(d) * scheme->odd_unit * (float)(2 * factor + 1);
}

/* As qn_find_scales(). Every variant gives the same result. */
typedef void Search(const WeightType *type, Found *found, const float *weights,
                    const float *importance);
Search qn_search_base, qn_search_avx2;

/* What those hand some types on to. */
Search qn_search_ternary_base, qn_search_ternary_avx2, qn_search_nvfp4_base, qn_search_nvfp4_avx2,
    qn_search_iq1_base, qn_search_iq1_avx2;

/* The fastest that this CPU can run. */
Search *qn_best_search(void);
