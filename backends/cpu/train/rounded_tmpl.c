/* Decoding tiles of packed weights, rounding groups to bytes, and multiplying those (train.h). */
#include "tiles.h"

#if LANES > 1
#include "../product.h"

/* A span of a panel's rows, as [column][row]. */
static void decode_span(FloatRows out, const Layout *l, const Chunk *block, int span) {
    typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));
    const uint8_t offset = l->reach == WIDE ? WIDE_OFFSET : l->offset;
    const int group = l->group;
    const bool has_min = l->has_min;
    for (int first = 0; first < SPAN; first += 16)
        for (int v = 0; v < PANEL_VECTORS; v++) {
            const Scales *s = &block->scales[(span * SPAN + first) >> __builtin_ctz(group)];
            const vfloat scale = s->scale[v], min = has_min ? s->min[v] : splat(0);
            float *to = out.data + first * out.stride + v * LANES;
            UNROLLED for (int step = 0; step < 4; step++) {
                const Bytes stored = (Bytes)block->spans[span].codes[first / 4 + step][v];
                const vword four = (vword)(stored - offset);
                UNROLLED for (int i = 0; i < 4; i++) {
                    const vfloat code = to_float((vint)(four << (24 - 8 * i)) >> 24);
                    store(to + (4 * step + i) * out.stride, scale * code + min);
                }
            }
        }
}

static void decode_floats(FloatRows out, TypeId type, const uint8_t *block) {
    for (int i = 0; i < SPAN; i++)
        for (int v = 0; v < PANEL_VECTORS; v++)
            store(out.data + i * out.stride + v * LANES,
                  float_weight(type, (Lanes){block, .vector = v}, i));
}

static void decode_block(const WeightTile *tile, const Panels *w, size_t index, int output,
                         int first_col) {
    const TypeId type = w->type->id;
    const Layout *l = &layouts[type];
    const size_t i = output - tile->outputs.first;
    const int end = MIN(first_col + l->block_values, tile->cols.end);
    Chunk block;
    if (l->group) type_kernels[type].expand(&block, w, index, l->block_values / SPAN);
    for (int col = MAX(first_col, tile->cols.first); col < end; col += SPAN) {
        const size_t j = col - tile->cols.first;
        _Alignas(CACHE_LINE) float turned[SPAN * PANEL];
        FloatRows to = {turned, PANEL};
        if (!tile->transposed)
            to = (FloatRows){tile->floats + i / SPAN * tile->span_stride + j * SPAN + i % SPAN,
                             SPAN};
        if (l->group)
            decode_span(to, l, &block, (col - first_col) / SPAN);
        else
            decode_floats(to, type, panel_block(w, index, (size_t)l->block_bytes * PANEL));
        if (tile->transposed)
            transpose_floats(
                (FloatRows){tile->floats + j / SPAN * tile->span_stride + i * SPAN, SPAN}, to, SPAN,
                PANEL);
    }
}

static void decode(const WeightTile *tile, const Panels *w) {
    const Layout *l = &layouts[w->type->id];
    const size_t bytes = (size_t)l->block_bytes * PANEL;
    for (int output = tile->outputs.first; output < tile->outputs.end; output += PANEL)
        for (int b = tile->cols.first / l->block_values; b * l->block_values < tile->cols.end;
             b++) {
            const size_t index = (size_t)(output / PANEL) * w->blocks + b;
            /* The next panel's block is too far away for the CPU to foresee. */
            const uint8_t *next = panel_block(w, index + w->blocks, bytes);
            for (size_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(next + at);
            decode_block(tile, w, index, output, b * l->block_values);
        }
}
#endif

/* x86 multiplies unsigned by signed bytes. */
enum { OFFSET = LANES >= 8 ? 128 : 0 };

/* Rounding adds at most sqrt(32) / 2 to a half's length, and 1 to the magnitudes of two codes in a
 * word. Those two, times weights of up to 255, are what AVX2 adds with saturation. */
#define MOST_LENGTH 178
#define MOST_PAIR 127
#define LEAST_SCALE 0x1p-60f /* the squares of what this keeps do not underflow */

SIMD vfloat magnitude(vfloat x) {
    return (vfloat)((vword)x & 0x7fffffff);
}

SIMD vfloat element(const float *in, int word, int byte) {
    return load(in + (byte * GROUP_WORDS + word) * SPAN);
}

SIMD vfloat group_scale_for(const float *in) {
    vfloat pairs[2] = {0}, squares[4] = {0};
    for (int w = 0; w < GROUP_WORDS; w++) {
        vfloat x[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            x[i] = element(in, w, i);
            squares[i] = fused(x[i], x[i], squares[i]);
        }
        UNROLLED for (int i = 0; i < 2; i++) {
            pairs[i] = maximum(magnitude(x[2 * i]) + magnitude(x[2 * i + 1]), pairs[i]);
        }
    }
    const vfloat low = squares[0] + squares[1], high = squares[2] + squares[3];
    vfloat length = maximum(low, high);
    for (int i = 0; i < LANES; i++) length[i] = sqrtf(length[i]);
    const vfloat scale =
        maximum(length * (1.0f / MOST_LENGTH), maximum(pairs[0], pairs[1]) * (1.0f / MOST_PAIR));
    /* A NaN, which maximum() may drop, reaches every result through the scale. */
    return maximum(scale, splat(LEAST_SCALE)) + (low + high) * 0;
}

SIMD void round_lanes(Rounded *out, const float *in, int lane, vfloat scale, bool is_weights) {
    /* Each code comes out in the low byte of a float, with 128 added. */
    const uint32_t above = f32_bits(ROUNDER), zero = above + 128;
    const uint32_t flip = is_weights && OFFSET != 0 ? 0 : 0x80808080;
    const vfloat inverse = 1 / scale;
    vword sums[2] = {0};
    for (int w = 0; w < GROUP_WORDS; w++) {
        vword word = (vword){0} - (above + (above << 8));
        UNROLLED for (int i = 0; i < 4; i++) {
            const vword code = (vword)fused(element(in, w, i), inverse, splat(ROUNDER + 128));
            word += code << 8 * i;
            sums[i / 2] += code;
        }
        store(&out->codes[w][lane], (vfloat)(word ^ flip));
    }
    store(out->scale + lane, scale);
    if (is_weights) return;
    /* Minus the sum of each half's codes. It fits 16 bits, but for what a NaN has left. */
    const vword low = GROUP / 2 * zero - sums[0], high = GROUP / 2 * zero - sums[1];
    for (int i = 0; i < LANES; i++)
        out->start[lane + i] = dot_start((int16_t)low[i] * OFFSET, (int16_t)high[i] * OFFSET);
}

static void round_group(Rounded *out, float *in, const float *factors, bool is_weights) {
    for (int i = 0; factors && i < GROUP; i++) {
        const float factor = factors[i];
        UNROLLED for (int j = 0; j < SPAN; j += LANES) {
            store(in + i * SPAN + j, load(in + i * SPAN + j) * factor);
        }
    }
    vfloat scales[SPAN / LANES];
    for (int v = 0; v < SPAN / LANES; v++) scales[v] = group_scale_for(in + v * LANES);
    for (int v = 0; v < SPAN / LANES; v++) {
        if (is_weights)
            round_lanes(out, in + v * LANES, v * LANES, scales[v], true);
        else
            round_lanes(out, in + v * LANES, v * LANES, scales[v], false);
    }
}

enum { SHORT_ROWS = 4, MOST_ROWS = LANES == 16 ? 8 : LANES == 8 ? 6 : SHORT_ROWS };

/* A tile's part of a group starts this many lanes in. */
SIMD const uint8_t *from_lane(const Rounded *group, int lane) {
    return (const uint8_t *)group + lane * sizeof(float);
}

SIMD void multiply_tile(int rows, float *sums, const uint8_t *x, const uint8_t *w) {
    const float *x_scales = (const float *)(x + offsetof(Rounded, scale));
    const float *w_scales = (const float *)(w + offsetof(Rounded, scale));
    vint dots[MOST_ROWS][TILE_VECTORS];
    EACH_SUM(r, rows, v, TILE_VECTORS) {
        dots[r][v] =
            (vint){0} + (OFFSET ? ((const int32_t *)(x + offsetof(Rounded, start)))[r] : 0);
    }
#pragma GCC unroll 1
    for (size_t i = 0; i < GROUP_WORDS; i++) {
        const size_t word = i * sizeof(uint32_t[SPAN]);
        vword codes[TILE_VECTORS];
        EACH_SUM(r, 1, v, TILE_VECTORS) codes[v] = (vword)load(w + word + v * sizeof(vword));
        EACH_SUM(r, rows, v, TILE_VECTORS) {
            dots[r][v] = dot_add(NARROW, dots[r][v], codes[v], (const int8_t *)x + word, r);
        }
    }
    EACH_SUM(r, rows, v, TILE_VECTORS) {
        float *at = sums + r * SPAN + v * LANES;
        const vfloat dot = to_float(dot_finish(NARROW, dots[r][v]));
        store(at, fused(dot * load(w_scales + v * LANES), splat(x_scales[r]), load(at)));
    }
}

SIMD int multiply_rows(int rows, float *sums, const Rounded *x, const Rounded *w, int n_groups,
                       int row) {
#pragma GCC unroll 1
    for (int col = 0; col < SPAN; col += TILE_VECTORS * LANES) {
#pragma GCC unroll 1
        for (int g = 0; g < n_groups; g++)
            multiply_tile(rows, sums + row * SPAN + col, from_lane(x + g, row),
                          from_lane(w + g, col));
    }
    return rows;
}

static void multiply_rounded(float *sums, const Rounded *x, const Rounded *w, int n_groups,
                             int n_rows) {
    n_rows = ROUND_UP(n_rows, SHORT_ROWS);
    for (int row = 0; row < n_rows;) {
        const int left = n_rows - row;
        /* No short tile may reach past the end. */
        if (left == MOST_ROWS || left >= MOST_ROWS + SHORT_ROWS)
            row += multiply_rows(MOST_ROWS, sums, x, w, n_groups, row);
        else
            row += multiply_rows(SHORT_ROWS, sums, x, w, n_groups, row);
    }
}

void FOR_ISA(qn_cpu_rounded)(TrainKernels *k) {
#if LANES > 1
    k->decode = decode;
#endif
    k->round = round_group;
    k->multiply_rounded = multiply_rounded;
}
