/* The types that a KV cache can have. The table is here so that kernels can fold it in. */
#pragma once

#include "graph/graph.h"

typedef struct CacheType {
    int bits;      /* of each number; 0 if a cache cannot have the type */
    int key_group; /* dimensions of one key that lie together, at least */
    bool scaled;   /* numbers are signed codes, and a span of them has a 16-bit scale */
    bool rotated;  /* heads are stored under a Hadamard transform */
    bool cpu_only;
} CacheType;

static const CacheType cache_types[N_TYPE_IDS] = {
    [TYPE_F32] = {.bits = 32, .key_group = 1},
    [TYPE_F16] = {.bits = 16, .key_group = 1},
    [TYPE_Q8_0] = {.bits = 8, .scaled = true, .key_group = 1},
    [TYPE_Q4_0] = {.bits = 4, .scaled = true, .key_group = 8, .rotated = true, .cpu_only = true},
};

static inline bool is_cache_type(uint32_t id) {
    return id < N_TYPE_IDS && cache_types[id].bits;
}

/* Whether an op's kernels depend on these types, as they may even where it stores nothing. */
static inline bool takes_cache_types(OpKind kind) {
    return kind == OP_ROPE_STORE || kind == OP_ATTEND;
}
