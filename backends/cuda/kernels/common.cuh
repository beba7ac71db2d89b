/* What all kernels share: finding rows and tokens, sums over threads, norms and curves. */
#pragma once

#include "graph/plan.h"
#include "graph/step.h"
#include "kernels.h"
#ifdef __CUDACC__
#include "intrinsics.cuh"
#endif

#define NOTHING (-3e38f) /* below any score, and safe to subtract from itself */

template <typename T> DEVICE T *at(uint64_t address) {
    return (T *)address; // NOLINT(performance-no-int-to-ptr)
}

DEVICE uint32_t lane_index() {
    return thread_index() % WARP;
}

DEVICE uint32_t warp_index() {
    return thread_index() / WARP;
}

DEVICE const StepRow &token_of(const Push &push, uint32_t row) {
    return at<StepRow>(push.rows)[push.wanted_only ? at<uint32_t>(push.wanted)[row] : row];
}

DEVICE float *row_of(const Push &push, const Rows &rows, uint32_t row) {
    if (rows.picked) row = at<uint32_t>(push.wanted)[row];
    return at<float>(rows.address) + (size_t)row * rows.stride;
}

DEVICE uint32_t expert_of(const Push &push, const Rows &routes, uint32_t n_chosen, uint32_t item) {
    return (uint32_t)row_of(push, routes, item / n_chosen)[n_chosen + item % n_chosen];
}

/* Buffers are in one piece here. */
DEVICE uint8_t *unit_of(const Spread &s, uint32_t index) {
    return at<uint8_t>(s.first) + (size_t)index * s.stride;
}

/* These work within aligned groups of so many lanes. */
DEVICE float lanes_sum(float x, int n = WARP) {
    UNROLLED for (int mask = n / 2; mask; mask /= 2) x += shuffle_xor(x, mask);
    return x;
}

DEVICE float lanes_max(float x, int n = WARP) {
    UNROLLED for (int mask = n / 2; mask; mask /= 2) x = fmaxf(x, shuffle_xor(x, mask));
    return x;
}

template <int N_THREADS> DEVICE float block_reduce(float x, bool is_max) {
    SHARED float results[N_THREADS / WARP];
    x = is_max ? lanes_max(x) : lanes_sum(x);
    sync_block();
    if (!lane_index()) results[warp_index()] = x;
    sync_block();
    x = results[0];
    UNROLLED for (int i = 1; i < N_THREADS / WARP; i++) {
        x = is_max ? fmaxf(x, results[i]) : x + results[i];
    }
    return x;
}

struct Normalizer {
    const float *x, *weight, *bias;
    float mean, factor;

    METHOD float operator[](uint32_t i) const {
        if (!weight) return x[i];
        const float y = (x[i] - mean) * factor * weight[i];
        return bias ? y + bias[i] : y;
    }
};

/* The whole block takes part. */
template <int N_THREADS>
DEVICE Normalizer normalize(const NormRecord &norm, const float *x, uint32_t n) {
    Normalizer result = {x, at<float>(norm.weight), at<float>(norm.bias), 0, 1};
    if (!norm.weight) return result;
    float sum = 0, squares = 0;
    if (norm.centered) {
        for (uint32_t i = thread_index(); i < n; i += N_THREADS) sum += x[i];
        result.mean = block_reduce<N_THREADS>(sum, false) / n;
    }
    for (uint32_t i = thread_index(); i < n; i += N_THREADS)
        squares = fmaf(x[i] - result.mean, x[i] - result.mean, squares);
    result.factor = 1 / sqrtf(block_reduce<N_THREADS>(squares, false) / n + norm.epsilon);
    return result;
}

/* Rounds four values to signed bytes. */
DEVICE uint32_t to_codes(float4 x, float top) {
    const float inverse = top > 1e-30f ? 127 / top : 0;
    return ((int)rintf(x.x * inverse) & 255) | ((int)rintf(x.y * inverse) & 255) << 8 |
           ((int)rintf(x.z * inverse) & 255) << 16 | (uint32_t)(int)rintf(x.w * inverse) << 24;
}

/* Puts each byte into the mantissa of 2^23, which is faster than a conversion. */
DEVICE float4 from_codes(uint32_t codes, float scale, float offset) {
    const uint32_t biased = codes ^ 0x80808080;
    float x[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        x[i] = fmaf(float_of(permute(biased, 0x4b000000, 0x7440 + i)) - 8388736, scale, offset);
    }
    return {x[0], x[1], x[2], x[3]};
}

DEVICE uint4 eight_halves(float4 a, float4 b) {
    return {to_halves(a.x, a.y), to_halves(a.z, a.w), to_halves(b.x, b.y), to_halves(b.z, b.w)};
}

DEVICE float largest(float4 x) {
    return fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)));
}

DEVICE float sigmoid(float x) {
    const float e = expf(-fabsf(x));
    return (x < 0 ? e : 1) / (e + 1);
}

DEVICE float gelu_tanh(float x) {
    return x * sigmoid(1.5957691216f * x * (1 + 0.044715f * x * x));
}

DEVICE float silu(float x) {
    return x * sigmoid(x);
}

DEVICE float softplus(float x) {
    return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
}
