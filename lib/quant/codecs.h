/* The functions that fill the weight-type table, and what the unpackers share. */
#pragma once

#include "quant/blocks.h"

typedef void Unpacker(Span *out, const void *blocks, size_t n_values);
typedef void Decoder(float *out, const void *blocks, size_t n_values);
typedef void Encoder(void *blocks, const float *values, size_t n_values);

Encoder qn_encode_f32, qn_encode_f16, qn_encode_bf16, qn_encode_q4_0, qn_encode_q4_1,
    qn_encode_q5_0, qn_encode_q5_1, qn_encode_q8_0, qn_encode_q4_k, qn_encode_q5_k, qn_encode_q6_k,
    qn_encode_q2_k, qn_encode_q3_k, qn_encode_iq4_nl, qn_encode_iq4_xs, qn_encode_mxfp4,
    qn_encode_iq3_s, qn_encode_iq3_xxs, qn_encode_iq2_s, qn_encode_iq2_xs, qn_encode_iq2_xxs;

Decoder qn_decode_f32, qn_decode_f16, qn_decode_bf16, qn_decode_f64, qn_decode_i8, qn_decode_i16,
    qn_decode_i32, qn_decode_i64;

Unpacker qn_unpack_q4_0, qn_unpack_q4_1, qn_unpack_q5_0, qn_unpack_q5_1, qn_unpack_q8_0,
    qn_unpack_iq4_nl, qn_unpack_mxfp4, qn_unpack_nvfp4, qn_unpack_q1_0, qn_unpack_q2_0,
    qn_unpack_q2_k, qn_unpack_q3_k, qn_unpack_q4_k, qn_unpack_q5_k, qn_unpack_q6_k,
    qn_unpack_iq4_xs, qn_unpack_tq1_0, qn_unpack_tq2_0;

Unpacker qn_unpack_iq2_xxs, qn_unpack_iq2_xs, qn_unpack_iq2_s, qn_unpack_iq3_xxs, qn_unpack_iq3_s,
    qn_unpack_iq1_s, qn_unpack_iq1_m;

/* Defines qn_unpack_NAME from the function body that follows, which fills `out` with span `j` of
 * block `b`. Spans are unrolled, so whatever depends on j alone is a constant. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define UNPACKER(name, Block, block_values)                                                        \
    static ALWAYS_INLINE void span_##name(Span *restrict out, const Block *restrict b,             \
                                          int j __attribute__((unused)));                          \
    void qn_unpack_##name(Span *out, const void *blocks, size_t n_values) {                        \
        const Block *b = blocks;                                                                   \
        for (size_t i = 0; i < n_values / (block_values); i++) {                                   \
            _Pragma("GCC unroll 8") for (int j = 0; j < (block_values) / SPAN; j++)                \
                span_##name(out++, &b[i], j);                                                      \
        }                                                                                          \
    }                                                                                              \
    static ALWAYS_INLINE void span_##name(Span *restrict out, const Block *restrict b,             \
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
