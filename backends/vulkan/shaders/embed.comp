// An invocation looks up one span of a row. COUNT is the type of the table of segments.
#version 460
#define ARGS EmbedArgs
#include "common.glsl"
#include "weights.glsl"

void add_row(inout vec4 sums[8], uint type, Spread table, uint row, uint span, float scale) {
    if (table.first == 0) return;
    vec4 w[8];
    decode_floats(type, unit_of(table, row), div_up(args.width, SPAN), span, w);
    UNROLLED for (uint i = 0; i < 8; i++) sums[i] += w[i] * scale;
}

void main() {
    begin();
    const uint across = div_up(args.width, SPAN * THREADS), row = group_index / across;
    const uint span = group_index % across * THREADS + thread;
    if (span * SPAN >= args.width) return;
    const StepRow token = token_of(row);
    vec4 sums[8];
    UNROLLED for (uint i = 0; i < 8; i++) sums[i] = vec4(0);
    add_row(sums, TYPE_A, args.tokens, token.token, span, args.scale);
    add_row(sums, COUNT, args.segments, token.segment, span, 1);
    add_row(sums, TYPE_B, args.positions, token.position, span, 1);
    Floats result = row_of(args.result, row, span * SPAN);
    for (uint i = 0; i < min(SPAN, args.width - span * SPAN); i++)
        result.at[i] = sums[i / 4][i % 4];
}
