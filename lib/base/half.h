/* The 16-bit float formats. Narrowing rounds to nearest, ties to even, as the hardware does. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline uint32_t f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof(bits));
    return bits;
}

static inline float f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

static inline float f16_to_f32(uint16_t half) {
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest < 0x400) return f32_from_bits(sign | f32_bits((float)rest * 0x1p-24f));
    const uint32_t rebias = rest < 0x7c00 ? 127 - 15 : 255 - 31;
    return f32_from_bits(sign | ((rest << 13) + (rebias << 23)));
}

static inline uint16_t f32_to_f16(float value) {
    const uint32_t bits = f32_bits(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
    if (rest > 0x7f800000) return (uint16_t)(sign | 0x7e00 | (rest >> 13 & 0x3ff));
    if (rest >= f32_bits(65520.0f)) return (uint16_t)(sign | 0x7c00);
    /* Floats next to 0.5 are spaced like subnormal halves, so the addition does the rounding. */
    if (rest < f32_bits(0x1p-14f))
        return (uint16_t)(sign | (f32_bits(f32_from_bits(rest) + 0.5f) - f32_bits(0.5f)));
    const uint32_t rounded = rest + 0xfff + (rest >> 13 & 1);
    return (uint16_t)(sign | (rounded - ((127u - 15) << 23)) >> 13);
}

static inline float bf16_to_f32(uint16_t half) {
    return f32_from_bits((uint32_t)half << 16);
}

static inline uint16_t f32_to_bf16(float value) {
    const uint32_t bits = f32_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
