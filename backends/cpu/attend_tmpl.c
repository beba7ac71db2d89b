/* Attention of a few queries over one segment of history. */
#include <math.h>

#include "vector.h"

_Static_assert((int)QUERY_TILE <= (int)MAX_QUERY_TILE && (int)SEGMENT <= (int)HEAD_STRIDE, "");

enum { MAX_WIDTH = MIN(SPAN / LANES, 4) };

/* out[q][lane] += in[q][k] * tile[k][lane], for k in order. Scores and weighted values are both
 * made of these. */
typedef struct TileStep {
    float *out;
    const float *in;
    const uint8_t *tile;
    Range k;
    bool fresh;           /* start from zero */
    const uint8_t *ahead; /* a tile to prefetch meanwhile */
} TileStep;

SIMD vfloat tile_load(TypeId type, bool is_key, const uint8_t *tile, int k, int lane) {
    const int at = k * SPAN + lane;
    if (type == TYPE_F32) return load(tile + 4 * at);
    if (type == TYPE_F16) return load_f16(tile + 2 * at);
    const uint8_t *scales = tile + PAGE * SPAN;
    const vfloat codes = to_float(load_i8(tile + at));
    if (is_key) return codes * load_f16(scales + 2 * lane);
    return codes * load_f16(scales + 2 * (k / LANES * LANES))[k % LANES];
}

SIMD void accumulate_lanes(TypeId type, bool is_key, int n, int width, const TileStep *step,
                           int lane) {
    const TileStep t = *step;
    vfloat sums[QUERY_TILE][MAX_WIDTH];
    UNROLLED for (int q = 0; q < n; q++) {
        UNROLLED for (int v = 0; v < width; v++) {
            sums[q][v] = t.fresh ? splat(0) : load(t.out + q * HEAD_STRIDE + lane + v * LANES);
        }
    }
    const size_t row_bytes = tile_bytes(type) / PAGE, share = row_bytes * width * LANES / SPAN;
    const uint8_t *ahead = t.ahead + lane * row_bytes;
#pragma GCC unroll 2
    for (int k = t.k.first; k < t.k.end; k++) {
        vfloat row[MAX_WIDTH];
        UNROLLED for (size_t at = 0; at < share; at += CACHE_LINE) {
            __builtin_prefetch(ahead + k * share + at);
        }
        UNROLLED for (int v = 0; v < width; v++) {
            row[v] = tile_load(type, is_key, t.tile, k, lane + v * LANES);
        }
        UNROLLED for (int q = 0; q < n; q++) {
            const vfloat x = splat(t.in[q * HEAD_STRIDE + k]);
            UNROLLED for (int v = 0; v < width; v++) sums[q][v] = fused(x, row[v], sums[q][v]);
        }
    }
    UNROLLED for (int q = 0; q < n; q++) {
        UNROLLED for (int v = 0; v < width; v++) {
            store(t.out + q * HEAD_STRIDE + lane + v * LANES, sums[q][v]);
        }
    }
}

SIMD void accumulate_tile(TypeId type, bool is_key, int n, const TileStep *step) {
    if (n > QUERY_TILE) return;
    const int width = n * MAX_WIDTH <= QUERY_ACCUMULATORS ? MAX_WIDTH : MAX_WIDTH / 2;
#pragma GCC unroll 1
    for (int lane = 0; lane < SPAN; lane += width * LANES)
        accumulate_lanes(type, is_key, n, width, step, lane);
}

typedef void Accumulate(int n_queries, const TileStep *step);

#define DEFINE_ACCUMULATE(name, type, is_key)                                                      \
    static void name(int n, const TileStep *step) {                                                \
        UNROLLED for (int i = 1; i <= QUERY_TILE; i++) {                                           \
            if (i == n) accumulate_tile(type, is_key, i, step);                                    \
        }                                                                                          \
    }
DEFINE_ACCUMULATE(accumulate_f32, TYPE_F32, false)
DEFINE_ACCUMULATE(accumulate_f16, TYPE_F16, false)
DEFINE_ACCUMULATE(accumulate_q8_keys, TYPE_Q8_0, true)
DEFINE_ACCUMULATE(accumulate_q8_values, TYPE_Q8_0, false)

static Accumulate *accumulator(TypeId type, bool is_key) {
    if (type == TYPE_Q8_0) return is_key ? accumulate_q8_keys : accumulate_q8_values;
    return type == TYPE_F32 ? accumulate_f32 : accumulate_f16;
}

/* The part of `r` inside `size` positions from `start`, counted from there. It may be empty. */
static Range within(Range r, int start, int size) {
    const int first = MIN(MAX(r.first - start, 0), size);
    return (Range){first, MIN(MAX(r.end - start, first), size)};
}

/* One head's keys or values in a page. */
typedef struct Tiles {
    const uint8_t *first;
    size_t bytes; /* of each */
} Tiles;

static Tiles tiles_at(const History *h, bool is_key, int position) {
    const size_t page = h->pages[position / PAGE] * h->page_bytes;
    return is_key ? (Tiles){h->keys + page, tile_bytes(h->key_type)}
                  : (Tiles){h->values + page, tile_bytes(h->value_type)};
}

static const uint8_t *tile_for(Tiles t, int dimension) {
    return t.first + dimension / SPAN * t.bytes;
}

/* Scores whole pages. Slots that a query must not see may hold anything, and are masked later. */
static void score_page(SegmentJob *job, int at, Tiles ahead) {
    const History *h = job->history;
    const Tiles keys = tiles_at(h, true, job->segment * SEGMENT + at);
    for (int d = 0; d < h->key_size; d += SPAN) {
        const TileStep step = {
            .out = job->scores[0] + at,
            .in = job->queries + d,
            .tile = tile_for(keys, d),
            .k = {0, MIN(SPAN, h->key_size - d)},
            .fresh = !d,
            .ahead = tile_for(ahead, d),
        };
        accumulator(h->key_type, true)(job->n_queries, &step);
    }
}

/* Turns scores into weights that are not yet divided by their sum. */
static Softmax soften(float *scores, Range seen) {
    if (seen.first == seen.end) return (Softmax){.max = -INFINITY, .sum = 0};
    const Range whole = {seen.first / PAGE * PAGE, ROUND_UP(seen.end, PAGE)};
    for (int i = whole.first; i < seen.first; i++) scores[i] = -INFINITY;
    for (int i = seen.end; i < whole.end; i++) scores[i] = -INFINITY;

    return exponentiate(scores, whole);
}

static void weigh(SegmentJob *job, int at, int first_query, int n_queries, Range k, Tiles ahead) {
    const History *h = job->history;
    const Tiles values = tiles_at(h, false, job->segment * SEGMENT + at);
    for (int d = 0; k.first < k.end && d < h->value_size; d += SPAN) {
        const TileStep step = {
            .out = job->weighted[first_query] + d,
            .in = job->scores[first_query] + at,
            .tile = tile_for(values, d),
            .k = k,
            .ahead = tile_for(ahead, d),
        };
        accumulator(h->value_type, false)(n_queries, &step);
    }
}

/* A query must not touch a slot that it does not see, even with a weight of zero: the slot may hold
 * a NaN. So queries go together over what all of them see, and alone before and after. */
static void weigh_page(SegmentJob *job, int at, Range by_all, Tiles ahead) {
    const int start = job->segment * SEGMENT + at;
    const Range shared = within(by_all, start, PAGE);
    const bool ragged = shared.first || shared.end < PAGE;
    for (int q = 0; ragged && q < job->n_queries; q++) {
        const Range own = within(job->seen[q], start, PAGE);
        weigh(job, at, q, 1, (Range){own.first, MIN(own.end, shared.first)}, ahead);
    }
    weigh(job, at, 0, job->n_queries, shared, ahead);
    for (int q = 0; ragged && q < job->n_queries; q++) {
        const Range own = within(job->seen[q], start, PAGE);
        weigh(job, at, q, 1, (Range){MAX(own.first, shared.end), own.end}, ahead);
    }
}

/* Each page prefetches the next to be read: keys, then values, then the next segment's keys. */
static void attend(SegmentJob *job) {
    const History *h = job->history;
    const int start = job->segment * SEGMENT;
    Range by_all = job->seen[0], by_any = by_all;
    for (int q = 1; q < job->n_queries; q++) {
        const Range r = job->seen[q];
        by_all = (Range){MAX(by_all.first, r.first), MIN(by_all.end, r.end)};
        by_any = (Range){MIN(by_any.first, r.first), MAX(by_any.end, r.end)};
    }
    const Range here = within(by_any, start, SEGMENT);
    const int first = here.first < here.end ? here.first / PAGE * PAGE : here.end;

    for (int at = first; at < here.end; at += PAGE) {
        const bool last = at + PAGE >= here.end;
        score_page(job, at, tiles_at(h, !last, start + (last ? first : at + PAGE)));
    }
    for (int q = 0; q < job->n_queries; q++) {
        job->softmax[q] = soften(job->scores[q], within(job->seen[q], start, SEGMENT));
        memset(job->weighted[q], 0, ROUND_UP(h->value_size, SPAN) * sizeof(float));
    }
    for (int at = first; at < here.end; at += PAGE) {
        const int next = MIN(start + at + PAGE, by_any.end - 1);
        weigh_page(job, at, by_all, tiles_at(h, next >= start + SEGMENT, next));
    }
}

static void merge(Softmax *total, float *out, Softmax part, const float *weighted, int n) {
    if (part.sum == 0) return;
    const float max = MAX(part.max, total->max);
    const vfloat keep = exp_negative(splat(total->max - max));
    const vfloat add = exp_negative(splat(part.max - max));
    for (int i = 0; i < n; i += LANES)
        store(out + i, fused(load(weighted + i), add, load(out + i) * keep));
    *total = (Softmax){.max = max, .sum = fmaf(part.sum, add[0], total->sum * keep[0])};
}

void FOR_ISA(qn_cpu_attend)(Kernels *k) {
    k->query_tile = QUERY_TILE;
    k->attend = attend;
    k->merge = merge;
}
