// Attention of up to COUNT queries that share a key head, over a part of their history, a block of
// THREADS positions at a time. Queries are numbered by row, and then by the heads that share the
// key.
#version 460
#define ARGS AttendArgs
#include "common.glsl"
#include "cache.glsl"

const uint SHARES = THREADS / QUADS; // of a block's values

shared vec4 queries[COUNT * QUADS]; // at the end, the weighted values
shared float scores[COUNT * THREADS];
shared ivec4 views[COUNT];    // the first position seen, the end, and the sequence's table
shared vec4 softmaxes[COUNT]; // the largest score, the sum, and what the latest block left of them

vec4 weighted[COUNT];
uint head, first_query, n_queries;

vec4 load_quad(uint type, uint64_t base, uint position, uint quad, bool is_key) {
    const uint at = quad_index(position, quad, is_key);
    if (type == TYPE_F32) return Vectors(base).at[at];
    if (type == TYPE_F16) {
        const uvec2 halves = Pairs(base).at[at];
        return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y));
    }
    const uint index = scale_index(position, quad);
    const float scale = unpackHalf2x16(Words(base).at[index / 2] >> 16 * (index % 2)).x;
    return vec4(ivec4(Words(base).at[at]) << ivec4(24, 16, 8, 0) >> 24) * scale;
}

uint group_size() {
    return args.n_queries / args.cache.n_heads;
}

// By row and then head, over all heads.
uint query_index(uint q) {
    q += first_query;
    return q / group_size() * args.n_queries + head * group_size() + q % group_size();
}

// How a history is shared out depends on its own length alone, which keeps a row's bits its own.
ivec4 view_of(uint row, uint part) {
    const StepRow token = token_of(row);
    const int end = args.bidirectional != 0 ? token.joined_end : token.position + 1;
    const int first = args.window != 0 ? max(token.position + 1 - int(args.window), 0) : 0;
    uvec2 blocks = uvec2(args.first_block, args.end_block);
    if (args.n_parts > 1) {
        const uint share = div_up(div_up(end, THREADS) - first / THREADS, MAX_SPLIT);
        blocks = first / THREADS + uvec2(part, part + 1) * share;
    }
    return ivec4(max(first, int(blocks.x * THREADS)), min(end, int(blocks.y * THREADS)),
                 table_of(token), 0);
}

void load_queries(uint part) {
    for (uint i = thread; i < COUNT * QUADS; i += THREADS) {
        const uint index = query_index(min(i / QUADS, n_queries - 1)), d = i % QUADS * 4;
        Floats x =
            row_of(args.source, index / args.n_queries, index % args.n_queries * args.size + d);
        vec4 four = vec4(0);
        UNROLLED for (uint j = 0; j < 4; j++) {
            if (d + j < args.size) four[j] = x.at[j];
        }
        queries[i] = four * args.scale;
    }
    if (thread >= COUNT) return;
    views[thread] =
        thread < n_queries ? view_of((first_query + thread) / group_size(), part) : ivec4(0);
    softmaxes[thread] = vec4(NOTHING, 0, 0, 0);
}

// An invocation scores one position. `run` is what any query of one sequence sees.
void score(ivec4 run, int position) {
    float sums[COUNT];
    UNROLLED for (uint q = 0; q < COUNT; q++) sums[q] = 0;
    if (position >= run.x && position < run.y) {
        const uint64_t keys = head_at(run.z, head, position, true);
        for (uint first = 0; first < QUADS; first += 4) {
            UNROLLED for (uint i = 0; i < 4; i++) {
                const vec4 key = load_quad(TYPE_A, keys, position, first + i, true);
                UNROLLED for (uint q = 0; q < COUNT; q++) {
                    sums[q] += dot(key, queries[q * QUADS + first + i]);
                }
            }
        }
    }
    UNROLLED for (uint q = 0; q < COUNT; q++) {
        const bool seen = views[q].z == run.z && position >= views[q].x && position < views[q].y;
        scores[q * THREADS + thread] = seen ? sums[q] : NOTHING;
    }
}

// A team turns a query's scores into weights. Teams without one tag along for the shuffles.
void soften() {
    for (uint first = 0; first < COUNT; first += THREADS / TEAM) {
        const uint q = first + team, end = q < COUNT ? (q + 1) * THREADS : 0;
        const vec4 before = q < COUNT && lane == 0 ? softmaxes[q] : vec4(NOTHING, 0, 0, 0);
        float top = before.x, sum = 0;
        for (uint i = q * THREADS + lane; i < end; i += TEAM) top = max(top, scores[i]);
        top = team_max(top);
        for (uint i = q * THREADS + lane; i < end; i += TEAM) {
            scores[i] = scores[i] == NOTHING ? 0 : exp(scores[i] - top);
            sum += scores[i];
        }
        sum = team_sum(sum);
        const float kept = exp(before.x - top);
        if (q < COUNT && lane == 0) softmaxes[q] = vec4(top, before.y * kept + sum, kept, 0);
    }
}

// An invocation weighs one quad of every SHARES-th position. Slots outside the run may hold a NaN.
void weigh(ivec4 run, int start) {
    UNROLLED for (uint q = 0; q < COUNT; q++) weighted[q] *= softmaxes[q].z;
    if (thread >= SHARES * QUADS) return;
    for (int page = max(start, run.x & -int(PAGE)); page < min(start + THREADS, run.y);
         page += int(PAGE)) {
        const uint64_t values = head_at(run.z, head, page, false);
        for (uint position = max(page, run.x) + thread / QUADS; position < min(page + PAGE, run.y);
             position += SHARES) {
            const vec4 value = load_quad(TYPE_B, values, position, thread % QUADS, false);
            UNROLLED for (uint q = 0; q < COUNT; q++) {
                weighted[q] += value * scores[q * THREADS + position - start];
            }
        }
    }
}

void attend_run(ivec4 run) {
    for (int start = run.x & -THREADS; start < run.y; start += THREADS) {
        score(run, start + int(thread));
        barrier();
        soften();
        barrier();
        weigh(run, start);
        barrier();
    }
}

// Rows of one sequence need not be neighbours, so the first of them stands for all.
void attend_all() {
    for (uint q = 0; q < n_queries; q++) {
        ivec4 run = ivec4(0x7fffffff, 0, views[q].z, 0);
        bool is_first = true;
        UNROLLED for (uint other = 0; other < COUNT; other++) {
            const ivec4 view = views[other];
            if (view.z == run.z && view.x < view.y) {
                run.xy = ivec2(min(run.x, view.x), max(run.y, view.y));
                is_first = is_first && other >= q;
            }
        }
        if (is_first && views[q].x < views[q].y) attend_run(run);
    }
}

Vectors part_of(uint q, uint part) {
    return Vectors(args.parts +
                   (uint64_t(query_index(q)) * args.n_parts + part) * 16 * (1 + QUADS));
}

// Adds to what earlier dispatches left, and replaces the softmax with the factors of the two.
void join_softmax(uint q, Vectors result) {
    const vec4 before = args.first_block != 0 ? result.at[0] : vec4(NOTHING, 0, 0, 0);
    const float top = max(before.x, softmaxes[q].x);
    const vec2 factors = exp(vec2(before.x, softmaxes[q].x) - top);
    result.at[0] = vec4(top, dot(vec2(before.y, softmaxes[q].y), factors), 0, 0);
    softmaxes[q].xy = factors;
}

void write_parts(uint part) {
    for (uint share = 0; share < SHARES; share++) {
        barrier();
        if (thread / QUADS != share) continue;
        UNROLLED for (uint q = 0; q < COUNT; q++) {
            const uint at = q * QUADS + thread % QUADS;
            queries[at] = share == 0 ? weighted[q] : queries[at] + weighted[q];
        }
    }
    if (thread < n_queries) join_softmax(thread, part_of(thread, part));
    barrier();
    for (uint q = 0; q < n_queries && thread < QUADS; q++) {
        Vectors result = part_of(q, part);
        const vec4 old = args.first_block != 0 ? result.at[1 + thread] : vec4(0);
        result.at[1 + thread] = old * softmaxes[q].x + queries[q * QUADS + thread] * softmaxes[q].y;
    }
}

void main() {
    begin();
    const uint part = group_index % args.n_parts, tile = group_index / args.n_parts % args.n_tiles;
    const uint per_row = div_up(group_size(), COUNT);
    head = group_index / args.n_parts / args.n_tiles;
    first_query =
        args.by_row != 0 ? tile / per_row * group_size() + tile % per_row * COUNT : tile * COUNT;
    n_queries = min(COUNT, (args.by_row != 0 ? tile / per_row + 1 : args.n_rows) * group_size() -
                               first_query);
    UNROLLED for (uint q = 0; q < COUNT; q++) weighted[q] = vec4(0);
    load_queries(part);
    barrier();
    attend_all();
    write_parts(part);
}
