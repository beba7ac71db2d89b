// Sorts items by expert, and cuts each expert's into tiles. One workgroup does it all. The order
// within an expert varies from run to run, but no item's result depends on its neighbours.
#version 460
#define ARGS GroupArgs
#include "common.glsl"

shared uint counts[MAX_EXPERTS], places[MAX_EXPERTS];

uint expert_of(uint item) {
    return uint(row_of(args.routes, item / args.n_chosen, args.n_chosen).at[item % args.n_chosen]);
}

void main() {
    begin();
    for (uint e = thread; e < args.n_experts; e += THREADS) counts[e] = 0;
    barrier();
    for (uint i = thread; i < args.n_items; i += THREADS) atomicAdd(counts[expert_of(i)], 1);
    barrier();
    for (uint e = thread; e < args.n_experts; e += THREADS) {
        uint first = 0, tile = 0;
        for (uint before = 0; before < e; before++) {
            first += counts[before];
            tile += div_up(counts[before], args.tile_items);
        }
        places[e] = first;
        for (uint done = 0; done < counts[e]; done += args.tile_items)
            Quads(args.tiles).at[tile++] =
                uvec4(e, first + done, min(counts[e] - done, args.tile_items), 0);
        while (e + 1 == args.n_experts && tile < args.n_tiles)
            Quads(args.tiles).at[tile++] = uvec4(0);
    }
    barrier();
    for (uint i = thread; i < args.n_items; i += THREADS)
        Words(args.order).at[atomicAdd(places[expert_of(i)], 1)] = i;
}
