/* Byte-pair encoding, by a list of merges or, as in SentencePiece, by the tokens' scores. */
#include <stdlib.h>

#include "tokenizer/batch.h"
#include "tokenizer/vocab.h"

enum { SHORT_PIECE = 48 };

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
    if (w->memos && (left->id | right->id) >= 0) m = &w->memos[key >> (64 - MEMO_BITS)];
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
        if (v->from_bytes)
            s->rank = v->merges.of_bytes[text[s[0].start] * 256 + text[s[1].start]];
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
    if (e->batching && qn_batch_add(e->batch, v, slice_text(piece), &e->ids)) return;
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
