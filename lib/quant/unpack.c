/* Unpackers for the types whose codes are bit fields. `h` counts the halves of a span. */
#include "quant/codecs.h"
#include "quant/e4m3.h"

const int8_t qn_iq4_codes[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
const int8_t qn_fp4_codes[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

typedef uint64_t Words __attribute__((vector_size(16)));

static inline void set_codes(Span *out, int h, Bytes codes) {
    store_bytes(out->code + 16 * h, codes);
}

/* The same bit field of sixteen bytes. */
static inline Bytes fields(const uint8_t *from, int first, int n) {
    return (Bytes)((Words)load_bytes(from) >> first) & (uint8_t)((1 << n) - 1);
}

/* Sixteen bits, each moved to bit `place` of its own byte. */
static inline Bytes bit_plane(uint32_t bits, int h, int place) {
    return (Bytes)((Words){spread_bits(bits >> 16 * h), spread_bits(bits >> (16 * h + 8))}
                   << place);
}

/* The low nibbles of n bytes come first, then their high nibbles. */
static inline void look_up_nibbles(int8_t *restrict codes, const uint8_t *qs, int n,
                                   const int8_t *table) {
#pragma GCC unroll 16
    for (int i = 0; i < n; i++) {
        codes[i] = table[qs[i] & 15];
        codes[i + n] = table[qs[i] >> 4];
    }
}

/* Small blocks */

UNPACKER(Q4_0, 32) {
    for (int h = 0; h < 2; h++) set_codes(out, h, fields(b->qs, 4 * h, 4) - 8);
    set_scale(out, f16_to_f32(b->d), 0);
}

UNPACKER(Q4_1, 32) {
    for (int h = 0; h < 2; h++) set_codes(out, h, fields(b->qs, 4 * h, 4));
    set_scale(out, f16_to_f32(b->d), f16_to_f32(b->m));
}

UNPACKER(Q5_0, 32) {
    for (int h = 0; h < 2; h++)
        set_codes(out, h, (fields(b->qs, 4 * h, 4) | bit_plane(b->qh, h, 4)) - 16);
    set_scale(out, f16_to_f32(b->d), 0);
}

UNPACKER(Q5_1, 32) {
    for (int h = 0; h < 2; h++) set_codes(out, h, fields(b->qs, 4 * h, 4) | bit_plane(b->qh, h, 4));
    set_scale(out, f16_to_f32(b->d), f16_to_f32(b->m));
}

UNPACKER(Q8_0, 32) {
    memcpy(out->code, b->qs, SPAN);
    set_scale(out, f16_to_f32(b->d), 0);
}

UNPACKER(IQ4_NL, 32) {
    look_up_nibbles(out->code, b->qs, 16, qn_iq4_codes);
    set_scale(out, f16_to_f32(b->d), 0);
}

UNPACKER(MXFP4, 32) {
    look_up_nibbles(out->code, b->qs, 16, qn_fp4_codes);
    /* 2^(e - 128), the first two of which are subnormal. */
    set_scale(out, f32_from_bits(b->e < 2 ? 0x200000u << b->e : (b->e - 1u) << 23), 0);
}

static inline float nvfp4_scale(uint8_t stored) {
    return stored == 0x7f ? 0 : e4m3_scale(stored & 0x7f);
}

UNPACKER(NVFP4, 64) {
    for (int h = 0; h < 2; h++) {
        look_up_nibbles(out->code + 16 * h, b->qs + 16 * j + 8 * h, 8, qn_fp4_codes);
        set_half_scale(out, h, nvfp4_scale(b->sc[2 * j + h]), 0);
    }
}

UNPACKER(Q1_0, 128) {
    for (int h = 0; h < 2; h++) set_codes(out, h, bit_plane(b->qs[j], h, 1) - 1);
    set_scale(out, f16_to_f32(b->d), 0);
}

/* Each of the sixteen 2-bit fields of four bytes in its own byte. */
static inline Bytes spread_pairs(const uint8_t *qs) {
    typedef uint32_t Quads __attribute__((vector_size(16)));
    const Quads bytes = {qs[0], qs[1], qs[2], qs[3]}, nibbles = bytes | bytes << 12;
    return (Bytes)(nibbles | nibbles << 6) & 3;
}

UNPACKER(Q2_0, 64) {
    for (int h = 0; h < 2; h++) set_codes(out, h, spread_pairs(b->qs + 8 * j + 4 * h) - 1);
    set_scale(out, f16_to_f32(b->d), 0);
}

/* Blocks of 256 */

static inline Bytes two_bits(const uint8_t *from, int j, int h) {
    return fields(from + 32 * (j / 4) + 16 * h, 2 * (j % 4), 2);
}

static inline Bytes one_bit(const uint8_t *from, int j, int h) {
    return fields(from + 16 * h, j, 1);
}

static inline Bytes four_bits(const uint8_t *from, int j, int h) {
    return fields(from + 32 * (j / 2) + 16 * h, 4 * (j % 2), 4);
}

UNPACKER(Q2_K, 256) {
    for (int h = 0; h < 2; h++) {
        const int sc = b->sc[2 * j + h];
        set_codes(out, h, two_bits(b->qs, j, h));
        set_half_scale(out, h, f16_to_f32(b->d) * (sc & 15), -(f16_to_f32(b->dmin) * (sc >> 4)));
    }
}

UNPACKER(Q3_K, 256) {
    for (int h = 0; h < 2; h++) {
        const int g = 2 * j + h, low = bit_field(b->sc[g % 8], 4 * (g / 8), 4);
        const int high = bit_field(b->sc[8 + g % 4], 2 * (g / 4), 2);
        set_codes(out, h, (two_bits(b->qs, j, h) | one_bit(b->qh, j, h) << 2) - 4);
        set_half_scale(out, h, f16_to_f32(b->d) * (low + 16 * high - 32), 0);
    }
}

/* Q4_K and Q5_K keep eight 6-bit scales and eight 6-bit mins in twelve bytes. */
static inline void set_k_scale(Span *out, uint16_t d, uint16_t dmin, const uint8_t *sc, int j) {
    const int scale = j < 4 ? sc[j] & 63 : (sc[j + 4] & 15) | sc[j - 4] >> 6 << 4;
    const int min = j < 4 ? sc[j + 4] & 63 : sc[j + 4] >> 4 | sc[j] >> 6 << 4;
    set_scale(out, f16_to_f32(d) * scale, -(f16_to_f32(dmin) * min));
}

UNPACKER(Q4_K, 256) {
    for (int h = 0; h < 2; h++) set_codes(out, h, four_bits(b->qs, j, h));
    set_k_scale(out, b->d, b->dmin, b->sc, j);
}

UNPACKER(Q5_K, 256) {
    for (int h = 0; h < 2; h++)
        set_codes(out, h, four_bits(b->qs, j, h) | one_bit(b->qh, j, h) << 4);
    set_k_scale(out, b->d, b->dmin, b->sc, j);
}

UNPACKER(Q6_K, 256) {
    for (int h = 0; h < 2; h++) {
        const Bytes low = fields(b->ql + 64 * (j / 4) + 32 * (j % 2) + 16 * h, 4 * (j / 2 % 2), 4);
        set_codes(out, h, (low | two_bits(b->qh, j, h) << 4) - 32);
        set_half_scale(out, h, f16_to_f32(b->d) * b->sc[2 * j + h], 0);
    }
}

UNPACKER(IQ4_XS, 256) {
    const int scale = bit_field(b->sc[j / 2], 4 * (j % 2), 4) + 16 * bit_field(b->sh, 2 * j, 2);
    look_up_nibbles(out->code, b->qs + 16 * j, 16, qn_iq4_codes);
    set_scale(out, f16_to_f32(b->d) * (scale - 32), 0);
}

/* A byte of TQ1_0 is a base-3 fraction, and multiplying it by three drops its first digit. */
static inline Bytes tq1_fractions(const BlockTQ1_0 *b, int g) {
    static const uint8_t powers[] = {1, 3, 9, 27, 81};
    static const Bytes last_powers = {1, 1, 1, 1, 3, 3, 3, 3, 9, 9, 9, 9, 27, 27, 27, 27};
    if (g < 10) return load_bytes(b->qs + 16 * (g % 2)) * powers[g / 2];
    if (g < 15) return load_bytes(b->qs + 32) * powers[g - 10];
    uint8_t last[16];
    for (int i = 0; i < 16; i += 4) memcpy(last + i, b->qh, 4);
    return load_bytes(last) * last_powers;
}

UNPACKER(TQ1_0, 256) {
    for (int h = 0; h < 2; h++) {
        const Bytes fractions = tq1_fractions(b, 2 * j + h);
        /* A true comparison is -1. */
        set_codes(out, h, (Bytes)(fractions < 86) - (Bytes)(fractions > 170));
    }
    set_scale(out, f16_to_f32(b->d), 0);
}

UNPACKER(TQ2_0, 256) {
    for (int h = 0; h < 2; h++) set_codes(out, h, two_bits(b->qs, j, h) - 1);
    set_scale(out, f16_to_f32(b->d), 0);
}
