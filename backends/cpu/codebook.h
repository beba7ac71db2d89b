/* Reading the types whose codes come from a codebook: IQ1, IQ2 and IQ3.
 *
 * Their panels keep the file's indexes, so they are no larger than the file, and each use looks the
 * entries up. One load then gives a lane its four or eight weights, and signs are applied to a
 * whole vector at once. */
#pragma once

#include "grids.h"
#include "lanes.h"

/* Span j has the low bytes of its indexes at indexes_at + j * index_stride, and its signs likewise.
 *
 * A word of signs has that of step s at bit sign_bit(s) of each byte. Some types store seven signs
 * of eight, and the parity gives the last. The word's top four bits, where those last would lie,
 * then hold something else: a scale, or in IQ2_XS the ninth bits of the indexes. */
typedef struct Codebook {
    GridId grid;
    int size, weights; /* entries; and weights in each */
    int indexes_at, index_stride, signs_at, sign_stride;
    bool seven_signs;
} Codebook;

// clang-format off
static const Codebook codebooks[N_TYPE_IDS] = {
    /*                 grid          size  weights  indexes  signs */
    [TYPE_IQ1_S]   = { GRID_IQ1,     2048, 8,       2, 4,    0,  0, false },
    [TYPE_IQ1_M]   = { GRID_IQ1,     2048, 8,       0, 4,    0,  0, false },
    [TYPE_IQ2_XXS] = { GRID_IQ2_XXS, 256,  8,       2, 8,    6,  8, true  },
    [TYPE_IQ2_XS]  = { GRID_IQ2_XS,  512,  8,       2, 8,    6,  8, true  },
    [TYPE_IQ2_S]   = { GRID_IQ2_S,   1024, 8,       2, 4,    34, 4, false },
    [TYPE_IQ3_XXS] = { GRID_IQ3_XXS, 256,  4,       2, 8,    66, 4, true  },
    [TYPE_IQ3_S]   = { GRID_IQ3_S,   512,  4,       2, 8,    74, 4, false },
};
// clang-format on

SIMD bool has_codebook(TypeId type) {
    return codebooks[type].size;
}

SIMD int sign_bit(int s) {
    return s % 2 * 4 + s / 2;
}

SIMD size_t indexes_at(TypeId type, size_t j) {
    return codebooks[type].indexes_at + j * codebooks[type].index_stride;
}

SIMD size_t signs_at(TypeId type, size_t j) {
    return codebooks[type].signs_at + j * codebooks[type].sign_stride;
}

/* Indexes */

/* Whether entries come from registers, a whole block's at once, rather than from memory. */
SIMD bool is_permuted(TypeId type) {
    return codebooks[type].size <= PERMUTED_ENTRIES;
}

/* Indexes that are bytes can be read where they lie. */
SIMD bool stages_indexes(TypeId type) {
    return has_codebook(type) && (codebooks[type].size > 256 || is_permuted(type));
}

/* The high bits of four indexes, in fields of `stride` bits from bit 0. Other bits follow. */
typedef struct HighBits {
    vword fields;
    int stride;
} HighBits;

SIMD HighBits high_bits(TypeId type, Lanes l, int j, int quad) {
    switch (type) {
    case TYPE_IQ1_S: return (HighBits){word(l, 34 + j / 2 * 4) >> j % 2 * 16, 3};
    case TYPE_IQ1_M: return (HighBits){word(l, 32 + j / 2 * 4) >> j % 2 * 16, 4};
    case TYPE_IQ2_XS: return (HighBits){word(l, signs_at(type, j)) >> 28, 1};
    case TYPE_IQ2_S: return (HighBits){word(l, 66 + j / 4 * 4) >> j % 4 * 8, 2};
    case TYPE_IQ3_S: return (HighBits){word(l, 66 + j / 4 * 4) >> (j % 4 * 8 + quad * 4), 1};
    default: return (HighBits){(vword){0}, 0};
    }
}

/* Each four indexes become two words of 16-bit pairs: the even ones, and the odd ones. Where
 * entries are permuted, the pairs are of narrow entries instead. */
SIMD void stage_indexes(Staged *out, TypeId type, Lanes l) {
    const Codebook *book = &codebooks[type];
    const uint32_t high_mask = (book->size / 256 - 1) * 0x01000100;
    UNROLLED for (int j = 0; j < MAX_BLOCK_SPANS; j++) {
        UNROLLED for (int quad = 0; quad < SPAN / book->weights / 4; quad++) {
            const vword low = word(l, indexes_at(type, j) + 4 * quad);
            const HighBits high = high_bits(type, l, j, quad);
            const vword four = high.fields & ((1u << 4 * high.stride) - 1);
            const vword two_each = four | four << (16 - 2 * high.stride);
            UNROLLED for (int odd = 0; odd < 2; odd++) {
                vword pairs = low >> 8 * odd & 0x00ff00ff;
                pairs |= two_each << (8 - odd * high.stride) & high_mask;
#if PERMUTED_ENTRIES
                if (is_permuted(type))
                    pairs = look_up_halves(qn_cpu_grids[book->grid].narrow, book->size, pairs);
#endif
                out->words[j][2 * quad + odd][l.vector] = pairs;
            }
        }
    }
}

/* Which of a span's entries are looked up together: pair p has this one, and the next or the next
 * but one. */
SIMD int entry_of_pair(TypeId type, int pair, int second) {
    return stages_indexes(type) ? pair / 2 * 4 + pair % 2 + 2 * second : 2 * pair + second;
}

SIMD vword widen_entry(const Codebook *book, vword narrow) {
    if (book->weights == 8) return (narrow | narrow << FOLD_EIGHT) & 0x33333333;
    return look_up(iq3_magnitudes[book->grid], (narrow | narrow << FOLD_FOUR) & 0x0f0f0f0f);
}

SIMD TwoVectors wide_entries(TypeId type, Lanes l, size_t j, int pair) {
    const Codebook *book = &codebooks[type];
    const uint32_t *table = qn_cpu_grids[book->grid].wide;
    if (!stages_indexes(type))
        return gather_two(table, field(l, indexes_at(type, j) + pair / 2 * 4, 4) + pair % 2 * 2, 1);
    const vword *staged = &l.staged->words[j][pair][l.vector];
    if (!is_permuted(type)) return gather_two(table, (const uint8_t *)staged, 2);
    return (TwoVectors){{widen_entry(book, *staged & 0xffff), widen_entry(book, *staged >> 16)}};
}

/* Codes */

SIMD vword span_signs(TypeId type, Lanes l, size_t j) {
    const vword stored = word(l, signs_at(type, j));
    if (!codebooks[type].seven_signs) return stored;
    /* The parity takes in the top bits themselves, so adding it also cancels them. */
    vword parity = stored ^ stored << 16;
    parity ^= parity << 8;
    parity ^= parity << 4;
    return stored ^ (parity & 0xf0000000);
}

/* All ones where IQ1 moves the weights of entry e down, rather than up. */
SIMD vword moves_down(TypeId type, Lanes l, size_t j, int e) {
    const size_t at = type == TYPE_IQ1_S ? 34 : 32;
    const vword own = word(l, at + j / 2 * 4) << (j % 2 ? 0 : 16);
    return (vword)((vint)(type == TYPE_IQ1_S ? own : own << (12 - 4 * e)) >> 31);
}

/* The steps of entry e, plus the layout's offset. */
SIMD void entry_codes(vword steps[STEPS], TypeId type, Lanes l, size_t j, int e, vword entry) {
    /* By level, with 4 added for a weight that is negative or moved down. */
    static const int8_t iq1_plus_16[16] = {9, 17, 25, 0, 7, 15, 23};
    static const int8_t iq2_plus_64[16] = {72, 89, 107, 0, 56, 39, 21};
    if (codebooks[type].weights == 4) {
        steps[e] = add_signed(layouts[type].offset, entry, span_signs(type, l, j), sign_bit(e));
        return;
    }
    const bool is_iq1 = codebooks[type].grid == GRID_IQ1;
    const int8_t *codes = is_iq1 ? iq1_plus_16 : iq2_plus_64;
    const vword signs = is_iq1 ? moves_down(type, l, j, e) : shifted(span_signs(type, l, j), e, 2);
    entry |= signs & 0x44444444;
    steps[2 * e] = look_up_low(codes, entry);
    steps[2 * e + 1] = look_up_low(codes, entry >> 4);
}

/* Fills in step s of span j, and those that come with it, unless an earlier step has done so. */
SIMD void codebook_codes(vword steps[STEPS], TypeId type, Lanes l, size_t j, int s) {
    const int steps_each = codebooks[type].weights / 4;
    UNROLLED for (int pair = 0; pair < STEPS / steps_each / 2; pair++) {
        if (entry_of_pair(type, pair, 0) * steps_each != s) continue;
        const TwoVectors entries = wide_entries(type, l, j, pair);
        entry_codes(steps, type, l, j, entry_of_pair(type, pair, 0), entries.of[0]);
        entry_codes(steps, type, l, j, entry_of_pair(type, pair, 1), entries.of[1]);
    }
}

/* Scales */

/* d * (2s + 1), for an s of n bits from bit `from` of w. */
SIMD vfloat odd_scale(vfloat d, vword w, int from, int n) {
    return d * to_float((vint)((shifted(w, from, 1) & ((2u << n) - 1)) | 1));
}

/* IQ1_M keeps its half in the top four bits of each of four 16-bit fields. */
SIMD vfloat iq1_m_half(Lanes l) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    const vword low = word(l, 48), high = word(l, 52);
    const vword d =
        (low >> 12 & 0xf) | (low >> 24 & 0xf0) | (high >> 4 & 0xf00) | (high >> 16 & 0xf000);
    const Halves halves = __builtin_convertvector(d, Halves);
    uint16_t stored[LANES];
    return load_f16(memcpy(stored, &halves, sizeof(stored)));
}

/* The scale of a block's group g. */
SIMD vfloat codebook_scale(TypeId type, Lanes l, int g) {
    switch (type) {
    case TYPE_IQ1_S: return odd_scale(half(l, 0) / 8, word(l, 34 + g / 2 * 4), g % 2 * 16 + 12, 3);
    case TYPE_IQ1_M:
        return odd_scale(iq1_m_half(l) / 8, word(l, 48 + g / 8 * 4), g / 4 % 2 * 16 + g % 4 * 3, 3);
    case TYPE_IQ2_XXS: return odd_scale(half(l, 0) / 8, word(l, signs_at(type, g)), 28, 4);
    case TYPE_IQ2_XS: return odd_scale(half(l, 0) / 8, word(l, 66 + g / 8 * 4), g % 8 * 4, 4);
    case TYPE_IQ2_S: return odd_scale(half(l, 0) / 8, word(l, 74 + g / 8 * 4), g % 8 * 4, 4);
    case TYPE_IQ3_XXS: return odd_scale(half(l, 0) / 4, word(l, signs_at(type, g)), 28, 4);
    default: return odd_scale(half(l, 0), word(l, 106), g * 4, 4);
    }
}
