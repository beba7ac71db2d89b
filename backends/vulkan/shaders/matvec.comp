// Up to COUNT rows by a matrix, at the speed of memory. A team takes a pair of weight rows, and
// each lane every TEAM-th span. A row's arithmetic is spelled out, so it does not depend on COUNT.
// With experts there is a grid of pairs for each item.
#version 460
#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#define ARGS ProductArgs
#include "common.glsl"
#include "product.glsl"

#ifdef INTEGER_DOT
int dot16(uvec4 a, uvec4 b) {
    int sum = 0;
    UNROLLED for (uint i = 0; i < 4; i++) sum += dotPacked4x8EXT(int(a[i]), int(b[i]));
    return sum;
}

#define Weights Span
#define read_weights(type, row, span, w) w = decode(type, row, args.n_spans, span)

float add_span(float total, Span w, uint64_t prepared, uint span) {
    Quads codes = Quads(input_floats(prepared, args.n_spans));
    const vec4 x = Vectors(codes).at[2 * args.n_spans + span];
    const float low = dot16(w.low, codes.at[2 * span]),
                high = dot16(w.high, codes.at[2 * span + 1]);
    precise float sum = fma(fma(high, w.scale.y, low * w.scale.x), x.x, total);
    sum = fma(w.offset.y, x.z, fma(w.offset.x, x.y, sum));
    return sum;
}
#else
#define Weights vec4[8]
#define read_weights(type, row, span, w) decode_floats(type, row, args.n_spans, span, w)

float add_span(float total, vec4 w[8], uint64_t prepared, uint span) {
    Vectors x = input_floats(prepared, span);
    precise vec4 sums = w[0] * x.at[0];
    UNROLLED for (uint i = 1; i < 8; i++) sums = fma(w[i], x.at[i], sums);
    precise float sum = total + ((sums.x + sums.y) + (sums.z + sums.w));
    return sum;
}
#endif

void main() {
    begin();
    const uint across = div_up(args.n_pairs, THREADS / TEAM), first_item = group_index / across;
    const uint pair = group_index % across * (THREADS / TEAM) + team;
    uint expert = 0, n_items = args.n_items;
    if (args.routes.address != 0) {
        Floats routes = row_of(args.routes, first_item / args.n_chosen, args.n_chosen);
        expert = uint(routes.at[first_item % args.n_chosen]);
        n_items = 1;
    }
    const uint64_t row_a = weight_row(expert, pair, 0), row_b = weight_row(expert, pair, 1);
    const uint64_t first_input = input_of(first_item);

    vec2 sums[COUNT];
    UNROLLED for (uint i = 0; i < COUNT; i++) sums[i] = vec2(0);
    for (uint span = lane; span < args.n_spans; span += TEAM) {
        Weights a, b;
        read_weights(TYPE_A, row_a, span, a);
        read_weights(TYPE_B, row_b, span, b);
        UNROLLED for (uint i = 0; i < COUNT; i++) {
            const uint64_t x = first_input + i * INPUT_BYTES(args.n_spans);
            if (i == 0 || i < n_items)
                sums[i] = vec2(add_span(sums[i].x, a, x, span), add_span(sums[i].y, b, x, span));
        }
    }
    UNROLLED for (uint i = 0; i < COUNT; i++) {
        sums[i] = vec2(team_sum(sums[i].x), team_sum(sums[i].y));
    }

    // Each lane finishes a row. Choosing it this way keeps the sums in registers.
    for (uint item = lane; item < n_items; item += TEAM) {
        vec2 own = sums[0];
        UNROLLED for (uint i = 1; i < COUNT; i++) own = i == item ? sums[i] : own;
        finish(expert, first_item + item, pair, own);
    }
}
