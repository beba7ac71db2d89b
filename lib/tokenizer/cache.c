#include "tokenizer/cache.h"

#include <stdlib.h>

#include "base/pages.h"
#include "tokenizer/encode.h"

enum { MIN_BITS = 7, MAX_BITS = 21, UNKNOWN_BITS = 15, MAX_PROBES = 16, IN_ARENA = INLINE_IDS + 1 };

/* Short keys have a size in the top byte, and long ones the lowest bit set. */
#define BEING_WRITTEN UINT64_C(2)

#define LOW_BYTES(n) ((UINT64_C(1) << 8 * ((n) % 8)) - 1)
#define KEEP(size) (size) < 8 ? LOW_BYTES(size) : UINT64_MAX, (size) < 8 ? 0 : LOW_BYTES(size)
#define FLIP(size) 0x9e3779b97f4a7c15, (uint64_t)(size) << 56 | 0xbf58476d1ce4e5
// clang-format off
#define SHAPE(size) {{KEEP(size)}, {FLIP(size)}}
// clang-format on

const KeyShape qn_key_shapes[] = {
    SHAPE(0), SHAPE(1),  SHAPE(2),  SHAPE(3),  SHAPE(4),  SHAPE(5),  SHAPE(6),  SHAPE(7),  SHAPE(8),
    SHAPE(9), SHAPE(10), SHAPE(11), SHAPE(12), SHAPE(13), SHAPE(14), SHAPE(15), SHAPE(16),
};

static size_t arena_size(int bits) {
    return (size_t)16 << bits;
}

static size_t total_size(int bits) {
    return (sizeof(Slot) << bits) + arena_size(bits);
}

static QuernStatus map_tables(WordCache *cache, int bits, QuernError *err) {
    Slot *slots = qn_pages_alloc(total_size(bits));
    if (!slots) return FAIL_MEMORY(err);
    qn_pages_free(cache->slots, total_size(cache->bits));
    cache->slots = slots;
    cache->arena = (uint8_t *)(slots + ((size_t)1 << bits));
    cache->bits = bits;
    cache->n_entries = 0;
    cache->arena_used = 0;
    return QUERN_OK;
}

QuernStatus qn_words_new(WordCache **cache, size_t text_size, QuernError *err) {
    /* Distinct words grow more slowly than text does, but faster than its square root. */
    int bits = MIN_BITS;
    while (bits < MAX_BITS &&
           (uint64_t)1 << (bits * 3 / 2) < (uint64_t)MIN(text_size, INT32_MAX) * 16)
        bits++;
    *cache = calloc(1, sizeof(WordCache));
    if (!*cache) return FAIL_MEMORY(err);
    const QuernStatus status = map_tables(*cache, text_size ? bits : UNKNOWN_BITS, err);
    if (status) {
        free(*cache);
        *cache = NULL;
    }
    return status;
}

void qn_words_free(WordCache *cache) {
    if (cache) qn_pages_free(cache->slots, total_size(cache->bits));
    free(cache);
}

bool qn_words_is_full(const WordCache *cache) {
    return cache->n_entries > (size_t)5 << (cache->bits - 3) ||
           cache->arena_used > arena_size(cache->bits);
}

QuernStatus qn_words_renew(WordCache *cache, QuernError *err) {
    return map_tables(cache, MIN(cache->bits + 5, MAX_BITS), err);
}

Key qn_words_key(Text text, unsigned tag) {
    Key key;
    if (text.size > SHORT_KEY) {
        key = (Key){text.size, qn_hash_text(text) >> 8 | 1};
    } else {
        uint8_t padded[16] = {0};
        memcpy(padded, text.data, text.size);
        shape_key(&key, padded, &qn_key_shapes[text.size]);
    }
    key.high |= (uint64_t)tag << 60;
    return key;
}

static Slot *nth_slot(const WordCache *cache, size_t home, int n) {
    /* The first step stays within the cache line. */
    return &cache->slots[(home ^ n) & (((size_t)1 << cache->bits) - 1)];
}

bool qn_words_find(const WordCache *cache, Key key, Text text, Buffer *ids) {
    const size_t home = key_hash(key) / sizeof(Slot);
    for (int n = 0; n < MAX_PROBES; n++) {
        const Slot *slot = nth_slot(cache, home, n);
        if (!atomic_load_explicit(&slot->high, memory_order_relaxed)) return false;
        if (!slot_has(slot, &key)) continue;
        if (slot->count <= INLINE_IDS) {
            uint8_t *room = buffer_room(ids, SLOT_COPY);
            if (room) ids->size += copy_ids(room, slot);
            return true;
        }
        const uint8_t *entry = cache->arena + slot->ids[0];
        const size_t size = slot->ids[1] * sizeof(int32_t);
        if (text.size > SHORT_KEY && memcmp(entry + size, text.data, text.size) != 0) continue;
        buffer_add(ids, entry, size);
        return true;
    }
    return false;
}

static Slot *claim_slot(WordCache *cache, Key key) {
    const size_t home = key_hash(key) / sizeof(Slot);
    for (int n = 0; n < MAX_PROBES; n++) {
        Slot *slot = nth_slot(cache, home, n);
        uint64_t high = atomic_load_explicit(&slot->high, memory_order_relaxed);
        if (!high && atomic_compare_exchange_strong(&slot->high, &high, BEING_WRITTEN)) return slot;
        if (slot_has(slot, &key)) break;
    }
    return NULL;
}

bool qn_words_store(WordCache *cache, Key key, Text text, const int32_t *ids, size_t count) {
    const size_t ids_size = count * sizeof(*ids), key_size = text.size > SHORT_KEY ? text.size : 0;
    const bool in_arena = key_size || count > INLINE_IDS;
    const size_t size = ROUND_UP(ids_size + key_size, sizeof(*ids));
    const size_t offset = in_arena ? atomic_fetch_add(&cache->arena_used, size) : 0;
    Slot *slot = offset + size <= arena_size(cache->bits) ? claim_slot(cache, key) : NULL;
    if (!slot) return false;
    for (size_t i = 0; count && i < INLINE_IDS; i++) slot->ids[i] = ids[MIN(i, count - 1)];
    if (in_arena) {
        if (count) memcpy(cache->arena + offset, ids, ids_size);
        memcpy(cache->arena + offset + ids_size, text.data, key_size);
        slot->ids[0] = offset;
        slot->ids[1] = count;
    }
    slot->count = in_arena ? IN_ARENA : count;
    slot->low = key.low;
    atomic_store_explicit(&slot->high, key.high, memory_order_release);
    return true;
}
