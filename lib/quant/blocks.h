/* The blocks of the quantized types, as files store them. Fields d, m and dmin are halves. */
#pragma once

#include "base/half.h"
#include "quant/types.h"

/* Defines BlockID, packed because a block may lie at any address. It also declares the functions
 * that UNPACKER (codecs.h) and PACKER (schemes.c) define, which every quantized type has to have.
 */
#define BLOCK(ID, ...)                                                                             \
    typedef struct __attribute__((packed, may_alias)) __VA_ARGS__ Block##ID;                       \
    WeightUnpacker qn_unpack_##ID;                                                                 \
    WeightEncoder qn_encode_##ID

// clang-format off
BLOCK(Q4_0,    { uint16_t d; uint8_t qs[16]; });
BLOCK(Q4_1,    { uint16_t d, m; uint8_t qs[16]; });
BLOCK(Q5_0,    { uint16_t d; uint32_t qh; uint8_t qs[16]; });
BLOCK(Q5_1,    { uint16_t d, m; uint32_t qh; uint8_t qs[16]; });
BLOCK(Q8_0,    { uint16_t d; int8_t qs[32]; });
BLOCK(IQ4_NL,  { uint16_t d; uint8_t qs[16]; });
BLOCK(MXFP4,   { uint8_t e, qs[16]; });
BLOCK(NVFP4,   { uint8_t sc[4], qs[32]; });
BLOCK(Q1_0,    { uint16_t d; uint32_t qs[4]; });
BLOCK(Q2_0,    { uint16_t d; uint8_t qs[16]; });

BLOCK(Q2_K,    { uint8_t sc[16], qs[64]; uint16_t d, dmin; });
BLOCK(Q3_K,    { uint8_t qh[32], qs[64], sc[12]; uint16_t d; });
BLOCK(Q4_K,    { uint16_t d, dmin; uint8_t sc[12], qs[128]; });
BLOCK(Q5_K,    { uint16_t d, dmin; uint8_t sc[12], qh[32], qs[128]; });
BLOCK(Q6_K,    { uint8_t ql[128], qh[64]; int8_t sc[16]; uint16_t d; });
BLOCK(IQ4_XS,  { uint16_t d, sh; uint8_t sc[4], qs[128]; });
BLOCK(TQ1_0,   { uint8_t qs[48], qh[4]; uint16_t d; });
BLOCK(TQ2_0,   { uint8_t qs[64]; uint16_t d; });

BLOCK(IQ2_XXS, { uint16_t d; struct __attribute__((packed)) { uint8_t q[4]; uint32_t w; } span[8]; });
BLOCK(IQ2_XS,  { uint16_t d, q[32]; uint8_t sc[8]; });
BLOCK(IQ2_S,   { uint16_t d; uint8_t q[32], signs[32], qh[8], sc[8]; });
BLOCK(IQ3_XXS, { uint16_t d; uint8_t q[64]; uint32_t w[8]; });
BLOCK(IQ3_S,   { uint16_t d; uint8_t q[64], qh[8], signs[32], sc[4]; });
BLOCK(IQ1_S,   { uint16_t d; uint8_t q[32]; uint16_t qh[8]; });
BLOCK(IQ1_M,   { uint8_t q[32], qh[16]; uint16_t sc[4]; });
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
