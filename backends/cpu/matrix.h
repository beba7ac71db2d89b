/* The kernels of matrix products. They are slow to compile, and so know nothing of the graph. */
#pragma once

#include "input.h"
#include "panel.h"

enum { CACHE_LINE = 64 };

typedef struct Matrix {
    const WeightType *type;
    int cols, rows;
    const uint8_t *plain; /* rows in the file's form; NULL if packed */
    Panels panels;
} Matrix;

enum { STRIP = 32 }; /* outputs are handed out and stored in strips of this many */

typedef struct Product {
    float *out; /* [strip][row][STRIP] */
    const Matrix *matrix;
    int first_strip, n_strips;
    Input in;
    int n_rows;
    uint8_t *scratch; /* product_scratch_bytes(), aligned */
} Product;

/* A strip of the widest type, with room for its regions' padding. */
static inline size_t product_scratch_bytes(int cols) {
    return (size_t)STRIP * (ROUND_UP(cols, SPAN) + STREAMS * SPAN) * sizeof(float) + STREAMS * 8192;
}

typedef struct MatrixKernels {
    int panel;       /* rows in a panel; 0 if matrices are not packed */
    int wide_offset; /* the offset of WIDE codes */

    void (*multiply)(const Product *product);

    /* Packs rows in the file's form, from one that starts a panel. */
    void (*pack)(const Panels *panels, int first_row, const uint8_t *rows, int n_rows);
    void (*decode_row)(float *out, const Panels *panels, int row);
} MatrixKernels;

void qn_cpu_product_scalar(MatrixKernels *k), qn_cpu_product_avx2(MatrixKernels *k),
    qn_cpu_product_avx512(MatrixKernels *k), qn_cpu_product_neon(MatrixKernels *k);
