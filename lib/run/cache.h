/* Which pages of the cache each sequence holds, and how far back it can be cut. Sequences share
 * pages until one of them writes. */
#pragma once

#include "graph/plan.h"
#include "run/extent.h"

/* Caches of one kind number their pages alike. */
typedef struct Pages {
    int32_t *tables;  /* by sequence, table_size page numbers each */
    int32_t *firsts;  /* by sequence, the first entry of its table that it still holds */
    int32_t *holders; /* by page */
    int32_t *spare;   /* a stack, so that memory already touched is used again first */
    int n_spare;
} Pages;

/* LongRoPE rotates all of a text by other frequencies once it has more than short_context tokens.
 * A sequence that passes that length, either way, is therefore computed again from its tokens. */
typedef struct LongRope {
    int short_context; /* 0 for other models, which have none of the rest */
    int32_t *expected; /* by sequence, a length that its text is known to reach */
    bool *is_long;     /* by sequence, how its keys were rotated */
} LongRope;

typedef struct Cache {
    int32_t *lengths;      /* by sequence */
    int32_t *floors;       /* by sequence, the least length but 0 that it can be cut to */
    bool *rewound;         /* by sequence; see StepRow */
    int32_t *rope_offsets; /* by sequence, what RoPE adds to its positions */
    Pages pages[N_PAGE_KINDS];
    int n_kinds, table_size, window;
    bool recurrent, rollback;
    LongRope rope;

    /* An encoder-decoder's input is only noted until its answer starts, and then computed whole.
     * From there on the sequence's floor is the length of that input. */
    bool has_encoder;

    /* For that and for LongRoPE: by sequence, its first n_kept tokens. */
    int32_t *tokens;
    int n_kept;
} Cache;

QuernStatus qn_cache_init(Cache *cache, const Graph *graph, const Capacity *capacity,
                          QuernError *err);
void qn_cache_free(Cache *cache);

static inline int32_t *cache_table(const Cache *cache, StateKind kind, int seq) {
    return cache->pages[kind].tables + (size_t)seq * cache->table_size;
}

static inline int32_t *cache_tokens(const Cache *cache, int seq) {
    return cache->tokens + (size_t)seq * cache->n_kept;
}

static inline int32_t rope_position_of(const Cache *cache, int seq, int position) {
    return MAX(position + cache->rope_offsets[seq], 0);
}

/* The tokens of a sequence that the encoder has read, or 0. */
static inline int32_t encoded_length(const Cache *cache, int seq) {
    return cache->has_encoder ? cache->floors[seq] : 0;
}

/* Whether a text of this length takes LongRoPE's long frequencies. */
static inline bool is_long_text(const Cache *cache, int length) {
    return cache->rope.short_context && length > cache->rope.short_context;
}

static inline bool is_long_sequence(const Cache *cache, int seq) {
    return cache->rope.short_context && cache->rope.is_long[seq];
}

/* Whether a sequence's token at this position needs other frequencies than the sequence has. */
static inline bool switches_rope(const Cache *cache, int seq, int position) {
    if (!cache->rope.short_context) return false;
    const int length = MAX(position + 1, cache->rope.expected[seq]);
    return is_long_text(cache, length) != cache->rope.is_long[seq];
}

/* Whether each sequence can grow by growth[seq] tokens. */
bool qn_cache_has_room(Cache *cache, const int32_t *growth, int n_sequences);

typedef struct PageCopy {
    int32_t to, from; /* equal if there is nothing to copy */
} PageCopy;

/* Makes room for one more token. The caller must carry out the copies before writing it. */
void qn_cache_append(Cache *cache, int seq, int32_t token, PageCopy copies[N_PAGE_KINDS]);

/* After a pass that the sequence took part in: lets go of what has slid out of reach. */
void qn_cache_settle(Cache *cache, int seq);

/* Keeps nothing if `length` is below the sequence's floor. */
void qn_cache_cut(Cache *cache, int seq, int length);
void qn_cache_share(Cache *cache, int to, int from);

/* For a sequence that got its pages from elsewhere: says what they were computed from. */
void qn_cache_set_text(Cache *cache, int seq, const int32_t *tokens, bool is_long);

Extent qn_cache_extent(const Cache *cache, int seq);

/* Whether passes and cuts could have left a sequence like this. */
bool qn_cache_allows(const Cache *cache, const Extent *extent);

/* Gives an empty sequence pages. It shares each with the first of the `longer` sequences of its
 * text that has it. The rest are fresh: enough must be spare, and the caller writes them. */
void qn_cache_fill(Cache *cache, int seq, const Extent *extent, const int32_t *longer,
                   int n_longer);
