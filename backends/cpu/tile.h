/* The innermost loops of a product: one panel by up to TALL_ROWS rows, over one span. */
#pragma once

#include "fields.h"

/* AVX-512 has the registers for two tiles of rows to share the unpacking of each word of codes. */
#define TALL_TILES (LANES == 16)
enum { TALL_ROWS = TALL_TILES ? 2 * TILE_ROWS : TILE_ROWS };

typedef struct Tile {
    vfloat sums[TALL_ROWS][PANEL_VECTORS];
} Tile;

// NOLINTBEGIN(bugprone-macro-parentheses): r and v are declared here
#define FOR_TILE(r, v, rows)                                                                       \
    UNROLLED for (int r = 0; r < (rows); r++) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
// NOLINTEND(bugprone-macro-parentheses)

SIMD void tile_begin(Tile *t, int rows, const float *out, bool fresh) {
    FOR_TILE(r, v, rows) t->sums[r][v] = fresh ? splat(0) : load(out + r * STRIP + v * LANES);
}

SIMD void tile_end(const Tile *t, int rows, float *out) {
    FOR_TILE(r, v, rows) store(out + r * STRIP + v * LANES, t->sums[r][v]);
}

/* A remainder of zeros, which a row takes for its neighbours' sake, changes nothing but the sign of
 * a total that has underflowed. So every zero is made positive. */
SIMD void tile_end_quantized(Tile *t, int rows, float *out) {
    FOR_TILE(r, v, rows) t->sums[r][v] += 0.0f;
    tile_end(t, rows, out);
}

/* What the arithmetic needs to know of a type. */
typedef struct Form {
    int group;
    bool has_min;
    Reach reach;
} Form;

SIMD Form form_of(TypeId type) {
    return (Form){layouts[type].group, layouts[type].has_min, layouts[type].reach};
}

/* The same span of a later row, which may be in the next tile. */
SIMD const InputSpan *row_of(const InputSpan *in, int row) {
    const uint8_t *tile = (const uint8_t *)in + row / TILE_ROWS * sizeof(InputTile);
    return (const InputSpan *)tile + row % TILE_ROWS;
}

/* The spans of some rows' chunk, one after another. */
typedef struct SpanWalk {
    const InputSpan *next;
    uint32_t remainders; /* that any of the rows has, from the next span's on */
    size_t to_remainder; /* bytes from a span */
} SpanWalk;

SIMD SpanWalk walk_spans(const InputTile *in, int rows, int n_tiles) {
    SpanWalk walk = {in->spans[0], .to_remainder = n_tiles * sizeof(InputTile)};
    UNROLLED for (int r = 0; r < rows; r++) {
        walk.remainders |= in[r / TILE_ROWS].remainders[r % TILE_ROWS];
    }
    return walk;
}

/* The exact dot products of group g of span j. */
SIMD void group_dots(vint dots[TALL_ROWS][PANEL_VECTORS], vword w[PANEL_VECTORS][STEPS], int rows,
                     TypeId type, Form f, Lanes block, size_t j, int g, const InputSpan *in) {
    const int steps = f.group / 4, run = MIN(steps, dot_steps(f.reach));
    const bool offset = !f.has_min && (f.reach != WIDE || WIDE_OFFSET != 0);
    FOR_TILE(r, v, rows) dots[r][v] = (vint){0};
    UNROLLED for (int first = g * steps; first < (g + 1) * steps; first += run) {
        vint sums[TALL_ROWS][PANEL_VECTORS];
        FOR_TILE(r, v, rows) sums[r][v] = (vint){0} + (offset ? row_of(in, r)->start[g] : 0);
        UNROLLED for (int s = first; s < first + run; s++) {
            FOR_TILE(r, v, 1) read_step(w[v], type, lanes_of(block, v), j, s);
            FOR_TILE(r, v, rows) {
                sums[r][v] = dot_add(f.reach, sums[r][v], w[v][s], row_of(in, r)->code, s);
            }
        }
        FOR_TILE(r, v, rows) dots[r][v] += dot_finish(f.reach, sums[r][v]);
    }
}

SIMD void fold_span(Tile *t, int rows, TypeId type, Form f, Lanes block, size_t j,
                    const Scales *scales, const InputSpan *in) {
    const int groups = SPAN / f.group;
    vword w[PANEL_VECTORS][STEPS];
    UNROLLED for (int g = 0; g < groups; g++) {
        vint dots[TALL_ROWS][PANEL_VECTORS];
        group_dots(dots, w, rows, type, f, block, j, g, in);
        FOR_TILE(r, v, rows) {
            const vfloat dot = to_float(dots[r][v]);
            const vfloat term =
                f.has_min ? fused(dot, scales[g].scale[v], scales[g].min[v] * row_of(in, r)->sum[g])
                          : dot * scales[g].scale[v];
            t->sums[r][v] = fused(term, splat(row_of(in, r)->scale), t->sums[r][v]);
        }
    }
}

/* Multiplies span j of a block by the walk's next, and by its remainder if any row has one. */
SIMD void tile_span(Tile *t, int rows, TypeId type, Form f, Lanes block, size_t j,
                    const Scales *scales, SpanWalk *walk) {
    const InputSpan *in = walk->next;
    block = move_to_span(type, block, j);
    for (;;) {
        /* Otherwise the compiler unpacks the weights before this loop, and runs out of registers.
         */
        __asm__ volatile("" ::: "memory");
        fold_span(t, rows, type, f, block, j, scales, in);
        if (__builtin_expect(!(walk->remainders & 1), 1)) break;
        walk->remainders &= ~1u;
        in = (const InputSpan *)((const uint8_t *)in + walk->to_remainder);
    }
    walk->next += TILE_ROWS;
    walk->remainders >>= 1;
}

SIMD void tile_float(Tile *t, int rows, TypeId type, const uint8_t *block, int i, const float *in) {
    vfloat w[PANEL_VECTORS];
    FOR_TILE(r, v, 1) w[v] = float_weight(type, (Lanes){block, .vector = v}, i);
    FOR_TILE(r, v, rows) t->sums[r][v] = fused(w[v], splat(in[r * SPAN + i]), t->sums[r][v]);
}
