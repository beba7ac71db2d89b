#include "tokenizer/cuts.h"

#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define VECTOR __attribute__((target("avx2,bmi,popcnt")))
#define HAS_VECTORS() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi"))
typedef uint8_t Bytes __attribute__((vector_size(32)));

VECTOR static inline Bytes look_up(const uint8_t table[16], Bytes indexes) {
    const __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return (Bytes)_mm256_shuffle_epi8(both, (__m256i)indexes);
}

VECTOR static inline uint64_t nonzero_bits(Bytes v) {
    return (uint32_t)~_mm256_movemask_epi8((__m256i)(v == 0));
}

#elif defined(__aarch64__)
#include <arm_neon.h>
#define VECTOR
#define HAS_VECTORS() true
typedef uint8x16_t Bytes;

static inline Bytes look_up(const uint8_t table[16], Bytes indexes) {
    return vqtbl1q_u8(vld1q_u8(table), indexes);
}

static inline uint64_t nonzero_bits(Bytes v) {
    const Bytes bits = vtstq_u8(v, v) & (Bytes)vdupq_n_u64(0x8040201008040201);
    return vaddv_u8(vget_low_u8(bits)) | (uint64_t)vaddv_u8(vget_high_u8(bits)) << 8;
}

#else
#define HAS_VECTORS() false
#endif

ByteClass qn_byte_class(uint8_t byte) {
    if (byte == 0xc2 || (byte >= 0xe1 && byte <= 0xe3)) return BYTE_MAYBE_WHITE;
    if (byte >= 0x80) return BYTE_HIGH;
    if ((unsigned)(byte | 32) - 'a' < 26) return BYTE_LETTER;
    if (byte >= '0' && byte <= '9') return BYTE_DIGIT;
    switch (byte) {
    case '\'': return BYTE_APOSTROPHE;
    case ' ': return BYTE_SPACE;
    case '\t': return BYTE_TAB;
    case '\n':
    case '\r': return BYTE_NEWLINE;
    case '\v':
    case '\f': return BYTE_FEED;
    default: return byte > ' ' && byte < 0x7f ? BYTE_PUNCTUATION : BYTE_CONTROL;
    }
}

void qn_cuts_init(Cuts *cuts, const CutRule rules[MAX_CUT_RULES]) {
    *cuts = (Cuts){.simd = HAS_VECTORS()};
    for (int byte = 0; byte < 256; byte++) {
        cuts->classes[byte] = qn_byte_class(byte);
        for (int bits = byte, n = 0; bits; bits &= bits - 1)
            cuts->places[byte][n++] = __builtin_ctz(bits);
    }
    for (int i = 0; i < MAX_CUT_RULES; i++) {
        cuts->any |= rules[i].left && rules[i].right && rules[i].next;
        for (int c = 0; c < N_BYTE_CLASSES; c++) {
            cuts->left[c] |= (rules[i].left >> c & 1) << i;
            cuts->right[c] |= (rules[i].right >> c & 1) << i;
            cuts->next[c] |= (rules[i].next >> c & 1) << i;
        }
    }
}

static bool rule_holds(const Cuts *cuts, uint8_t left, uint8_t right, uint8_t next) {
    const uint8_t *classes = cuts->classes;
    return cuts->left[classes[left]] & cuts->right[classes[right]] & cuts->next[classes[next]];
}

bool qn_is_cut(const Cuts *cuts, const uint8_t *text, size_t size, size_t at) {
    if (!at || at + 1 >= size || !rule_holds(cuts, text[at - 1], text[at], text[at + 1]))
        return false;
    /* A run of white space may split differently once the text ends with it. */
    return !(1 << cuts->classes[text[at - 1]] & WHITE) ||
           (at > 1 && 1 << cuts->classes[text[at - 2]] & VISIBLE);
}

#ifdef VECTOR
typedef int8_t Signed __attribute__((vector_size(sizeof(Bytes))));
typedef uint16_t Places __attribute__((vector_size(16)));

VECTOR static inline Bytes load(const uint8_t *data) {
    Bytes v;
    memcpy(&v, data, sizeof(v));
    return v;
}

/* A row is the 16 bytes that share a high half. Most rows have one class, or another for a range of
 * them. Row 0, the apostrophe and DEL are dealt with apart. */
VECTOR static inline Bytes classify(const Cuts *cuts, Bytes v) {
    enum {
        C = BYTE_CONTROL,
        L = BYTE_LETTER,
        D = BYTE_DIGIT,
        P = BYTE_PUNCTUATION,
        S = BYTE_SPACE
    };
    enum { H = BYTE_HIGH, M = BYTE_MAYBE_WHITE };
    // clang-format off
    static const uint8_t
        usual[16] = {C, C, P, P, L, P, L, P, H, H, H, H, H, H, H, H},
        other[16] = {C, C, S, D, P, L, P, L, H, H, H, H, M, H, M, H},
        first[16] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, 0, 1, 0},
        last[16]  = {0, 0, 0, 9, 0, 10, 0, 10, 0, 0, 0, 0, 2, 0, 3, 0};
    // clang-format on
    const Bytes row = v >> 4, column = v & 15;
    const Bytes outside = (Bytes)((Signed)column < (Signed)look_up(first, row)) |
                          (Bytes)((Signed)column > (Signed)look_up(last, row));
    Bytes classes = (outside & look_up(usual, row)) | (~outside & look_up(other, row));
    classes |= (Bytes)(row == 0) & look_up(cuts->classes, column);
    classes ^= (Bytes)(v == '\'') & (uint8_t)(P ^ BYTE_APOSTROPHE);
    return classes & ~(Bytes)(v == 0x7f);
}

VECTOR static size_t list_by_vectors(const Cuts *cuts, const uint8_t *text, size_t size,
                                     uint16_t *list) {
    _Alignas(Bytes) uint8_t classes[CUT_BLOCK + CUT_SLACK];
    for (size_t i = 0; i < ROUND_UP(size, 64) + 2; i += sizeof(Bytes)) {
        const Bytes v = classify(cuts, load(text - 1 + i));
        memcpy(classes + i, &v, sizeof(v));
    }
    size_t n = 0;
    Places base = {0};
    for (size_t at = 0; at < size; at += 64) {
        uint64_t bits = 0;
        for (size_t i = 0; i < 64; i += sizeof(Bytes)) {
            const uint8_t *c = classes + at + i;
            bits |= nonzero_bits(look_up(cuts->left, load(c)) & look_up(cuts->right, load(c + 1)) &
                                 look_up(cuts->next, load(c + 2)))
                    << i;
        }
        if (size - at < 64) bits &= (UINT64_C(1) << (size - at)) - 1;

        /* Writing some too many is cheaper than a branch for each. */
        for (int i = 0; i < 8; i++, bits >>= 8, base += 8) {
            Places places;
            memcpy(&places, cuts->places[bits & 255], sizeof(places));
            places += base;
            memcpy(list + n, &places, sizeof(places));
            n += __builtin_popcountll(bits & 255);
        }
    }
    return n;
}
#endif

size_t qn_list_cuts(const Cuts *cuts, const uint8_t *text, size_t size, uint16_t *list) {
#ifdef VECTOR
    if (cuts->simd) return list_by_vectors(cuts, text, size, list);
#endif
    size_t n = 0;
    for (size_t at = 0; at < size; at++) {
        list[n] = at;
        n += rule_holds(cuts, (text - 1)[at], text[at], text[at + 1]);
    }
    return n;
}
