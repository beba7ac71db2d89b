// The rope_store op, for one query, key or value head of one row.
#version 460
#define ARGS StoreArgs
#include "common.glsl"
#include "cache.glsl"
#include "reduce.glsl"

shared float head[SIZE];

// GLSL promises a sine only to 11 bits. The first two parts of pi / 2 have so few bits that their
// products are exact whether or not the device fuses them.
vec2 cos_sin(float angle) {
    const float quarters = roundEven(angle * 0.63661977);
    precise float r = angle - quarters * 1.5703125;
    r -= quarters * 0.0004825592041015625;
    r -= quarters * 1.2675907950e-6;
    vec2 series = vec2(1);
    UNROLLED for (int n = 10; n > 0; n -= 2) {
        series = 1 - series * r * r * (1 / vec2(n * (n - 1), n * (n + 1)));
    }
    series.y *= r;
    if ((int(quarters) & 1) != 0) series = vec2(-series.y, series.x);
    return (int(quarters) & 2) != 0 ? -series : series;
}

bool has_pair(AxisArgs axis, uint pair) {
    return pair >= axis.first && pair < axis.end && (pair - axis.first) % axis.step == 0;
}

int position_for(StepRow token, uint pair) {
    if (has_pair(args.x, pair)) return token.rope_position + token.rope_dx;
    return token.rope_position + (has_pair(args.y, pair) ? token.rope_dy : 0);
}

void rotate(StepRow token, Floats frequencies) {
    for (uint i = thread; i < args.n_pairs; i += THREADS) {
        const uint a = 2 * i - i % args.pair_distance, b = a + args.pair_distance;
        precise float angle = position_for(token, i) * frequencies.at[i];
        const vec2 turn = cos_sin(angle) * args.scale, x = vec2(head[a], head[b]);
        head[a] = x.x * turn.x - x.y * turn.y;
        head[b] = x.x * turn.y + x.y * turn.x;
    }
}

// Another row's scale may share the word, hence the atomics.
void store_codes(Words words, uint position, uint at, vec4 four) {
    float top = 0;
    for (uint i = 0; i < SPAN; i++) top = max(top, abs(head[thread / 8 * SPAN + i]));
    const uvec4 bytes = (uvec4(ivec4(roundEven(four * (top > 1e-30 ? 127 / top : 0)))) & 255)
                        << uvec4(0, 8, 16, 24);
    words.at[at] = bytes.x | bytes.y | bytes.z | bytes.w;
    if (thread % 8 != 0) return;
    const uint index = scale_index(position, thread), shift = 16 * (index % 2);
    atomicAnd(words.at[index / 2], ~(0xffffu << shift));
    atomicOr(words.at[index / 2], to_halves(vec4(top / 127, 0, 0, 0)).x << shift);
}

void store(uint type, StepRow token, uint index, bool is_key) {
    const uint64_t base = head_at(table_of(token), index, token.position, is_key);
    const uint at = quad_index(token.position, thread, is_key), d = 4 * thread;
    const vec4 four = vec4(head[d], head[d + 1], head[d + 2], head[d + 3]);
    if (type == TYPE_F32)
        Vectors(base).at[at] = four;
    else if (type == TYPE_F16)
        Pairs(base).at[at] = to_halves(four);
    else
        store_codes(Words(base), token.position, at, four);
}

void main() {
    begin();
    const uint n_heads = args.n_queries + 2 * args.cache.n_heads;
    const uint row = group_index / n_heads, index = group_index % n_heads;
    const uint n_before = min(index, args.n_queries), cached = index - n_before;
    const bool is_query = index < args.n_queries,
               is_value = !is_query && cached >= args.cache.n_heads;
    const StepRow token = token_of(row);
    Floats x = row_of(args.source, row, n_before * args.query_stride + cached * args.size);

    const NormRecord norm = is_query ? args.query_norm : is_value ? args.value_norm : args.key_norm;
    const vec2 factors = norm_factors(norm, x, args.size);
    for (uint i = thread; i < SIZE; i += THREADS)
        head[i] = i < args.size ? normalized(norm, factors, x, i) : 0;
    barrier();
    // With ?: here, the optimizer of shaderc 2026 never ends.
    uint64_t frequencies = args.frequencies;
    if (token.long_rope != 0) frequencies = args.long_frequencies;
    if (!is_value) rotate(token, Floats(frequencies));
    barrier();

    if (is_query) {
        Floats result = row_of(args.result, row, index * args.size);
        for (uint i = thread; i < args.size; i += THREADS) result.at[i] = head[i];
    } else if (thread < QUADS) {
        store(is_value ? TYPE_B : TYPE_A, token, cached % args.cache.n_heads, !is_value);
    }
}
