// The scan op. An invocation has one channel, whose state is SIZE values; a unit is a span of them.
#version 460
#define ARGS ScanArgs
#include "common.glsl"
#include "curves.glsl"

float state[SIZE], rates[SIZE];
uint channel;

void move_state(Floats stored, bool saves) {
    UNROLLED for (uint n = 0; n < SIZE; n++) {
        if (saves)
            stored.at[n * SPAN + channel % SPAN] = state[n];
        else
            state[n] = stored.at[n * SPAN + channel % SPAN];
    }
}

void step_token(int row, Floats log, bool replay, bool logs) {
    const uint own = channel % SPAN;
    const float x = replay ? log.at[own] : row_of(args.x, row, 0).at[channel];
    const float step = replay ? log.at[SPAN + own] : row_of(args.step, row, 0).at[channel];
    Floats b = replay ? floats_at(uint64_t(log), 2 * SPAN) : row_of(args.b, row, 0);
    Floats c = row_of(args.c, row, 0);
    float y = Floats(args.d).at[channel] * x;
    UNROLLED for (uint n = 0; n < SIZE; n++) {
        precise float h = state[n] * exp(step * rates[n]) + step * x * b.at[n];
        state[n] = h;
        y += h * c.at[n];
    }
    if (!replay)
        row_of(args.result, row, 0).at[channel] = y * silu(row_of(args.gate, row, 0).at[channel]);
    if (!logs) return;
    log.at[own] = x;
    log.at[SPAN + own] = step;
    for (uint n = 0; own == 0 && n < SIZE; n++) log.at[2 * SPAN + n] = b.at[n];
}

#include "recur.glsl"

void main() {
    begin();
    const uint across = div_up(args.channels, THREADS);
    channel = group_index % across * THREADS + thread;
    if (channel >= args.channels) return;
    UNROLLED for (uint n = 0; n < SIZE; n++) {
        state[n] = 0;
        rates[n] = Floats(args.a).at[n * args.channels + channel];
    }
    recur(group_index / across, channel / SPAN);
}
