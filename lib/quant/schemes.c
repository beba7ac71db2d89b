/* What each type can store, and how widely to search in it. The efforts were tuned on real weights:
 * twice as fine a sweep lowers the squared error by 2.5% at most. */
#include "quant/search.h"

static const int8_t fp4[] = {-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12};
static const int8_t iq2[] = {-43, -25, -8, 8, 25, 43};
static const int8_t iq3_xxs[] = {-62, -52, -44, -36, -28, -20, -12, -4,
                                 4,   12,  20,  28,  36,  44,  52,  62};
static const int8_t iq3_s[] = {-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15};

// clang-format off
#define RANGE(lowest, highest) {lowest, highest, NULL, 0, 1}
#define LEVELS(list, lowest, highest, unit) {lowest, highest, list, COUNT(list), unit}
#define HALVES AS_HALVES, 0, 0, 0
#define FACTORS(lowest, highest) AS_FACTORS, lowest, highest, 0
#define ODD_FACTORS(unit) AS_FACTORS, 0, 15, unit

const Scheme qn_schemes[N_TYPE_IDS] = {
    [TYPE_Q8_0] = {RANGE(-127, 127), HALVES,
        {{{-5.0f, 1.0f,  6}, false, 0, 0}, {{-7.0f, 0.5f, 16}, false, 0, 0}}, 3},
    [TYPE_Q5_0] = {RANGE(-16, 15), HALVES,
        {{{-2.5f, 0.5f,  7}, false, 0, 0}, {{-3.0f, 0.25f, 18}, false, 0, 0}}, 3},
    [TYPE_Q4_0] = {RANGE(-8, 7), HALVES,
        {{{-1.5f, 0.5f,  6}, false, 0, 0}, {{-1.5f, 0.25f, 14}, true, 0, 0}}, 3},
    [TYPE_Q5_1] = {RANGE(0, 31), HALVES,
        {{{-1.0f, 0.5f,  3}, false, 0, 0}, {{-1.2f, 0.4f,  6}, false, 0, 0}}, 0},
    [TYPE_Q4_1] = {RANGE(0, 15), HALVES,
        {{{-0.5f, 0.5f,  3}, false, 0, 0}, {{-0.8f, 0.4f,  6}, false, 0, 0}}, 0},
    [TYPE_Q6_K] = {RANGE(-32, 31), FACTORS(-128, 127),
        {{{-4.0f, 0.5f,  9}, false, 3, 0}, {{-5.0f, 0.25f, 23}, false, 3, 0}}, 7},
    [TYPE_Q5_K] = {RANGE(0, 31), FACTORS(0, 63),
        {{{-1.0f, 0.5f,  3}, false, 3, 3}, {{-1.2f, 0.4f,  6}, false, 4, 3}}, 3},
    [TYPE_Q4_K] = {RANGE(0, 15), FACTORS(0, 63),
        {{{-0.5f, 0.5f,  3}, false, 2, 2}, {{-0.8f, 0.4f,  6}, false, 3, 3}}, 1},
    [TYPE_Q3_K] = {RANGE(-4, 3), FACTORS(-32, 31),
        {{{-0.8f, 0.4f,  6}, true, 2, 0}, {{-1.0f, 0.25f, 12}, true, 3, 0}}, 3},
    [TYPE_Q2_K] = {RANGE(0, 3), FACTORS(0, 15),
        {{{-0.25f, 0.4f, 3}, false, 2, 2}, {{-0.4f, 0.35f, 5}, false, 3, 3}}, 0},

    [TYPE_IQ4_NL] = {LEVELS(qn_iq4_codes, -127, 113, 1), HALVES,
        {{{-24.0f, 6.0f,  8}, true, 0, 0}, {{-28.0f, 4.0f, 14}, true, 0, 0}}, 0},
    [TYPE_IQ4_XS] = {LEVELS(qn_iq4_codes, -127, 113, 1), FACTORS(-32, 31),
        {{{-24.0f, 6.0f,  8}, true, 2, 0}, {{-28.0f, 4.0f, 14}, true, 3, 0}}, 0},
    [TYPE_MXFP4] = {.codes = LEVELS(fp4, -12, 12, 1), .scaling = AS_POWER},

    [TYPE_IQ3_S] = {LEVELS(iq3_s, -15, 15, 4), ODD_FACTORS(1),
        {{{-4.0f, 1.0f,  8}, false, 3, 0}, {{-4.0f, 1.0f,  9}, false, 3, 0}}, 0},
    [TYPE_IQ3_XXS] = {LEVELS(iq3_xxs, -62, 62, 8), ODD_FACTORS(0.25f),
        {{{-20.0f, 5.0f, 8}, false, 3, 0}, {{-20.0f, 5.0f, 9}, false, 3, 0}}, 0},
    [TYPE_IQ2_S] = {LEVELS(iq2, -43, 43, 8), ODD_FACTORS(0.125f),
        {{{-10.0f, 6.0f, 6}, false, 3, 0}, {{-10.0f, 6.0f, 7}, false, 3, 0}}, 0},
    [TYPE_IQ2_XS] = {LEVELS(iq2, -43, 43, 8), ODD_FACTORS(0.125f),
        {{{-10.0f, 6.0f, 6}, false, 3, 0}, {{-10.0f, 6.0f, 7}, false, 3, 0}}, 0},
    [TYPE_IQ2_XXS] = {LEVELS(iq2, -43, 43, 8), ODD_FACTORS(0.125f),
        {{{-10.0f, 6.0f, 6}, false, 3, 0}, {{-10.0f, 6.0f, 7}, false, 3, 0}}, 0},
};
// clang-format on
