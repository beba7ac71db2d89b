// What the matrix shaders share: finding inputs and weight rows, and finishing outputs.
#include "curves.glsl"
#include "weights.glsl"

uint64_t input_of(uint item) {
    const uint index = args.inputs_per_row > 1 ? item : item / args.n_chosen;
    return args.inputs + uint64_t(index) * INPUT_BYTES(args.n_spans);
}

Vectors input_floats(uint64_t prepared, uint span) {
    return Vectors(prepared + 16 + 128 * span);
}

// Pairs past the end repeat the last output, so that nothing strays outside the matrix.
uint output_of(uint pair, uint side) {
    return min(args.gated != 0 ? pair : 2 * pair + side, args.n_outputs - 1);
}

uint64_t weight_row(uint expert, uint pair, uint side) {
    const uint row = expert * args.expert_rows + output_of(pair, side);
    if (side == 0) return unit_of(args.a.matrix, args.a.first_row + row);
    return unit_of(args.b.matrix, args.b.first_row + row);
}

void decode_side(uint side, uint64_t row, uint span, out vec4 w[8]) {
    if (TYPE_A == TYPE_B || side == 0)
        decode_floats(TYPE_A, row, args.n_spans, span, w);
    else
        decode_floats(TYPE_B, row, args.n_spans, span, w);
}

// A workgroup of the tiled shaders: some pairs, by some items that share an expert.
struct Tile {
    uint expert, first_pair, first, n_items;
};

Tile tile_of(uint pairs, uint items) {
    const uint across = div_up(args.n_pairs, pairs), index = group_index / across;
    const uint first_pair = group_index % across * pairs;
    if (args.tiles == 0)
        return Tile(0, first_pair, index * items, min(items, args.n_items - index * items));
    const uvec4 grouped = Quads(args.tiles).at[index];
    return Tile(grouped.x, first_pair, grouped.y, grouped.z);
}

uint item_of(Tile tile, uint index) {
    index = tile.first + min(index, tile.n_items - 1);
    return args.order == 0 ? index : Words(args.order).at[index];
}

precise float activated(float x) {
    switch (args.activation) {
    case ACT_SILU: return silu(x);
    case ACT_GELU_TANH: return gelu_tanh(x);
    case ACT_GELU: return gelu(x);
    case ACT_SIGMOID: return sigmoid(x);
    case ACT_SOFTPLUS: return softplus(x);
    case ACT_TANH: return args.limit * tanh_of(x / args.limit);
    case ACT_XIELU:
        return args.linear * x +
               (x > 0 ? args.above * x * x : args.below * (expm1(min(x, min(args.limit, 0))) - x));
    case ACT_CLAMPED_SILU: return min(x, args.limit) * sigmoid(args.linear * min(x, args.limit));
    case ACT_RELU: return x < 0 ? 0 : x;
    case ACT_RELU_SQUARED: return x < 0 ? 0 : x * x;
    }
    return x;
}

precise float biased(PartArgs part, uint expert, uint row, uint rank, uint index, float sum) {
    index += part.first_row;
    sum *= args.scale;
    if (part.extra.address != 0) sum += row_of(part.extra, row, rank * args.expert_rows).at[index];
    if (part.bias != 0) sum += Floats(part.bias).at[expert * args.expert_rows + index];
    return sum;
}

void finish(uint expert, uint item, uint pair, vec2 sums) {
    const uint row = item / args.n_chosen, rank = item % args.n_chosen;
    const uint first = args.gated != 0 ? pair : 2 * pair;
    for (uint i = first; i < min(first + 2 - args.gated, args.n_outputs); i++) {
        precise float y =
            activated(biased(args.a, expert, row, rank, i, i == first ? sums.x : sums.y));
        if (args.gated != 0) {
            const float up = biased(args.b, expert, row, rank, i, sums.y);
            y *= args.activation == ACT_CLAMPED_SILU ? clamp(up, -args.limit, args.limit) + 1 : up;
        }
        const uint at = rank * args.n_outputs + args.first_output + i;
        if (args.times.address != 0) y *= row_of(args.times, row, 0).at[at * args.times_step];
        if (args.residual.address != 0) y += row_of(args.residual, row, 0).at[at];
        row_of(args.result, row, 0).at[at] = y;
    }
}
