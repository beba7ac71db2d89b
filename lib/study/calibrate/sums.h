/* Adding batches of rows to the sums of a matrix's moments, in bytes or in floats. */
#pragma once

#include "graph/outer.h"

enum { MAX_SUMMED_ROWS = 512 }; /* at a time */

typedef struct Summer {
    OuterSums sums;
    Pool *pool;
    Outer *outer; /* NULL if all goes in floats */

    float *rows, *targets; /* that were set aside for floats */
    int n_aside;
} Summer;

/* With NULL for `cpu`, all goes in floats. Free the summer even on failure. */
QuernStatus qn_summer_init(Summer *summer, OuterSums sums, Device *cpu, Pool *pool,
                           QuernError *err);
void qn_summer_free(Summer *summer);

/* This may overwrite the rows and the targets. The sums are whole only after a flush. */
void qn_summer_add(Summer *summer, float *rows, float *targets, int n_rows);
void qn_summer_flush(Summer *summer);
