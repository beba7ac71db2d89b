// The weighted sum of a row's experts, in the order chosen.
#version 460
#define ARGS CombineArgs
#include "common.glsl"

void main() {
    begin();
    const uint across = div_up(args.width, THREADS), row = group_index / across;
    const uint i = group_index % across * THREADS + thread;
    if (i >= args.width) return;
    Floats weights = row_of(args.routes, row, 0), outputs = row_of(args.source, row, i);
    float sum = 0;
    for (uint rank = 0; rank < args.n_chosen; rank++)
        sum += weights.at[rank] * outputs.at[rank * args.width];
    if (args.residual.address != 0) sum += row_of(args.residual, row, 0).at[i];
    row_of(args.result, row, 0).at[i] = sum;
}
