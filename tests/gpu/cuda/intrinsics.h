/* Stands in for backends/cuda/kernels/intrinsics.cuh, which says what each function does. */
#pragma once

#include <math.h>
#include <string.h>

#include "base/half.h"
#include "fibers.h"

#define DEVICE static inline
#define METHOD
#define SHARED static
#define UNROLLED
#define ROLLED

#define KERNEL(name, Job, threads, blocks)                                                         \
    static void kernel_##name(const Push &push, const Job &job);                                   \
    static HostKernel host_##name = {                                                              \
        [](const void *p, const void *j) { kernel_##name(*(const Push *)p, *(const Job *)j); },    \
        sizeof(Job), 48 << 10, #name};                                                             \
    extern "C" const CudaKernel qn_cuda_##name = {&host_##name, threads};                          \
    static void kernel_##name([[maybe_unused]] const Push &push, const Job &job)

/* As aligned as on the device, so that UBSan finds a load that would fault there. */
struct alignas(8) float2 {
    float x, y;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(8) uint2 {
    uint32_t x, y;
};

struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

DEVICE void sincospif(float x, float *sine, float *cosine) {
    *sine = (float)sin(M_PI * x);
    *cosine = (float)cos(M_PI * x);
}

DEVICE uint32_t thread_index() {
    return place.thread;
}

DEVICE uint32_t block_index() {
    return place.block;
}

DEVICE uint8_t *shared_memory() {
    return place.shared;
}

DEVICE void sync_warp() {
    meet_warp();
}

DEVICE float shuffle_xor(float x, int mask) {
    own_offer()->floats[0] = x;
    return meet_warp()[place.thread % 32 ^ mask].floats[0];
}

DEVICE uint32_t atomic_add(uint32_t *to, uint32_t x) {
    return (*to += x) - x;
}

DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}

DEVICE uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
    const uint64_t bytes = (uint64_t)b << 32 | a;
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 15) & 255) << 8 * i;
    return result;
}

DEVICE uint32_t bits_of(float x) {
    return f32_bits(x);
}

DEVICE float float_of(uint32_t bits) {
    return f32_from_bits(bits);
}

DEVICE float from_half(uint32_t bits) {
    return f16_to_f32((uint16_t)bits);
}

DEVICE uint32_t to_halves(float low, float high) {
    return f32_to_f16(low) | (uint32_t)f32_to_f16(high) << 16;
}

template <typename T> DEVICE T load_constant(const uint8_t *from) {
    return *(const T *)from;
}

/* A read, so that ASan checks the address. */
DEVICE void prefetch(const uint8_t *from) {
    (void)*(const volatile uint8_t *)from;
}

/* The lanes read before any goes on, since the rows may change after that. */
DEVICE uint4 gather_matrices(const uint8_t *row, bool transposed) {
    *(uint4 *)own_offer() = *(const uint4 *)row;
    const Offer *rows = meet_warp();
    const uint32_t r = place.thread % 32 / 4, c = place.thread % 4;
    uint32_t m[4];
    for (int i = 0; i < 4; i++, rows += 8)
        m[i] = transposed ? rows[2 * c].halves[r] | (uint32_t)rows[2 * c + 1].halves[r] << 16
                          : rows[r].halves[2 * c] | (uint32_t)rows[r].halves[2 * c + 1] << 16;
    return {m[0], m[1], m[2], m[3]};
}

DEVICE uint4 load_matrices(const uint8_t *row) {
    return gather_matrices(row, false);
}

DEVICE uint4 load_transposed(const uint8_t *row) {
    return gather_matrices(row, true);
}

DEVICE void multiply_add(float4 &c, uint4 a, uint32_t left, uint32_t right) {
    const uint32_t words[6] = {a.x, a.z, a.y, a.w, left, right}; /* the top, the bottom, and B */
    float *own = own_offer()->floats, sums[4] = {c.x, c.y, c.z, c.w};
    for (int i = 0; i < 12; i++) own[i] = from_half(words[i / 2] >> 16 * (i % 2));
    const Offer *lanes = meet_warp();
    const Offer *row = lanes + place.thread % 32 / 4 * 4, *columns = lanes + place.thread % 4 * 8;
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 16; k++)
            sums[i] +=
                row[k / 4].floats[i / 2 * 4 + k % 4] * columns[i % 2 * 4 + k / 4].floats[8 + k % 4];
    c = {sums[0], sums[1], sums[2], sums[3]};
}
