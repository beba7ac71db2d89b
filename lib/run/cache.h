/* Which pages of the cache each sequence holds. Sequences share pages until one of them writes. */
#pragma once

#include "graph/plan.h"

typedef struct Cache {
    int32_t *lengths; /* by sequence */
    int32_t *tables;  /* by sequence, table_size page numbers each */
    int32_t *holders; /* by page */
    int32_t *spare;   /* a stack, so that memory already touched is used again first */
    int table_size, n_spare;
} Cache;

QuernStatus qn_cache_init(Cache *cache, const Capacity *capacity, QuernError *err);
void qn_cache_free(Cache *cache);

static inline int32_t *cache_table(const Cache *cache, int seq) {
    return cache->tables + (size_t)seq * cache->table_size;
}

/* The spare pages that it takes for each sequence to grow by growth[seq] tokens. */
int64_t qn_cache_pages_needed(Cache *cache, const int32_t *growth, int n_sequences);

typedef struct PageCopy {
    int32_t to, from; /* equal if there is nothing to copy */
} PageCopy;

/* Makes room for one more token. The caller must carry out the copy before writing it. */
PageCopy qn_cache_append(Cache *cache, int seq);

void qn_cache_cut(Cache *cache, int seq, int length);
void qn_cache_share(Cache *cache, int to, int from);
