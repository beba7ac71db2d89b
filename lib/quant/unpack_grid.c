/* Unpackers for the types whose codes come from a codebook, eight weights at a time. `l` counts
 * the eights of a span. */
#include "quant/codecs.h"
#include "quant/grids.h"

#define ONES UINT64_C(0x0101010101010101)

/* Levels that start at 0 and lie two bits apart, each moved to its own byte. */
static inline uint64_t levels_of_2(uint64_t entry) {
    entry = (entry | entry << 24) & 0x000000ff000000ff;
    entry = (entry | entry << 12) & 0x000f000f000f000f;
    return (entry | entry << 6) & 3 * ONES;
}

/* The same for two entries of three-bit levels. */
static inline uint64_t levels_of_3(uint64_t first, uint64_t second) {
    uint64_t both = first | second << 32;
    both = (both | both << 10) & 0x003f003f003f003f;
    return (both | both << 5) & 7 * ONES;
}

/* The magnitudes are 8, 25 and 43. */
static inline uint64_t iq2_magnitudes(uint16_t entry) {
    const uint64_t levels = levels_of_2(entry);
    return 8 * ONES + 17 * levels + (levels >> 1 & ONES);
}

/* Seven sign bits, and an eighth that makes their number even. */
static inline uint8_t even_signs(int seven) {
    return (uint8_t)(seven | __builtin_parity(seven) << 7);
}

/* No magnitude is zero, so negating one carries nothing into its neighbour. */
static inline void set_signed(Span *out, int l, uint64_t magnitudes, uint8_t signs) {
    const uint64_t negative = spread_bits(signs), codes = (magnitudes ^ negative * 255) + negative;
    memcpy(out->code + 8 * l, &codes, 8);
}

/* Levels 0, 1 and 2 mean -8, 0 and 8, and all eight are moved up or down by one. The sum is formed
 * around 128, where it cannot borrow. */
static inline void set_shifted(Span *out, int l, int index, int down) {
    const uint64_t lowest = (128 - 7 - 2 * (uint64_t)down) * ONES;
    const uint64_t codes = (lowest + 8 * levels_of_2(qn_grid_iq1[index])) ^ 128 * ONES;
    memcpy(out->code + 8 * l, &codes, 8);
}

static inline float odd_scale(uint16_t d, int s, float unit) {
    return f16_to_f32(d) * unit * (2 * s + 1);
}

static inline void set_iq2_scales(Span *out, uint16_t d, uint8_t both) {
    for (int h = 0; h < 2; h++)
        set_half_scale(out, h, odd_scale(d, bit_field(both, 4 * h, 4), 0.125f), 0);
}

UNPACKER(IQ2_XXS, 256) {
    const uint32_t w = b->span[j].w;
    for (int l = 0; l < 4; l++)
        set_signed(out, l, iq2_magnitudes(qn_grid_iq2_xxs[b->span[j].q[l]]),
                   even_signs(bit_field(w, 7 * l, 7)));
    set_scale(out, odd_scale(b->d, bit_field(w, 28, 4), 0.125f), 0);
}

UNPACKER(IQ2_XS, 256) {
    for (int l = 0; l < 4; l++) {
        const int q = b->q[4 * j + l];
        set_signed(out, l, iq2_magnitudes(qn_grid_iq2_xs[q & 511]), even_signs(q >> 9));
    }
    set_iq2_scales(out, b->d, b->sc[j]);
}

UNPACKER(IQ2_S, 256) {
    for (int l = 0; l < 4; l++) {
        const int index = b->q[4 * j + l] | bit_field(b->qh[j], 2 * l, 2) << 8;
        set_signed(out, l, iq2_magnitudes(qn_grid_iq2_s[index]), b->signs[4 * j + l]);
    }
    set_iq2_scales(out, b->d, b->sc[j]);
}

UNPACKER(IQ3_XXS, 256) {
    for (int l = 0; l < 4; l++) {
        const uint8_t *q = b->q + 8 * j + 2 * l;
        const uint64_t levels = levels_of_3(qn_grid_iq3_xxs[q[0]], qn_grid_iq3_xxs[q[1]]);
        /* 4, 12, 20 and so on, but the last is 62. */
        const uint64_t magnitudes = 4 * ONES + 8 * levels + ((levels + ONES) >> 2 & 2 * ONES);
        set_signed(out, l, magnitudes, even_signs(bit_field(b->w[j], 7 * l, 7)));
    }
    set_scale(out, odd_scale(b->d, bit_field(b->w[j], 28, 4), 0.25f), 0);
}

UNPACKER(IQ3_S, 256) {
    for (int l = 0; l < 4; l++) {
        const int first = b->q[8 * j + 2 * l] | bit_field(b->qh[j], 2 * l, 1) << 8;
        const int second = b->q[8 * j + 2 * l + 1] | bit_field(b->qh[j], 2 * l + 1, 1) << 8;
        const uint64_t levels = levels_of_3(qn_grid_iq3_s[first], qn_grid_iq3_s[second]);
        set_signed(out, l, 2 * levels + ONES, b->signs[4 * j + l]);
    }
    set_scale(out, odd_scale(b->d, bit_field(b->sc[j / 2], 4 * (j % 2), 4), 1), 0);
}

UNPACKER(IQ1_S, 256) {
    const int high = b->qh[j];
    for (int l = 0; l < 4; l++)
        set_shifted(out, l, b->q[4 * j + l] | bit_field(high, 3 * l, 3) << 8, high >> 15);
    set_scale(out, odd_scale(b->d, bit_field(high, 12, 3), 0.125f), 0);
}

UNPACKER(IQ1_M, 256) {
    uint16_t d = 0;
    for (int i = 0; i < 4; i++) d |= b->sc[i] >> 12 << 4 * i;
    for (int l = 0; l < 4; l++) {
        const int high = bit_field(b->qh[2 * j + l / 2], 4 * (l % 2), 4);
        set_shifted(out, l, b->q[4 * j + l] | (high & 7) << 8, high >> 3);
    }
    for (int h = 0; h < 2; h++) {
        const int s = bit_field(b->sc[j / 2], 3 * (2 * (j % 2) + h), 3);
        set_half_scale(out, h, odd_scale(d, s, 0.125f), 0);
    }
}
