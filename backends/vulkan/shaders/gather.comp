// The gather op. A thread moves one value.
#version 460
#define ARGS GatherArgs
#include "common.glsl"

void main() {
    begin();
    const uint across = div_up(args.width, THREADS), row = group_index / across;
    const uint i = group_index % across * THREADS + thread;
    if (i >= args.width) return;
    const uint from = uint(Floats(args.order).at[i / args.size]) * args.size + i % args.size;
    row_of(args.result, row, 0).at[i] = row_of(args.source, row, 0).at[from];
}
