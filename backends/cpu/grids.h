/* The grids of the IQ1, IQ2 and IQ3 types, in the forms that the kernels look up. */
#pragma once

#include "quant/types.h"

typedef enum GridId {
    GRID_IQ1,
    GRID_IQ2_XXS,
    GRID_IQ2_XS,
    GRID_IQ2_S,
    GRID_IQ3_XXS,
    GRID_IQ3_S,
    N_GRIDS
} GridId;

enum { MAX_GRID_ENTRIES = 2048 };

/* A wide entry of four weights has their magnitudes, one to a byte. One of eight has their levels:
 * the first four in the low halves of its bytes, and the others in the high halves. A narrow entry
 * has the levels folded into 16 bits, for a table that registers can hold. */
typedef struct CpuGrid {
    _Alignas(64) uint32_t wide[MAX_GRID_ENTRIES];
    uint16_t narrow[MAX_GRID_ENTRIES];
} CpuGrid;

/* Valid once qn_cpu_fill_grids() has been called, from any thread. */
extern CpuGrid qn_cpu_grids[N_GRIDS];
void qn_cpu_fill_grids(void);

/* By level. */
static const int8_t iq3_magnitudes[N_GRIDS][16] = {
    [GRID_IQ3_XXS] = {4, 12, 20, 28, 36, 44, 52, 62},
    [GRID_IQ3_S] = {1, 3, 5, 7, 9, 11, 13, 15},
};

/* A narrow entry is the low half of the levels, and their high half shifted down by so much. */
enum { FOLD_FOUR = 12, FOLD_EIGHT = 14 };
