/* The table of BPE's merges, which gives the rank of a pair of tokens. */
#pragma once

#include "tokenizer/tokens.h"

typedef struct Merges {
    uint64_t *slots;    /* the key of a pair, and its rank; all ones if free */
    int32_t *results;   /* by rank */
    uint32_t *of_bytes; /* the rank of each pair of bytes, if BPE starts from bytes */
    uint64_t *filter;   /* a bit for each hash in use; most pairs need look no further */
    int shift;
    size_t size;
} Merges;

enum { RANK_BITS = 64 - 2 * TOKEN_BITS, MAX_MERGES = (1 << RANK_BITS) - 1 };

#define NO_RANK UINT32_MAX
#define FREE_SLOT UINT64_MAX

/* Multiplying by an odd number loses nothing, so the key is its own hash. The bits of the rank are
 * left clear. */
static inline uint64_t pair_key(int32_t left, int32_t right) {
    const uint64_t both = (uint64_t)(uint32_t)left << TOKEN_BITS | (uint32_t)right;
    return both * (UINT64_C(0x278dde6e5fd) << RANK_BITS);
}

static ALWAYS_INLINE uint64_t *merge_slot(const Merges *merges, uint64_t key) {
    const size_t mask = UINT64_MAX >> merges->shift;
    size_t i = key >> merges->shift;
    while ((merges->slots[i] ^ key) > MAX_MERGES && merges->slots[i] != FREE_SLOT)
        i = (i + 1) & mask;
    return &merges->slots[i];
}

static inline size_t filter_bit(const Merges *merges, uint64_t key) {
    return key >> (merges->shift - 2);
}

static inline bool may_merge(const Merges *merges, uint64_t key) {
    const size_t bit = filter_bit(merges, key);
    return merges->filter[bit / 64] >> bit % 64 & 1;
}

static ALWAYS_INLINE uint32_t key_rank(const Merges *merges, uint64_t key) {
    const uint64_t slot = *merge_slot(merges, key);
    return slot == FREE_SLOT ? NO_RANK : slot & MAX_MERGES;
}

static ALWAYS_INLINE uint32_t merge_rank(const Merges *merges, int32_t left, int32_t right) {
    const uint64_t key = pair_key(left, right);
    return (left | right) >= 0 && may_merge(merges, key) ? key_rank(merges, key) : NO_RANK;
}
