/* A bounded cache from short texts to their ids, shared by threads without locks. An entry never
 * changes once it is made, so the commonest texts, which come first, keep their home slots. */
#pragma once

#include <stdatomic.h>

#include "base/buffer.h"
#include "tokenizer/tokens.h"

enum { SHORT_KEY = 15, MAX_KEY = 128, INLINE_IDS = 3, SLOT_COPY = 16 };

/* A short text, salted, with its size and a tag in the top byte; or a long one's size and hash. */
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

typedef uint64_t KeyBits __attribute__((vector_size(16)));

/* Turns 16 bytes into the key of the first few. Besides the size, `flip` holds a salt, which spares
 * the hash a step. */
typedef struct KeyShape {
    KeyBits keep, flip;
} KeyShape;

/* By size. The last gives a key that no entry has. */
extern const KeyShape qn_key_shapes[SHORT_KEY + 2];

static inline void shape_key(Key *key, const uint8_t text[16], const KeyShape *shape) {
    KeyBits bits;
    memcpy(&bits, text, sizeof(bits));
    bits = (bits & shape->keep) ^ shape->flip;
    memcpy(key, &bits, sizeof(bits));
}

static inline uint64_t key_hash(Key key) {
    const __uint128_t product = (__uint128_t)key.low * key.high;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* The bits of a hash that give its home slot's offset in bytes. */
static inline size_t offset_mask(const WordCache *cache) {
    return (sizeof(Slot) << cache->bits) - sizeof(Slot);
}

static inline const Slot *slot_at(const Slot *slots, size_t offset) {
    return (const Slot *)((const char *)slots + offset);
}

static inline bool slot_has(const Slot *slot, const Key *key) {
    const uint64_t high = atomic_load_explicit(&slot->high, memory_order_acquire);
    return __builtin_expect(high == key->high, 1) && __builtin_expect(slot->low == key->low, 1);
}

/* For ids that are in the slot. Returns their size, but writes SLOT_COPY bytes, which spares a
 * branch. */
static inline size_t copy_ids(uint8_t *to, const Slot *slot) {
    const size_t size = slot->count * sizeof(int32_t);
    memcpy(to, (const uint8_t *)slot + offsetof(Slot, ids), SLOT_COPY);
    return size;
}

/* For up to MAX_KEY bytes. Equal texts with different tags, which are below 16, are different. */
Key qn_words_key(Text text, unsigned tag);

/* Appends the text's ids if they are there. */
bool qn_words_find(const WordCache *cache, Key key, Text text, Buffer *ids);

/* Returns false if there was no room, or if the key is there already. */
bool qn_words_store(WordCache *cache, Key key, Text text, const int32_t *ids, size_t count);
