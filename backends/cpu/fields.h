/* Reading codes and scales from a panel's block, for each quantized type. The type is a
 * constant wherever these are called, so each call shrinks to a few instructions. */
#pragma once

#include "codebook.h"

/* A span of any type with each code in its own byte, which is worth making
 * when many rows will use it. It goes by a type id that files no longer use. */
#define EXPANDED ((TypeId)4)

typedef struct Expanded {
    vword codes[STEPS][PANEL_VECTORS];
} Expanded;

/* One group's, as floats. */
typedef struct Scales {
    vfloat scale[PANEL_VECTORS], min[PANEL_VECTORS];
} Scales;

#define pack_rows FOR_ISA(qn_cpu_pack_rows)
void pack_rows(const Panels *p, int first_row, const uint8_t *rows, int n_rows);

/* A span's words hold its codes in steps of four weights, one to a byte:
 *
 *   8 bits  step s is word s
 *   4 bits  word s % 4, low half first
 *   2 bits  word s / 4, lowest bits first
 *   1 bit   bit s of one word
 *   5 bits  as with 4, after a word that has the top bit of step s at bit s
 *   6 bits  three words hold three steps, and a fourth in their top two bits
 *   3 bits  pairs of steps, stored as one of 6 bits
 */
SIMD vword six_bit_step(Lanes l, size_t at, int s) {
    at += s / 4 * 12;
    if (s % 4 < 3) return bits(word(l, at + s % 4 * 4), 0, 6, 0);
    return bits(word(l, at), 6, 2, 0) | bits(word(l, at + 4), 6, 2, 2) |
           bits(word(l, at + 8), 6, 2, 4);
}

SIMD vword step_of(int n_bits, Lanes l, size_t at, int s) {
    switch (n_bits) {
    case 2: return bits(word(l, at + s / 4 * 4), s % 4 * 2, 2, 0);
    case 3: return bits(six_bit_step(l, at, s / 2), s % 2 * 3, 3, 0);
    case 4: return bits(word(l, at + s % 4 * 4), s / 4 * 4, 4, 0);
    case 5: return bits(word(l, at + 4 + s % 4 * 4), s / 4 * 4, 4, 0) | bits(word(l, at), s, 1, 4);
    case 6: return six_bit_step(l, at, s);
    default: return word(l, at + 4 * s);
    }
}

/* The ways that formats spread codes over bytes, for step s of span j. Packing reads them so from
 * a block that is transposed but not yet regrouped. */

SIMD vword wide_nibbles(Lanes l, int at, int j, int s) {
    return bits(word(l, at + j / 2 * 32 + 4 * s), j % 2 * 4, 4, 0);
}

SIMD vword two_bits(Lanes l, int at, int j, int s, int to) {
    return bits(word(l, at + j / 4 * 32 + 4 * s), j % 4 * 2, 2, to);
}

SIMD vword one_bit(Lanes l, int at, int j, int s, int to) {
    return bits(word(l, at + 4 * s), j, 1, to);
}

SIMD vword adjacent_pairs(Lanes l, int at, int j, int s) {
    const vword four = word(l, at + 8 * j + s / 4 * 4) >> s % 4 * 8 & 0xff;
    return (four | four << 6 | four << 12 | four << 18) & 0x03030303;
}

SIMD vword file_step(TypeId type, Lanes l, int j, int s) {
    switch (type) {
    case TYPE_NVFP4: return bits(word(l, 4 + 16 * j + s / 4 * 8 + s % 2 * 4), s / 2 % 2 * 4, 4, 0);
    case TYPE_Q1_0: return spread_four(word(l, 2 + 4 * j), 4 * s);
    case TYPE_Q2_0: return adjacent_pairs(l, 2, j, s);
    case TYPE_TQ2_0: return two_bits(l, 0, j, s, 0);
    case TYPE_Q2_K: return two_bits(l, 16, j, s, 0);
    case TYPE_Q3_K: return two_bits(l, 32, j, s, 0) | one_bit(l, 0, j, s, 2);
    case TYPE_Q4_K: return wide_nibbles(l, 16, j, s);
    case TYPE_Q5_K: return wide_nibbles(l, 48, j, s) | one_bit(l, 16, j, s, 4);
    case TYPE_Q6_K:
        return bits(word(l, j / 4 * 64 + j % 2 * 32 + 4 * s), j / 2 % 2 * 4, 4, 0) |
               two_bits(l, 128, j, s, 4);
    default: { /* Q5_0 and Q5_1 */
        const int at = layouts[type].codes_at;
        return step_of(4, l, at + 4, s) | spread_four(word(l, at), 4 * s) << 4;
    }
    }
}

/* A byte of TQ1_0 is a fraction in base 3, and multiplying it by three drops its first digit. So a
 * word holds a step for each digit. */
SIMD void stage_trits(Staged *out, Lanes l) {
    typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));
    typedef int8_t SignedBytes __attribute__((vector_size(4 * LANES)));
    static const struct {
        int first_step, apart, n_digits; /* word i starts at first_step + i */
    } parts[] = {{0, 8, 5}, {32, 4, 5}, {48, 1, 4}};
    UNROLLED for (int i = 0; i < 13; i++) {
        const int part = (i >= 8) + (i >= 12), n_digits = parts[part].n_digits;
        Bytes fractions = (Bytes)(word(l, 4 * i) ^ 0x80808080); /* for signed comparisons */
        UNROLLED for (int digit = 0; digit < n_digits; digit++) {
            const SignedBytes f = (SignedBytes)fractions;
            const int step = parts[part].first_step + i + digit * parts[part].apart;
            /* A true comparison is -1. */
            out->words[step / STEPS][step % STEPS][l.vector] =
                (vword)(-(f > 85 - 128) - (f > 170 - 128));
            fractions += fractions + fractions;
        }
    }
}

SIMD void stage(Staged *out, TypeId type, Lanes l) {
    if (type == TYPE_TQ1_0) stage_trits(out, l);
    if (stages_indexes(type)) stage_indexes(out, type, l);
}

SIMD vword offset_wide(vword codes) {
    return codes ^ WIDE_OFFSET * 0x01010101u;
}

/* Where the codes are bit fields, makes them those of span j, as if it were the block's first. */
SIMD Lanes move_to_span(TypeId type, Lanes l, size_t j) {
    l.block += j * 4 * layouts[type].bits * PANEL;
    return l;
}

/* Step s of span j, plus the layout's offset. `l` has been moved to that span. */
SIMD vword field_codes(TypeId type, Lanes l, size_t j, int s) {
    static const int8_t fp4_plus_16[] = {16, 17, 18, 19, 20, 22, 24, 28,
                                         16, 15, 14, 13, 12, 10, 8,  4};
    if (type == EXPANDED) return word(l, 4 * s);
    if (type == TYPE_TQ1_0) return l.staged->words[j][s][l.vector];
    const Layout *layout = &layouts[type];
    if (type == TYPE_Q1_0) return bits(word(l, layout->codes_at), s, 1, 1);
    const vword step = step_of(layout->bits, l, layout->codes_at, s);
    if (type == TYPE_MXFP4 || type == TYPE_NVFP4) return look_up(fp4_plus_16, step);
    if (layout->reach != WIDE) return step;
    return offset_wide(type == TYPE_Q8_0 ? step : look_up(qn_iq4_codes, step));
}

/* Makes sure that `steps` has step s. It is called for each step in turn. */
SIMD void read_step(vword steps[STEPS], TypeId type, Lanes l, size_t j, int s) {
    if (has_codebook(type))
        codebook_codes(steps, type, l, j, s);
    else
        steps[s] = field_codes(type, l, j, s);
}

/* Q4_K's and Q5_K's six-bit scale (which = 0) or min (1) of span j. */
SIMD vfloat k_scale(Lanes l, int which, int j) {
    const vword own = word(l, 4 + 4 * which);
    const vword four =
        j < 4 ? bits(own, 0, 6, 0) : bits(word(l, 12), 4 * which, 4, 0) | bits(own, 6, 2, 4);
    return unsigned_byte(four, j % 4);
}

SIMD vfloat q3_k_scale(Lanes l, int g) {
    const vword low = bits(word(l, 96 + g / 4 % 2 * 4), g / 8 * 4, 4, 0);
    return unsigned_byte(low | bits(word(l, 104), g / 4 * 2, 2, 4), g % 4) - 32;
}

SIMD vfloat iq4_xs_scale(Lanes l, int j) {
    const vword low = word(l, 4) >> 4 * j & 15, high = load_u16(field(l, 2, 2)) >> 2 * j & 3;
    return to_float((vint)(low | high << 4) - 32);
}

/* 2^(e - 128), which is subnormal for the two lowest e. */
SIMD vfloat mxfp4_scale(Lanes l) {
    const vint e = load_i8(field(l, 0, 1)) & 0xff;
    return choose(e < 2, (vfloat)((e + 1) << 21), (vfloat)((vword)(e - 1) << 23));
}

/* Half of an unsigned E4M3, whose NaN stands for 0. */
SIMD vfloat nvfp4_scale(Lanes l, int g) {
    const vint stored = (vint)(word(l, 0) >> 8 * g & 0xff), e4m3 = stored & 0x7f;
    const vfloat normal = (vfloat)((e4m3 << 20) + ((127 - 8) << 23));
    return (vfloat)((vint)choose(e4m3 < 8, to_float(e4m3) * 0x1p-10f, normal) & (stored != 0x7f));
}

/* The scale of a block's group g. */
SIMD vfloat group_scale(TypeId type, Lanes l, int g) {
    if (has_codebook(type)) return codebook_scale(type, l, g);
    switch (type) {
    case TYPE_NVFP4: return nvfp4_scale(l, g);
    case TYPE_TQ1_0: return half(l, 52);
    case TYPE_TQ2_0: return half(l, 64);
    case TYPE_IQ4_XS: return half(l, 0) * iq4_xs_scale(l, g);
    case TYPE_MXFP4: return mxfp4_scale(l);
    case TYPE_Q2_K: return half(l, 80) * to_float((vint)(word(l, g / 4 * 4) >> g % 4 * 8 & 15));
    case TYPE_Q3_K: return half(l, 108) * q3_k_scale(l, g);
    case TYPE_Q4_K:
    case TYPE_Q5_K: return half(l, 0) * k_scale(l, 0, g);
    case TYPE_Q6_K:
        return half(l, 208) * to_float((vint)(word(l, 192 + g / 4 * 4) << (24 - g % 4 * 8)) >> 24);
    default: return half(l, 0);
    }
}

SIMD vfloat group_min(TypeId type, Lanes l, int g) {
    switch (type) {
    case TYPE_Q2_K:
        return -half(l, 82) * to_float((vint)(word(l, g / 4 * 4) >> (g % 4 * 8 + 4) & 15));
    case TYPE_Q4_K:
    case TYPE_Q5_K: return -half(l, 2) * k_scale(l, 1, g);
    default: return half(l, 2);
    }
}

/* Weight i of a block of floats. */
SIMD vfloat float_weight(TypeId type, Lanes l, int i) {
    if (type == TYPE_F16) return half(l, 2 * i);
    if (type == TYPE_F32) return (vfloat)word(l, 4 * i);
    const vword pair = word(l, i / 2 * 4);
    return (vfloat)(i % 2 ? pair & 0xffff0000 : pair << 16);
}
