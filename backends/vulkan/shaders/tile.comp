// Many rows by a matrix, in floats. A span of 64 weight rows and of 64 inputs goes through shared
// memory at a time, and each invocation sums 4 weight rows by 8 inputs.
#version 460
#define ARGS ProductArgs
#include "common.glsl"
#include "product.glsl"

// By four columns, and then weight rows (first sides, second sides) and inputs. At the end, the
// sums.
shared vec4 staged[8 * THREADS];

void main() {
    begin();
    const Tile tile = tile_of(TILE_PAIRS, TILE_ITEMS);
    if (tile.n_items == 0) return;
    const uint side = thread / TILE_PAIRS, across = thread % 16, down = thread / 16 * 8;
    const uint64_t source =
        side < 2 ? weight_row(tile.expert, tile.first_pair + thread % TILE_PAIRS, side)
                 : input_of(item_of(tile, thread - 2 * TILE_PAIRS));
    vec4 sums[8];
    UNROLLED for (uint i = 0; i < 8; i++) sums[i] = vec4(0);
    for (uint span = 0; span < args.n_spans; span++) {
        vec4 next[8];
        if (side < 2)
            decode_side(side, source, span, next);
        else
            decode_floats(TYPE_F32, source + 16, args.n_spans, span, next);
        barrier();
        UNROLLED for (uint k = 0; k < 8; k++) staged[k * THREADS + thread] = next[k];
        barrier();
        if (down >= tile.n_items) continue;
        for (uint k = 0; k < 8 * THREADS; k += THREADS) {
            const uint at = k + across;
            const mat4 w = mat4(staged[at], staged[at + 32], staged[at + 16], staged[at + 48]);
            UNROLLED for (uint i = 0; i < 8; i++) {
                sums[i] += staged[k + 2 * TILE_PAIRS + down + i] * w;
            }
        }
    }
    barrier();
    UNROLLED for (uint i = 0; i < 8; i++) staged[(down + i) * 16 + across] = sums[i];
    barrier();
    for (uint i = thread; i < tile.n_items * TILE_PAIRS; i += THREADS) {
        const uint index = i / TILE_PAIRS, pair = i % TILE_PAIRS;
        const vec4 four = staged[index * 16 + pair % 16];
        finish(tile.expert, item_of(tile, index), tile.first_pair + pair,
               pair < 16 ? four.xy : four.zw);
    }
}
