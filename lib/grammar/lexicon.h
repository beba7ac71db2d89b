/* A vocabulary as tries. Most tokens are short runs of ordinary characters, and inside a string a
 * grammar takes every such run. So tokens are parted into slices by their alphabet, and a matcher
 * that can show that it takes a whole alphabet copies that slice's mask and skips its trie. */
#pragma once

#include "grammar/charset.h"
#include "grammar/grammar.h"
#include "tokenizer/tokens.h"

/* Each alphabet holds the one before it. The last slice has none, and takes the other tokens. */
enum { N_ALPHABETS = 4, N_SLICES, MAX_SLICED_CHARS = 16 };

typedef struct Alphabet {
    CodeRange ranges[4];
    int count;
} Alphabet;

extern const Alphabet qn_alphabets[N_ALPHABETS];

/* In depth-first order. */
typedef struct TrieNode {
    uint32_t after; /* the first node that is not below this one */
    uint32_t depth; /* how many bytes come before this one */
    int32_t token;  /* that ends here, or -1 */
    uint8_t byte;
} TrieNode;

/* What a text lacks to end with a whole character: a byte in this range, then another tail. */
typedef struct Tail {
    uint8_t low, high, then;
} Tail;

enum { TAIL_NONE, N_TAILS = 8, TAIL_INVALID = N_TAILS };

extern const Tail qn_tails[N_TAILS];

struct Lexicon {
    const QuernVocab *vocab;
    int32_t n_tokens; /* that both the vocabulary and the logits have */
    size_t mask_size; /* in bytes */
    size_t longest;
    Buffer tries[N_SLICES];
    uint64_t *sliced[N_ALPHABETS]; /* masks of a slice and those before it */
    uint64_t *valid;               /* the tokens of text whose tail is not invalid */
    uint8_t *tails;                /* by token */
    Buffer end_tokens;             /* of int32_t: the tokens that end the text */
};

static inline int compare_texts(Text x, Text y) {
    const int order = memcmp(x.data, y.data, MIN(x.size, y.size));
    return order ? order : (x.size > y.size) - (x.size < y.size);
}

static inline void mask_add(uint64_t *mask, int32_t id) {
    mask[id >> 6] |= UINT64_C(1) << (id & 63);
}
