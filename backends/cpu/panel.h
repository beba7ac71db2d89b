/* How the CPU stores a matrix for products.
 *
 * A panel is a few rows, one per vector lane, so that a lane owns one output and nothing is summed
 * across lanes. Its blocks are the file's own, transposed: a field at byte `at` of a block lies at
 * byte at * width, once for each row. Codes are transposed four bytes at a time, which puts four
 * consecutive weights in each lane. Nothing is widened and nothing is lost.
 *
 * Consecutive blocks go round STREAMS regions in turn. A core that walks several addresses at once
 * keeps more reads in flight, and decoding runs at the speed of those reads. */
#pragma once

#include "quant/types.h"

enum { STREAMS = 4, MAX_PANEL = 32 };

/* The room that codes need in a product. Only AVX2, which sums in 16 bits, tells them apart. */
typedef enum Reach {
    NARROW, /* half a group's products fit 16 bits, once the offset is taken out */
    MEDIUM, /* a quarter's do */
    WIDE,   /* any signed byte */
} Reach;

typedef struct Layout {
    int block_values, block_bytes; /* float types are cut into blocks of a span */
    int words_at, n_words;         /* the rest of a block is 16-bit fields, or one byte */
    int fifth_bits_at;             /* a word of one bit per weight, reordered to suit the lanes */

    /* Kernels see codes plus `offset`, since x86 multiplies unsigned by signed bytes. */
    int group, offset;
    bool has_min;
    Reach reach;
} Layout;

/* Kernels index this with constants, so it has to be visible to them. */
static const Layout layouts[N_TYPE_IDS] = {
    // clang-format off
    /*               block     words    fifth group offset min    reach */
    [TYPE_F32]    = {32,  128, 0,  32,  0,    0,    0,     false, NARROW},
    [TYPE_F16]    = {32,  64,  0,  0,   0,    0,    0,     false, NARROW},
    [TYPE_BF16]   = {32,  64,  0,  16,  0,    0,    0,     false, NARROW},
    [TYPE_Q4_0]   = {32,  18,  2,  4,   0,    32,   8,     false, NARROW},
    [TYPE_Q4_1]   = {32,  20,  4,  4,   0,    32,   0,     true,  NARROW},
    [TYPE_Q5_0]   = {32,  22,  2,  5,   2,    32,   16,    false, NARROW},
    [TYPE_Q5_1]   = {32,  24,  4,  5,   4,    32,   0,     true,  MEDIUM},
    [TYPE_Q8_0]   = {32,  34,  2,  8,   0,    32,   0,     false, WIDE},
    [TYPE_IQ4_NL] = {32,  18,  2,  4,   0,    32,   0,     false, WIDE},
    [TYPE_MXFP4]  = {32,  17,  1,  4,   0,    32,   16,    false, NARROW},
    [TYPE_Q2_K]   = {256, 84,  0,  20,  0,    16,   0,     true,  NARROW},
    [TYPE_Q3_K]   = {256, 110, 0,  27,  0,    16,   4,     false, NARROW},
    [TYPE_Q4_K]   = {256, 144, 4,  35,  0,    32,   0,     true,  NARROW},
    [TYPE_Q5_K]   = {256, 176, 4,  43,  0,    32,   0,     true,  MEDIUM},
    [TYPE_Q6_K]   = {256, 210, 0,  52,  0,    16,   32,    false, NARROW},
    [TYPE_IQ4_XS] = {256, 136, 4,  33,  0,    32,   0,     false, WIDE},
    // clang-format on
};

/* Other types stay as they are in the file, and are unpacked on each use. */
static inline bool has_layout(const WeightType *type) {
    return layouts[type->id].block_values;
}

typedef struct Panels {
    uint8_t *data;
    const WeightType *type;
    int width;           /* rows in a panel */
    int cols, blocks;    /* in a row */
    size_t stream_bytes; /* from one region to the next */
} Panels;

/* Describes room for `rows` rows, STREAMS * stream_bytes in all, leaving `data` to the caller. */
Panels qn_panels(const WeightType *type, int width, int cols, int rows);

/* `index` counts blocks through all panels. */
static inline uint8_t *panel_block(const Panels *p, size_t index, size_t bytes) {
    return p->data + index % STREAMS * p->stream_bytes + index / STREAMS * bytes;
}

/* Packs rows in the file's form, from one that starts a panel. */
void qn_panels_pack(const Panels *p, int first_row, const uint8_t *rows, int n_rows);

/* Gives back one row in the file's form. */
void qn_panels_row(const Panels *p, int row, uint8_t *out);

/* Writes word i of each row to out + (i * width + row) * 4. It needs four words or more. */
void qn_transpose_words(uint8_t *out, const uint8_t *rows, size_t stride, int width, int n_words);
