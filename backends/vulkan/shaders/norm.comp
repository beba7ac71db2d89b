// The norm op, for one group of one row.
#version 460
#define ARGS NormOpArgs
#include "common.glsl"
#include "curves.glsl"
#include "reduce.glsl"

void main() {
    begin();
    const uint row = group_index / args.n_groups, first = group_index % args.n_groups * args.group;
    Floats x = row_of(args.source, row, first), result = row_of(args.result, row, first);
    const vec2 factors = norm_factors(args.norm, x, args.group);
    for (uint i = thread; i < args.group; i += THREADS) {
        float y = normalized(args.norm, factors, x, i);
        if (args.gate.address != 0) y *= silu(row_of(args.gate, row, first).at[i]);
        if (args.residual.address != 0) y += row_of(args.residual, row, first).at[i];
        result.at[i] = y * args.scale;
    }
}
