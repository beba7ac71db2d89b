/* What an error in a row of weights costs, in the form that error feedback needs.
 *
 * With H the damped sum of x x' over a matrix's inputs, the error e costs e' H e. Columns are put
 * in order, the most important last, and H = M D M' with M unit lower triangular. The cost is then
 * the sum over places j of D[j] * (e[j] + the sum over i > j of M[i][j] * e[i])^2, so rounding from
 * the last place to the first can cancel in each column what the earlier ones left. */
#pragma once

#include "base/error.h"
#include "base/pool.h"
#include "quant/types.h"

/* Rows that are rounded together, side by side in memory. */
enum { TILE_WIDTH = 128 };

/* Which columns have to stay together: those of a span, of a group, and in order those of a unit.
 */
typedef struct Grain {
    int group, unit;
} Grain;

/* Each diagonal entry grows by own * itself + shared * the median one + extra. */
typedef struct Damping {
    float own, shared, extra;
} Damping;

/* Few rows say little about many columns, so damping grows with their ratio. These shares do
 * best on other languages and subjects than the moments have; half or twice them lose about 1%. */
static inline Damping qn_usual_damping(int cols, size_t n_rows, float extra) {
    const float cols_per_row = (float)cols / (float)MAX(n_rows, 1);
    return (Damping){0.02f + 0.03f * cols_per_row, 0.1f + 2.5f * cols_per_row, extra};
}

typedef struct Metric {
    int cols;
    Pool *pool; /* to factor it with */
    Grain grain;
    bool usable; /* false if H is zero, not finite, or cannot be factored */

    float *added, *importance; /* by column: the damping, and H's diagonal with it */
    int *columns;              /* by place */
    float *pivots, *lower;     /* by place: D, and M below its diagonal */
} Metric;

/* `cols` is a multiple of SPAN. Free the metric even on failure. */
QuernStatus qn_metric_init(Metric *metric, int cols, Pool *pool, QuernError *err);
void qn_metric_free(Metric *metric);

/* `square` holds the undamped H in its lower triangle. Damping is raised until H can be factored.
 */
void qn_metric_factor(Metric *metric, const float *square, Damping damping, Grain grain);

/* Copies up to TILE_WIDTH rows to a tile, which has TILE_WIDTH values for each place. */
void qn_metric_load(const Metric *metric, float *tile, const float *rows, int n_rows);

/* Multiplies up to TILE_WIDTH rows by H's inverse, with `tile` as working space. */
void qn_metric_solve(const Metric *metric, float *rows, int n_rows, float *tile);
