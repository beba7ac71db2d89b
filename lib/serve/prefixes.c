#include "serve/prefixes.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* The start of a text is the likeliest part to be asked for again, so it goes last. */
enum { EVICTED_TOKENS = 4 * PAGE };

QuernStatus qn_prefixes_init(Prefixes *p, QuernContext *ctx, int n_slots, QuernError *err) {
    const Capacity *c = qn_context_capacity(ctx);
    *p = (Prefixes){
        .ctx = ctx,
        .cached = calloc(c->sequences, sizeof(CachedPrefix)),
        .seen = calloc(c->pages[STATE_FULL], sizeof(bool)),
        .n_slots = n_slots,
        .n_sequences = c->sequences,
        .forgets = qn_context_graph(ctx)->window || qn_context_graph(ctx)->recurrent,
    };
    return p->cached && p->seen ? QUERN_OK : FAIL_MEMORY(err);
}

void qn_prefixes_free(Prefixes *p) {
    for (int seq = 0; p->cached && seq < p->n_sequences; seq++)
        qn_prompt_free(&p->cached[seq].kept);
    free(p->cached);
    free(p->seen);
}

int32_t qn_common_length(CacheKey a, CacheKey b) {
    if (a.owner != b.owner || a.long_rope != b.long_rope) return 0;
    return qn_prompt_common(a.prompt, b.prompt);
}

static int32_t length_of(const Prefixes *p, int seq) {
    return quern_sequence_length(p->ctx, seq);
}

CacheKey qn_prefixes_held(const Prefixes *p, int seq) {
    const CachedPrefix *prefix = &p->cached[seq];
    const Prompt whole = prefix->live ? *prefix->live : prefix->kept;
    return (CacheKey){.prompt = qn_prompt_prefix(whole, length_of(p, seq)),
                      .owner = prefix->owner,
                      .long_rope = qn_sequence_is_long(p->ctx, seq)};
}

static int32_t in_common(const Prefixes *p, int seq, CacheKey key) {
    return qn_common_length(qn_prefixes_held(p, seq), key);
}

/* What is left of a sequence that is cut to this length. */
static int32_t after_cut(const Prefixes *p, int seq, int32_t length) {
    return length >= qn_sequence_floor(p->ctx, seq) ? length : 0;
}

Match qn_prefixes_match(const Prefixes *p, CacheKey key, bool busy_only) {
    Match best = {.seq = -1};
    for (int seq = 0; seq < p->n_sequences; seq++) {
        if (busy_only && !p->cached[seq].busy) continue;
        const int32_t common = in_common(p, seq, key);
        best.common = MAX(best.common, common);
        if (after_cut(p, seq, common) > best.length) best = (Match){seq, common, best.common};
    }
    return best;
}

/* Whether the text repeats nearly all that a sequence holds. */
static bool continues(const Prefixes *p, int seq, CacheKey key) {
    const int32_t common = in_common(p, seq, key);
    const int32_t lost = length_of(p, seq) - common;
    return lost < MIN(common, ROLLBACK);
}

/* Empty sequences count as the oldest. */
static int oldest_idle(const Prefixes *p, int first, int end, bool with_empty) {
    int oldest = -1;
    for (int seq = first; seq < end; seq++) {
        const CachedPrefix *prefix = &p->cached[seq];
        if (prefix->busy || (!with_empty && !length_of(p, seq))) continue;
        if (oldest < 0 || prefix->used < p->cached[oldest].used) oldest = seq;
    }
    return oldest;
}

int qn_prefixes_choose(const Prefixes *p, CacheKey key) {
    int best = -1;
    for (int slot = 0; slot < p->n_slots; slot++) {
        if (p->cached[slot].busy || !continues(p, slot, key)) continue;
        if (best < 0 || length_of(p, slot) > length_of(p, best)) best = slot;
    }
    return best < 0 ? oldest_idle(p, 0, p->n_slots, true) : best;
}

static void clear(Prefixes *p, int seq) {
    quern_sequence_drop(p->ctx, seq);
    qn_prompt_free(&p->cached[seq].kept);
    p->cached[seq] = (CachedPrefix){0};
}

/* Without memory for the ids, the copy is simply not made. */
static void copy_to_spare(Prefixes *p, int spare, int slot, CachedPrefix prefix) {
    const CacheKey key = qn_prefixes_held(p, slot);
    prefix.slot = slot;
    prefix.owner = key.owner;
    if (qn_prompt_copy(&prefix.kept, key.prompt, NULL)) return;
    clear(p, spare);
    quern_sequence_copy(p->ctx, spare, slot, NULL);
    p->cached[spare] = prefix;
}

/* Counts a match as a use of its sequence, unless it is too short: sharing only a BOS should not
 * save a long text from eviction. */
static void touch(Prefixes *p, Match match) {
    if (match.length && match.length >= MIN(PAGE, length_of(p, match.seq) / 2))
        p->cached[match.seq].used = ++p->clock;
}

void qn_prefixes_refresh(Prefixes *p, CacheKey key) {
    touch(p, qn_prefixes_match(p, key, false));
}

/* Moves a slot's text to the oldest spare other than `needed`, unless that is newer. */
static void set_aside(Prefixes *p, int slot, int needed) {
    if (p->forgets || !length_of(p, slot)) return;
    const uint64_t used = p->cached[slot].used;
    int oldest = slot;
    for (int spare = p->n_slots; spare < p->n_sequences; spare++)
        if (spare != needed && p->cached[spare].used < p->cached[oldest].used) oldest = spare;
    if (oldest != slot) copy_to_spare(p, oldest, slot, (CachedPrefix){.used = used});
}

void qn_prefixes_adopt(Prefixes *p, int slot, Match match) {
    touch(p, match);
    if (match.length) quern_sequence_copy(p->ctx, slot, match.seq, NULL);
    quern_sequence_cut(p->ctx, slot, match.length);
}

void qn_prefixes_claim(Prefixes *p, int slot, CacheKey key, const Prompt *live, Match match) {
    CachedPrefix *prefix = &p->cached[slot];
    assert(slot < p->n_slots && !prefix->busy && live->ids == key.prompt.ids);
    touch(p, match);
    if (!continues(p, slot, key)) set_aside(p, slot, match.seq);
    qn_prefixes_adopt(p, slot, match);
    qn_prompt_free(&prefix->kept);
    *prefix = (CachedPrefix){.live = live, .owner = key.owner, .busy = true};
}

void qn_prefixes_keep(Prefixes *p, int slot, bool is_fork) {
    const CacheKey key = qn_prefixes_held(p, slot);
    if (!p->forgets || key.prompt.length < ROLLBACK) return;
    const int32_t needed = key.prompt.length - 1; /* a repeat runs the last token for its logits */
    int spare = oldest_idle(p, p->n_slots, p->n_sequences, true);
    const bool all_taken = length_of(p, spare) > 0;
    for (int seq = p->n_slots; seq < p->n_sequences; seq++) {
        CachedPrefix *prefix = &p->cached[seq];
        if (in_common(p, seq, key) >= needed && after_cut(p, seq, needed) == needed) {
            prefix->used = ++p->clock;
            prefix->is_fork |= is_fork;
            return;
        }
        /* A conversation that grows gives up its own last turn, rather than another's. */
        if (all_taken && !prefix->is_fork && continues(p, seq, key)) spare = seq;
    }
    copy_to_spare(p, spare, slot, (CachedPrefix){.used = ++p->clock, .is_fork = is_fork});
}

void qn_prefixes_release(Prefixes *p, int slot, Prompt kept) {
    CachedPrefix *prefix = &p->cached[slot];
    assert(prefix->busy && length_of(p, slot) <= kept.length);
    *prefix = (CachedPrefix){.kept = kept, .owner = prefix->owner, .used = ++p->clock};
    if (!length_of(p, slot)) clear(p, slot);
}

static bool came_from(const Prefixes *p, int seq, int slot, int32_t owner) {
    const CachedPrefix *prefix = &p->cached[seq];
    const int origin = seq < p->n_slots ? seq : prefix->slot;
    return origin == slot && prefix->owner == owner && length_of(p, seq) > 0;
}

int qn_prefixes_find(const Prefixes *p, int slot, int32_t owner) {
    if (came_from(p, slot, slot, owner)) return slot;
    int latest = -1;
    for (int seq = p->n_slots; seq < p->n_sequences; seq++)
        if (came_from(p, seq, slot, owner) &&
            (latest < 0 || p->cached[seq].used > p->cached[latest].used))
            latest = seq;
    return latest;
}

void qn_prefixes_erase(Prefixes *p, int slot, int32_t owner) {
    for (int seq = 0; seq < p->n_sequences; seq++)
        if (came_from(p, seq, slot, owner)) clear(p, seq);
}

/* How much of the text a spare is a checkpoint of. A template may have rewritten the end of an
 * earlier prompt, but where another slot's text parts from this one is not this slot's business. */
static int32_t checkpoint_length(const Prefixes *p, int spare, int slot, CacheKey key) {
    const int32_t common = in_common(p, spare, key);
    if (p->cached[spare].slot != slot && common < length_of(p, spare)) return 0;
    return common < ROLLBACK ? 0 : after_cut(p, spare, common);
}

int qn_prefixes_gather(const Prefixes *p, int slot, int seq, SavedSequence list[MAX_SAVED]) {
    const CacheKey key = qn_prefixes_held(p, seq);
    int n = 0;
    for (SavedSequence next = {seq, key.prompt.length}; next.length && n < MAX_SAVED;) {
        list[n++] = next;

        /* The longest of those that can be cut back further. */
        const int32_t floor = qn_sequence_floor(p->ctx, next.seq);
        next.length = 0;
        for (int spare = p->n_slots; spare < p->n_sequences; spare++) {
            const int32_t own_floor = qn_sequence_floor(p->ctx, spare);
            if (own_floor >= floor) continue;
            const int32_t length = checkpoint_length(p, spare, slot, key);
            const bool goes_further = own_floor < qn_sequence_floor(p->ctx, next.seq);
            if (length > next.length || (length == next.length && goes_further))
                next = (SavedSequence){spare, length};
        }
    }
    return n;
}

QuernStatus qn_prefixes_restore(Prefixes *p, int slot, int32_t owner, const StateFile *file,
                                int64_t *n_evictions, QuernError *err) {
    const int n = MIN(file->extents.count, 1 + p->n_sequences - p->n_slots);
    int32_t seqs[MAX_SAVED] = {slot};
    const Prompt saved = qn_prompt_of_file(file);
    Prompt kept[MAX_SAVED];
    for (int i = 0; i < n; i++) {
        const Prompt part = qn_prompt_prefix(saved, file->extents.each[i].length);
        if (!qn_prompt_copy(&kept[i], part, err)) continue;
        while (i--) qn_prompt_free(&kept[i]);
        return QUERN_ERR_MEMORY;
    }
    qn_prefixes_erase(p, slot, owner);
    set_aside(p, slot, -1);

    /* Each is busy until it is filled, so that it is not chosen again. */
    for (int i = 0; i < n; i++) {
        if (i) seqs[i] = oldest_idle(p, p->n_slots, p->n_sequences, true);
        clear(p, seqs[i]);
        p->cached[seqs[i]].busy = true;
    }
    const int n_pages = DIV_UP(file->n_tokens, PAGE);
    while (qn_context_spare_pages(p->ctx) < n_pages && qn_prefixes_evict(p)) ++*n_evictions;
    qn_state_load(p->ctx, seqs, n, file);
    for (int i = n; i-- > 0;)
        p->cached[seqs[i]] =
            (CachedPrefix){.kept = kept[i], .owner = owner, .used = ++p->clock, .slot = slot};
    if (!file->n_tokens) clear(p, slot);
    return QUERN_OK;
}

bool qn_prefixes_evict(Prefixes *p) {
    const int seq = oldest_idle(p, 0, p->n_sequences, false);
    if (seq < 0) return false;
    const int32_t shorter = ROUND_UP(length_of(p, seq), PAGE) - EVICTED_TOKENS;
    if (!quern_sequence_cut(p->ctx, seq, shorter)) clear(p, seq);
    return true;
}

int qn_prefixes_room(Prefixes *p) {
    int room = qn_context_capacity(p->ctx)->pages[STATE_FULL];
    memset(p->seen, 0, room * sizeof(bool));
    for (int slot = 0; slot < p->n_slots; slot++) {
        if (!p->cached[slot].busy) continue;
        const int32_t *table = qn_sequence_pages(p->ctx, slot);
        for (int i = 0; i < DIV_UP(length_of(p, slot), PAGE); i++) {
            room -= !p->seen[table[i]];
            p->seen[table[i]] = true;
        }
    }
    return room;
}
