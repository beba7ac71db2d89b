/* Matrix products. A few rows read the packed panels directly, at the speed of memory. More rows
 * share the cost of expanding a chunk of a panel, which they then read from the nearest cache. */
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

static float *panel_out(const Product *p, int panel) {
    return p->out + (size_t)(panel / STRIP_PANELS) * p->n_rows * STRIP +
           panel % STRIP_PANELS * PANEL;
}

static size_t first_block(const Product *p, int panel) {
    return (size_t)(p->first_strip * STRIP_PANELS + panel) * p->matrix->panels.blocks;
}

typedef void ReadScales(Scales *out, const uint8_t *block);

SIMD void multiply_direct(int rows, TypeId type, ReadScales *read_scales, const Product *p) {
    const Panels w = p->matrix->panels;
    const size_t spans = layouts[type].block_values / SPAN, groups = SPAN / layouts[type].group;
    const size_t bytes = (size_t)layouts[type].block_bytes * PANEL;
    size_t index = first_block(p, 0);
    Prefetcher ahead = prefetcher(&w, bytes, index, 1, spans);
    for (int panel = 0; panel < p->n_strips * STRIP_PANELS; panel++) {
        const InputSpan *in = (const InputSpan *)p->in.data;
        Tile t;
        tile_begin(&t, rows, NULL, true);
        for (int b = 1; b <= w.blocks; b++) {
            const uint8_t *block = panel_block(&w, index++, bytes);
            Scales scales[MAX_BLOCK_VALUES / 16];
            read_scales(scales, block);
#pragma GCC unroll 1
            for (size_t j = 0; j < spans; j++, in += TILE_ROWS) {
                prefetch(&ahead);
                tile_span(&t, rows, type, form_of(type), block, j, scales + j * groups, in);
            }
            /* A chunk of input ends with the second tile's rows. */
            if (rows > TILE_ROWS && b * spans % CHUNK == 0) in += CHUNK * TILE_ROWS;
        }
        tile_end(&t, rows, panel_out(p, panel));
    }
}

typedef struct Chunk {
    Expanded spans[CHUNK];
    Scales scales[CHUNK * 2];
} Chunk;

SIMD void expand_packed(TypeId type, ReadScales *read_scales, Chunk *out, const Panels *w,
                        size_t index, int n_spans) {
    const int spans = layouts[type].block_values / SPAN, groups = SPAN / layouts[type].group;
    for (int first = 0; first < n_spans; first += spans) {
        const uint8_t *block = panel_block(w, index++, (size_t)layouts[type].block_bytes * PANEL);
        read_scales(out->scales + first * groups, block);
#pragma GCC unroll 1
        for (int j = 0; j < spans; j++) {
            Expanded *span = &out->spans[first + j];
            FOR_TILE(s, v, STEPS) span->codes[s][v] = codes(type, (Lanes){block, v}, j, s);
        }
    }
}

/* For types without a layout, none of which has a min. */
static void expand_plain(Chunk *chunk, const Product *p, int panel, int first_span, int n_spans) {
    const Matrix *m = p->matrix;
    const size_t stride = type_bytes(m->type, m->cols);
    const uint8_t *blocks = m->plain + type_bytes(m->type, (size_t)first_span * SPAN);
    Span spans[PANEL][CHUNK];
    for (int i = 0; i < PANEL; i++) {
        const int row = MIN(p->first_strip * STRIP + panel * PANEL + i, m->rows - 1);
        m->type->unpack(spans[i], blocks + row * stride, (size_t)n_spans * SPAN);
    }
    const int groups = SPAN / m->type->group;
    for (int j = 0; j < n_spans; j++) {
        Expanded *out = &chunk->spans[j];
        transpose_words((uint8_t *)out->codes, (uint8_t *)spans[0][j].code, sizeof(spans[0]),
                        STEPS);
        FOR_TILE(s, v, STEPS) out->codes[s][v] = offset_wide(out->codes[s][v]);
        for (int g = 0; g < groups; g++)
            for (int i = 0; i < PANEL; i++)
                chunk->scales[j * groups + g].scale[i / LANES][i % LANES] = spans[i][j].scale[g];
    }
}

/* One panel by every row, over one chunk. */
typedef struct ChunkJob {
    float *out;
    const uint8_t *in;
    int n_rows, n_values;
    bool fresh;
    const Chunk *expanded;
    const Panels *panels;
    size_t first_block;
    Prefetcher ahead;
} ChunkJob;

SIMD void expanded_tile(int rows, Form f, const ChunkJob *job, int row, Prefetcher *ahead) {
    const InputSpan *in = (const InputSpan *)job->in + row * CHUNK;
    const Expanded *w = job->expanded->spans, *end = w + job->n_values / SPAN;
    const Scales *scales = job->expanded->scales;
    Tile t;
    tile_begin(&t, rows, job->out + row * STRIP, job->fresh);
#pragma GCC unroll 1
    for (; w < end; w++, scales += SPAN / f.group, in += TILE_ROWS) {
        if (ahead->at < ahead->end) prefetch(ahead);
        tile_span(&t, rows, EXPANDED, f, (const uint8_t *)w, 0, scales, in);
    }
    tile_end(&t, rows, job->out + row * STRIP);
}

SIMD void float_tile(int rows, TypeId type, const ChunkJob *job, int row, Prefetcher *ahead) {
    const float *in = (const float *)job->in + row * CHUNK * SPAN;
    const size_t bytes = (size_t)layouts[type].block_bytes * PANEL;
    size_t index = job->first_block;
    Tile t;
    tile_begin(&t, rows, job->out + row * STRIP, job->fresh);
    for (int left = job->n_values; left > 0; left -= SPAN, in += TILE_ROWS * SPAN) {
        const uint8_t *block = panel_block(job->panels, index++, bytes);
        if (ahead->at < ahead->end) prefetch(ahead);
        if (left >= SPAN) {
#pragma GCC unroll 4
            for (int i = 0; i < SPAN; i++) tile_float(&t, rows, type, block, i, in);
        } else {
#pragma GCC unroll 1
            for (int i = 0; i < left; i++) tile_float(&t, rows, type, block, i, in);
        }
    }
    tile_end(&t, rows, job->out + row * STRIP);
}

typedef void ChunkKernel(const ChunkJob *job);

#define DEFINE_CHUNK(name, tile, ...)                                                              \
    static void name(const ChunkJob *job) {                                                        \
        Prefetcher ahead = job->ahead;                                                             \
        for (int row = 0; row < job->n_rows; row += TILE_ROWS)                                     \
            WITH_ROWS(job->n_rows - row, tile, __VA_ARGS__, job, row, &ahead)                      \
    }
DEFINE_CHUNK(chunk_f32, float_tile, TYPE_F32)
DEFINE_CHUNK(chunk_f16, float_tile, TYPE_F16)
DEFINE_CHUNK(chunk_bf16, float_tile, TYPE_BF16)

/* Once expanded, all types of one form share a kernel. */
#define DEFINE_FORM(group, has_min, reach)                                                         \
    DEFINE_CHUNK(chunk_##group##_##has_min##_##reach, expanded_tile, (Form){group, has_min, reach})
DEFINE_FORM(16, false, NARROW)
DEFINE_FORM(16, true, NARROW)
DEFINE_FORM(16, false, WIDE)
DEFINE_FORM(32, false, NARROW)
DEFINE_FORM(32, true, NARROW)
DEFINE_FORM(32, true, MEDIUM)
DEFINE_FORM(32, false, WIDE)

#define DEFINE_TYPE(name, ...)                                                                     \
    static inline void scales_##name(Scales *out, const uint8_t *block) {                          \
        block_scales(out, TYPE_##name, block);                                                     \
    }                                                                                              \
    static void direct_##name(const Product *p) {                                                  \
        WITH_TALL_ROWS(p->n_rows, multiply_direct, TYPE_##name, scales_##name, p)                  \
    }                                                                                              \
    static void expand_##name(Chunk *out, const Panels *w, size_t index, int n_spans) {            \
        expand_packed(TYPE_##name, scales_##name, out, w, index, n_spans);                         \
    }
PACKED_TYPES(DEFINE_TYPE)

#define TYPE_ROW(name, group, has_min, reach, ...)                                                 \
    [TYPE_##name] = {chunk_##group##_##has_min##_##reach, direct_##name, expand_##name},

static const struct {
    ChunkKernel *chunk;
    void (*direct)(const Product *p);
    void (*expand)(Chunk *out, const Panels *w, size_t index, int n_spans);
} by_type[N_TYPE_IDS] = {[TYPE_F32] = {.chunk = chunk_f32},
                         [TYPE_F16] = {.chunk = chunk_f16},
                         [TYPE_BF16] = {.chunk = chunk_bf16},
                         PACKED_TYPES(TYPE_ROW)};

/* While few rows use a chunk, the next one has to be on its way already. */
enum { MAX_PREFETCH_ROWS = 32 };

static void multiply_chunk(const Product *p, int panel, int first_span) {
    const Matrix *m = p->matrix;
    const Layout *l = &layouts[m->type->id];
    Chunk expanded;
    ChunkJob job = {
        .out = panel_out(p, panel),
        .in = p->in.data + input_index(&p->in, 0, first_span) * input_span_bytes(p->in.form),
        .n_rows = p->n_rows,
        .n_values = MIN(CHUNK * SPAN, m->cols - first_span * SPAN),
        .fresh = !first_span,
        .expanded = &expanded,
        .panels = &m->panels,
    };
    if (m->plain) {
        expand_plain(&expanded, p, panel, first_span, job.n_values / SPAN);
        (m->type->group == SPAN ? chunk_32_false_WIDE : chunk_16_false_WIDE)(&job);
        return;
    }
    const int spans = l->block_values / SPAN;
    const size_t bytes = (size_t)l->block_bytes * PANEL;
    job.first_block = first_block(p, panel) + first_span / spans;
    if (p->n_rows <= MAX_PREFETCH_ROWS) {
        const size_t n_blocks = DIV_UP(job.n_values, l->block_values);
        const size_t n_calls = n_blocks * spans * DIV_UP(p->n_rows, TILE_ROWS);
        /* A single tile of floats reads this chunk as it goes; otherwise it has been read. */
        const size_t next = job.first_block + (p->n_rows > TILE_ROWS ? n_blocks : 0);
        job.ahead = prefetcher(&m->panels, bytes, next, n_blocks, n_calls);
        job.ahead.step = MAX(job.ahead.step, CACHE_LINE);
    }
    if (by_type[m->type->id].expand)
        by_type[m->type->id].expand(&expanded, &m->panels, job.first_block, job.n_values / SPAN);
    by_type[m->type->id].chunk(&job);
}

static void multiply_ready(const Product *p) {
    const TypeId type = p->matrix->type->id;
    if (p->n_rows <= TALL_ROWS && by_type[type].direct) {
        by_type[type].direct(p);
        return;
    }
    /* Few rows take the weights in the order of memory. Many keep a chunk of input in cache. */
    const int n_panels = p->n_strips * STRIP_PANELS;
    const int together = p->n_rows <= MAX_PREFETCH_ROWS ? 1 : n_panels;
    for (int first = 0; first < n_panels; first += together)
        for (int span = 0; span * SPAN < p->matrix->cols; span += CHUNK)
            for (int panel = first; panel < first + together; panel++)
                multiply_chunk(p, panel, span);
}

/* For a matrix that was left in its file for lack of memory. */
static void multiply_packing(const Product *p) {
    const Matrix *m = p->matrix;
    Matrix strip = {.type = m->type, .cols = m->cols, .rows = STRIP};
    strip.panels = panels_for(m->type, PANEL, m->cols, STRIP);
    strip.panels.data = p->scratch;
    Product part = {.matrix = &strip, .n_strips = 1, .in = p->in, .n_rows = p->n_rows};
    for (int i = 0; i < p->n_strips; i++) {
        const int first = (p->first_strip + i) * STRIP;
        pack_rows(&strip.panels, 0, m->plain + first * type_bytes(m->type, m->cols),
                  MIN(STRIP, m->rows - first));
        part.out = panel_out(p, i * STRIP_PANELS);
        multiply_ready(&part);
    }
}

static void multiply(const Product *p) {
    if (p->matrix->plain && has_layout(p->matrix->type))
        multiply_packing(p);
    else
        multiply_ready(p);
}

static void float_row(float *out, const Panels *w, size_t index, int lane) {
    const size_t bytes = (size_t)layouts[w->type->id].block_bytes * PANEL;
    for (int i = 0; i < w->cols; i++) {
        const Lanes l = {panel_block(w, index + i / SPAN, bytes), lane / LANES};
        out[i] = float_weight(w->type->id, l, i % SPAN)[lane % LANES];
    }
}

static void decode_row(float *out, const Panels *w, int row) {
    const Layout *l = &layouts[w->type->id];
    const int lane = row % PANEL, v = lane / LANES;
    size_t index = (size_t)(row / PANEL) * w->blocks;
    if (!l->group) {
        float_row(out, w, index, lane);
        return;
    }
    const int offset = l->reach == WIDE ? WIDE_OFFSET : l->offset;
    for (const size_t end = index + w->blocks; index < end; index++) {
        Chunk block;
        by_type[w->type->id].expand(&block, w, index, l->block_values / SPAN);
        for (int i = 0; i < l->block_values; i += 4) {
            const Scales *s = &block.scales[i / l->group];
            const float scale = s->scale[v][lane % LANES];
            const float min = l->has_min ? s->min[v][lane % LANES] : -0.0f;
            const uint32_t four = block.spans[i / SPAN].codes[i % SPAN / 4][v][lane % LANES];
            for (int b = 0; b < 4; b++) *out++ = scale * (int8_t)((four >> 8 * b) - offset) + min;
        }
    }
}

void FOR_ISA(qn_cpu_product)(Kernels *k) {
    k->panel = PANEL;
    k->wide_offset = WIDE_OFFSET;
    k->multiply = multiply;
    k->pack = pack_rows;
    k->decode_row = decode_row;
}
