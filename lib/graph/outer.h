/* Sums of outer products over many rows, in the bytes of training's products (gradients.h), which
 * the CPU's back end provides. The results depend on neither threads nor instruction set.
 *
 * Each column is rounded in groups of 64 rows, once, and both sums take the same codes. So they are
 * the moments of rows that have some noise added, at most about 3e-4 of each column's energy. */
#pragma once

#include "graph/backend.h"

typedef struct OuterSums {
    int cols, targets; /* values in a row x, and in its target; the second may be 0 */
    float *square;     /* the sum of x x', in its lower triangle; the rest is undefined */
    float *cross;      /* the sum of target x' */
} OuterSums;

/* Rows wait here, rounded, until there are enough to be worth a pass over the sums. */
typedef struct Outer Outer;

QuernStatus qn_outer_new(Outer **outer, OuterSums sums, Device *cpu, Pool *pool, QuernError *err);
void qn_outer_free(Outer *outer);

/* The sums have the rows only after a flush. */
void qn_outer_add(Outer *outer, const float *rows, const float *targets, int n_rows);
void qn_outer_flush(Outer *outer);
