/* What the two halves of the matrix products share: types_tmpl.c, which has each type's own code,
 * and product_tmpl.c, which has the rest. */
#pragma once

#include "prefetch.h"
#include "tile.h"

enum { STRIP_PANELS = STRIP / PANEL };

/* Passes the row count as a constant first argument, so that each tile shape gets its own code. */
#define WITH_ROWS(rows, function, ...)                                                             \
    switch (rows) {                                                                                \
    case 1: function(1, __VA_ARGS__); break;                                                       \
    case 2: function(2, __VA_ARGS__); break;                                                       \
    case 3: function(3, __VA_ARGS__); break;                                                       \
    default: function(TILE_ROWS, __VA_ARGS__);                                                     \
    }

#if TALL_TILES
#define WITH_TALL_ROWS(rows, function, ...)                                                        \
    switch (rows) {                                                                                \
    case 5: function(5, __VA_ARGS__); break;                                                       \
    case 6: function(6, __VA_ARGS__); break;                                                       \
    case 7: function(7, __VA_ARGS__); break;                                                       \
    case 8: function(8, __VA_ARGS__); break;                                                       \
    default: WITH_ROWS(rows, function, __VA_ARGS__)                                                \
    }
#else
#define WITH_TALL_ROWS WITH_ROWS
#endif

typedef struct Chunk {
    Expanded spans[CHUNK];
    Scales scales[CHUNK * 2];
} Chunk;

/* One panel by every row, over one chunk. */
typedef struct ChunkJob {
    float *out;
    const void *in; /* the first tile */
    int n_tiles, n_rows, n_values;
    bool fresh;
    const Chunk *expanded;
    const Panels *panels;
    size_t first_block;
    Prefetcher ahead;
} ChunkJob;

void qn_cpu_chunk_bf16_pairs(const ChunkJob *job); /* only with AVX512-BF16 */

typedef struct TypeKernels {
    void (*direct)(const Product *p); /* for up to TALL_ROWS rows */
    void (*expand)(Chunk *out, const Panels *w, size_t first_block, int n_spans);
} TypeKernels;

#define type_kernels FOR_ISA(qn_cpu_type_kernels)
extern const TypeKernels type_kernels[N_TYPE_IDS]; /* of the quantized types */

SIMD float *panel_out(const Product *p, int panel) {
    return p->out + (size_t)(panel / STRIP_PANELS) * p->n_rows * STRIP +
           panel % STRIP_PANELS * PANEL;
}

SIMD size_t first_block(const Product *p, int panel) {
    return (size_t)(p->first_strip * STRIP_PANELS + panel) * p->matrix->panels.blocks;
}
