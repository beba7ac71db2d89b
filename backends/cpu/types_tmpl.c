/* The code that each quantized type has for itself: a product of a few rows that reads the packed
 * panels directly, at the speed of memory, and the expansion of a chunk for more rows. */
#include "product.h"

typedef void OpenBlock(Scales *scales, Staged *staged, const uint8_t *block);

/* What is done once for a block, whatever the number of rows. */
SIMD void open_block(TypeId type, Scales *scales, Staged *staged, const uint8_t *block) {
    FOR_TILE(r, v, 1) stage(staged, type, (Lanes){block, .vector = v});
    FOR_TILE(g, v, layouts[type].block_values / layouts[type].group) {
        const Lanes l = {block, .vector = v};
        scales[g].scale[v] = group_scale(type, l, g);
        if (layouts[type].has_min) scales[g].min[v] = group_min(type, l, g);
    }
}

SIMD void multiply_direct(int rows, TypeId type, OpenBlock *open, const Product *p) {
    const Panels w = p->matrix->panels;
    const size_t spans = layouts[type].block_values / SPAN, groups = SPAN / layouts[type].group;
    const size_t bytes = (size_t)layouts[type].block_bytes * PANEL, n_spans = w.blocks * spans;
    size_t index = first_block(p, 0);
    Prefetcher ahead = prefetcher(&w, bytes, index, 1, spans);
    for (int panel = 0; panel < p->n_strips * STRIP_PANELS; panel++) {
        Tile t;
        tile_begin(&t, rows, NULL, true);
        for (size_t done = 0; done < n_spans; done += CHUNK) {
            SpanWalk walk = walk_spans(input_tile(&p->in, 0, done), rows, p->in.n_tiles);
            const size_t end = index + MIN(n_spans - done, CHUNK) / spans;
            while (index < end) {
                Scales scales[MAX_BLOCK_VALUES / 16];
                Staged staged;
                const Lanes block = {panel_block(&w, index++, bytes), .staged = &staged};
                open(scales, &staged, block.block);
#pragma GCC unroll 1
                for (size_t j = 0; j < spans; j++) {
                    prefetch(&ahead);
                    tile_span(&t, rows, type, form_of(type), block, j, scales + j * groups, &walk);
                }
            }
        }
        tile_end_quantized(&t, rows, panel_out(p, panel));
    }
}

SIMD void expand(TypeId type, OpenBlock *open, Chunk *out, const Panels *w, size_t index,
                 int n_spans) {
    const int spans = layouts[type].block_values / SPAN, groups = SPAN / layouts[type].group;
    const size_t bytes = (size_t)layouts[type].block_bytes * PANEL;
    for (int first = 0; first < n_spans; first += spans) {
        Staged staged;
        const Lanes block = {panel_block(w, index++, bytes), .staged = &staged};
        open(out->scales + first * groups, &staged, block.block);
#pragma GCC unroll 1
        for (int j = 0; j < spans; j++) {
            FOR_TILE(r, v, 1) {
                /* A store between two steps would keep the compiler from sharing their work. */
                vword steps[STEPS];
                UNROLLED for (int s = 0; s < STEPS; s++) {
                    read_step(steps, type, move_to_span(type, lanes_of(block, v), j), j, s);
                }
                UNROLLED for (int s = 0; s < STEPS; s++) out->spans[first + j].codes[s][v] =
                    steps[s];
            }
        }
    }
}

#define DEFINE_TYPE(name, ...)                                                                     \
    static inline void open_##name(Scales *restrict scales, Staged *restrict staged,               \
                                   const uint8_t *block) {                                         \
        open_block(TYPE_##name, scales, staged, block);                                            \
    }                                                                                              \
    static void direct_##name(const Product *p) {                                                  \
        WITH_TALL_ROWS(p->n_rows, multiply_direct, TYPE_##name, open_##name, p)                    \
    }                                                                                              \
    static void expand_##name(Chunk *out, const Panels *w, size_t index, int n_spans) {            \
        expand(TYPE_##name, open_##name, out, w, index, n_spans);                                  \
    }
PACKED_TYPES(DEFINE_TYPE)

#define TYPE_ROW(name, ...) [TYPE_##name] = {direct_##name, expand_##name},
const TypeKernels type_kernels[N_TYPE_IDS] = {PACKED_TYPES(TYPE_ROW)};
