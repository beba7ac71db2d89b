/* The input of a matrix product, as the kernels read it.
 *
 * For a quantized matrix each span of a row is rounded to bytes. One outlier then costs all its
 * neighbours their precision, so a span whose scale stands out in its row also has its remainder,
 * what that rounding left over, rounded to bytes. Products take it in as one more span. */
#pragma once

#include "base/half.h"
#include "quant/types.h"

enum {
    TILE_ROWS = 4, /* input rows that are multiplied at once */
    CHUNK = 16,    /* spans whose weights stay in the first-level cache while rows go by */
};

/* Adding this leaves a float's nearest integer, ties to even, in the low bits of the sum. */
#define ROUNDER 0x1.8p23f

/* Thirty-two inputs to a quantized matrix. */
typedef struct InputSpan {
    int8_t code[SPAN];
    float scale;
    union {               /* for each group */
        float sum[2];     /* of its codes, if the weights have a min */
        int32_t start[2]; /* otherwise what cancels the weights' offset */
    };
} InputSpan;

/* Inputs to a matrix of floats: as they are, or rounded to BF16 and kept in 32 bits or in 16. */
typedef enum FloatForm { UNROUNDED, BF16_FLOATS, BF16_PAIRS } FloatForm;

/* What a matrix's type asks of its input. */
typedef struct InputForm {
    int group; /* 0: floats */
    FloatForm floats;
    int offset;
    int has_min;
    int narrow; /* the offset is cancelled in sums that may have only 16 bits */
    /* A span has a remainder if its scale is more than 2^(margin / MARGIN_UNITS) times its row's
     * geometric mean. */
    int margin;
} InputForm;

enum { MARGIN_UNITS = 3, ALL_REMAINDERS = -256 * MARGIN_UNITS };

/* A chunk of a tile of rows. */
typedef struct InputTile {
    uint32_t remainders[TILE_ROWS]; /* a bit for each span that has one */
    InputSpan spans[CHUNK][TILE_ROWS];
} InputTile;

typedef float FloatTile[CHUNK][TILE_ROWS][SPAN];
typedef uint16_t PairTile[CHUNK][TILE_ROWS][SPAN];

/* Tiles lie by chunk and then by rows, which is the order that they are read in. A chunk's
 * InputTiles are followed by as many with the remainders. One that a row lacks is all zeros, so
 * that rows can go together. */
typedef struct Input {
    uint8_t *data;
    InputForm form;
    int n_tiles; /* in a chunk */
} Input;

static inline size_t input_tile_bytes(InputForm form) {
    if (form.floats == BF16_PAIRS) return sizeof(PairTile);
    return form.group ? sizeof(InputTile) : sizeof(FloatTile);
}

static inline size_t input_chunk_bytes(InputForm form, int n_tiles) {
    return n_tiles * input_tile_bytes(form) * (form.group ? 2 : 1);
}

static inline size_t input_bytes(InputForm form, int cols, int n_rows) {
    return DIV_UP(cols, CHUNK * SPAN) * input_chunk_bytes(form, DIV_UP(n_rows, TILE_ROWS));
}

static inline void *input_tile(const Input *in, size_t row, size_t span) {
    return in->data + span / CHUNK * input_chunk_bytes(in->form, in->n_tiles) +
           row / TILE_ROWS * input_tile_bytes(in->form);
}

static inline InputSpan *input_span(const Input *in, size_t row, size_t span, bool remainder) {
    InputTile *tile = input_tile(in, row, span);
    return &tile[remainder ? in->n_tiles : 0].spans[span % CHUNK][row % TILE_ROWS];
}

static inline float *input_floats(const Input *in, size_t row, size_t span) {
    FloatTile *tile = input_tile(in, row, span);
    return (*tile)[span % CHUNK][row % TILE_ROWS];
}

/* Rounds a span to bytes, and returns their scale. */
static ALWAYS_INLINE float quantize_span(int8_t *restrict codes, const float *restrict x) {
    /* Compared as integers, a NaN is the largest; it then reaches every output through the scale.
     */
    int32_t largest = 0;
#pragma GCC unroll 1
    for (int i = 0; i < SPAN; i++) largest = MAX(largest, (int32_t)(f32_bits(x[i]) & 0x7fffffff));
    const float top = f32_from_bits(largest), inverse = top > 0x1p-100f ? 127 / top : 0;
#pragma GCC unroll 1
    for (int i = 0; i < SPAN; i++) codes[i] = (int8_t)f32_bits(x[i] * inverse + ROUNDER);
    return top / 127;
}
