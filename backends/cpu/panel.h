/* How the CPU stores a matrix for products.
 *
 * A panel is a few rows, one per vector lane, so that a lane owns one output and nothing is summed
 * across lanes. Its blocks are the file's own, transposed: a field at byte `at` of a block lies at
 * byte at * width, once for each row. Codes are transposed four bytes at a time, which puts four
 * consecutive weights in each lane, and are regrouped so that a span of n-bit codes has n words of
 * its own. Nothing is widened and nothing is lost.
 *
 * Consecutive blocks go round STREAMS regions in turn. A core that walks several addresses at once
 * keeps more reads in flight, and decoding runs at the speed of those reads. */
#pragma once

#include "quant/types.h"

enum { STREAMS = 4 };

/* The room that codes need in a product. Only AVX2, which sums in 16 bits, tells them apart. */
typedef enum Reach {
    NARROW, /* half a group's products fit 16 bits, once the offset is taken out */
    MEDIUM, /* a quarter's do */
    PAIRED, /* two do: with the offset, codes are under 128 */
    WIDE,   /* any signed byte */
} Reach;

typedef struct Layout {
    int block_values, block_bytes; /* float types are cut into blocks of a span */
    int words_at, n_words;         /* the rest of a block is 16-bit fields, or one byte */
    int codes_at, bits;            /* 0 bits where codes are not bit fields */

    /* Kernels see codes plus `offset`, since x86 multiplies unsigned by signed bytes. */
    int group, offset;
    bool has_min;
    Reach reach;
} Layout;

/* The quantized types. A row has the fields of a Layout, and says whether packing
 * regroups the codes. fields.h reads each type's codes and scales. */
// clang-format off
#define PACKED_TYPES(X)                                                                            \
    /*         group min    reach   regroup  offset block     words   codes */                     \
    X(Q4_0,    32,   false, NARROW, false,   8,     32,  18,  2, 4,   2,  4)                       \
    X(Q4_1,    32,   true,  NARROW, false,   0,     32,  20,  4, 4,   4,  4)                       \
    X(Q5_0,    32,   false, NARROW, true,    16,    32,  22,  2, 5,   2,  5)                       \
    X(Q5_1,    32,   true,  MEDIUM, true,    0,     32,  24,  4, 5,   4,  5)                       \
    X(Q8_0,    32,   false, WIDE,   false,   0,     32,  34,  2, 8,   2,  8)                       \
    X(IQ4_NL,  32,   false, WIDE,   false,   0,     32,  18,  2, 4,   2,  4)                       \
    X(MXFP4,   32,   false, NARROW, false,   16,    32,  17,  1, 4,   1,  4)                       \
    X(NVFP4,   16,   false, NARROW, true,    16,    64,  36,  0, 9,   4,  4)                       \
    X(Q1_0,    32,   false, NARROW, true,    1,     128, 18,  2, 4,   2,  1)                       \
    X(Q2_0,    32,   false, NARROW, true,    1,     64,  18,  2, 4,   2,  2)                       \
    X(Q2_K,    16,   true,  NARROW, true,    0,     256, 84,  0, 20,  16, 2)                       \
    X(Q3_K,    16,   false, NARROW, true,    4,     256, 110, 0, 27,  0,  3)                       \
    X(Q4_K,    32,   true,  NARROW, true,    0,     256, 144, 4, 35,  16, 4)                       \
    X(Q5_K,    32,   true,  MEDIUM, true,    0,     256, 176, 4, 43,  16, 5)                       \
    X(Q6_K,    16,   false, NARROW, true,    32,    256, 210, 0, 52,  0,  6)                       \
    X(IQ4_XS,  32,   false, WIDE,   false,   0,     256, 136, 4, 33,  8,  4)                       \
    X(TQ1_0,   32,   false, NARROW, false,   1,     256, 54,  0, 13,  0,  0)                       \
    X(TQ2_0,   32,   false, NARROW, true,    1,     256, 66,  0, 16,  0,  2)                       \
    X(IQ1_S,   32,   false, NARROW, false,   16,    256, 50,  2, 12,  0,  0)                       \
    X(IQ1_M,   16,   false, NARROW, false,   16,    256, 56,  0, 14,  0,  0)                       \
    X(IQ2_XXS, 32,   false, PAIRED, true,    64,    256, 66,  2, 16,  0,  0)                       \
    X(IQ2_XS,  16,   false, PAIRED, true,    64,    256, 74,  2, 18,  0,  0)                       \
    X(IQ2_S,   16,   false, PAIRED, true,    64,    256, 82,  2, 20,  0,  0)                       \
    X(IQ3_XXS, 32,   false, PAIRED, true,    64,    256, 98,  2, 24,  0,  0)                       \
    X(IQ3_S,   32,   false, NARROW, true,    16,    256, 110, 2, 27,  0,  0)

#define LAYOUT(ID, group, has_min, reach, regroup, offset, ...)                                    \
    [TYPE_##ID] = {__VA_ARGS__, group, offset, has_min, reach},

/* Kernels index this with constants, so it has to be visible to them. */
static const Layout layouts[N_TYPE_IDS] = {
    [TYPE_F32]  = {.block_values = SPAN, .block_bytes = 128, .n_words = 32},
    [TYPE_F16]  = {.block_values = SPAN, .block_bytes = 64},
    [TYPE_BF16] = {.block_values = SPAN, .block_bytes = 64, .n_words = 16},
    PACKED_TYPES(LAYOUT)
};
// clang-format on

#undef LAYOUT

typedef struct Panels {
    uint8_t *data;
    const WeightType *type;
    int width;           /* rows in a panel */
    int cols, blocks;    /* in a row */
    size_t stream_bytes; /* from one region to the next */
} Panels;

/* Describes room for `rows` rows, STREAMS * stream_bytes in all, leaving `data` to the caller. */
static inline Panels panels_for(const WeightType *type, int width, int cols, int rows) {
    const Layout *l = &layouts[type->id];
    const int blocks = DIV_UP(cols, l->block_values);
    const size_t per_stream = DIV_UP((size_t)blocks * DIV_UP(rows, width), STREAMS);
    /* Regions start at different places in a page, or they would compete for cache sets. */
    const size_t bytes = ROUND_UP(per_stream * l->block_bytes * width, 4096) + 4096 / STREAMS;
    return (Panels){
        .type = type, .width = width, .cols = cols, .blocks = blocks, .stream_bytes = bytes};
}

/* `index` counts blocks through all panels. */
static inline uint8_t *panel_block(const Panels *p, size_t index, size_t bytes) {
    return p->data + index % STREAMS * p->stream_bytes + index / STREAMS * bytes;
}
