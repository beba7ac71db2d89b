#include "run/cache.h"

#include <stdlib.h>

QuernStatus qn_cache_init(Cache *cache, const Capacity *capacity, QuernError *err) {
    cache->table_size = DIV_UP(capacity->positions, PAGE);
    cache->lengths = calloc(capacity->sequences, sizeof(int32_t));
    cache->tables = calloc((size_t)capacity->sequences * cache->table_size, sizeof(int32_t));
    cache->holders = calloc(capacity->pages, sizeof(int32_t));
    cache->spare = calloc(capacity->pages, sizeof(int32_t));
    if (!cache->lengths || !cache->tables || !cache->holders || !cache->spare)
        return FAIL_MEMORY(err);
    cache->n_spare = capacity->pages;
    for (int i = 0; i < capacity->pages; i++) cache->spare[i] = capacity->pages - 1 - i;
    return QUERN_OK;
}

void qn_cache_free(Cache *cache) {
    free(cache->lengths);
    free(cache->tables);
    free(cache->holders);
    free(cache->spare);
}

/* The holder count of the partly filled page that a sequence writes next, or NULL. */
static int32_t *open_page(const Cache *cache, int seq) {
    const int length = cache->lengths[seq];
    return length % PAGE ? &cache->holders[cache_table(cache, seq)[length / PAGE]] : NULL;
}

int64_t qn_cache_pages_needed(Cache *cache, const int32_t *growth, int n_sequences) {
    /* Each writer but the last copies a shared page, so let the writers leave for a moment. */
    int64_t needed = 0;
    for (int seq = 0; seq < n_sequences; seq++) {
        const int length = cache->lengths[seq];
        needed += DIV_UP(length + growth[seq], PAGE) - DIV_UP(length, PAGE);
        int32_t *holders = open_page(cache, seq);
        if (growth[seq] && holders) needed += --*holders > 0;
    }
    for (int seq = 0; seq < n_sequences; seq++) {
        int32_t *holders = open_page(cache, seq);
        if (growth[seq] && holders) ++*holders;
    }
    return needed;
}

PageCopy qn_cache_append(Cache *cache, int seq) {
    int32_t *holders = open_page(cache, seq);
    int32_t *entry = &cache_table(cache, seq)[cache->lengths[seq]++ / PAGE];
    if (holders && *holders == 1) return (PageCopy){0};

    const int32_t fresh = cache->spare[--cache->n_spare];
    const PageCopy copy = {.to = fresh, .from = holders ? *entry : fresh};
    if (holders) --*holders;
    cache->holders[fresh] = 1;
    *entry = fresh;
    return copy;
}

void qn_cache_cut(Cache *cache, int seq, int length) {
    const int32_t *table = cache_table(cache, seq);
    for (int i = DIV_UP(cache->lengths[seq], PAGE); i-- > DIV_UP(length, PAGE);)
        if (!--cache->holders[table[i]]) cache->spare[cache->n_spare++] = table[i];
    cache->lengths[seq] = length;
}

void qn_cache_share(Cache *cache, int to, int from) {
    if (to == from) return;
    qn_cache_cut(cache, to, 0);
    cache->lengths[to] = cache->lengths[from];
    for (int i = 0; i < DIV_UP(cache->lengths[from], PAGE); i++) {
        const int32_t page = cache_table(cache, from)[i];
        cache_table(cache, to)[i] = page;
        cache->holders[page]++;
    }
}
