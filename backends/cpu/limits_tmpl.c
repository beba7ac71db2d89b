/* Loops that do nothing but read memory or multiply, as fast as this instruction set can. */
#include "kernels.h"
#include "vector.h"

enum { CHAINS = 12, ROUNDS = 1 << 20, PREFETCH_LEAD = 1024 };

/* Makes the compiler forget what a variable holds, and so keep the work that leads to it. */
#define OPAQUE(x) __asm__ volatile("" : "+m"(x))

static double read_peak(const uint8_t *data, size_t size, int streams) {
    /* Streams start at different places in a page, or they would compete for cache sets. */
    const size_t length = size / streams / 4096 * 4096 - 4096 / streams;
    vword seen = {0};
    for (size_t at = 0; at < length; at += CACHE_LINE)
        for (int s = 0; s < streams; s++) {
            __builtin_prefetch(data + s * length + at + PREFETCH_LEAD);
            seen |= (vword)load(data + s * length + at);
        }
    vword result = seen;
    OPAQUE(result);
    return (double)length * streams;
}

/* Each chain multiplies its neighbour's old sum, so that no product can be hoisted or loaded. */
static double int8_peak(void) {
    int8_t inputs[SPAN] = {0};
    vint seeds[CHAINS] = {0}, sums[CHAINS];
    OPAQUE(inputs);
    OPAQUE(seeds);
    UNROLLED for (int i = 0; i < CHAINS; i++) sums[i] = seeds[i];
#pragma GCC unroll 1
    for (int round = 0; round < ROUNDS; round += 8) {
        UNROLLED for (int repeat = 0; repeat < 8; repeat++) {
            UNROLLED for (int i = 0; i < CHAINS; i++) {
                sums[i] = dot_add(NARROW, sums[i], (vword)sums[(i + 1) % CHAINS], inputs, 0);
            }
        }
    }
    UNROLLED for (int i = 0; i < CHAINS; i++) seeds[i] = sums[i];
    OPAQUE(seeds);
    return 4.0 * LANES * CHAINS * ROUNDS;
}

static double f32_peak(void) {
    vfloat seeds[CHAINS] = {0}, sums[CHAINS];
    OPAQUE(seeds);
    UNROLLED for (int i = 0; i < CHAINS; i++) sums[i] = seeds[i];
    for (int round = 0; round < ROUNDS; round++) {
        UNROLLED for (int i = 0; i < CHAINS; i++) sums[i] = fused(seeds[0], seeds[1], sums[i]);
    }
    UNROLLED for (int i = 0; i < CHAINS; i++) seeds[i] = sums[i];
    OPAQUE(seeds);
    return (double)LANES * CHAINS * ROUNDS;
}

void FOR_ISA(qn_cpu_limits)(Kernels *k) {
    k->read_peak = read_peak;
    k->int8_peak = int8_peak;
    k->f32_peak = f32_peak;
}
