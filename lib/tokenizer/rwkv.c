/* RWKV's model: the longest token from the left, again and again, found in a trie of bytes. */
#include "tokenizer/rwkv.h"

#include <stdlib.h>

#include "tokenizer/vocab.h"

/* The trie is a hash table of its nodes, each found by its parent and its byte. */
struct TrieNode {
    uint32_t parent; /* its slot plus FIRST_NODE, or ROOT; 0 in a free slot */
    uint32_t byte : 8;
    uint32_t token : 24; /* the id plus one; 0 if none ends here */
};

enum { ROOT = 1, FIRST_NODE, MAX_BYTES = 1 << 28 };

/* The slot that holds a child, or the free one where it would go. */
static ALWAYS_INLINE TrieNode *child_of(const Trie *trie, uint32_t parent, uint8_t byte) {
    const uint64_t hash = ((uint64_t)parent << 8 | byte) * 0x9e3779b97f4a7c15 >> 32;
    for (size_t i = hash * trie->size >> 32;; i = i + 1 < trie->size ? i + 1 : 0) {
        TrieNode *node = &trie->nodes[i];
        if (!node->parent || (node->parent == parent && node->byte == byte)) return node;
    }
}

static uint32_t number_of(const Trie *trie, const TrieNode *node) {
    return (uint32_t)(node - trie->nodes) + FIRST_NODE;
}

static void add_token(const Trie *trie, Text spelling, int32_t id) {
    uint32_t parent = ROOT;
    for (size_t i = 0; i < spelling.size; i++) {
        TrieNode *node = child_of(trie, parent, spelling.data[i]);
        node->parent = parent;
        node->byte = (uint8_t)spelling.data[i];
        if (i + 1 == spelling.size) node->token = id + 1;
        parent = number_of(trie, node);
    }
}

void qn_rwkv(Encoder *e, const Slice *piece) {
    const Trie *trie = &e->vocab->trie;
    for (size_t start = 0, end; start < piece->size; start = end) {
        int32_t id = e->vocab->unknown;
        uint32_t parent = ROOT;
        end = start + 1;
        for (size_t at = start; at < piece->size; at++) {
            const TrieNode *node = child_of(trie, parent, piece->data[at]);
            if (!node->parent) break;
            parent = number_of(trie, node);
            if (!node->token) continue;
            id = (int32_t)node->token - 1;
            end = at + 1;
        }
        if (id != NO_TOKEN) emit(e, id, piece, start, end);
    }
}

/* Writes the bytes, which are no more than the text, and counts them; SIZE_MAX if it is broken. */
static size_t unescape(char *out, Text text) {
    size_t n = 0;
    for (const char *c = text.data, *end = c + text.size; c < end; c++) {
        if (*c != '\\') {
            out[n++] = *c;
        } else if (++c < end && *c != 'x') {
            out[n++] = escaped_byte(*c);
        } else if (end - c > 2 && hex_digit(c[1]) >= 0 && hex_digit(c[2]) >= 0) {
            out[n++] = (char)(hex_digit(c[1]) * 16 + hex_digit(c[2]));
            c += 2;
        } else {
            return SIZE_MAX;
        }
    }
    return n;
}

static QuernStatus unescape_tokens(QuernVocab *v, QuernError *err) {
    size_t total = 0;
    for (int32_t id = 0; id < v->n_tokens; id++) total += v->stored[id].size;
    if (total > MAX_BYTES)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "tokens: take %zu bytes; the limit is %d", total,
                    MAX_BYTES);
    v->spellings = v->unescaped = malloc(v->n_tokens * sizeof(Text) + total);
    if (!v->unescaped) return FAIL_MEMORY(err);
    char *bytes = (char *)(v->unescaped + v->n_tokens);
    for (int32_t id = 0; id < v->n_tokens; id++) {
        const size_t size = unescape(bytes, v->stored[id]);
        if (size == SIZE_MAX)
            return FAIL(err, QUERN_ERR_FORMAT, "token %d: has an unfinished escape", id);
        if (size > MAX_RWKV_TOKEN)
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "token %d: has %zu bytes; the limit is %d", id,
                        size, MAX_RWKV_TOKEN);
        v->unescaped[id] = (Text){bytes, size};
        bytes += size;
    }
    return QUERN_OK;
}

QuernStatus qn_rwkv_load(QuernVocab *v, QuernError *err) {
    TRY(unescape_tokens(v, err));
    size_t most_nodes = 0;
    for (int32_t id = 0; id < v->n_tokens; id++) most_nodes += v->spellings[id].size;
    v->trie.size = most_nodes + most_nodes / 4 + 1;
    v->trie.nodes = calloc(v->trie.size, sizeof(TrieNode));
    if (!v->trie.nodes) return FAIL_MEMORY(err);
    for (int32_t id = 0; id < v->n_tokens; id++) {
        if (v->types[id] == TOKEN_NORMAL)
            add_token(&v->trie, v->spellings[id], id);
        else
            v->flags[id] |= TOKEN_HIDDEN;
    }
    TRY(qn_vocab_index(v, err));
    /* Its tokens of one byte do what those such as <0x0A> do elsewhere. */
    v->byte_fallback = true;
    memcpy(v->byte_ids, v->lone_ids, sizeof(v->byte_ids));
    return QUERN_OK;
}
