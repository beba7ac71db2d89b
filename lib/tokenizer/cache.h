/* A bounded cache from short texts to their ids, shared by threads without locks. An entry never
 * changes once it is made, so the commonest texts, which come first, keep their home slots. */
#pragma once

#include <stdatomic.h>

#include "base/buffer.h"
#include "tokenizer/tokens.h"

enum { SHORT_KEY = 15, MAX_KEY = 128, INLINE_IDS = 3 };

/* A short text, with its size and a tag in the top byte; or a long one's size and hash. */
typedef struct Key {
    uint64_t low, high;
} Key;

typedef struct Slot {
    _Atomic uint64_t high; /* 0 if free; written last */
    uint64_t low;
    int32_t ids[INLINE_IDS]; /* or where the ids and a long key are in the arena, and their count */
    uint32_t count;          /* above INLINE_IDS for the arena */
} Slot;

typedef struct WordCache {
    Slot *slots;
    uint8_t *arena;
    int bits;
    char apart[64]; /* keeps what changes out of the cache line of what every probe reads */
    atomic_size_t n_entries;
    atomic_size_t arena_used;
} WordCache;

/* For at most SHORT_KEY + 1 bytes, of which 16 must be readable. That size itself gives a key that
 * no entry has. */
static inline Key short_key(const uint8_t *text, size_t size) {
    static const uint8_t masks[32] = {255, 255, 255, 255, 255, 255, 255, 255,
                                      255, 255, 255, 255, 255, 255, 255, 255};
    Key key, mask;
    memcpy(&key, text, sizeof(key));
    memcpy(&mask, masks + 16 - size, sizeof(mask));
    key.low &= mask.low;
    key.high = size > SHORT_KEY ? UINT64_C(1) << 60 : (key.high & mask.high) | (uint64_t)size << 56;
    return key;
}

static inline size_t home_slot(Key key, int bits) {
    const uint64_t mixed = key.low * 0x9e3779b97f4a7c15 + key.high;
    return (mixed ^ mixed >> 32) * 0xbf58476d1ce4e5b9 >> (64 - bits);
}

static inline bool slot_has(const Slot *slot, Key key) {
    return atomic_load_explicit(&slot->high, memory_order_acquire) == key.high &&
           slot->low == key.low;
}

/* For up to MAX_KEY bytes. Equal texts with different tags, which are below 16, are different. */
Key qn_words_key(Text text, unsigned tag);

/* Appends the text's ids if they are there. */
bool qn_words_find(const WordCache *cache, Key key, Text text, Buffer *ids);

/* Returns false if there was no room. */
bool qn_words_store(WordCache *cache, Key key, Text text, const int32_t *ids, size_t count);
