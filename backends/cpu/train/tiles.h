/* What the templates of products share. */
#pragma once

#include "../vector.h"
#include "train.h"

/* A tile is as wide as a span, or as the registers allow. */
enum { TILE_VECTORS = LANES >= 8 ? 2 : 4 };

// NOLINTBEGIN(bugprone-macro-parentheses): r and v are declared here
#define EACH_SUM(r, rows, v, vectors)                                                              \
    UNROLLED for (int r = 0; r < (rows); r++) UNROLLED for (int v = 0; v < (vectors); v++)
// NOLINTEND(bugprone-macro-parentheses)

#define transpose_floats FOR_ISA(qn_cpu_transpose_floats)
void transpose_floats(FloatRows out, FloatRows in, int rows, int cols);
