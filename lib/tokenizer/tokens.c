#include "tokenizer/tokens.h"

#include <ctype.h>
#include <stdlib.h>

static uint64_t load(const char *data, size_t size) {
    uint64_t word = 0;
    memcpy(&word, data, size);
    return word;
}

static uint64_t mix(uint64_t x) {
    x *= 0x9e3779b97f4a7c15;
    return x ^ x >> 32;
}

/* The last eight bytes, or all of a shorter text in some order. */
static ALWAYS_INLINE uint64_t last_bytes(const char *p, size_t n) {
    if (n >= 8) return load(p + n - 8, 8);
    if (n >= 4) return load(p, 4) << 32 | load(p + n - 4, 4);
    return n ? load(p, 1) << 16 | load(p + n / 2, 1) << 8 | load(p + n - 1, 1) : 0;
}

uint64_t qn_hash_text(Text text) {
    uint64_t hash = text.size * 0xbf58476d1ce4e5b9;
    for (size_t i = 0; i + 8 < text.size; i += 8) hash = mix(hash ^ load(text.data + i, 8));
    return mix(mix(hash ^ last_bytes(text.data, text.size)));
}

/* Most tokens are too short to be worth a call of memcmp(). */
static ALWAYS_INLINE bool same_spelling(Text a, Text b) {
    if (b.size > 8) return text_equal(a, b);
    return a.size == b.size && last_bytes(a.data, b.size) == last_bytes(b.data, b.size);
}

QuernStatus qn_index_init(TokenIndex *index, const Text *spellings, size_t count, QuernError *err) {
    size_t size = 16;
    while (size < 2 * count) size *= 2;
    *index = (TokenIndex){spellings, calloc(size, sizeof(uint32_t)), size - 1};
    return index->slots ? QUERN_OK : FAIL_MEMORY(err);
}

/* The slot that holds a spelling, or the free one where it would go. */
static ALWAYS_INLINE uint32_t *probe(const TokenIndex *index, Text spelling, uint32_t *tag) {
    const uint64_t hash = qn_hash_text(spelling);
    *tag = (uint32_t)(hash >> 32) & ~(uint32_t)MAX_TOKENS;
    for (size_t i = hash;; i++) {
        uint32_t *slot = &index->slots[i & index->mask];
        const uint32_t rest = *slot ^ *tag;
        if (!*slot || (rest <= MAX_TOKENS && same_spelling(index->spellings[rest - 1], spelling)))
            return slot;
    }
}

int32_t qn_index_add(TokenIndex *index, int32_t id) {
    uint32_t tag, *slot = probe(index, index->spellings[id], &tag);
    if (!*slot) *slot = tag | (id + 1);
    return (int32_t)(*slot & MAX_TOKENS) - 1;
}

int32_t qn_index_find(const TokenIndex *index, Text spelling) {
    uint32_t tag;
    return (int32_t)(*probe(index, spelling, &tag) & MAX_TOKENS) - 1;
}

int qn_spelled_byte(Text spelling) {
    const char *s = spelling.data;
    if (spelling.size != 6 || !text_starts(spelling, TEXT("<0x")) || s[5] != '>') return -1;
    return isxdigit((uint8_t)s[3]) && isxdigit((uint8_t)s[4]) ? (int)strtol(s + 3, NULL, 16) : -1;
}
