/* The functions of the plain types, and what the unpackers share. */
#pragma once

#include "quant/blocks.h"

WeightEncoder qn_encode_F32, qn_encode_F16, qn_encode_BF16;
WeightDecoder qn_decode_F32, qn_decode_F16, qn_decode_BF16, qn_decode_F64, qn_decode_I8,
    qn_decode_I16, qn_decode_I32, qn_decode_I64;

/* Defines qn_unpack_ID from the function body that follows, which fills `out` with span `j` of
 * block `b`. Spans are unrolled, so whatever depends on j alone is a constant. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define UNPACKER(ID, block_values)                                                                 \
    static ALWAYS_INLINE void span_##ID(Span *restrict out, const Block##ID *restrict b,           \
                                        int j __attribute__((unused)));                            \
    void qn_unpack_##ID(Span *out, const void *blocks, size_t n_values) {                          \
        const Block##ID *b = blocks;                                                               \
        for (size_t i = 0; i < n_values / (block_values); i++) {                                   \
            _Pragma("GCC unroll 8") for (int j = 0; j < (block_values) / SPAN; j++)                \
                span_##ID(out++, &b[i], j);                                                        \
        }                                                                                          \
    }                                                                                              \
    static ALWAYS_INLINE void span_##ID(Span *restrict out, const Block##ID *restrict b,           \
                                        int j __attribute__((unused)))
// NOLINTEND(bugprone-macro-parentheses)

/* For half h of a span. */
static inline void set_half_scale(Span *out, int h, float scale, float min) {
    out->scale[h] = scale;
    out->min[h] = min;
}

static inline void set_scale(Span *out, float scale, float min) {
    for (int h = 0; h < 2; h++) set_half_scale(out, h, scale, min);
}

/* Byte i of the result is bit i of `bits`. */
static inline uint64_t spread_bits(uint8_t bits) {
    const uint64_t ones = 0x0101010101010101;
    return ((bits * ones & 0x8040201008040201) + 0x7f * ones) >> 7 & ones;
}
