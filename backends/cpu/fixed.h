/* Products in 16-bit fixed point, which x86 multiplies twice as fast as floats.
 *
 * Both operands are cut into groups of FIXED_GROUP values, and each group is scaled by its length,
 * as input.h has it. By the Cauchy-Schwarz inequality a whole group's products then fit 32 bits.
 * Groups fold into one float in ascending order: total = fma(dot * column scale, row scale, total).
 */
#pragma once

#include "vector.h"

/* A lane owns a column, and a panel has as many as a packed matrix's. */
#if LANES == 1
enum { PANEL_VECTORS = 2 };
#endif
enum { FIXED_COLUMNS = PANEL_VECTORS * LANES };

/* A panel's group is a line of scales, and then a line for each two values. */
typedef vword FixedLine[PANEL_VECTORS];

/* A panel's group, before it is rounded. */
typedef vfloat FloatLines[FIXED_GROUP][PANEL_VECTORS];

// NOLINTBEGIN(bugprone-macro-parentheses): r and v are declared here
#define FOR_FIXED(r, v, rows)                                                                      \
    UNROLLED for (int r = 0; r < (rows); r++) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
// NOLINTEND(bugprone-macro-parentheses)

/* Rounds the first n lines, and returns where the next group goes. */
SIMD FixedLine *round_columns(FixedLine *out, FloatLines in, int n) {
    const int padded = ROUND_UP(n, FIXED_RUN);
    memset(in + n, 0, (padded - n) * sizeof(*in));
    vfloat squares[PANEL_VECTORS] = {0}, top[PANEL_VECTORS] = {0}, inverse[PANEL_VECTORS];
    for (int i = 0; i < n; i++) {
        FOR_FIXED(r, v, 1) {
            squares[v] = fused(in[i][v], in[i][v], squares[v]);
            top[v] = maximum((vfloat)((vword)in[i][v] & 0x7fffffff), top[v]);
        }
    }
    for (int v = 0; v < PANEL_VECTORS; v++) {
        float scales[LANES], inverses[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            scales[lane] = fixed_column_scale(squares[v][lane], top[v][lane]);
            inverses[lane] = fixed_inverse(scales[lane]);
        }
        (*out)[v] = (vword)load(scales);
        inverse[v] = load(inverses);
    }
    out++;
    for (int i = 0; i < padded; i += 2, out++) {
        FOR_FIXED(r, v, 1) {
            (*out)[v] = pair_up((vword)fused(in[i][v], inverse[v], splat(ROUNDER)),
                                (vword)fused(in[i + 1][v], inverse[v], splat(ROUNDER)));
        }
    }
    return out;
}

/* Rounds n values, up to a group, as one row of a tile. */
SIMD void round_row(FixedTile *restrict out, int row, const float *restrict in, int n) {
    const float scale = fixed_row_scale(row_sum(in, n, 0, true)), inverse = fixed_inverse(scale);
    int16_t *restrict codes = out->codes[row];
    out->scales[row] = scale;
    for (int i = 0; i < n; i++) codes[i] = fixed_code(in[i], inverse);
    for (int i = n; i % FIXED_RUN; i++) codes[i] = 0;
}

/* Multiplies some rows of a tile by a panel, over the groups of n values. The rows of `out` lie
 * `stride` floats apart, and are added to unless they are `fresh`. */
SIMD void fixed_tile(int rows, float *out, size_t stride, const FixedTile *in, const FixedLine *w,
                     int n, bool fresh) {
#pragma GCC unroll 1
    for (; n > 0; n -= FIXED_GROUP, in++, fresh = false) {
        const vword *scales = *w++;
        const int16_t *codes = in->codes[0], *end = codes + MIN(n, FIXED_GROUP);
        const int16_t *ahead = in[4].codes[0]; /* many rows outgrow the second-level cache */
        vint dots[TILE_ROWS][PANEL_VECTORS];
        FOR_FIXED(r, v, rows) dots[r][v] = (vint){0};
#pragma GCC unroll 1
        for (; codes < end; codes += FIXED_RUN, ahead += TILE_ROWS * FIXED_RUN) {
            __builtin_prefetch(ahead);
            UNROLLED for (int i = 0; i < FIXED_RUN; i += 2, w++) {
                FOR_FIXED(r, v, rows) {
                    dots[r][v] = pair_add(dots[r][v], (*w)[v], codes + r * FIXED_GROUP + i);
                }
            }
        }
        FOR_FIXED(r, v, rows) {
            float *total = out + r * stride + v * LANES;
            const vfloat term = to_float(dots[r][v]) * (vfloat)scales[v];
            store(total, fused(term, splat(in->scales[r]), fresh ? splat(0) : load(total)));
        }
    }
}
