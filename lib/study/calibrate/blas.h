/* The routines of OpenBLAS that calibration needs, on row-major floats. Each runs on the calling
 * thread alone, because a sum that OpenBLAS divides among threads varies with their number. */
#pragma once

#include "base/error.h"
#include "base/pool.h"

/* The most threads that may be inside these at once. */
enum { MAX_BLAS_THREADS = 64 };

/* Must succeed before the others are called, by at most this many threads at once. Opening the
 * library only now keeps its start-up time and its threads out of every run that does not
 * calibrate. No other thread may be allocating memory meanwhile. */
QuernStatus qn_blas_open(int threads, QuernError *err);

typedef struct Operand {
    const float *data;
    int stride;
    bool transposed;
} Operand;

/* out (m by n) += factor * a (m by k) * b (k by n) */
void qn_add_product(float *out, int stride, int m, int n, int k, float factor, Operand a,
                    Operand b);

/* The lower triangle of out (n by n) += a' a, where `a` is k by n. */
void qn_add_square(float *out, int stride, int n, int k, const float *a, int a_stride);

/* Replaces the lower triangle of a symmetric matrix with L, such that the matrix is L L'. Returns
 * false if it is not positive definite. The pool shares out blocks of a fixed size. */
bool qn_cholesky(float *matrix, int n, Pool *pool);

/* Replaces b (n by k) with the x that solves L x = b, or L' x = b. L's diagonal is taken as ones.
 */
void qn_solve_lower(const float *lower, int n, bool transposed, float *b, int stride, int k);
