// The clamp op. A thread makes one value.
#version 460
#define ARGS ClampArgs
#include "common.glsl"
#include "curves.glsl"

// GLSL's clamp() is undefined where the limits cross.
float cut_off(float x, float low, float high) {
    const float raised = x < low ? low : x;
    return raised > high ? high : raised;
}

void main() {
    begin();
    const uint across = div_up(args.width, THREADS), row = group_index / across;
    const uint i = group_index % across * THREADS + thread;
    if (i >= args.width) return;
    float x = cut_off(row_of(args.source, row, 0).at[i], args.low, args.high);
    if (args.times.address != 0) {
        const float times = row_of(args.times, row, 0).at[i];
        x = gelu_tanh(x) * cut_off(times, args.times_low, args.times_high);
    }
    row_of(args.result, row, args.first).at[i] = x;
}
