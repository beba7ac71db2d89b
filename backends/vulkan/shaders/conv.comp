// The conv op, for one channel of one sequence, with COUNT taps. Its slot holds the latest inputs
// in a ring, by position.
#version 460
#define ARGS ConvArgs
#include "common.glsl"
#include "curves.glsl"

void main() {
    begin();
    const uint across = div_up(args.channels, THREADS),
               channel = group_index % across * THREADS + thread;
    if (channel >= args.channels) return;
    int row = Ints(push.firsts).at[group_index / across];
    const StepRow first = token_of(row);
    Floats ring = floats_at(unit_of(args.state.slots, first.sequence) + args.state.offset, channel);
    const float bias = args.bias != 0 ? Floats(args.bias).at[channel] : 0;

    float taps[COUNT], inputs[COUNT];
    UNROLLED for (uint i = 0; i < COUNT; i++) {
        const int position = first.position - int(COUNT - i);
        taps[i] = Floats(args.taps).at[i * args.channels + channel];
        inputs[i] = i > 0 && position >= 0 ? ring.at[position % args.ring * args.channels] : 0;
    }
    for (int position = first.position; row >= 0; position++, row = token_of(row).next) {
        const float x = row_of(args.source, row, 0).at[channel];
        float sum = bias;
        UNROLLED for (uint i = 0; i < COUNT; i++) {
            inputs[i] = i + 1 < COUNT ? inputs[min(i + 1, COUNT - 1)] : x;
            sum += taps[i] * inputs[i];
        }
        row_of(args.result, row, 0).at[channel] = silu(sum);
        if (first.end - position <= args.ring) ring.at[position % args.ring * args.channels] = x;
    }
}
