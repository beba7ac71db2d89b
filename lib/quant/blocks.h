/* The blocks of the quantized types, as files store them. Fields d, m and dmin are halves. */
#pragma once

#include "base/half.h"
#include "quant/types.h"

/* Packed, because a block may lie at any address. */
#define BLOCK typedef struct __attribute__((packed, may_alias))

// clang-format off
BLOCK { uint16_t d; uint8_t qs[16]; } BlockQ4_0, BlockIQ4_NL;
BLOCK { uint16_t d, m; uint8_t qs[16]; } BlockQ4_1;
BLOCK { uint16_t d; uint32_t qh; uint8_t qs[16]; } BlockQ5_0;
BLOCK { uint16_t d, m; uint32_t qh; uint8_t qs[16]; } BlockQ5_1;
BLOCK { uint16_t d; int8_t qs[32]; } BlockQ8_0;
BLOCK { uint8_t e, qs[16]; } BlockMXFP4;
BLOCK { uint8_t sc[4], qs[32]; } BlockNVFP4;
BLOCK { uint16_t d; uint32_t qs[4]; } BlockQ1_0;
BLOCK { uint16_t d; uint8_t qs[16]; } BlockQ2_0;

BLOCK { uint8_t sc[16], qs[64]; uint16_t d, dmin; } BlockQ2_K;
BLOCK { uint8_t qh[32], qs[64], sc[12]; uint16_t d; } BlockQ3_K;
BLOCK { uint16_t d, dmin; uint8_t sc[12], qs[128]; } BlockQ4_K;
BLOCK { uint16_t d, dmin; uint8_t sc[12], qh[32], qs[128]; } BlockQ5_K;
BLOCK { uint8_t ql[128], qh[64]; int8_t sc[16]; uint16_t d; } BlockQ6_K;
BLOCK { uint16_t d, sh; uint8_t sc[4], qs[128]; } BlockIQ4_XS;
BLOCK { uint8_t qs[48], qh[4]; uint16_t d; } BlockTQ1_0;
BLOCK { uint8_t qs[64]; uint16_t d; } BlockTQ2_0;

BLOCK { uint16_t d; struct __attribute__((packed)) { uint8_t q[4]; uint32_t w; } span[8]; } BlockIQ2_XXS;
BLOCK { uint16_t d, q[32]; uint8_t sc[8]; } BlockIQ2_XS;
BLOCK { uint16_t d; uint8_t q[32], signs[32], qh[8], sc[8]; } BlockIQ2_S;
BLOCK { uint16_t d; uint8_t q[64]; uint32_t w[8]; } BlockIQ3_XXS;
BLOCK { uint16_t d; uint8_t q[64], qh[8], signs[32], sc[4]; } BlockIQ3_S;
BLOCK { uint16_t d; uint8_t q[32]; uint16_t qh[8]; } BlockIQ1_S;
BLOCK { uint8_t q[32], qh[16]; uint16_t sc[4]; } BlockIQ1_M;
// clang-format on

#undef BLOCK

/* The n bits of x that start at bit `first`. */
static inline int bit_field(uint32_t x, int first, int n) {
    return (int)(x >> first & ((1u << n) - 1));
}

/* Sixteen codes. Every CPU that we run on has registers of this size. */
typedef uint8_t Bytes __attribute__((vector_size(16)));

static inline Bytes load_bytes(const void *from) {
    Bytes bytes;
    memcpy(&bytes, from, sizeof(bytes));
    return bytes;
}

static inline void store_bytes(void *to, Bytes bytes) {
    memcpy(to, &bytes, sizeof(bytes));
}
