// The pool op. An encoder's sequence lies whole and in order in the pass.
#version 460
#define ARGS PoolArgs
#include "common.glsl"

void main() {
    begin();
    const uint across = div_up(args.width, THREADS), row = group_index / across;
    const uint i = group_index % across * THREADS + thread;
    if (i >= args.width) return;
    const StepRow token = token_of(row);
    const uint first = Words(push.wanted).at[row] - token.position +
                       (args.pooling == POOL_LAST ? token.end - 1 : 0);
    const uint n = args.pooling == POOL_MEAN ? token.end : 1;
    float sum = 0;
    for (uint r = first; r < first + n; r++) sum += row_of(args.source, r, 0).at[i];
    row_of(args.result, row, 0).at[i] = sum / n;
}
