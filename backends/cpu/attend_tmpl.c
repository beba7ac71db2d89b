/* Attention of a bundle of queries over one segment of history. */
#include <math.h>

#include "curves.h"
#include "transpose.h"

_Static_assert((int)SEGMENT <= (int)HEAD_STRIDE && BUNDLE % QUERY_TILE == 0, "");

enum {
    MAX_WIDTH = MIN(SPAN / LANES, 4),
    NIBBLE_QUERIES = 4, /* that share the unpacking of four-bit keys */
    FEW_QUERIES = 2 * QUERY_TILE,
    SEGMENT_PAGES = SEGMENT / PAGE,
    /* Pages that are worked on while as many are prefetched. They may lie a power of two apart, so
     * more would evict each other. */
    STRETCH = 4,
    FETCH_STREAMS = STRETCH,            /* a core reads several faster than one */
    STREAM_ROWS = SPAN / FETCH_STREAMS, /* of a tile, which prefetch for one stream */
};

/* The next stretch of keys or values, to be prefetched. */
typedef struct Ahead {
    const uint8_t *streams[FETCH_STREAMS];
    size_t per_tile, per_query; /* bytes of each stream, for a tile in use and for a query of it */
} Ahead;

/* out[q][column] += in[q][k] * row k [column], for k in order, where the rows are those of some
 * tiles. A page's scores are a chain over dimensions, and a span of weighted values one over
 * positions. */
typedef struct Chain {
    float *out;
    const float *in;
    TypeId type;
    const uint8_t **tiles;
    const Ahead *ahead;
    size_t fetched; /* of each stream before tile 0; it wraps below zero if that tile is left out */
} Chain;

/* The part of `r` inside `size` positions from `start`, counted from there. It may be empty. */
SIMD Range within(Range r, int start, int size) {
    const int first = MIN(MAX(r.first - start, 0), size);
    return (Range){first, MIN(MAX(r.end - start, first), size)};
}

SIMD Range overlap(Range a, Range b) {
    return (Range){MAX(a.first, b.first), MIN(a.end, b.end)};
}

SIMD bool is_empty(Range r) {
    return r.first >= r.end;
}

/* Vectors go in pairs: of neighbours, or with q4_0 of the halves of the same bytes. */
SIMD size_t column_of(TypeId type, size_t first_pair, int v) {
    const size_t pair = first_pair + v / 2;
    return type == TYPE_Q4_0 ? pair * LANES + v % 2 * (SPAN / 2) : (2 * pair + v % 2) * LANES;
}

SIMD void load_scales(float scales[PAGE], TypeId type, const uint8_t *tile) {
    if (!cache_types[type].scaled) return;
    UNROLLED for (int i = 0; i < PAGE; i += LANES) {
        store(scales + i, load_f16(tile + tile_scales_at(type) + 2 * i));
    }
}

/* Vector v of row k. Keys of q4_0 are never read as floats. */
SIMD vfloat tile_load(TypeId type, bool is_key, const uint8_t *tile, const float *scales, size_t k,
                      size_t pair, int v) {
    const size_t column = column_of(type, pair, v), at = k * SPAN + column;
    if (type == TYPE_F32) return load(tile + 4 * at);
    if (type == TYPE_F16) return load_f16(tile + 2 * at);
    if (type == TYPE_Q8_0)
        return to_float(load_i8(tile + at)) * (is_key ? load(scales + column) : splat(scales[k]));
    const vint both = load_i8(tile + k * (SPAN / 2) + column_of(type, pair, v & ~1));
    return to_float(v % 2 ? both >> 4 : (vint)((vword)both << 28) >> 28) * scales[k];
}

// NOLINTBEGIN(bugprone-macro-parentheses): q and v are declared here
#define FOR_SUMS(q, v, n, width)                                                                   \
    UNROLLED for (int q = 0; q < (n); q++) UNROLLED for (int v = 0; v < (width); v++)
// NOLINTEND(bugprone-macro-parentheses)

typedef vfloat Sums[QUERY_TILE][MAX_WIDTH];

SIMD void add_row(Sums sums, TypeId type, bool is_key, int n, int width, const float *in,
                  const uint8_t *tile, const float *scales, size_t k, size_t pair) {
    /* The shorter side is the one that waits in registers. */
    if (n < width) {
        vfloat x[QUERY_TILE];
        FOR_SUMS(q, v, n, 1) x[q] = splat((in + q * HEAD_STRIDE)[k]);
        UNROLLED for (int v = 0; v < width; v++) {
            const vfloat part = tile_load(type, is_key, tile, scales, k, pair, v);
            UNROLLED for (int q = 0; q < n; q++) sums[q][v] = fused(x[q], part, sums[q][v]);
        }
        return;
    }
    vfloat row[MAX_WIDTH];
    FOR_SUMS(q, v, 1, width) row[v] = tile_load(type, is_key, tile, scales, k, pair, v);
    FOR_SUMS(q, v, n, width) {
        sums[q][v] = fused(splat((in + q * HEAD_STRIDE)[k]), row[v], sums[q][v]);
    }
}

/* Runs a chain over `rows` for n queries from `query`, from zero if it is `fresh`. Each pass takes
 * `width` vectors of columns, whose sums stay in registers throughout. */
SIMD void accumulate_as(TypeId type, bool is_key, int n, const Chain *c, size_t query, Range rows,
                        bool fresh) {
    const int width = n * MAX_WIDTH <= QUERY_ACCUMULATORS ? MAX_WIDTH : MAX_WIDTH / 2;
    const size_t passes = SPAN / (width * LANES), end = rows.end;
    /* One for each line of f16. Where memory is the limit, two for each line are faster. */
    const bool waits_on_memory = !cache_types[type].scaled && n < QUERY_TILE;
    const size_t per_row = waits_on_memory ? 2 * SPAN * cache_types[type].bits / 8 / CACHE_LINE : 1;
    const size_t n_prefetches = DIV_UP(per_row, passes);
    const size_t share = n * c->ahead->per_query / passes;
    const size_t step = DIV_UP(share, STREAM_ROWS * n_prefetches);
    float *out = c->out + query * HEAD_STRIDE;
#pragma GCC unroll 1
    for (size_t pass = 0; pass < passes; pass++) {
        const size_t pair = pass * width / 2;
        const size_t fetched = c->fetched + query * c->ahead->per_query + pass * share;
        Sums sums;
        FOR_SUMS(q, v, n, width) {
            sums[q][v] = fresh ? splat(0) : load(out + q * HEAD_STRIDE + column_of(type, pair, v));
        }
        for (size_t at = rows.first; at < end; at = (at / SPAN + 1) * SPAN) {
            const size_t t = at / SPAN;
            const uint8_t *tile = c->tiles[t];
            const float *in = c->in + query * HEAD_STRIDE + t * SPAN;
            float scales[PAGE];
            load_scales(scales, type, tile);
            if (at % SPAN || end - at < SPAN) {
#pragma GCC unroll 1
                for (size_t k = at % SPAN; k < MIN(end - t * SPAN, SPAN); k++)
                    add_row(sums, type, is_key, n, width, in, tile, scales, k, pair);
                continue;
            }
#pragma GCC unroll 1
            for (size_t s = 0; s < FETCH_STREAMS; s++) {
                const uint8_t *ahead = c->ahead->streams[s] + (fetched + t * c->ahead->per_tile);
#pragma GCC unroll 1
                for (size_t k = s * STREAM_ROWS; k < (s + 1) * STREAM_ROWS; k++) {
                    UNROLLED for (size_t i = 0; i < n_prefetches; i++, ahead += step) {
                        __builtin_prefetch(ahead);
                    }
                    add_row(sums, type, is_key, n, width, in, tile, scales, k, pair);
                }
            }
        }
        FOR_SUMS(q, v, n, width)
        store(out + q * HEAD_STRIDE + column_of(type, pair, v), sums[q][v]);
    }
}

SIMD void expand_as(TypeId type, bool is_key, float *restrict out, const uint8_t *restrict tile) {
    float scales[PAGE];
    load_scales(scales, type, tile);
    for (int k = 0; k < SPAN; k++) {
        UNROLLED for (int v = 0; v < SPAN / LANES; v++) {
            store(out + k * SPAN + column_of(type, 0, v),
                  tile_load(type, is_key, tile, scales, k, 0, v));
        }
    }
}

typedef struct TileReader {
    void (*accumulate)(int n, const Chain *c, int query, int first, int end, bool fresh);
    void (*expand)(float *out, const uint8_t *tile); /* to a tile of f32, if that ever pays */
} TileReader;

#define DEFINE_READER(name, type, is_key, expands)                                                 \
    static void accumulate_##name(int n, const Chain *c, int query, int first, int end,            \
                                  bool fresh) {                                                    \
        UNROLLED for (int i = 1; i <= QUERY_TILE; i++) {                                           \
            if (i == n) accumulate_as(type, is_key, i, c, query, (Range){first, end}, fresh);      \
        }                                                                                          \
    }                                                                                              \
    static void expand_##name(float *out, const uint8_t *tile) {                                   \
        expand_as(type, is_key, out, tile);                                                        \
    }                                                                                              \
    static const TileReader name = {accumulate_##name, (expands) ? expand_##name : NULL}
DEFINE_READER(f32_tiles, TYPE_F32, false, false);
DEFINE_READER(f16_tiles, TYPE_F16, false, false);
DEFINE_READER(q8_keys, TYPE_Q8_0, true, true);
DEFINE_READER(q8_values, TYPE_Q8_0, false, true);
DEFINE_READER(q4_values, TYPE_Q4_0, false, true);

static const TileReader *const readers[][2] = {
    /* values, keys */
    [TYPE_F32] = {&f32_tiles, &f32_tiles},
    [TYPE_F16] = {&f16_tiles, &f16_tiles},
    [TYPE_Q8_0] = {&q8_values, &q8_keys},
    [TYPE_Q4_0] = {&q4_values},
};

/* Four-bit keys meet eight-bit queries. Spans fold into a score in ascending order, each as
 * fma(dot * the key's scale, the query's scale, score). Codes are multiplied with 8 added, and even
 * so a span's products fit the 16-bit sums of AVX2. */
SIMD void score_nibbles_as(int n, const Chain *c, size_t query, const SegmentJob *job) {
    enum { WIDTH = 2, PASSES = PAGE / (WIDTH * LANES), STEPS = SPAN / 4 };
    enum { STREAM_STEPS = STEPS / FETCH_STREAMS };
    const size_t share = n * c->ahead->per_query / PASSES, step = share / STREAM_STEPS;
    for (int t = 0; t * SPAN < job->history.key_size; t++) {
        const uint8_t *tile = c->tiles[t];
        size_t fetched = c->fetched + t * c->ahead->per_tile + query * c->ahead->per_query;
        const QuerySpan *spans = job->query_spans[query] + t;
#pragma GCC unroll 1
        for (size_t first = 0; first < PAGE; first += WIDTH * LANES, fetched += share) {
            vint dots[NIBBLE_QUERIES][WIDTH];
            FOR_SUMS(q, v, n, WIDTH) dots[q][v] = (vint){0};
            UNROLLED for (int s = 0; s < STEPS; s++) {
                const uint8_t *ahead =
                    c->ahead->streams[s / STREAM_STEPS] + fetched + s % STREAM_STEPS * step;
                __builtin_prefetch(ahead);
                if (PASSES == 1) __builtin_prefetch(ahead + step / 2);
                vword codes[WIDTH];
                FOR_SUMS(q, v, 1, WIDTH) {
                    const vword word = (vword)load(tile + 4 * (s / 2 * PAGE + first + v * LANES));
                    codes[v] = (word ^ 0x88888888) >> s % 2 * 4 & 0x0f0f0f0f;
                }
                FOR_SUMS(q, v, n, WIDTH) {
                    dots[q][v] =
                        dot_add(NARROW, dots[q][v], codes[v], spans[q * HEAD_SPANS].code, s);
                }
            }
            FOR_SUMS(q, v, n, WIDTH) {
                const QuerySpan *span = &spans[q * HEAD_SPANS];
                const size_t position = first + v * LANES;
                const vfloat dot = to_float(dot_finish(NARROW, dots[q][v]) - 8 * span->sum);
                const vfloat scale = load_f16(tile + tile_scales_at(TYPE_Q4_0) + 2 * position);
                float *out = c->out + (query + q) * HEAD_STRIDE + position;
                store(out, fused(dot * scale, splat(span->scale), t ? load(out) : splat(0)));
            }
        }
    }
}

static void score_nibbles(int n, const Chain *c, int query, const SegmentJob *job) {
    UNROLLED for (int i = 1; i <= NIBBLE_QUERIES; i++) {
        if (i == n) score_nibbles_as(i, c, query, job);
    }
}

/* Positions of the segment: those that each query sees, and for each tile of queries those that all
 * of them see and that any does. */
typedef struct Sight {
    Range own[BUNDLE], by_all[BUNDLE / QUERY_TILE], by_any[BUNDLE / QUERY_TILE];
    Range by_bundle;
} Sight;

/* Later queries of a sequence see later positions, so a tile's first and last tell it all. */
static void find_sight(Sight *s, const SegmentJob *job) {
    const int start = job->segment * SEGMENT, n = job->n_queries;
    for (int q = 0; q < n; q++) s->own[q] = within(job->seen[q], start, SEGMENT);
    for (int q = 0; q < n; q += QUERY_TILE) {
        const Range first = s->own[q], last = s->own[MIN(q + QUERY_TILE, n) - 1];
        s->by_all[q / QUERY_TILE] = (Range){last.first, MAX(first.end, last.first)};
        s->by_any[q / QUERY_TILE] = (Range){first.first, last.end};
    }
    s->by_bundle = within((Range){job->seen[0].first, job->seen[n - 1].end}, start, SEGMENT);
}

/* Converting tiles once pays where several tiles of queries read them. */
static void expand(SegmentJob *job, Chain *c, bool is_key, Range rows) {
    if (!readers[c->type][is_key]->expand || job->n_queries <= FEW_QUERIES) return;
    for (int t = rows.first / SPAN; t * SPAN < rows.end; t++) {
        readers[c->type][is_key]->expand(job->floats[t], c->tiles[t]);
        c->tiles[t] = (const uint8_t *)job->floats[t];
    }
    c->type = TYPE_F32;
}

static const uint8_t *page_of(const SegmentJob *job, const uint8_t *head, size_t page) {
    return head + job->history.pages[job->segment * SEGMENT_PAGES + page] * job->history.page_bytes;
}

/* Spreads a head's keys or values in some pages over the use of n_tiles. */
static void look_ahead(Ahead *a, const SegmentJob *job, bool is_key, Range pages, int n_tiles) {
    const History *h = &job->history;
    const size_t bytes = is_key ? DIV_UP(h->key_size, SPAN) * tile_bytes(h->key_type)
                                : DIV_UP(h->value_size, SPAN) * tile_bytes(h->value_type);
    const size_t n_pages = pages.end - pages.first;
    for (size_t s = 0; s < FETCH_STREAMS; s++) {
        const size_t at = s * n_pages, page = pages.first + at / FETCH_STREAMS;
        a->streams[s] = page_of(job, is_key ? h->keys : h->values, page) +
                        at % FETCH_STREAMS * bytes / FETCH_STREAMS;
    }
    a->per_tile = DIV_UP(n_pages * bytes / FETCH_STREAMS, n_tiles);
    a->per_query = DIV_UP(a->per_tile, job->n_queries);
}

/* Scores whole pages. Slots that a query must not see may hold anything, and are masked later. */
static void score_page(SegmentJob *job, const Sight *sight, int page, const Ahead *ahead,
                       size_t fetched) {
    const History *h = &job->history;
    const bool nibbles = h->key_type == TYPE_Q4_0;
    const Range rows = {0, h->key_size};
    const uint8_t *tiles[HEAD_SPANS], *keys = page_of(job, h->keys, page);
    for (int t = 0; t * SPAN < h->key_size; t++) tiles[t] = keys + t * tile_bytes(h->key_type);
    Chain c = {job->scores[0] + page * PAGE, job->queries[0], h->key_type, tiles, ahead, fetched};
    if (!nibbles) expand(job, &c, true, rows);
    for (int q = 0, n; q < job->n_queries; q += n) {
        n = MIN(nibbles ? NIBBLE_QUERIES : QUERY_TILE, job->n_queries - q);
        if (sight->own[q].first >= (page + 1) * PAGE || sight->own[q + n - 1].end <= page * PAGE)
            continue;
        if (nibbles)
            score_nibbles(n, &c, q, job);
        else
            readers[c.type][true]->accumulate(n, &c, q, rows.first, rows.end, true);
    }
}

/* Whole vectors are done, and what they leave in slots that a query does not see is masked later.
 */
static void limit_scores(float *scores, Range seen, float limit) {
    for (int i = seen.first / LANES * LANES; i < seen.end; i += LANES)
        store(scores + i, limit * tanh_of(load(scores + i) / limit));
}

/* `own` is the query's position, counted from the segment's start as the scores are. */
static void bias_scores(float *restrict scores, Range seen, const float *biases, int reach,
                        int own) {
    const Range near = {MIN(MAX(own - reach, seen.first), seen.end),
                        MIN(MAX(own + reach, seen.first), seen.end)};
    for (int i = seen.first; i < near.first; i++) scores[i] += biases[0];
    for (int i = near.first; i < near.end; i++) scores[i] += biases[i - own + reach];
    for (int i = near.end; i < seen.end; i++) scores[i] += biases[2 * reach];
}

/* Turns scores into weights that are not yet divided by their sum. */
static Softmax soften(float *scores, Range seen) {
    if (is_empty(seen)) return (Softmax){.max = -INFINITY, .sum = 0};
    const Range whole = {seen.first / PAGE * PAGE, ROUND_UP(seen.end, PAGE)};
    for (int i = whole.first; i < seen.first; i++) scores[i] = -INFINITY;
    for (int i = seen.end; i < whole.end; i++) scores[i] = -INFINITY;

    return exponentiate(scores, whole);
}

/* A query must not touch a slot that it does not see, even with a weight of zero: the slot may hold
 * a NaN. So queries go together over what all of them see, and alone before and after. */
static void weigh_queries(const Chain *c, const Sight *sight, int first, int n, Range rows) {
    const TileReader *reader = readers[c->type][false];
    const Range shared = sight->by_all[first / QUERY_TILE], any = sight->by_any[first / QUERY_TILE];
    const bool fresh = rows.first == sight->by_bundle.first;
    const bool before = MAX(any.first, rows.first) < shared.first;
    const bool after = shared.end < MIN(any.end, rows.end);
    for (int q = first; before && q < first + n; q++) {
        const Range own = overlap(sight->own[q], rows);
        reader->accumulate(1, c, q, own.first, MIN(own.end, shared.first), fresh);
    }
    const Range together = overlap(shared, rows);
    reader->accumulate(n, c, first, together.first, together.end, fresh && !before);
    for (int q = first; after && q < first + n; q++) {
        const Range own = overlap(sight->own[q], rows);
        reader->accumulate(1, c, q, MAX(own.first, shared.end), own.end, false);
    }
}

static void weigh_pages(SegmentJob *job, const Sight *sight, Range pages, const Ahead *ahead,
                        size_t before) {
    const History *h = &job->history;
    const Range rows = overlap(sight->by_bundle, (Range){pages.first * PAGE, pages.end * PAGE});
    for (int span = 0; span * SPAN < h->value_size; span++) {
        const uint8_t *tiles[SEGMENT_PAGES], *values = h->values + span * tile_bytes(h->value_type);
        for (int page = pages.first; page < pages.end; page++)
            tiles[page] = page_of(job, values, page);
        for (int page = pages.first; h->latent && page < pages.end; page++) {
            uint8_t *turned = job->transposed + (page - pages.first) * tile_bytes(h->value_type);
            keys_to_values(turned, tiles[page], h->value_type);
            tiles[page] = turned;
        }
        const size_t fetched =
            before + (span * (pages.end - pages.first) - pages.first) * ahead->per_tile;
        Chain c = {
            job->weighted[0] + span * SPAN, job->scores[0], h->value_type, tiles, ahead, fetched};
        expand(job, &c, false, rows);
        for (int q = 0; q < job->n_queries; q += QUERY_TILE)
            weigh_queries(&c, sight, q, MIN(QUERY_TILE, job->n_queries - q), rows);
    }
}

static Range stretch_at(int first, int end) {
    return (Range){first, MIN(first + STRETCH, end)};
}

/* At least one of the queries sees some of the segment. Each stretch prefetches the next to be
 * read: keys, then values, then the next segment's keys. */
static void attend(SegmentJob *job) {
    Sight sight;
    find_sight(&sight, job);
    const int first = sight.by_bundle.first / PAGE, end = DIV_UP(sight.by_bundle.end, PAGE);
    const int key_spans = DIV_UP(job->history.key_size, SPAN);
    const int value_spans = DIV_UP(job->history.value_size, SPAN);

    Ahead ahead;
    for (int at = first; at < end; at += STRETCH) {
        const Range pages = stretch_at(at, end);
        const bool more = pages.end < end;
        look_ahead(&ahead, job, more, stretch_at(more ? pages.end : first, end),
                   (pages.end - at) * key_spans);
        for (int page = at; page < pages.end; page++)
            score_page(job, &sight, page, &ahead, (page - at) * key_spans * ahead.per_tile);
    }
    for (int q = 0; q < job->n_queries; q++) {
        if (job->score_limit) limit_scores(job->scores[q], sight.own[q], job->score_limit);
        if (job->reach)
            bias_scores(job->scores[q], sight.own[q], job->biases[q], job->reach,
                        job->positions[q] - job->segment * SEGMENT);
        job->softmax[q] = soften(job->scores[q], sight.own[q]);
    }

    /* A stretch of f32 outgrows the first-level cache, so a few queries take it page by page. */
    const bool by_page = job->history.value_type == TYPE_F32 && job->n_queries <= FEW_QUERIES;
    const int together = by_page ? 1 : STRETCH;
    /* Where no segment follows, the last page of keys stands in for it. */
    const int n_pages =
        DIV_UP(job->seen[job->n_queries - 1].end, PAGE) - job->segment * SEGMENT_PAGES;
    for (int at = first; at < end; at += STRETCH) {
        const Range pages = stretch_at(at, end);
        const bool more = pages.end < end;
        look_ahead(&ahead, job, !more,
                   stretch_at(MIN(pages.end, n_pages - 1), more ? end : n_pages),
                   (pages.end - at) * value_spans);
        for (int page = at; page < pages.end; page += together) {
            const Range some = {page, MIN(page + together, pages.end)};
            weigh_pages(job, &sight, some, &ahead, (page - at) * value_spans * ahead.per_tile);
        }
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
    k->attend = attend;
    k->merge = merge;
}
