/* What the matrix kernels share: preparing inputs, finding weight rows and finishing outputs. */
#pragma once

#include "weights.cuh"

DEVICE float4 four_inputs(const Normalizer &x, uint32_t first, uint32_t n) {
    return {first < n ? x[first] : 0, first + 1 < n ? x[first + 1] : 0,
            first + 2 < n ? x[first + 2] : 0, first + 3 < n ? x[first + 3] : 0};
}

/* Eight lanes have a span. */
DEVICE void write_codes(uint8_t *prepared, uint32_t n_spans, uint32_t index, float4 four) {
    const float top = lanes_max(largest(four), 8), scale = top / 127;
    const uint32_t codes = to_codes(four, top), span = index / 8;
    const float sum = lanes_sum(dot4(codes, 0x01010101, 0), 4), other = shuffle_xor(sum, 4);
    if (span >= n_spans) return;
    uint4 *planes = (uint4 *)(prepared + 16) + span;
    ((uint32_t *)(planes + index / 4 % 2 * n_spans))[index % 4] = codes;
    if (index % 8 == 0) *(float4 *)(planes + 2 * n_spans) = {scale, sum * scale, other * scale, 0};
}

/* The power of two that brings an input well into the range of halves. */
DEVICE float half_range(const Normalizer &x, uint32_t n) {
    float top = 0;
    for (uint32_t i = thread_index(); i < n; i += PRODUCT_THREADS) top = fmaxf(top, fabsf(x[i]));
    const int exponent = (int)(bits_of(block_reduce<PRODUCT_THREADS>(top, true)) >> 23) - 127;
    return float_of((127 + MIN(MAX(12 - exponent, -100), 60)) << 23);
}

/* The whole block normalizes one input, and writes it padded with zeros to whole spans. */
DEVICE void prepare(const Push &push, const PrepareArgs &args, uint32_t forms, uint32_t input,
                    uint8_t *prepared) {
    const uint32_t n_spans = DIV_UP(args.cols, SPAN);
    const float *source = row_of(push, args.source, input / args.per_row);
    const Normalizer x =
        normalize<PRODUCT_THREADS>(args.norm, source + input % args.per_row * args.cols, args.cols);
    const float range = forms & FORM_HALVES ? half_range(x, args.cols) : 1;
    uint8_t *floats = prepared + CODES_BYTES(n_spans);
    if (!thread_index()) *(float *)prepared = 1 / range;
    for (uint32_t i = thread_index(); i - lane_index() < 8 * n_spans; i += PRODUCT_THREADS) {
        const float4 four = four_inputs(x, 4 * i, args.cols);
        if (forms & FORM_CODES) write_codes(prepared, n_spans, i, four);
        if (forms & FORM_FLOATS && i < 8 * n_spans) ((float4 *)floats)[i] = four;
        if (forms & FORM_HALVES && i < 8 * n_spans)
            ((uint2 *)floats)[i] = {to_halves(four.x * range, four.y * range),
                                    to_halves(four.z * range, four.w * range)};
    }
}

DEVICE uint32_t input_index(const ProductArgs &args, uint32_t item) {
    return args.inputs_per_row > 1 ? item : item / args.n_chosen;
}

DEVICE const uint8_t *input_of(const ProductArgs &args, uint32_t item) {
    return at<uint8_t>(args.inputs) + (size_t)input_index(args, item) * INPUT_BYTES(args.n_spans);
}

/* Finds the part that a task of so many pairs lies in, and counts the task from its start. */
DEVICE uint32_t part_of(const ProductJob &job, uint32_t &task, uint32_t pairs) {
    uint32_t part = 0;
    for (; task >= DIV_UP(job.parts[part].n_pairs, pairs); part++)
        task -= DIV_UP(job.parts[part].n_pairs, pairs);
    return part;
}

/* Pairs past the end repeat the last output, so that nothing strays outside the matrix. */
DEVICE const uint8_t *weight_row(const ProductArgs &args, uint32_t expert, uint32_t pair,
                                 int side) {
    const PartArgs &part = side ? args.b : args.a;
    const uint32_t output = MIN(args.gated ? pair : 2 * pair + side, args.n_outputs - 1);
    return unit_of(part.matrix, part.first_row + expert * args.expert_rows + output);
}

DEVICE float activated(const ProductArgs &args, float x) {
    const float capped = fminf(x, args.limit);
    switch (args.activation) {
    case ACT_SILU: return silu(x);
    case ACT_GELU_TANH: return gelu_tanh(x);
    case ACT_GELU: return 0.5f * x * (1 + erff(x * 0.70710678f));
    case ACT_SIGMOID: return sigmoid(x);
    case ACT_SOFTPLUS: return softplus(x);
    case ACT_TANH: return args.limit * tanhf(x / args.limit);
    case ACT_XIELU:
        return args.linear * x + (x > 0 ? args.above * x * x : args.below * (expm1f(capped) - x));
    case ACT_CLAMPED_SILU: return capped * sigmoid(args.linear * capped);
    case ACT_RELU: return x < 0 ? 0 : x;
    case ACT_RELU_SQUARED: return x < 0 ? 0 : x * x;
    default: return x;
    }
}

struct Item {
    uint32_t expert, row, rank;
};

DEVICE float biased(const Push &push, const ProductArgs &args, const PartArgs &part, Item item,
                    uint32_t index, float sum) {
    index += part.first_row;
    sum *= args.scale;
    if (part.extra.address)
        sum += row_of(push, part.extra, item.row)[item.rank * args.expert_rows + index];
    return part.bias ? sum + at<float>(part.bias)[item.expert * args.expert_rows + index] : sum;
}

/* Writes a pair's outputs, of which there are one or two, and returns them. */
DEVICE float2 finish(const Push &push, const ProductArgs &args, uint32_t expert, uint32_t index,
                     uint32_t pair, float2 sums) {
    const Item item = {expert, index / args.n_chosen, index % args.n_chosen};
    const uint32_t first = args.gated ? pair : 2 * pair;
    ROLLED for (uint32_t i = first; i < MIN(first + 2 - args.gated, args.n_outputs); i++) {
        float y =
            activated(args, biased(push, args, args.a, item, i, i == first ? sums.x : sums.y));
        if (args.gated) {
            const float up = biased(push, args, args.b, item, i, sums.y);
            y *= args.activation == ACT_CLAMPED_SILU ? fmaxf(fminf(up, args.limit), -args.limit) + 1
                                                     : up;
        }
        const uint32_t to = item.rank * args.n_outputs + args.first_output + i;
        if (args.times.address) y *= row_of(push, args.times, item.row)[to * args.times_step];
        if (args.residual.address) y += row_of(push, args.residual, item.row)[to];
        row_of(push, args.result, item.row)[to] = y;
        sums = i == first ? float2{y, sums.y} : float2{sums.x, y};
    }
    return sums;
}
