/* Matrix products. A few rows read the packed panels directly (types_tmpl.c). More rows share the
 * cost of expanding a chunk of a panel, which they then read from the nearest cache. */
#include "product.h"

#include "fixed.h"

SIMD void expanded_tile(int rows, Form f, const ChunkJob *job, int row, Prefetcher *ahead) {
    SpanWalk walk = walk_spans((const InputTile *)job->in + row / TILE_ROWS, rows, job->n_tiles);
    const Expanded *w = job->expanded->spans, *end = w + job->n_values / SPAN;
    const Scales *scales = job->expanded->scales;
    Tile t;
    tile_begin(&t, rows, job->out + row * STRIP, job->fresh);
#pragma GCC unroll 1
    for (; w < end; w++, scales += SPAN / f.group) {
        if (ahead->at < ahead->end) prefetch(ahead);
        tile_span(&t, rows, EXPANDED, f, (Lanes){.block = (const uint8_t *)w}, 0, scales, &walk);
    }
    tile_end_quantized(&t, rows, job->out + row * STRIP);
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
DEFINE_FORM(16, false, PAIRED)
DEFINE_FORM(32, false, NARROW)
DEFINE_FORM(32, true, NARROW)
DEFINE_FORM(32, true, MEDIUM)
DEFINE_FORM(32, false, PAIRED)
DEFINE_FORM(32, false, WIDE)

#define TYPE_ROW(name, group, has_min, reach, ...)                                                 \
    [TYPE_##name] = chunk_##group##_##has_min##_##reach,

static ChunkKernel *const chunk_kernels[N_TYPE_IDS] = {[TYPE_F32] = chunk_f32,
                                                       [TYPE_F16] = chunk_f16,
                                                       [TYPE_BF16] = chunk_bf16,
                                                       PACKED_TYPES(TYPE_ROW)};

/* Fixed point. Many rows share the cost of rounding a chunk, so the panels keep their own type. */

SIMD void widen_floats(FloatLines out, TypeId type, const ChunkJob *job, int span) {
    const size_t bytes = (size_t)layouts[type].block_bytes * PANEL;
    const uint8_t *block = panel_block(job->panels, job->first_block + span, bytes);
    for (int i = 0; i < SPAN; i += 2) {
        FOR_TILE(r, v, 2) out[i + r][v] = float_weight(type, (Lanes){block, .vector = v}, i + r);
    }
}

SIMD void widen_codes(FloatLines out, const Chunk *chunk, int span) {
    for (int s = 0; s < STEPS; s++) {
        FOR_TILE(b, v, 4) {
            const vword four = chunk->spans[span].codes[s][v] ^ 0x01010101u * WIDE_OFFSET;
            const vfloat code = to_float((vint)(four << (24 - 8 * b)) >> 24);
            out[4 * s + b][v] = code * chunk->scales[span].scale[v];
        }
    }
}

static void round_chunk(FixedLine *out, const ChunkJob *job) {
    const TypeId type = job->panels->type->id;
    FloatLines lines;
    for (int first = 0; first < job->n_values; first += FIXED_GROUP) {
        const int n = MIN(job->n_values - first, FIXED_GROUP);
        for (int i = 0; i < n; i += SPAN) {
            const int span = (first + i) / SPAN;
            if (type == TYPE_F16)
                widen_floats(lines + i, TYPE_F16, job, span);
            else if (type == TYPE_BF16)
                widen_floats(lines + i, TYPE_BF16, job, span);
            else
                widen_codes(lines + i, job->expanded, span);
        }
        out = round_columns(out, lines, n);
    }
}

static void chunk_fixed(const ChunkJob *job) {
    FixedLine w[CHUNK_GROUPS * (1 + FIXED_GROUP / 2)];
    round_chunk(w, job);
    const FixedTile *in = job->in;
    for (int row = 0; row < job->n_rows; row += TILE_ROWS, in += CHUNK_GROUPS)
        WITH_ROWS(job->n_rows - row, fixed_tile, job->out + row * STRIP, STRIP, in,
                  (const FixedLine *)w, job->n_values, job->fresh)
}

/* While few rows use a chunk, the next one has to be on its way already. */
enum { MAX_PREFETCH_ROWS = 32 };

static void multiply_chunk(const Product *p, int panel, int first_span) {
    const Matrix *m = p->matrix;
    const Layout *l = &layouts[m->type->id];
    Chunk expanded;
    ChunkJob job = {
        .out = panel_out(p, panel),
        .in = input_tile(&p->in, 0, first_span),
        .n_tiles = p->in.n_tiles,
        .n_rows = p->n_rows,
        .n_values = MIN(CHUNK * SPAN, m->cols - first_span * SPAN),
        .fresh = !first_span,
        .expanded = &expanded,
        .panels = &m->panels,
    };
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
    if (type_kernels[m->type->id].expand)
        type_kernels[m->type->id].expand(&expanded, &m->panels, job.first_block,
                                         job.n_values / SPAN);
    ChunkKernel *kernel =
        p->in.form.floats == FIXED_POINT ? chunk_fixed : chunk_kernels[m->type->id];
#if LANES == 16
    if (p->in.form.floats == BF16_PAIRS) kernel = qn_cpu_chunk_bf16_pairs;
#endif
    kernel(&job);
}

static void multiply_ready(const Product *p) {
    const TypeId type = p->matrix->type->id;
    if (p->n_rows <= TALL_ROWS && type_kernels[type].direct && p->in.form.floats != FIXED_POINT) {
        type_kernels[type].direct(p);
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
    if (p->matrix->plain)
        multiply_packing(p);
    else
        multiply_ready(p);
}

static void float_row(float *out, const Panels *w, size_t index, int lane) {
    const size_t bytes = (size_t)layouts[w->type->id].block_bytes * PANEL;
    for (int i = 0; i < w->cols; i++) {
        const Lanes l = {panel_block(w, index + i / SPAN, bytes), .vector = lane / LANES};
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
        type_kernels[w->type->id].expand(&block, w, index, l->block_values / SPAN);
        for (int i = 0; i < l->block_values; i += 4) {
            const Scales *s = &block.scales[i / l->group];
            const float scale = s->scale[v][lane % LANES];
            const float min = l->has_min ? s->min[v][lane % LANES] : -0.0f;
            const uint32_t four = block.spans[i / SPAN].codes[i % SPAN / 4][v][lane % LANES];
            for (int b = 0; b < 4; b++) *out++ = scale * (int8_t)((four >> 8 * b) - offset) + min;
        }
    }
}

void FOR_ISA(qn_cpu_product)(MatrixKernels *k) {
    qn_cpu_fill_grids();
    k->panel = PANEL;
    k->wide_offset = WIDE_OFFSET;
    k->multiply = multiply;
    k->pack = pack_rows;
    k->decode_row = decode_row;
}
