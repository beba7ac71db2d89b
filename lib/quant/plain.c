/* The types that store each value by itself. */
#include "quant/codecs.h"

// NOLINTBEGIN(bugprone-macro-parentheses)
#define DECODER(ID, Stored, widen)                                                                 \
    void qn_decode_##ID(float *out, const void *blocks, size_t n_values) {                         \
        for (size_t i = 0; i < n_values; i++) {                                                    \
            Stored value;                                                                          \
            memcpy(&value, (const uint8_t *)blocks + i * sizeof(value), sizeof(value));            \
            out[i] = widen(value);                                                                 \
        }                                                                                          \
    }
// NOLINTEND(bugprone-macro-parentheses)

/* Equals f16_to_f32(), but has no branch, so a loop over it becomes vector code. */
static inline float widen_f16(uint16_t half) {
    const int32_t rest = half & 0x7fff, tiny = -(rest < 0x400), special = -(rest >= 0x7c00);
    const uint32_t normal = (rest << 13) + (112 << 23) + (special & 112 << 23);
    const uint32_t bits = (tiny & f32_bits((float)rest * 0x1p-24f)) | (~tiny & normal);
    return f32_from_bits((uint32_t)(half & 0x8000) << 16 | bits);
}

DECODER(F32, float, (float))
DECODER(F16, uint16_t, widen_f16)
DECODER(BF16, uint16_t, bf16_to_f32)
DECODER(F64, double, (float))
DECODER(I8, int8_t, (float))
DECODER(I16, int16_t, (float))
DECODER(I32, int32_t, (float))
DECODER(I64, int64_t, (float))

/* Equals f32_to_f16() for numbers that stay finite, and has no branch either. */
static inline uint16_t narrow_f16(float value) {
    const uint32_t bits = f32_bits(value), rest = bits & 0x7fffffff;
    const uint32_t tiny = -(uint32_t)((int32_t)rest < 113 << 23);
    const uint32_t subnormal = f32_bits(f32_from_bits(rest) + 0.5f) - f32_bits(0.5f);
    const uint32_t normal = (rest + 0xfff + (rest >> 13 & 1) - (112 << 23)) >> 13;
    return (uint16_t)((bits >> 16 & 0x8000) | (tiny & subnormal) | (~tiny & normal));
}

#define ENCODER(ID, Stored, narrow)                                                                \
    void qn_encode_##ID(void *blocks, const float *values, size_t n_values) {                      \
        for (size_t i = 0; i < n_values; i++) {                                                    \
            const Stored value = narrow(values[i]);                                                \
            memcpy((uint8_t *)blocks + i * sizeof(value), &value, sizeof(value));                  \
        }                                                                                          \
    }

ENCODER(F32, float, (float))
ENCODER(F16, uint16_t, narrow_f16)
ENCODER(BF16, uint16_t, f32_to_bf16)
