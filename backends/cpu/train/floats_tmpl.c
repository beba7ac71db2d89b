/* Products of floats, and moving their operands about. */
#include "tiles.h"

enum { MOST_ROWS = 6 };

SIMD void multiply_tile(int rows, int vectors, const FloatBlock *p, int row, int col) {
    const size_t a_row = p->a_row, a_step = p->a_step, b_stride = p->b_stride;
    const size_t c_stride = p->c_stride;
    const float *a = p->a + row * a_row, *b = p->b + col;
    float *c = p->c + row * c_stride + col;
    vfloat sums[MOST_ROWS][TILE_VECTORS];
    if (p->chains != CHAINS_GO_ON) {
        EACH_SUM(r, rows, v, vectors) sums[r][v] = splat(0);
    } else {
        EACH_SUM(r, rows, v, vectors) sums[r][v] = load(c + r * c_stride + v * LANES);
    }
    const size_t k = p->k;
#pragma GCC unroll 2
    for (size_t i = 0; i < k; i++) {
        vfloat terms[TILE_VECTORS];
        EACH_SUM(r, 1, v, vectors) terms[v] = load(b + i * b_stride + v * LANES);
        EACH_SUM(r, rows, v, vectors) {
            sums[r][v] = fused(splat(a[i * a_step + r * a_row]), terms[v], sums[r][v]);
        }
    }
    if (p->chains == CHAINS_ADD) {
        EACH_SUM(r, rows, v, vectors)
        sums[r][v] = load(c + r * c_stride + v * LANES) + sums[r][v] * p->scale;
    }
    EACH_SUM(r, rows, v, vectors) store(c + r * c_stride + v * LANES, sums[r][v]);
}

SIMD int multiply_rows(int rows, const FloatBlock *p, int row) {
    int col = 0;
    for (; col + (TILE_VECTORS - 1) * LANES < p->n; col += TILE_VECTORS * LANES)
        multiply_tile(rows, TILE_VECTORS, p, row, col);
    for (; col < p->n; col += LANES) multiply_tile(rows, 1, p, row, col);
    return rows;
}

static void multiply(const FloatBlock *block) {
    const FloatBlock p = *block; /* which no store can change */
    for (int row = 0; row < p.m;) {
        const int left = p.m - row;
        /* Two tiles of four keep the units busier than one of six and one of two. */
        if (left >= MOST_ROWS && left != 8)
            row += multiply_rows(MOST_ROWS, &p, row);
        else if (left >= 4)
            row += multiply_rows(4, &p, row);
        else
            row += multiply_rows(1, &p, row);
    }
}

/* Squares of four are transposed within 128 bits: two at once, where vectors are wide enough. */
typedef float Four __attribute__((vector_size(16), aligned(1), may_alias));
#if LANES >= 8
enum { TOGETHER = 8 };
typedef float Fours __attribute__((vector_size(32), aligned(1), may_alias));
#define AT(i) ((i) + (i) / 4 * 4)
#define MIX(a, b, i, j, k, l)                                                                      \
    __builtin_shufflevector(a, b, AT(i), AT(j), AT(k), AT(l), AT(i) + 4, AT(j) + 4, AT(k) + 4,     \
                            AT(l) + 4)
#define FOURS(at, stride)                                                                          \
    __builtin_shufflevector(*(const Four *)(at), *(const Four *)((at) + 4 * (stride)), 0, 1, 2, 3, \
                            4, 5, 6, 7)
#else
enum { TOGETHER = 4 };
typedef Four Fours;
#define MIX __builtin_shufflevector
#define FOURS(at, stride) (*(const Four *)(at))
#endif

SIMD void transpose_squares(float *out, size_t out_stride, const float *in, size_t in_stride) {
    Fours rows[4], pairs[2][2];
    UNROLLED for (int i = 0; i < 4; i++) rows[i] = FOURS(in + i * in_stride, in_stride);
    UNROLLED for (int i = 0; i < 2; i++) {
        pairs[0][i] = MIX(rows[2 * i], rows[2 * i + 1], 0, 4, 1, 5);
        pairs[1][i] = MIX(rows[2 * i], rows[2 * i + 1], 2, 6, 3, 7);
    }
    UNROLLED for (int i = 0; i < 2; i++) {
        *(Fours *)(out + 2 * i * out_stride) = MIX(pairs[i][0], pairs[i][1], 0, 1, 4, 5);
        *(Fours *)(out + (2 * i + 1) * out_stride) = MIX(pairs[i][0], pairs[i][1], 2, 3, 6, 7);
    }
}

void transpose_floats(FloatRows out, FloatRows in, int rows, int cols) {
    const int whole_rows = rows / TOGETHER * TOGETHER, whole_cols = cols / 4 * 4;
    for (int i = 0; i < whole_rows; i += TOGETHER)
        for (int j = 0; j < whole_cols; j += 4)
            transpose_squares(out.data + j * out.stride + i, out.stride,
                              in.data + i * in.stride + j, in.stride);
    for (int i = whole_cols < cols ? 0 : whole_rows; i < rows; i++)
        for (int j = i < whole_rows ? whole_cols : 0; j < cols; j++)
            out.data[j * out.stride + i] = in.data[i * in.stride + j];
}

static void add_scaled(FloatRows out, FloatRows in, int rows, int cols, float scale) {
    for (int row = 0; row < rows; row++) {
        float *to = out.data + row * out.stride;
        const float *from = in.data + row * in.stride;
        int i = 0;
        for (; i + LANES <= cols; i += LANES) store(to + i, load(to + i) + load(from + i) * scale);
        for (; i < cols; i++) to[i] += from[i] * scale;
    }
}

static float dot(const float *a, const float *b, int n) {
    PartialSums s = {0};
    const int whole = n / SUM_LANES * SUM_LANES;
    for (int i = 0; i < whole; i += SUM_LANES) {
        UNROLLED for (int v = 0; v < SUM_LANES / LANES; v++) {
            s.vectors[v] = fused(load(a + i + v * LANES), load(b + i + v * LANES), s.vectors[v]);
        }
    }
    for (int i = whole; i < n; i++) s.lanes[i - whole] = fmaf(a[i], b[i], s.lanes[i - whole]);
    return sum_of(s);
}

void FOR_ISA(qn_cpu_floats)(TrainKernels *k) {
    k->lanes = LANES;
    k->multiply = multiply;
    k->transpose = transpose_floats;
    k->add_scaled = add_scaled;
    k->dot = dot;
}
