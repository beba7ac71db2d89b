/* Whether a pair merges, and which, cannot be predicted, so the loops here make lists in the place
 * of branches: they write each candidate, and count it only if it is wanted. */
#include "tokenizer/batch.h"

#include "tokenizer/vocab.h"

#define NO_MERGE (NO_RANK << PLACE_BITS) /* and any priority above it */

enum { EDGE = MAX_TOKENS }; /* no token has this id */

static Gap *add_gap(Batch *batch, size_t count, const BatchWord *word, Buffer *ids) {
    if (!buffer_room(ids, count * sizeof(int32_t))) return NULL;
    Gap *gap = &batch->gaps[batch->n_gaps++];
    gap->start = BUFFER_COUNT(*ids, int32_t);
    gap->end = gap->start + count;
    gap->word = word;
    ids->size += count * sizeof(int32_t);
    return gap;
}

bool qn_batch_repeat(Batch *batch, BatchMark from, BatchMark to, Buffer *ids) {
    Gap *gap = batch->n_gaps < MAX_GAPS ? add_gap(batch, to.n_ids - from.n_ids, NULL, ids) : NULL;
    if (!gap) return false;
    gap->from = from;
    gap->to = to;
    return true;
}

bool qn_batch_add(Batch *batch, const QuernVocab *v, Text word, Buffer *ids) {
    if (batch->n_gaps == MAX_GAPS || word.size + 2 > N_PLACES) return false;
    BatchWord *w = &batch->words[batch->n_words];
    const uint8_t *text = (const uint8_t *)word.data;
    const uint32_t *ranks = v->merges.of_bytes;
    for (int i = 0; i < N_PLACES; i++) {
        w->priorities[i] = NO_MERGE;
        w->previous[i] = i - 1;
        w->next[i] = i + 1;
    }
    w->ids[0] = w->ids[word.size + 1] = EDGE;
    int32_t all = w->ids[1] = v->byte_ids[text[0]];
    for (size_t i = 1; i < word.size; i++) {
        w->priorities[i] = ranks[text[i - 1] * 256 + text[i]] << PLACE_BITS | i;
        all |= w->ids[i + 1] = v->byte_ids[text[i]];
    }
    if (all < 0 || !add_gap(batch, word.size, w, ids)) return false;
    batch->n_words++;
    return true;
}

/* A word that is still merging. */
typedef struct Turn {
    BatchWord *word;
    uint32_t best; /* of its priorities */
} Turn;

/* New neighbours, whose rank is yet to be read. */
typedef struct Pair {
    uint64_t key;
    uint32_t *priority; /* which holds NO_MERGE and its place */
} Pair;

/* Finds each word's next merge, and drops the words that have none. */
static ALWAYS_INLINE size_t choose_merges(const Merges *merges, Turn *turns, size_t count) {
    size_t n = 0;
    for (size_t i = 0; i < count; i++) {
        BatchWord *w = turns[i].word;
        uint32_t best = UINT32_MAX;
        for (int place = 0; place < N_PLACES; place++) best = MIN(best, w->priorities[place]);
        const uint32_t wanted = best < NO_MERGE;
        __builtin_prefetch(&merges->results[best >> PLACE_BITS & -wanted]);
        turns[n] = (Turn){w, best};
        n += wanted;
    }
    return n;
}

static ALWAYS_INLINE void take_turn(const Merges *merges, Turn turn, Pair pairs[2]) {
    BatchWord *w = turn.word;
    const size_t left = turn.best % N_PLACES;
    const size_t before = w->previous[left], right = w->next[left], after = w->next[right];
    const int32_t id = merges->results[turn.best >> PLACE_BITS];
    pairs[0] = (Pair){pair_key(w->ids[before], id), &w->priorities[before]};
    pairs[1] = (Pair){pair_key(id, w->ids[after]), &w->priorities[left]};
    w->ids[left] = id;
    w->next[left] = after;
    w->previous[after] = left;
    w->priorities[before] = NO_MERGE | before;
    w->priorities[left] = NO_MERGE | left;
    w->priorities[right] = NO_MERGE;
}

static ALWAYS_INLINE void rank_pairs(const Merges *merges, Pair *pairs, size_t count) {
    size_t n = 0;
    for (size_t i = 0; i < count; i++) {
        const Pair pair = pairs[i];
        pairs[n] = pair;
        n += may_merge(merges, pair.key);
    }
    for (size_t i = 0; i < n; i++)
        __builtin_prefetch(&merges->slots[pairs[i].key >> merges->shift]);
    for (size_t i = 0; i < n; i++)
        *pairs[i].priority &= key_rank(merges, pairs[i].key) << PLACE_BITS | (N_PLACES - 1);
}

static ALWAYS_INLINE void merge_in_step(Batch *batch, const Merges *table) {
    const Merges merges = *table;
    Turn turns[MAX_GAPS];
    Pair pairs[2 * MAX_GAPS];
    size_t count = batch->n_words;
    for (size_t i = 0; i < count; i++) turns[i].word = &batch->words[i];
    while ((count = choose_merges(&merges, turns, count))) {
        for (size_t i = 0; i < count; i++) take_turn(&merges, turns[i], &pairs[2 * i]);
        rank_pairs(&merges, pairs, 2 * count);
    }
}

#ifdef __x86_64__
/* The same steps. Finding the least priority takes far fewer instructions. */
__attribute__((target("avx2,bmi2"))) static void merge_with_avx2(Batch *batch,
                                                                 const Merges *merges) {
    merge_in_step(batch, merges);
}
#endif

static void merge_words(Batch *batch, const Merges *merges) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
        merge_with_avx2(batch, merges);
        return;
    }
#endif
    merge_in_step(batch, merges);
}

/* Returns how many ids the gap has. Those before it have reached their places. */
static size_t fill_gap(const Batch *batch, const Gap *gap, const int32_t *ids, int32_t *to) {
    size_t n = 0;
    if (gap->word) {
        const BatchWord *w = gap->word;
        for (size_t at = 1; w->ids[at] != EDGE; at = w->next[at]) to[n++] = w->ids[at];
    } else {
        for (size_t at = batch_moved(batch, gap->from); at < batch_moved(batch, gap->to); at++)
            to[n++] = ids[at];
    }
    return n;
}

static void fill_gaps(Batch *batch, Buffer *buffer) {
    int32_t *ids = (int32_t *)buffer->data;
    size_t to = batch->gaps[0].start;
    for (size_t i = 0; i < batch->n_gaps; i++) {
        const Gap *gap = &batch->gaps[i];
        to += fill_gap(batch, gap, ids, ids + to);
        batch->spare[i + 1] = gap->end - to;
        const size_t next = i + 1 < batch->n_gaps ? gap[1].start : BUFFER_COUNT(*buffer, int32_t);
        memmove(ids + to, ids + gap->end, (next - gap->end) * sizeof(*ids));
        to += next - gap->end;
    }
    buffer->size = to * sizeof(*ids);
}

void qn_batch_merge(Batch *batch, const Merges *merges, Buffer *ids) {
    merge_words(batch, merges);
    fill_gaps(batch, ids);
    batch->n_words = batch->n_gaps = 0;
}
