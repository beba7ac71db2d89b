/* How each type is written: a packer for its blocks, and a row that says what they can store and
 * how widely to search in it. */
#include "quant/blocks.h"
#include "quant/codebook.h"
#include "quant/search.h"

/* Defines pack_ID and qn_encode_ID from the function body that follows, which fills block `b`,
 * number `i` of those that `found` covers. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define PACKER(ID)                                                                                 \
    static inline void fill_##ID(Block##ID *b, const Found *found, int i);                         \
    static void pack_##ID(void *block, const Found *found, int i) {                                \
        fill_##ID(block, found, i);                                                                \
    }                                                                                              \
    void qn_encode_##ID(void *blocks, const float *values, size_t n_values) {                      \
        qn_encode_weighted(qn_type(TYPE_##ID), blocks, values, NULL, n_values);                    \
    }                                                                                              \
    static inline void fill_##ID(Block##ID *b, const Found *found, int i __attribute__((unused)))
// NOLINTEND(bugprone-macro-parentheses)

/* Fills `size` bytes, a multiple of 16. Byte k gets an n-bit field, from bit `first` up, of the
 * codes k, k + size, k + 2 * size and so on, after `offset` is added to them. */
static ALWAYS_INLINE void pack_fields(uint8_t *out, int size, const int8_t *codes, uint8_t offset,
                                      int first, int n) {
    for (int k = 0; k < size; k += 16) {
        Bytes packed = {0};
        for (int f = 0; f < 8 / n; f++) {
            const Bytes stored = load_bytes(codes + k + f * size) + offset;
            packed |= (stored >> first & (uint8_t)((1 << n) - 1)) << f * n;
        }
        store_bytes(out + k, packed);
    }
}

/* Bit 4 of each of 32 codes. The product gathers one bit from each byte in its top byte. */
static inline uint32_t fifth_bits(const int8_t *codes) {
    uint32_t bits = 0;
    for (int k = 0; k < SPAN; k += 8) {
        uint64_t eight;
        memcpy(&eight, codes + k, 8);
        bits |= (uint32_t)((eight >> 4 & 0x0101010101010101) * 0x0102040810204080 >> 56) << k;
    }
    return bits;
}

PACKER(Q4_0) {
    b->d = found->d[i];
    pack_fields(b->qs, 16, found->code + SPAN * i, 8, 0, 4);
}

PACKER(Q4_1) {
    b->d = found->d[i];
    b->m = found->m[i];
    pack_fields(b->qs, 16, found->code + SPAN * i, 0, 0, 4);
}

PACKER(Q5_0) {
    b->d = found->d[i];
    b->qh = ~fifth_bits(found->code + SPAN * i); /* adding 16 flips that bit */
    pack_fields(b->qs, 16, found->code + SPAN * i, 16, 0, 4);
}

PACKER(Q5_1) {
    b->d = found->d[i];
    b->m = found->m[i];
    b->qh = fifth_bits(found->code + SPAN * i);
    pack_fields(b->qs, 16, found->code + SPAN * i, 0, 0, 4);
}

PACKER(Q8_0) {
    b->d = found->d[i];
    memcpy(b->qs, found->code + SPAN * i, SPAN);
}

/* What Q4_K and Q5_K have in common. */
static inline void pack_k(uint8_t *sc, uint8_t *qs, const Found *found) {
    const int8_t *scale = found->scale_factor, *min = found->min_factor;
    for (int j = 0; j < 4; j++) {
        sc[j] = scale[j] | scale[j + 4] >> 4 << 6;
        sc[j + 4] = min[j] | min[j + 4] >> 4 << 6;
        sc[j + 8] = (scale[j + 4] & 15) | (min[j + 4] & 15) << 4;
        pack_fields(qs + 32 * j, 32, found->code + 64 * j, 0, 0, 4);
    }
}

PACKER(Q4_K) {
    b->d = found->d[0];
    b->dmin = found->m[0];
    pack_k(b->sc, b->qs, found);
}

PACKER(Q5_K) {
    b->d = found->d[0];
    b->dmin = found->m[0];
    pack_k(b->sc, b->qs, found);
    pack_fields(b->qh, 32, found->code, 0, 4, 1);
}

PACKER(Q6_K) {
    b->d = found->d[0];
    memcpy(b->sc, found->scale_factor, sizeof(b->sc));
    for (int h = 0; h < 2; h++) {
        pack_fields(b->ql + 64 * h, 64, found->code + 128 * h, 32, 0, 4);
        pack_fields(b->qh + 32 * h, 32, found->code + 128 * h, 32, 4, 2);
    }
}

PACKER(Q2_K) {
    b->d = found->d[0];
    b->dmin = found->m[0];
    for (int g = 0; g < 16; g++) b->sc[g] = found->scale_factor[g] | found->min_factor[g] << 4;
    for (int h = 0; h < 2; h++) pack_fields(b->qs + 32 * h, 32, found->code + 128 * h, 0, 0, 2);
}

PACKER(Q3_K) {
    b->d = found->d[0];
    memset(b->sc, 0, sizeof(b->sc));
    for (int g = 0; g < 16; g++) {
        const int stored = found->scale_factor[g] + 32;
        b->sc[g % 8] |= (stored & 15) << 4 * (g / 8);
        b->sc[8 + g % 4] |= stored >> 4 << 2 * (g / 4);
    }
    for (int h = 0; h < 2; h++) pack_fields(b->qs + 32 * h, 32, found->code + 128 * h, 4, 0, 2);
    pack_fields(b->qh, 32, found->code, 4, 2, 1);
}

/* Binary and ternary types */

PACKER(Q1_0) {
    b->d = found->d[i];
    for (int j = 0; j < 4; j++) b->qs[j] = ~fifth_bits(found->code + 128 * i + SPAN * j);
}

PACKER(Q2_0) {
    const int8_t *codes = found->code + 64 * i;
    b->d = found->d[i];
    for (int k = 0; k < 16; k++, codes += 4)
        b->qs[k] = (codes[0] + 1) + 4 * (codes[1] + 1) + 16 * (codes[2] + 1) + 64 * (codes[3] + 1);
}

PACKER(TQ2_0) {
    b->d = found->d[0];
    for (int h = 0; h < 2; h++) pack_fields(b->qs + 32 * h, 32, found->code + 128 * h, 1, 0, 2);
}

/* Byte k is a base-3 fraction, rounded up, whose digits are the codes k, k + size and so on. */
static ALWAYS_INLINE void pack_trits(uint8_t *restrict out, int size, const int8_t *codes,
                                     int n_digits) {
    for (int k = 0; k < size; k++) {
        uint16_t number = 0;
        for (int f = 0; f < 5; f++)
            number = 3 * number + (f < n_digits ? codes[k + f * size] + 1 : 0);
        out[k] = (uint16_t)(256 * number + 242) / 243;
    }
}

PACKER(TQ1_0) {
    b->d = found->d[0];
    pack_trits(b->qs, 32, found->code, 5);
    pack_trits(b->qs + 32, 16, found->code + 160, 5);
    pack_trits(b->qh, 4, found->code + 240, 4);
}

/* Types with a table of levels */

/* Stores the place in the table of each of 32 codes. FP4 has zero twice, and the first is used. */
static inline void pack_places(uint8_t *qs, const int8_t *codes, const int8_t *table) {
    int8_t places[SPAN] = {0};
    for (int k = 15; k >= 0; k--)
        for (int i = 0; i < SPAN; i++) places[i] = (int8_t)(codes[i] == table[k] ? k : places[i]);
    pack_fields(qs, 16, places, 0, 0, 4);
}

PACKER(IQ4_NL) {
    b->d = found->d[i];
    pack_places(b->qs, found->code + SPAN * i, qn_iq4_codes);
}

PACKER(MXFP4) {
    b->e = (uint8_t)found->d[i];
    pack_places(b->qs, found->code + SPAN * i, qn_fp4_codes);
}

/* Eight bytes hold a group, its first half in their low nibbles. */
PACKER(NVFP4) {
    memcpy(b->sc, found->scale_factor + 4 * i, sizeof(b->sc));
    for (int j = 0; j < 2; j++) {
        int8_t codes[SPAN];
        for (int k = 0; k < 4; k++)
            memcpy(codes + 16 * (k % 2) + 8 * (k / 2), found->code + 64 * i + SPAN * j + 8 * k, 8);
        pack_places(b->qs + 16 * j, codes, qn_fp4_codes);
    }
}

/* The low four bits of n factors, two to a byte. */
static inline void pack_nibbles(uint8_t *out, const int8_t *factors, int n) {
    for (int g = 0; g < n; g += 2) out[g / 2] = (factors[g] & 15) | (factors[g + 1] & 15) << 4;
}

PACKER(IQ4_XS) {
    b->d = found->d[0];
    b->sh = 0;
    pack_nibbles(b->sc, found->scale_factor, 8);
    for (int j = 0; j < 8; j++) {
        b->sh |= (found->scale_factor[j] + 32) >> 4 << 2 * j;
        pack_places(b->qs + 16 * j, found->code + SPAN * j, qn_iq4_codes);
    }
}

/* Types with a codebook */

/* Of eight codes. */
static inline uint8_t sign_bits(const int8_t *codes) {
    uint8_t bits = 0;
    for (int k = 0; k < 8; k++) bits |= (codes[k] < 0) << k;
    return bits;
}

/* Seven of every eight signs in span j, and then its factor. */
static inline uint32_t signs_and_factor(const Found *found, int j) {
    uint32_t word = (uint32_t)found->scale_factor[j] << 28;
    for (int l = 0; l < 4; l++) word |= (sign_bits(found->code + SPAN * j + 8 * l) & 127u) << 7 * l;
    return word;
}

/* Stores the low byte of each run's entry in `low`, and its `n_high` other bits in `high`. */
static void pack_entries(uint8_t *low, uint8_t *high, int n_high, const Found *found, TypeId id) {
    const Codebook *book = qn_codebook(id);
    if (n_high) memset(high, 0, MAX_BLOCK_VALUES / book->run * n_high / 8);
    for (int k = 0; k < MAX_BLOCK_VALUES / book->run; k++) {
        const int entry = qn_codebook_entry(book, found->code + k * book->run);
        low[k] = (uint8_t)entry;
        if (n_high) high[k * n_high / 8] |= entry >> 8 << k * n_high % 8;
    }
}

PACKER(IQ3_S) {
    b->d = found->d[0];
    pack_nibbles(b->sc, found->scale_factor, 8);
    pack_entries(b->q, b->qh, 1, found, TYPE_IQ3_S);
    for (int k = 0; k < 32; k++) b->signs[k] = sign_bits(found->code + 8 * k);
}

PACKER(IQ3_XXS) {
    b->d = found->d[0];
    pack_entries(b->q, NULL, 0, found, TYPE_IQ3_XXS);
    for (int j = 0; j < 8; j++) b->w[j] = signs_and_factor(found, j);
}

PACKER(IQ2_S) {
    b->d = found->d[0];
    pack_nibbles(b->sc, found->scale_factor, 16);
    pack_entries(b->q, b->qh, 2, found, TYPE_IQ2_S);
    for (int k = 0; k < 32; k++) b->signs[k] = sign_bits(found->code + 8 * k);
}

PACKER(IQ2_XS) {
    const Codebook *book = qn_codebook(TYPE_IQ2_XS);
    b->d = found->d[0];
    pack_nibbles(b->sc, found->scale_factor, 16);
    for (int k = 0; k < 32; k++) {
        const int8_t *codes = found->code + 8 * k;
        b->q[k] = qn_codebook_entry(book, codes) | (sign_bits(codes) & 127) << 9;
    }
}

PACKER(IQ2_XXS) {
    uint8_t entries[32];
    b->d = found->d[0];
    pack_entries(entries, NULL, 0, found, TYPE_IQ2_XXS);
    for (int j = 0; j < 8; j++) {
        memcpy(b->span[j].q, entries + 4 * j, 4);
        b->span[j].w = signs_and_factor(found, j);
    }
}

/* IQ1's codes are multiples of eight, plus or minus one. */
static inline int is_lowered(int8_t code) {
    return (code & 7) == 7;
}

PACKER(IQ1_S) {
    const Codebook *book = qn_codebook(TYPE_IQ1_S);
    b->d = found->d[0];
    for (int j = 0; j < 8; j++) {
        b->qh[j] = found->scale_factor[j] << 12 | is_lowered(found->code[SPAN * j]) << 15;
        for (int l = 0; l < 4; l++) {
            const int entry = qn_codebook_entry(book, found->code + SPAN * j + 8 * l);
            b->q[4 * j + l] = (uint8_t)entry;
            b->qh[j] |= entry >> 8 << 3 * l;
        }
    }
}

PACKER(IQ1_M) {
    pack_entries(b->q, b->qh, 4, found, TYPE_IQ1_M);
    for (int k = 0; k < 32; k++) b->qh[k / 2] |= is_lowered(found->code[8 * k]) << (3 + k % 2 * 4);
    for (int k = 0; k < 4; k++) b->sc[k] = bit_field(found->d[0], 4 * k, 4) << 12;
    for (int g = 0; g < 16; g++) b->sc[g / 4] |= found->scale_factor[g] << 3 * (g % 4);
}

/* The table */

static const int8_t binary[] = {-1, 1};
static const int8_t iq1[] = {-9, -7, -1, 1, 7, 9};
static const int8_t fp4[] = {-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12};
static const int8_t iq2[] = {-43, -25, -8, 8, 25, 43};
static const int8_t iq3_xxs[] = {-62, -52, -44, -36, -28, -20, -12, -4,
                                 4,   12,  20,  28,  36,  44,  52,  62};
static const int8_t iq3_s[] = {-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15};

// clang-format off
#define RANGE(lowest, highest) {lowest, highest, NULL, 0, 1}
#define LEVELS(list, lowest, highest, unit) {lowest, highest, list, COUNT(list), unit}
#define HALVES AS_HALVES, 0, 0, 0
#define FACTORS(lowest, highest) AS_FACTORS, lowest, highest, 0
#define ODD_FACTORS(unit) AS_FACTORS, 0, 15, unit

/* The efforts were tuned on real weights: twice as fine a sweep lowers the squared error by 2.5% at
 * most. */
const Scheme qn_schemes[N_TYPE_IDS] = {
    [TYPE_Q8_0] = {pack_Q8_0, RANGE(-127, 127), HALVES,
        {{{-6.0f, 1.0f,  7}, false, 0, 0}, {{-7.0f, 0.5f, 16}, false, 0, 0}}, 3},
    [TYPE_Q5_0] = {pack_Q5_0, RANGE(-16, 15), HALVES,
        {{{-2.5f, 0.5f,  7}, false, 0, 0}, {{-3.0f, 0.25f, 18}, false, 0, 0}}, 3},
    [TYPE_Q4_0] = {pack_Q4_0, RANGE(-8, 7), HALVES,
        {{{-1.5f, 0.5f,  6}, false, 0, 0}, {{-1.5f, 0.25f, 14}, true, 0, 0}}, 3},
    [TYPE_Q5_1] = {pack_Q5_1, RANGE(0, 31), HALVES,
        {{{-1.0f, 0.5f,  3}, false, 0, 0}, {{-1.2f, 0.4f,  6}, false, 0, 0}}, 0},
    [TYPE_Q4_1] = {pack_Q4_1, RANGE(0, 15), HALVES,
        {{{-0.5f, 0.5f,  3}, false, 0, 0}, {{-0.8f, 0.4f,  6}, false, 0, 0}}, 0},
    [TYPE_Q6_K] = {pack_Q6_K, RANGE(-32, 31), FACTORS(-128, 127),
        {{{-4.8f, 0.6f,  9}, false, 1, 0}, {{-5.0f, 0.25f, 23}, false, 3, 0}}, 7},
    [TYPE_Q5_K] = {pack_Q5_K, RANGE(0, 31), FACTORS(0, 63),
        {{{-1.0f, 0.5f,  4}, false, 3, 2}, {{-1.2f, 0.4f,  6}, false, 4, 3}}, 3},
    [TYPE_Q4_K] = {pack_Q4_K, RANGE(0, 15), FACTORS(0, 63),
        {{{-0.55f, 0.55f, 3}, false, 1, 1}, {{-0.8f, 0.4f,  6}, false, 3, 3}}, 1},
    [TYPE_Q3_K] = {pack_Q3_K, RANGE(-4, 3), FACTORS(-32, 31),
        {{{-0.8f, 0.4f,  6}, true, 2, 0}, {{-1.0f, 0.25f, 12}, true, 3, 0}}, 3},
    [TYPE_Q2_K] = {pack_Q2_K, RANGE(0, 3), FACTORS(0, 15),
        {{{-0.25f, 0.4f, 3}, false, 2, 2}, {{-0.4f, 0.35f, 5}, false, 3, 3}}, 0},

    [TYPE_IQ4_NL] = {pack_IQ4_NL, LEVELS(qn_iq4_codes, -127, 113, 1), HALVES,
        {{{-24.0f, 6.0f,  8}, true, 0, 0}, {{-28.0f, 4.0f, 14}, true, 0, 0}}, 0},
    [TYPE_IQ4_XS] = {pack_IQ4_XS, LEVELS(qn_iq4_codes, -127, 113, 1), FACTORS(-32, 31),
        {{{-24.0f, 6.0f,  8}, true, 2, 0}, {{-28.0f, 4.0f, 14}, true, 3, 0}}, 0},
    [TYPE_MXFP4] = {pack_MXFP4, LEVELS(fp4, -12, 12, 1), .scaling = AS_POWER},
    [TYPE_NVFP4] = {pack_NVFP4, LEVELS(fp4, -12, 12, 1), .scaling = AS_E4M3},

    [TYPE_IQ3_S] = {pack_IQ3_S, LEVELS(iq3_s, -15, 15, 4), ODD_FACTORS(1),
        {{{-4.0f, 1.0f,  8}, false, 3, 0}, {{-4.0f, 1.0f,  9}, false, 3, 0}}, 0},
    [TYPE_IQ3_XXS] = {pack_IQ3_XXS, LEVELS(iq3_xxs, -62, 62, 8), ODD_FACTORS(0.25f),
        {{{-20.0f, 5.0f, 8}, false, 3, 0}, {{-20.0f, 5.0f, 9}, false, 3, 0}}, 0},
    [TYPE_IQ2_S] = {pack_IQ2_S, LEVELS(iq2, -43, 43, 8), ODD_FACTORS(0.125f),
        {{{-10.0f, 6.0f, 6}, false, 3, 0}, {{-10.0f, 6.0f, 7}, false, 3, 0}}, 0},
    [TYPE_IQ2_XS] = {pack_IQ2_XS, LEVELS(iq2, -43, 43, 8), ODD_FACTORS(0.125f),
        {{{-10.0f, 6.0f, 6}, false, 3, 0}, {{-10.0f, 6.0f, 7}, false, 3, 0}}, 0},
    [TYPE_IQ2_XXS] = {pack_IQ2_XXS, LEVELS(iq2, -43, 43, 8), ODD_FACTORS(0.125f),
        {{{-10.0f, 6.0f, 6}, false, 3, 0}, {{-10.0f, 6.0f, 7}, false, 3, 0}}, 0},
    [TYPE_IQ1_M] = {pack_IQ1_M, LEVELS(iq1, -9, 9, 8), AS_FACTORS, 0, 7, 0.125f,
        {{.scale_tries = 3}, {.scale_tries = 3}}, 0},
    [TYPE_IQ1_S] = {pack_IQ1_S, LEVELS(iq1, -9, 9, 32), AS_FACTORS, 0, 7, 0.125f,
        {{.scale_tries = 3}, {.scale_tries = 3}}, 0},

    [TYPE_Q2_0] = {pack_Q2_0, RANGE(-1, 2), .scaling = AS_BLOCK_HALF},
    [TYPE_TQ2_0] = {pack_TQ2_0, RANGE(-1, 1), .scaling = AS_BLOCK_HALF},
    [TYPE_TQ1_0] = {pack_TQ1_0, RANGE(-1, 1), .scaling = AS_BLOCK_HALF},
    [TYPE_Q1_0] = {pack_Q1_0, LEVELS(binary, -1, 1, 1), .scaling = AS_BLOCK_HALF},
};
// clang-format on
