// Ends attention for one query: merges its parts and its sink, and applies its gate.
#version 460
#define ARGS AttendArgs
#include "common.glsl"
#include "curves.glsl"

void main() {
    begin();
    const uint row = group_index / args.n_queries, head = group_index % args.n_queries,
               stride = 4 + SIZE;
    Floats parts = Floats(args.parts + 4 * uint64_t(group_index) * args.n_parts * stride);
    // Mesa 26's software driver would load the sink even where a branch skips it.
    const float stored = (args.sinks != 0 ? floats_at(args.sinks, head) : parts).at[0];
    const float sink = args.sinks != 0 ? stored : NOTHING;
    float top = sink;
    for (uint p = 0; p < args.n_parts; p++) top = max(top, parts.at[p * stride]);
    for (uint d = thread; d < args.size; d += THREADS) {
        vec2 sums = vec2(args.sinks != 0 ? exp(sink - top) : 0, 0);
        for (uint at = 0; at < args.n_parts * stride; at += stride)
            sums += vec2(parts.at[at + 1], parts.at[at + 4 + d]) * exp(parts.at[at] - top);
        float y = sums.y / sums.x;
        if (args.gates.address != 0)
            y *= sigmoid(row_of(args.gates, row, (2 * head + 1) * args.size).at[d]);
        row_of(args.result, row, head * args.size).at[d] = y;
    }
}
