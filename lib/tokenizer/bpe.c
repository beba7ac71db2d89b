/* Byte-pair encoding, by a list of merges or, as in SentencePiece, by the tokens' scores. */
#include <stdlib.h>

#include "base/pages.h"
#include "tokenizer/vocab.h"

enum { RANK_BITS = 64 - 2 * TOKEN_BITS, MAX_MERGES = (1 << RANK_BITS) - 1, SHORT_PIECE = 48 };

#define NO_RANK UINT32_MAX
#define FREE_SLOT UINT64_MAX

static uint64_t pair_key(int32_t left, int32_t right) {
    return (uint64_t)left << TOKEN_BITS | (uint32_t)right;
}

static uint64_t pair_hash(uint64_t key) {
    return key * 0x9e3779b97f4a7c15;
}

static ALWAYS_INLINE uint64_t *merge_slot(const Merges *merges, uint64_t key) {
    const size_t mask = UINT64_MAX >> merges->shift;
    size_t i = pair_hash(key) >> merges->shift;
    while (merges->slots[i] >> RANK_BITS != key && merges->slots[i] != FREE_SLOT)
        i = (i + 1) & mask;
    return &merges->slots[i];
}

static size_t filter_bit(const Merges *merges, uint64_t key) {
    return pair_hash(key) >> (merges->shift - 2);
}

static ALWAYS_INLINE uint32_t merge_rank(const Merges *merges, int32_t left, int32_t right) {
    const uint64_t key = pair_key(left, right);
    const size_t bit = filter_bit(merges, key);
    if ((left | right) < 0 || !(merges->filter[bit / 8] >> bit % 8 & 1)) return NO_RANK;
    const uint64_t slot = *merge_slot(merges, key);
    return slot == FREE_SLOT ? NO_RANK : slot & MAX_MERGES;
}

static bool read_merge(const QuernVocab *v, const GgufKey *key, size_t i, int32_t pair[2]) {
    if (key->type == GGUF_I32) {
        memcpy(pair, (const char *)key->data + i * 2 * sizeof(*pair), 2 * sizeof(*pair));
    } else {
        const Text both = ((const Text *)key->data)[i];
        const char *space = both.size ? memchr(both.data + 1, ' ', both.size - 1) : NULL;
        if (!space) return false;
        const size_t size = space - both.data;
        pair[0] = model_token(v, (Text){both.data, size});
        pair[1] = model_token(v, (Text){space + 1, both.size - size - 1});
    }
    return pair[0] >= 0 && pair[0] < v->n_tokens && pair[1] >= 0 && pair[1] < v->n_tokens;
}

/* Merges mostly make tokens in the order of their ids, so a guess spares a look-up. */
static int32_t joined_token(const QuernVocab *v, const int32_t pair[2], int32_t guess,
                            Buffer *both) {
    const Text left = v->spellings[pair[0]], right = v->spellings[pair[1]];
    const size_t skip = MIN(v->word_inner.size, right.size);
    both->size = 0;
    buffer_add(both, left.data, left.size);
    buffer_add(both, right.data + skip, right.size - skip);
    const Text text = text_at(both->data, both->size);
    if (both->failed || !both->data) return NO_TOKEN;
    if (guess < v->n_tokens && !(v->flags[guess] & TOKEN_HIDDEN) &&
        text_equal(v->spellings[guess], text))
        return guess;
    return model_token(v, text);
}

static void rank_byte_pairs(QuernVocab *v) {
    for (int i = 0; i < 128 * 128; i++)
        v->merges.of_bytes[i] = merge_rank(&v->merges, v->byte_ids[i / 128], v->byte_ids[i % 128]);
}

/* The tables are read at random, so they share a huge page. */
static QuernStatus map_merges(Merges *merges, size_t count, QuernError *err) {
    int bits = 4;
    while ((size_t)1 << bits < 2 * count) bits++;
    const size_t n_slots = (size_t)1 << bits, n_ranks = 128 * 128 + count;
    merges->shift = 64 - bits;
    merges->size = ROUND_UP(8 * n_slots + 4 * n_ranks + n_slots / 2, (size_t)2 << 20);
    merges->slots = qn_pages_alloc(merges->size);
    if (!merges->slots) return FAIL_MEMORY(err);
    memset(merges->slots, 0xff, 8 * n_slots);
    merges->of_bytes = (uint32_t *)(merges->slots + n_slots);
    merges->results = (int32_t *)merges->of_bytes + 128 * 128;
    merges->filter = (uint8_t *)(merges->results + count);
    return QUERN_OK;
}

QuernStatus qn_merges_load(QuernVocab *v, const Gguf *gguf, bool last_wins, QuernError *err) {
    const GgufKey *own = v->pipeline ? qn_gguf_key(gguf, QUERN_KEY("merges")) : NULL;
    const GgufKey *key = own ? own : qn_gguf_key(gguf, GGML_KEY("merges"));
    if (!key || (key->count && key->type != (own ? GGUF_I32 : GGUF_STRING)))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: is missing or of the wrong type",
                    key ? key->name : GGML_KEY("merges"));
    Merges *merges = &v->merges;
    const size_t count = own ? key->count / 2 : key->count;
    if (count >= MAX_MERGES)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: has %zu entries; the limit is %d", key->name,
                    count, MAX_MERGES - 1);
    TRY(map_merges(merges, count, err));
    Buffer both = {0};
    for (size_t rank = 0; rank < count; rank++) {
        int32_t pair[2];
        if (!read_merge(v, key, rank, pair)) continue;
        merges->results[rank] =
            joined_token(v, pair, rank ? merges->results[rank - 1] + 1 : 0, &both);
        const uint64_t both_ids = pair_key(pair[0], pair[1]);
        uint64_t *slot = merge_slot(merges, both_ids);
        if (merges->results[rank] == NO_TOKEN || (!last_wins && *slot != FREE_SLOT)) continue;
        *slot = both_ids << RANK_BITS | rank;
        const size_t bit = filter_bit(merges, both_ids);
        merges->filter[bit / 8] |= 1 << bit % 8;
    }
    free(both.data);
    if (v->from_bytes) rank_byte_pairs(v);
    return both.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

/* A linked list, which one more symbol ends. Merging keeps the left one of a pair. */
typedef struct Symbol {
    int32_t id;
    uint32_t rank;  /* of its merge with the next */
    int32_t result; /* of that merge, when going by scores */
    uint32_t start, previous, next;
} Symbol;

/* The result of the latest merge of a pair of tokens. It spares hashing and comparing their
 * spelling. */
typedef struct MergeMemo {
    uint64_t key; /* plus one */
    uint32_t rank;
    int32_t result;
} MergeMemo;

enum { MEMO_BITS = 16 };

typedef struct Word {
    const QuernVocab *vocab;
    const uint8_t *text;
    Symbol *symbols;
    uint32_t count;
    MergeMemo *memos; /* may be NULL */
} Word;

/* Higher scores get lower ranks. */
static uint32_t score_rank(float score) {
    uint32_t bits;
    score += 0.0f; /* no negative zero */
    memcpy(&bits, &score, sizeof(bits));
    return MIN(bits >> 31 ? bits : bits ^ 0x7fffffff, NO_RANK - 1);
}

static void rank_by_score(const Word *w, Symbol *left, const Symbol *right) {
    const QuernVocab *v = w->vocab;
    const uint64_t key = pair_key(left->id, right->id) + 1;
    MergeMemo once = {0}, *m = &once;
    if (w->memos && (left->id | right->id) >= 0) m = &w->memos[pair_hash(key) >> (64 - MEMO_BITS)];
    if (m == &once || m->key != key) {
        const size_t size = w->symbols[right->next].start - left->start;
        const bool possible = left->next < w->count && size <= v->max_spelling;
        const int32_t id =
            possible ? model_token(v, text_at(w->text + left->start, size)) : NO_TOKEN;
        *m = (MergeMemo){key, id == NO_TOKEN ? NO_RANK : score_rank((float)v->scores[id]), id};
    }
    left->rank = m->rank;
    left->result = m->result;
}

static ALWAYS_INLINE void rank_pair(const Word *w, Symbol *left) {
    const Merges *merges = &w->vocab->merges;
    const Symbol *right = &w->symbols[left->next];
    if (!merges->slots) {
        rank_by_score(w, left, right);
        return;
    }
    left->rank = merge_rank(merges, left->id, right->id);
    __builtin_prefetch(&merges->results[left->rank == NO_RANK ? 0 : left->rank]);
}

static ALWAYS_INLINE void merge(const Word *w, uint32_t i) {
    const Merges *merges = &w->vocab->merges;
    Symbol *left = &w->symbols[i], *right = &w->symbols[left->next];
    left->id = merges->slots ? merges->results[left->rank] : left->result;
    left->next = right->next;
    w->symbols[left->next].previous = i;
    right->rank = NO_RANK;
    rank_pair(w, left);
    if (i) rank_pair(w, &w->symbols[left->previous]);
}

/* Orders pairs by rank, and then from the left. */
static uint64_t priority(const Word *w, uint32_t i) {
    return (uint64_t)w->symbols[i].rank << 32 | i;
}

static uint64_t better(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static void merge_by_scanning(const Word *w) {
    for (;;) {
        uint64_t best = UINT64_MAX;
        for (uint32_t i = 0; i < w->count; i++) best = better(best, priority(w, i));
        if (best >> 32 == NO_RANK) return;
        merge(w, (uint32_t)best);
    }
}

/* A tournament: leaves from `count` on hold each symbol's priority, and other nodes the better of
 * their two children. */
static void replay(const Word *w, uint64_t *tree, uint32_t i) {
    size_t node = w->count + i;
    for (uint64_t best = priority(w, i); tree[node] != best; node /= 2) {
        tree[node] = best;
        if (node == 1) break;
        best = MIN(best, tree[node ^ 1]);
    }
}

static void merge_by_tournament(const Word *w, Buffer *scratch) {
    uint64_t *tree = buffer_reuse(scratch, 2 * sizeof(*tree) * w->count);
    if (!tree) return;
    for (uint32_t i = 0; i < w->count; i++) tree[w->count + i] = priority(w, i);
    for (size_t node = w->count - 1; node; node--)
        tree[node] = MIN(tree[2 * node], tree[2 * node + 1]);
    while (tree[1] >> 32 != NO_RANK) {
        const uint32_t i = (uint32_t)tree[1], gone = w->symbols[i].next;
        merge(w, i);
        replay(w, tree, gone);
        if (i) replay(w, tree, w->symbols[i].previous);
        replay(w, tree, i);
    }
}

static int32_t char_token(Encoder *e, const Slice *piece, size_t at, size_t size) {
    const QuernVocab *v = e->vocab;
    if (!v->word_inner.size && !v->word_end.size && size == 1) return v->lone_ids[piece->data[at]];
    if (!v->word_inner.size && !v->word_end.size)
        return model_token(v, text_at(piece->data + at, size));
    Buffer *marked = &e->model.text;
    marked->size = 0;
    if (at) buffer_add(marked, v->word_inner.data, v->word_inner.size);
    buffer_add(marked, piece->data + at, size);
    if (at + size == piece->size) buffer_add(marked, v->word_end.data, v->word_end.size);
    return model_token(v, text_at(marked->data, marked->size));
}

static void read_symbols(Encoder *e, const Slice *piece, Word *w) {
    const QuernVocab *v = e->vocab;
    const uint8_t *text = piece->data;
    uint32_t n = 0;
    for (uint32_t at = 0, size = 1; at < piece->size; at += size) {
        if (!v->from_bytes) size = read_char(text + at, piece->size - at).size;
        const int32_t id = v->from_bytes ? v->byte_ids[text[at]] : char_token(e, piece, at, size);
        if (id == NO_TOKEN && v->skip_missing) continue;
        w->symbols[n] = (Symbol){id, NO_RANK, NO_TOKEN, at, n - 1, n + 1};
        n++;
    }
    w->symbols[n] = (Symbol){NO_TOKEN, NO_RANK, NO_TOKEN, piece->size, n - 1, n};
    w->count = n;
    for (Symbol *s = w->symbols; s + 1 < w->symbols + n; s++) {
        const uint8_t a = text[s[0].start], b = text[s[1].start];
        if (v->from_bytes && (a | b) < 128)
            s->rank = v->merges.of_bytes[a * 128 + b];
        else
            rank_pair(w, s);
    }
}

static int32_t whole_token(Encoder *e, const Slice *piece) {
    const QuernVocab *v = e->vocab;
    if (piece->size > v->max_spelling) return NO_TOKEN;
    if (!v->from_bytes) return model_token(v, slice_text(piece));
    uint8_t *spelling = buffer_reuse(&e->model.text, 2 * piece->size + 2);
    size_t size = 0;
    for (size_t i = 0; spelling && i < piece->size; i++)
        size += utf8proc_encode_char(qn_byte_char(piece->data[i]), spelling + size);
    return size ? model_token(v, text_at(spelling, size)) : NO_TOKEN;
}

void qn_bpe(Encoder *e, const Slice *piece) {
    const QuernVocab *v = e->vocab;
    const bool try_whole = v->whole || (v->whole_lines && piece->data[0] == '\n');
    const int32_t whole = try_whole ? whole_token(e, piece) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        emit(e, whole, piece, 0, piece->size);
        return;
    }
    if (!v->merges.slots && e->cache && !e->memos)
        e->memos = calloc((size_t)1 << MEMO_BITS, sizeof(MergeMemo));
    Word w = {v, piece->data, buffer_reuse(&e->model.other, (piece->size + 1) * sizeof(Symbol)), 0,
              e->memos};
    if (!w.symbols) return;
    read_symbols(e, piece, &w);
    if (w.count <= SHORT_PIECE)
        merge_by_scanning(&w);
    else
        merge_by_tournament(&w, &e->model.sources);

    bool after_unknown = false;
    for (uint32_t i = 0; i < w.count; i = w.symbols[i].next) {
        const Symbol *s = &w.symbols[i];
        if (s->id == NO_TOKEN) {
            qn_emit_unknown(e, piece, s->start, w.symbols[s->next].start, &after_unknown);
        } else {
            emit(e, s->id, piece, s->start, w.symbols[s->next].start);
            after_unknown = false;
        }
    }
}
