/* The layout of the cache, and rotation. In a page each head has its keys and then its values, by
 * position and then dimension. With q8_0 the codes are followed by a half for each span. `size` is
 * a head's, padded to spans. */
#pragma once

#include "common.cuh"

DEVICE int table_of(const CacheArgs &cache, const StepRow &token) {
    return token.tables[cache.kind];
}

DEVICE uint8_t *head_at(const Push &push, const CacheArgs &cache, int table, uint32_t head,
                        int position, bool is_key) {
    return unit_of(cache.pages, at<int32_t>(push.pages)[table + position / PAGE]) +
           head * (cache.key_bytes + cache.value_bytes) + (is_key ? 0 : cache.key_bytes);
}

/* `index` counts values from the start of the head. */
DEVICE uint16_t *scale_at(uint8_t *head, uint32_t size, uint32_t index) {
    return (uint16_t *)(head + PAGE * size) + index / SPAN;
}

DEVICE bool has_pair(const AxisArgs &axis, uint32_t pair) {
    return pair >= axis.first && pair < axis.end && (pair - axis.first) % axis.step == 0;
}

DEVICE int position_for(const StoreArgs &args, uint32_t pair, const StepRow &token) {
    if (has_pair(args.x, pair)) return token.rope_position + token.rope_dx;
    return token.rope_position + (has_pair(args.y, pair) ? token.rope_dy : 0);
}

/* sincosf() would need a stack for large angles, so whole turns go first, in two floats. */
DEVICE float2 rotate(float2 x, const StoreArgs &args, uint32_t pair, const StepRow &token) {
    const float high = 0.159154937f, low = 6.42063824e-9f; /* 1 / 2 pi */
    const uint64_t frequencies = token.long_rope ? args.long_frequencies : args.frequencies;
    const float angle = position_for(args, pair, token) * at<float>(frequencies)[pair];
    const float turns = angle * high;
    float sine, cosine;
    sincospif(2 * (turns - rintf(turns) + fmaf(angle, low, fmaf(angle, high, -turns))), &sine,
              &cosine);
    sine *= args.scale;
    cosine *= args.scale;
    return {x.x * cosine - x.y * sine, x.x * sine + x.y * cosine};
}
