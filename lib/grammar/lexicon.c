/* Sorting a vocabulary's tokens into slices, and building a trie for each slice. */
#include "grammar/lexicon.h"

#include <stdlib.h>

#include "tokenizer/encode.h"
#include "tokenizer/tokens.h"
#include "tokenizer/unicode.h"

const Alphabet qn_alphabets[N_ALPHABETS] = {
    {{{' ', ' '}, {'a', 'z'}}, 2},
    {{{' ', ' '}, {'A', 'Z'}, {'a', 'z'}}, 3},
    {{{' ', '!'}, {'#', '['}, {']', '~'}}, 3}, /* no quote or backslash */
    {{{' ', '!'}, {'#', '['}, {']', '~'}, {0x80, MAX_CODE}}, 4},
};

const Tail qn_tails[N_TAILS] = {
    {0},
    {0x80, 0xbf, 0},
    {0x80, 0xbf, 1},
    {0x80, 0xbf, 2},
    {0xa0, 0xbf, 1}, /* after E0 */
    {0x80, 0x9f, 1}, /* ED */
    {0x90, 0xbf, 2}, /* F0 */
    {0x80, 0x8f, 2}, /* F4 */
};

static int tail_after(uint8_t first) {
    switch (first) {
    case 0xe0: return 4;
    case 0xed: return 5;
    case 0xf0: return 6;
    case 0xf4: return 7;
    default: break;
    }
    if (first < 0x80) return TAIL_NONE;
    return first < 0xc2 || first > 0xf4 ? TAIL_INVALID : utf8proc_utf8class[first] - 1;
}

static int find_tail(Text text) {
    int tail = TAIL_NONE;
    for (size_t i = 0; i < text.size && tail != TAIL_INVALID; i++) {
        const uint8_t byte = text.data[i];
        const Tail *t = &qn_tails[tail];
        if (tail == TAIL_NONE)
            tail = tail_after(byte);
        else if (byte >= t->low && byte <= t->high)
            tail = t->then;
        else
            tail = TAIL_INVALID;
    }
    return tail;
}

static bool in_alphabet(const Alphabet *alphabet, uint32_t code) {
    for (int i = 0; i < alphabet->count; i++)
        if (code >= alphabet->ranges[i].low && code <= alphabet->ranges[i].high) return true;
    return false;
}

static int find_slice(Text text) {
    int slice = 0;
    for (size_t at = 0, n = 0; at < text.size; n++) {
        const Char c = read_char((const uint8_t *)text.data + at, text.size - at);
        if (is_invalid(c) || n == MAX_SLICED_CHARS) return N_ALPHABETS;
        while (slice < N_ALPHABETS && !in_alphabet(&qn_alphabets[slice], c.code)) slice++;
        at += c.size;
    }
    return slice;
}

typedef struct SortedToken {
    uint64_t key; /* the slice and the first 7 bytes, which settle most comparisons */
    Text text;
    int32_t token;
} SortedToken;

static int compare_entries(const void *a, const void *b) {
    const SortedToken *x = a, *y = b;
    if (x->key != y->key) return x->key < y->key ? -1 : 1;
    return compare_texts(x->text, y->text);
}

static size_t list_entries(Lexicon *l, SortedToken *entries) {
    size_t count = 0;
    for (int32_t id = 0; id < l->n_tokens; id++) {
        Text text;
        text.data = quern_token_text(l->vocab, id, &text.size);
        const bool ends = quern_token_ends_text(l->vocab, id);
        if (ends) BUFFER_PUSH(&l->end_tokens, int32_t, id);
        l->tails[id] = ends || !text.size ? TAIL_INVALID : find_tail(text);
        if (ends || !text.size) continue;
        if (l->tails[id] != TAIL_INVALID) mask_add(l->valid, id);
        l->longest = MAX(l->longest, text.size);

        uint64_t key = find_slice(text);
        for (uint64_t i = key; i < N_ALPHABETS; i++) mask_add(l->sliced[i], id);
        for (size_t i = 0; i < 7; i++) key = key << 8 | (i < text.size ? (uint8_t)text.data[i] : 0);
        entries[count++] = (SortedToken){key, text, id};
    }
    return count;
}

/* A token that is spelled like the one before it gets a last node of its own. */
static void add_to_trie(Buffer *trie, const SortedToken *entry, Text before) {
    const Text text = entry->text;
    size_t depth = 0;
    while (depth < MIN(before.size, text.size - 1) && text.data[depth] == before.data[depth])
        depth++;
    for (; depth < text.size; depth++)
        BUFFER_PUSH(trie, TrieNode,
                    {0, depth, depth + 1 == text.size ? entry->token : NO_TOKEN, text.data[depth]});
}

static void link_trie(TrieNode *nodes, uint32_t count) {
    for (uint32_t i = count; i-- > 0;) {
        uint32_t after = i + 1;
        while (after < count && nodes[after].depth > nodes[i].depth) after = nodes[after].after;
        nodes[i].after = after;
    }
}

static bool build(Lexicon *l, SortedToken *entries) {
    l->valid = calloc(1, l->mask_size);
    l->tails = malloc(l->n_tokens);
    if (!l->valid || !l->tails || !entries) return false;
    for (int i = 0; i < N_ALPHABETS; i++) {
        l->sliced[i] = calloc(1, l->mask_size);
        if (!l->sliced[i]) return false;
    }

    const size_t count = list_entries(l, entries);
    qsort(entries, count, sizeof(*entries), compare_entries);
    for (size_t i = 0; i < count; i++) {
        Buffer *trie = &l->tries[entries[i].key >> 56];
        add_to_trie(trie, &entries[i], trie->size ? entries[i - 1].text : TEXT(""));
    }
    for (Buffer *trie = l->tries; trie < l->tries + N_SLICES; trie++) {
        link_trie((TrieNode *)trie->data, BUFFER_COUNT(*trie, TrieNode));
        if (trie->failed) return false;
    }
    return !l->end_tokens.failed;
}

QuernStatus qn_lexicon_new(Lexicon **lexicon, const QuernVocab *vocab, int32_t n_logits,
                           QuernError *err) {
    *lexicon = NULL;
    const int32_t n_tokens = MIN(n_logits, qn_vocab_size(vocab));
    if (n_tokens < 1) return FAIL(err, QUERN_ERR_ARGUMENT, "grammar: there are no tokens");
    Lexicon *l = malloc(sizeof(*l));
    if (!l) return FAIL_MEMORY(err);
    *l = (Lexicon){vocab, n_tokens, .mask_size = DIV_UP((size_t)n_logits, 64) * sizeof(uint64_t)};
    SortedToken *entries = calloc(n_tokens, sizeof(*entries));
    if (build(l, entries))
        *lexicon = l;
    else
        qn_lexicon_free(l);
    free(entries);
    return *lexicon ? QUERN_OK : FAIL_MEMORY(err);
}

void qn_lexicon_free(Lexicon *l) {
    if (!l) return;
    for (int i = 0; i < N_SLICES; i++) free(l->tries[i].data);
    for (int i = 0; i < N_ALPHABETS; i++) free(l->sliced[i]);
    free(l->valid);
    free(l->tails);
    free(l->end_tokens.data);
    free(l);
}
