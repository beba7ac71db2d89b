/* Encoders for the quantized types: what each asks of the search, and how it packs the result. */
#include "quant/codecs.h"
#include "quant/search.h"

// clang-format off
const SearchParams qn_search_params[N_TYPE_IDS] = {
    /*           group  codes     has_min factor overhang          tries */
    [TYPE_Q4_0] = {32,   -8,   7, false,    0, {-1.5f, 0.5f, 6}, 0, 0},
    [TYPE_Q5_0] = {32,  -16,  15, false,    0, {-2.5f, 0.5f, 7}, 0, 0},
    [TYPE_Q8_0] = {32, -127, 127, false,    0, {-5.0f, 1.0f, 6}, 0, 0},
    [TYPE_Q4_1] = {32,    0,  15, true,     0, {-0.5f, 0.5f, 3}, 0, 0},
    [TYPE_Q5_1] = {32,    0,  31, true,     0, {-1.0f, 0.5f, 3}, 0, 0},
    [TYPE_Q4_K] = {32,    0,  15, true,    63, {-0.5f, 0.5f, 3}, 2, 2},
    [TYPE_Q5_K] = {32,    0,  31, true,    63, {-1.0f, 0.5f, 3}, 3, 3},
    [TYPE_Q6_K] = {16,  -32,  31, false,  127, {-4.0f, 0.5f, 9}, 3, 0},
};
// clang-format on

typedef void Packer(void *block, const Found *found, int index);

Search *qn_best_search(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return qn_search_avx2;
#endif
    return qn_search_base;
}

static ALWAYS_INLINE void encode(uint8_t *out, const float *values, size_t n_values, TypeId id,
                                 Packer *pack) {
    const WeightType *type = qn_type(id);
    Search *const search = qn_best_search();
    for (size_t first = 0; first < n_values; first += MAX_BLOCK_VALUES) {
        const int n = (int)MIN(n_values - first, MAX_BLOCK_VALUES);
        float padded[MAX_BLOCK_VALUES];
        if (n < MAX_BLOCK_VALUES) {
            memset(padded, 0, sizeof(padded));
            memcpy(padded, values + first, n * sizeof(float));
        }
        Found found;
        search(&found, n < MAX_BLOCK_VALUES ? padded : values + first, &qn_search_params[id]);
        for (int i = 0; i < n / type->block_values; i++, out += type->block_bytes)
            pack(out, &found, i);
    }
}

/* Defines qn_encode_NAME from the function body that follows, which fills block `b`, number `i` of
 * those that `found` covers. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define ENCODER(name, ID)                                                                          \
    static inline void fill_##name(Block##ID *b, const Found *found, int i);                       \
    static inline void pack_##name(void *block, const Found *found, int i) {                       \
        fill_##name(block, found, i);                                                              \
    }                                                                                              \
    void qn_encode_##name(void *blocks, const float *values, size_t n_values) {                    \
        encode(blocks, values, n_values, TYPE_##ID, pack_##name);                                  \
    }                                                                                              \
    static inline void fill_##name(Block##ID *b, const Found *found, int i __attribute__((unused)))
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

ENCODER(q4_0, Q4_0) {
    b->d = found->d[i];
    pack_fields(b->qs, 16, found->code + SPAN * i, 8, 0, 4);
}

ENCODER(q4_1, Q4_1) {
    b->d = found->d[i];
    b->m = found->m[i];
    pack_fields(b->qs, 16, found->code + SPAN * i, 0, 0, 4);
}

ENCODER(q5_0, Q5_0) {
    b->d = found->d[i];
    b->qh = ~fifth_bits(found->code + SPAN * i); /* adding 16 flips that bit */
    pack_fields(b->qs, 16, found->code + SPAN * i, 16, 0, 4);
}

ENCODER(q5_1, Q5_1) {
    b->d = found->d[i];
    b->m = found->m[i];
    b->qh = fifth_bits(found->code + SPAN * i);
    pack_fields(b->qs, 16, found->code + SPAN * i, 0, 0, 4);
}

ENCODER(q8_0, Q8_0) {
    b->d = found->d[i];
    memcpy(b->qs, found->code + SPAN * i, SPAN);
}

/* What Q4_K and Q5_K have in common. */
static inline void pack_k(uint8_t *sc, uint8_t *qs, const Found *found) {
    const int8_t *scale = found->scale, *min = found->min;
    for (int j = 0; j < 4; j++) {
        sc[j] = scale[j] | scale[j + 4] >> 4 << 6;
        sc[j + 4] = min[j] | min[j + 4] >> 4 << 6;
        sc[j + 8] = (scale[j + 4] & 15) | (min[j + 4] & 15) << 4;
        pack_fields(qs + 32 * j, 32, found->code + 64 * j, 0, 0, 4);
    }
}

ENCODER(q4_k, Q4_K) {
    b->d = found->d[0];
    b->dmin = found->m[0];
    pack_k(b->sc, b->qs, found);
}

ENCODER(q5_k, Q5_K) {
    b->d = found->d[0];
    b->dmin = found->m[0];
    pack_k(b->sc, b->qs, found);
    pack_fields(b->qh, 32, found->code, 0, 4, 1);
}

ENCODER(q6_k, Q6_K) {
    b->d = found->d[0];
    memcpy(b->sc, found->scale, sizeof(b->sc));
    for (int h = 0; h < 2; h++) {
        pack_fields(b->ql + 64 * h, 64, found->code + 128 * h, 32, 0, 4);
        pack_fields(b->qh + 32 * h, 32, found->code + 128 * h, 32, 4, 2);
    }
}
