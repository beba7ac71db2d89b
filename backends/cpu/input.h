/* The input of a matrix product, as the kernels read it.
 *
 * For a quantized matrix each span of a row is rounded to bytes. One outlier then costs all its
 * neighbours their precision, so a span whose scale stands out in its row also has its remainder,
 * what that rounding left over, rounded to bytes. Products take it in as one more span. */
#pragma once

#include <math.h>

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

/* Inputs to a matrix of floats: as they are, or rounded to BF16 and kept in 32 bits or in 16. With
 * the last, both they and the weights are rounded to 16-bit integers (fixed.h). */
typedef enum FloatForm { UNROUNDED, BF16_FLOATS, BF16_PAIRS, FIXED_POINT } FloatForm;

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

enum {
    FIXED_GROUP = 64, /* values that share a scale */
    FIXED_RUN = 8,    /* zeros pad a shorter group to a multiple of this */
    CHUNK_GROUPS = CHUNK * SPAN / FIXED_GROUP,
};

/* A group of a tile of rows. */
typedef struct FixedTile {
    int16_t codes[TILE_ROWS][FIXED_GROUP];
    float scales[TILE_ROWS];
} FixedTile;

/* A row's codes get the length 32760, and a column's at most 65500. Rounding adds under 6 to each,
 * which leaves their product below 2^31. A NaN among the values reaches the scale. */
static inline float fixed_row_scale(float squares) {
    return sqrtf(squares) * (1.0f / 32760);
}

static inline float fixed_column_scale(float squares, float largest) {
    const float by_length = sqrtf(squares) * (1.0f / 65500), by_largest = largest * (1.0f / 32760);
    return by_largest > by_length ? by_largest : by_length;
}

/* Values so small that their squares lose bits become zeros. */
static inline float fixed_inverse(float scale) {
    return scale > 0x1p-64f ? 1 / scale : 0;
}

static inline int16_t fixed_code(float x, float inverse) {
    return (int16_t)f32_bits(fmaf(x, inverse, ROUNDER));
}

/* The 32-bit words of a column of n values: its scales, and its codes. */
static inline size_t fixed_lines(int n) {
    return DIV_UP(n, FIXED_GROUP) + ROUND_UP(n, FIXED_RUN) / 2;
}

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
    if (form.floats == FIXED_POINT) return CHUNK_GROUPS * sizeof(FixedTile);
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

static inline FixedTile *input_group(const Input *in, size_t row, size_t group) {
    return (FixedTile *)input_tile(in, row, group * (FIXED_GROUP / SPAN)) + group % CHUNK_GROUPS;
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
