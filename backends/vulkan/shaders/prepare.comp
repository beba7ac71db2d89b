// Normalizes one input of a product and writes it in the forms that the matrix shaders read.
#version 460
#define ARGS PrepareArgs
#include "common.glsl"
#include "reduce.glsl"

shared vec4 staged[THREADS];

float largest(vec4 x) {
    x = abs(x);
    return max(max(x.x, x.y), max(x.z, x.w));
}

// An invocation rounds its four values. The first of each span works out all eight for the sums.
void write_codes(Vectors floats, uint n_spans, uint index) {
    const uint first = thread / 8 * 8;
    float top = 0;
    UNROLLED for (uint i = 0; i < 8; i++) top = max(top, largest(staged[first + i]));
    const float inverse = top > 1e-30 ? 127 / top : 0;
    const uvec4 bytes = (uvec4(ivec4(roundEven(staged[thread] * inverse))) & 255)
                        << uvec4(0, 8, 16, 24);
    Words(floats).at[SPAN * n_spans + index] = bytes.x | bytes.y | bytes.z | bytes.w;
    if (thread != first) return;
    vec2 sums = vec2(0);
    UNROLLED for (uint i = 0; i < 8; i++) {
        sums[i / 4] += dot(roundEven(staged[first + i] * inverse), vec4(1));
    }
    floats.at[10 * n_spans + index / 8] = vec4(1, sums, 0) * (top / 127);
}

void main() {
    begin();
    const uint n_spans = div_up(args.cols, SPAN), item = group_index / args.n_shares;
    Floats x = row_of(args.source, item / args.per_row, item % args.per_row * args.cols);
    const uint64_t prepared = args.inputs + uint64_t(item) * INPUT_BYTES(n_spans);
    Vectors floats = Vectors(prepared + 16);
    const vec2 factors = norm_factors(args.norm, x, args.cols);
    float top = 0;
    for (uint first = group_index % args.n_shares * THREADS; first < 8 * n_spans;
         first += args.n_shares * THREADS) {
        const uint index = first + thread;
        vec4 four = vec4(0);
        UNROLLED for (uint i = 0; i < 4; i++) {
            if (4 * index + i < args.cols)
                four[i] = normalized(args.norm, factors, x, 4 * index + i);
        }
        if (index < 8 * n_spans) floats.at[index] = four;
        top = max(top, largest(four));
        if (args.forms == 0) continue;
        barrier();
        staged[thread] = four;
        barrier();
        if (index < 8 * n_spans) write_codes(floats, n_spans, index);
    }
    if (args.forms != 0 || args.n_shares > 1) return;
    const int exponent = int(floatBitsToUint(group_reduce(top, true)) >> 23) - 127;
    if (thread == 0) Floats(prepared).at[0] = ldexp(1.0, clamp(12 - exponent, -100, 60));
}
