/* Attention on the tensor cores, over caches of f16 and q8_0. A block has job.count queries that
 * share a key head, a part of their history and a slice of the values' dimensions. It goes a page
 * at a time: the values arrive while the keys are scored, and the next keys while those are
 * weighed. Within a key head, queries are numbered by row and then head. */
#include "attend.cuh"

enum { VALUE_ROW = PADDED_ROW(VALUE_SLICE) };

struct Block {
    uint32_t head, part, first_query, n_queries;
    uint32_t first_dimension, n_dimensions; /* of the values */
    View *views;
    uint8_t *queries, *keys, *values;
};

/* A lane's share of two queries, as multiply_add() deals them out. */
struct Softmax {
    float top[2], sum[2];
    float4 weighted[VALUE_SLICE / 8];
};

DEVICE uint32_t query_index(const AttendArgs &args, const Block &b, uint32_t q) {
    const uint32_t group = args.n_queries / args.cache.n_heads;
    q += b.first_query;
    return q / group * args.n_queries + b.head * group + q % group;
}

DEVICE Block block_of(const AttendJob &job) {
    const AttendArgs &args = job.args;
    const uint32_t group = args.n_queries / args.cache.n_heads, per_row = DIV_UP(group, job.count);
    const uint32_t n_slices = DIV_UP(job.size, VALUE_SLICE), index = block_index() / n_slices;
    const uint32_t tile = index / args.n_parts % args.n_tiles;
    Block b = {};
    b.head = index / args.n_parts / args.n_tiles;
    b.part = index % args.n_parts;
    b.first_query =
        args.by_row ? tile / per_row * group + tile % per_row * job.count : tile * job.count;
    b.n_queries =
        MIN(job.count, (args.by_row ? tile / per_row + 1 : args.n_rows) * group - b.first_query);
    b.first_dimension = block_index() % n_slices * VALUE_SLICE;
    b.n_dimensions = MIN((uint32_t)VALUE_SLICE, job.size - b.first_dimension);
    b.views = (View *)shared_memory();
    b.queries = (uint8_t *)(b.views + MAX_QUERIES);
    b.keys = b.queries + job.count * PADDED_ROW(job.size);
    b.values = b.keys + PAGE * PADDED_ROW(job.size);
    return b;
}

/* Places that no query or dimension fills get zeros. */
DEVICE void load_queries(const Push &push, const AttendJob &job, const Block &b) {
    const AttendArgs &args = job.args;
    for (uint32_t q = warp_index(); q < job.count; q += THREADS / WARP) {
        const float *x = query_at(push, args, query_index(args, b, MIN(q, b.n_queries - 1)));
        uint32_t *to = (uint32_t *)(b.queries + q * PADDED_ROW(job.size));
        for (uint32_t d = 2 * lane_index(); d < job.size; d += 2 * WARP)
            to[d / 2] = q < b.n_queries && d < args.size ? to_halves(x[d], x[d + 1]) : 0;
    }
    const uint32_t q = thread_index();
    if (q < b.n_queries)
        b.views[q] = view_of(push, args, query_index(args, b, q) / args.n_queries, b.part);
    else if (q < MAX_QUERIES)
        b.views[q] = {};
}

/* Slots outside the run may never have been written, so they become zeros. Four threads have a
 * position. */
DEVICE void load_page(const Push &push, const AttendJob &job, const Block &b, View run, int page,
                      bool is_key) {
    const uint32_t slot = thread_index() / 4, n = is_key ? job.size : b.n_dimensions;
    const uint32_t first = slot * job.size + (is_key ? 0 : b.first_dimension);
    const bool is_held = page + (int)slot >= run.first && page + (int)slot < run.end;
    uint8_t *from = head_at(push, job.args.cache, run.table, b.head, page, is_key);
    uint8_t *to = is_key ? b.keys + slot * PADDED_ROW(job.size) : b.values + slot * VALUE_ROW;
    for (uint32_t d = thread_index() % 4 * 8; d < n; d += SPAN) {
        if (!is_held) {
            *(uint4 *)(to + 2 * d) = {};
        } else if ((is_key ? job.type_a : job.type_b) == TYPE_F16) {
            copy_async(to + 2 * d, from + 2 * (first + d));
        } else {
            const uint2 codes = *(const uint2 *)(from + first + d);
            const float scale = from_half(*scale_at(from, job.size, first + d));
            *(uint4 *)(to + 2 * d) =
                eight_halves(from_codes(codes.x, scale, 0), from_codes(codes.y, scale, 0));
        }
    }
}

DEVICE void score(float4 scores[PAGE / 8], const Block &b, uint32_t size) {
    const uint32_t lane = lane_index(), row = PADDED_ROW(size);
    const uint8_t *queries = b.queries + (warp_index() * 16 + lane % 16) * row + lane / 16 * 16;
    const uint8_t *keys = b.keys + (lane % 8 + lane / 16 * 8) * row + lane / 8 % 2 * 16;
    for (uint32_t k = 0; k < 2 * size; k += 32) {
        const uint4 a = load_matrices(queries + k);
        UNROLLED for (int n = 0; n < PAGE / 16; n++) {
            const uint4 m = load_matrices(keys + 16 * n * row + k);
            multiply_add(scores[2 * n], a, m.x, m.y);
            multiply_add(scores[2 * n + 1], a, m.z, m.w);
        }
    }
}

/* Turns one query's scores, of which this lane has eight, into weights. It returns what is left of
 * the earlier ones. `first` is the position of the first. */
DEVICE float soften(Softmax &s, int which, float x[8], View view, int first, float scale) {
    float top = s.top[which], sum = 0;
    UNROLLED for (int i = 0; i < 8; i++) {
        const int position = first + i / 2 * 8 + i % 2;
        x[i] = position >= view.first && position < view.end ? x[i] * scale : NOTHING;
        top = fmaxf(top, x[i]);
    }
    top = lanes_max(top, 4);
    UNROLLED for (int i = 0; i < 8; i++) {
        x[i] = x[i] == NOTHING ? 0 : expf(x[i] - top);
        sum += x[i];
    }
    const float kept = expf(s.top[which] - top);
    s.top[which] = top;
    s.sum[which] = fmaf(s.sum[which], kept, sum);
    return kept;
}

DEVICE void find_weights(uint4 weights[PAGE / 16], Softmax &s, const AttendJob &job, const Block &b,
                         int table, int page) {
    float4 scores[PAGE / 8] = {};
    float x[2][8], kept[2];
    score(scores, b, job.size);
    UNROLLED for (int which = 0; which < 2; which++) {
        const View view = b.views[warp_index() * 16 + 8 * which + lane_index() / 4];
        UNROLLED for (int n = 0; n < PAGE / 8; n++) {
            x[which][2 * n] = which ? scores[n].z : scores[n].x;
            x[which][2 * n + 1] = which ? scores[n].w : scores[n].y;
        }
        kept[which] = soften(s, which, x[which], view.table == table ? view : View{},
                             page + lane_index() % 4 * 2, job.args.scale);
    }
    UNROLLED for (float4 &w : s.weighted) {
        w = {w.x * kept[0], w.y * kept[0], w.z * kept[1], w.w * kept[1]};
    }
    UNROLLED for (int i = 0; i < 8; i += 4) {
        weights[i / 4] = {to_halves(x[0][i], x[0][i + 1]), to_halves(x[1][i], x[1][i + 1]),
                          to_halves(x[0][i + 2], x[0][i + 3]), to_halves(x[1][i + 2], x[1][i + 3])};
    }
}

DEVICE void weigh(Softmax &s, const uint4 weights[PAGE / 16], const Block &b) {
    const uint8_t *values = b.values + lane_index() % 16 * VALUE_ROW + lane_index() / 16 * 16;
    UNROLLED for (uint32_t n = 0; n < VALUE_SLICE / 16; n++) {
        if (16 * n >= b.n_dimensions) break;
        UNROLLED for (int k = 0; k < PAGE / 16; k++) {
            const uint4 m = load_transposed(values + 16 * k * VALUE_ROW + 32 * n);
            multiply_add(s.weighted[2 * n], weights[k], m.x, m.y);
            multiply_add(s.weighted[2 * n + 1], weights[k], m.z, m.w);
        }
    }
}

/* `run` is what any query of one sequence sees. Warps without queries only help to load. */
DEVICE void attend_run(Softmax &s, const Push &push, const AttendJob &job, const Block &b,
                       View run) {
    const bool has_queries = warp_index() * WARP_QUERIES < b.n_queries;
    load_page(push, job, b, run, run.first & -PAGE, true);
    for (int page = run.first & -PAGE; page < run.end; page += PAGE) {
        uint4 weights[PAGE / 16] = {};
        await_copies();
        sync_block();
        load_page(push, job, b, run, page, false);
        if (has_queries) find_weights(weights, s, job, b, run.table, page);
        await_copies();
        sync_block();
        if (page + PAGE < run.end) load_page(push, job, b, run, page + PAGE, true);
        if (has_queries) weigh(s, weights, b);
    }
}

/* Rows of one sequence need not be neighbours, so the first of them stands for all. */
DEVICE void attend_all(Softmax &s, const Push &push, const AttendJob &job, const Block &b) {
    uint64_t done = 0;
    for (uint32_t q = 0; q < b.n_queries; q++) {
        View run = b.views[q];
        if (done >> q & 1 || run.first >= run.end) continue;
        for (uint32_t other = q + 1; other < b.n_queries; other++) {
            const View view = b.views[other];
            if (view.table != run.table || view.first >= view.end) continue;
            run = {MIN(run.first, view.first), MAX(run.end, view.end), run.table};
            done |= (uint64_t)1 << other;
        }
        attend_run(s, push, job, b, run);
    }
}

DEVICE void write_parts(const Softmax &s, const AttendJob &job, const Block &b) {
    UNROLLED for (int which = 0; which < 2; which++) {
        const uint32_t q = warp_index() * WARP_QUERIES + 8 * which + lane_index() / 4;
        const float sum = lanes_sum(s.sum[which], 4);
        if (q >= b.n_queries) continue;
        float *part = part_at(job, query_index(job.args, b, q), b.part);
        if (!b.first_dimension && lane_index() % 4 == 0) *(float2 *)part = {s.top[which], sum};
        float2 *to = (float2 *)(part + 4 + b.first_dimension) + lane_index() % 4;
        UNROLLED for (uint32_t n = 0; n < VALUE_SLICE / 8; n++) {
            const float4 w = s.weighted[n];
            if (8 * n < b.n_dimensions) to[4 * n] = which ? float2{w.z, w.w} : float2{w.x, w.y};
        }
    }
}

KERNEL(attend_halves, AttendJob, THREADS, 3) {
    const Block b = block_of(job);
    Softmax s = {{NOTHING, NOTHING}, {}, {}};
    load_queries(push, job, b);
    sync_block();
    attend_all(s, push, job, b);
    write_parts(s, job, b);
}
