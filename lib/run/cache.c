#include "run/cache.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static bool init_pages(Pages *p, int n_pages, int n_sequences, int table_size) {
    p->tables = calloc((size_t)n_sequences * table_size, sizeof(int32_t));
    p->firsts = calloc(n_sequences, sizeof(int32_t));
    p->holders = calloc(n_pages, sizeof(int32_t));
    p->spare = calloc(n_pages, sizeof(int32_t));
    if (!p->tables || !p->firsts || !p->holders || !p->spare) return false;
    p->n_spare = n_pages;
    for (int i = 0; i < n_pages; i++) p->spare[i] = n_pages - 1 - i;
    return true;
}

static bool init_long_rope(LongRope *r, int short_context, const Capacity *c) {
    if (!short_context) return true;
    r->short_context = short_context;
    r->expected = calloc(c->sequences, sizeof(int32_t));
    r->is_long = calloc(c->sequences, sizeof(bool));
    return r->expected && r->is_long;
}

QuernStatus qn_cache_init(Cache *cache, const Graph *g, const Capacity *c, QuernError *err) {
    *cache = (Cache){
        .lengths = calloc(c->sequences, sizeof(int32_t)),
        .floors = calloc(c->sequences, sizeof(int32_t)),
        .rewound = calloc(c->sequences, sizeof(bool)),
        .rope_offsets = calloc(c->sequences, sizeof(int32_t)),
        .n_kinds = g->window ? 2 : 1,
        .table_size = DIV_UP(c->positions, PAGE),
        .window = g->window,
        .recurrent = g->recurrent,
        .rollback = c->rollback,
        .has_encoder = has_entry(g, ENTRY_ENCODER),
    };
    cache->n_kept = cache->has_encoder ? c->positions : MIN(g->short_context, c->positions);
    cache->tokens = calloc((size_t)c->sequences * cache->n_kept + 1, sizeof(int32_t));
    bool allocated = cache->lengths && cache->floors && cache->rewound && cache->tokens;
    allocated &= cache->rope_offsets && init_long_rope(&cache->rope, g->short_context, c);
    for (int kind = 0; kind < cache->n_kinds; kind++)
        allocated &=
            init_pages(&cache->pages[kind], c->pages[kind], c->sequences, cache->table_size);
    return allocated ? QUERN_OK : FAIL_MEMORY(err);
}

void qn_cache_free(Cache *cache) {
    free(cache->lengths);
    free(cache->floors);
    free(cache->rewound);
    free(cache->rope_offsets);
    free(cache->tokens);
    free(cache->rope.expected);
    free(cache->rope.is_long);
    for (Pages *p = cache->pages; p < cache->pages + N_PAGE_KINDS; p++) {
        free(p->tables);
        free(p->firsts);
        free(p->holders);
        free(p->spare);
    }
}

/* The holder count of the partly filled page that a sequence writes next, or NULL. */
static int32_t *open_page(const Cache *cache, StateKind kind, int seq) {
    const int length = cache->lengths[seq];
    const int32_t *table = cache_table(cache, kind, seq);
    return length % PAGE ? &cache->pages[kind].holders[table[length / PAGE]] : NULL;
}

/* The first of its pages that a sequence writes to as it grows. */
static int first_written(const Cache *cache, int seq, int growth) {
    const int length = cache->lengths[seq];
    if (!growth) return DIV_UP(length, PAGE);
    if (cache->has_encoder && !encoded_length(cache, seq)) return 0;
    if (switches_rope(cache, seq, length) || switches_rope(cache, seq, length + growth - 1))
        return 0;
    return length / PAGE;
}

/* Adds `change` to the holders of each page that will be written. Returns how often that left the
 * page with a holder. */
static int64_t change_writers(Cache *cache, const int32_t *growth, int n_sequences, int change) {
    int32_t *holders = cache->pages[STATE_FULL].holders;
    int64_t n_held = 0;
    for (int seq = 0; seq < n_sequences; seq++) {
        const int32_t *table = cache_table(cache, STATE_FULL, seq);
        const int end = DIV_UP(cache->lengths[seq], PAGE);
        for (int i = first_written(cache, seq, growth[seq]); i < end; i++) {
            holders[table[i]] += change;
            n_held += holders[table[i]] > 0;
        }
    }
    return n_held;
}

/* Windowed pages cannot run out first: there are as many as the full ones, of which they mirror a
 * part, or enough for every sequence's window and one pass. */
bool qn_cache_has_room(Cache *cache, const int32_t *growth, int n_sequences) {
    /* Each writer but the last copies a shared page, so let the writers leave for a moment. */
    int64_t needed = change_writers(cache, growth, n_sequences, -1);
    change_writers(cache, growth, n_sequences, 1);
    for (int seq = 0; seq < n_sequences; seq++) {
        const int length = cache->lengths[seq];
        needed += DIV_UP(length + growth[seq], PAGE) - DIV_UP(length, PAGE);
    }
    return needed <= cache->pages[STATE_FULL].n_spare;
}

static PageCopy make_room(Cache *cache, StateKind kind, int seq) {
    Pages *p = &cache->pages[kind];
    int32_t *holders = open_page(cache, kind, seq);
    int32_t *entry = &cache_table(cache, kind, seq)[cache->lengths[seq] / PAGE];
    if (holders && *holders == 1) return (PageCopy){0};

    assert(p->n_spare > 0); /* qn_cache_has_room() has said so */
    const int32_t fresh = p->spare[--p->n_spare];
    assert(!p->holders[fresh]);
    const PageCopy copy = {.to = fresh, .from = holders ? *entry : fresh};
    if (holders) --*holders;
    p->holders[fresh] = 1;
    *entry = fresh;
    return copy;
}

void qn_cache_append(Cache *cache, int seq, int32_t token, PageCopy copies[N_PAGE_KINDS]) {
    for (int kind = 0; kind < cache->n_kinds; kind++) copies[kind] = make_room(cache, kind, seq);
    const int position = cache->lengths[seq]++;
    if (position < cache->n_kept) cache_tokens(cache, seq)[position] = token;
}

static void release(Cache *cache, StateKind kind, int seq, int first, int end) {
    Pages *p = &cache->pages[kind];
    const int32_t *table = cache_table(cache, kind, seq);
    for (int i = end; i-- > MAX(first, p->firsts[seq]);) {
        assert(p->holders[table[i]] > 0);
        if (!--p->holders[table[i]]) p->spare[p->n_spare++] = table[i];
    }
}

static int recurrent_floor(const Cache *cache, int length) {
    if (!cache->recurrent) return 0;
    return cache->rollback ? (length / ROLLBACK - 1) * ROLLBACK : length;
}

static int first_in_reach(const Cache *cache, int length) {
    return (length - ROLLBACK - (cache->window - 1)) / PAGE;
}

void qn_cache_settle(Cache *cache, int seq) {
    const int length = cache->lengths[seq];
    int32_t *floor = &cache->floors[seq];
    cache->rewound[seq] = false;
    *floor = MAX(*floor, recurrent_floor(cache, length));
    if (!cache->window) return;

    const int first = first_in_reach(cache, length);
    if (first <= cache->pages[STATE_WINDOW].firsts[seq]) return;
    release(cache, STATE_WINDOW, seq, 0, first);
    cache->pages[STATE_WINDOW].firsts[seq] = first;
    *floor = MAX(*floor, first * PAGE + cache->window - 1);
}

void qn_cache_cut(Cache *cache, int seq, int length) {
    assert(length >= 0 && length <= cache->lengths[seq]);
    if (length < cache->floors[seq]) length = cache->floors[seq] = 0;
    for (int kind = 0; kind < cache->n_kinds; kind++) {
        release(cache, kind, seq, DIV_UP(length, PAGE), DIV_UP(cache->lengths[seq], PAGE));
        if (!length) cache->pages[kind].firsts[seq] = 0;
    }
    cache->lengths[seq] = length;
    cache->rewound[seq] = length > 0;
    if (!length) cache->rope_offsets[seq] = 0;
}

void qn_cache_set_text(Cache *cache, int seq, const int32_t *tokens, bool is_long) {
    LongRope *r = &cache->rope;
    const size_t n_kept = MIN(cache->lengths[seq], cache->n_kept);
    if (n_kept) memcpy(cache_tokens(cache, seq), tokens, n_kept * sizeof(int32_t));
    if (!r->short_context) return;
    r->expected[seq] = 0;
    r->is_long[seq] = is_long;
}

void qn_cache_share(Cache *cache, int to, int from) {
    qn_cache_cut(cache, to, 0);
    cache->lengths[to] = cache->lengths[from];
    cache->floors[to] = cache->floors[from];
    cache->rewound[to] = cache->rewound[from];
    cache->rope_offsets[to] = cache->rope_offsets[from];
    qn_cache_set_text(cache, to, cache_tokens(cache, from), is_long_sequence(cache, from));
    for (int kind = 0; kind < cache->n_kinds; kind++) {
        Pages *p = &cache->pages[kind];
        p->firsts[to] = p->firsts[from];
        for (int i = p->firsts[from]; i < DIV_UP(cache->lengths[from], PAGE); i++) {
            const int32_t page = cache_table(cache, kind, from)[i];
            cache_table(cache, kind, to)[i] = page;
            p->holders[page]++;
        }
    }
}

Extent qn_cache_extent(const Cache *cache, int seq) {
    return (Extent){cache->lengths[seq], cache->floors[seq],
                    cache->window ? cache->pages[STATE_WINDOW].firsts[seq] : 0, cache->rewound[seq],
                    is_long_sequence(cache, seq)};
}

bool qn_cache_allows(const Cache *cache, const Extent *e) {
    if (e->floor < 0 || e->floor > e->length || e->floor < recurrent_floor(cache, e->length))
        return false;
    if (e->rewound && cache->recurrent && !cache->rollback) return false; /* it has no log */
    if (e->long_rope ? !cache->rope.short_context : is_long_text(cache, e->length)) return false;
    if (!cache->window) return !e->first_page;
    return e->first_page >= MAX(first_in_reach(cache, e->length), 0) &&
           (!e->first_page || (int64_t)e->first_page * PAGE + cache->window - 1 <= e->floor);
}

static int32_t shared_or_fresh_page(Cache *cache, StateKind kind, int index, const int32_t *longer,
                                    int n_longer) {
    Pages *p = &cache->pages[kind];
    for (int i = 0; i < n_longer; i++)
        if (index >= p->firsts[longer[i]]) return cache_table(cache, kind, longer[i])[index];
    assert(p->n_spare > 0);
    return p->spare[--p->n_spare];
}

void qn_cache_fill(Cache *cache, int seq, const Extent *e, const int32_t *longer, int n_longer) {
    assert(!cache->lengths[seq]);
    cache->lengths[seq] = e->length;
    cache->floors[seq] = e->floor;
    cache->rewound[seq] = e->rewound;
    for (int kind = 0; kind < cache->n_kinds; kind++) {
        Pages *p = &cache->pages[kind];
        p->firsts[seq] = kind == STATE_WINDOW ? e->first_page : 0;
        for (int i = p->firsts[seq]; i < DIV_UP(e->length, PAGE); i++) {
            const int32_t page = shared_or_fresh_page(cache, kind, i, longer, n_longer);
            cache_table(cache, kind, seq)[i] = page;
            p->holders[page]++;
        }
    }
}
