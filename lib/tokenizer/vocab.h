/* A loaded vocabulary, for the files of this folder. Every kind of tokenizer becomes GGUF keys
 * first, and one of two loaders turns those into steps. */
#pragma once

#include <jansson.h>

#include "tokenizer/keys.h"
#include "tokenizer/merges.h"
#include "tokenizer/patterns.h"

enum { MAX_AFFIX_TOKENS = 16, MAX_ADDED_SIZE = 4096, MAX_PIECE = 64 << 20 };

typedef enum TokenFlags {
    TOKEN_HIDDEN = 1, /* the model never finds it in text */
    TOKEN_STOPS = 2,
    TOKEN_BREAKS = 4, /* the text after it starts afresh */
    TOKEN_SUPPRESSED = 8,
} TokenFlags;

typedef enum AddedFlags {
    ADDED_SPECIAL = 1,
    ADDED_LSTRIP = 2,
    ADDED_RSTRIP = 4,
    ADDED_SINGLE_WORD = 8,
} AddedFlags;

typedef struct AddedToken {
    Text text;
    int32_t id;
    int32_t shorter; /* the longest other entry that starts this one, or -1 */
    unsigned flags;
} AddedToken;

typedef struct PairSet {
    uint64_t bits[256 * 256 / 64];
} PairSet;

static inline void pair_set_add(PairSet *set, uint8_t a, uint8_t b) {
    set->bits[a * 4 + b / 64] |= UINT64_C(1) << b % 64;
}

static inline bool pair_set_has(const PairSet *set, uint8_t a, uint8_t b) {
    return set->bits[a * 4 + b / 64] >> b % 64 & 1;
}

/* Tokens that are cut out of text before the model sees it. */
struct AddedSet {
    Buffer tokens; /* of AddedToken, sorted by qn_added_finish() */
    Buffer spellings;
    bool by_length; /* overlaps go to the longer, as in llama.cpp, not to the earlier */
    unsigned flags; /* of any of them */
    size_t max_size;
    int n_firsts;
    uint8_t firsts[256];
    PairSet starts;
};

QuernStatus qn_added_add(AddedSet *set, Text text, int32_t id, unsigned flags, QuernError *err);
void qn_added_finish(AddedSet *set);

/* Whether a token, or white space that it takes, might touch a place. True if the text is too short
 * to tell. */
bool qn_added_near(const AddedSet *set, const uint8_t *text, size_t size, size_t at);

typedef struct TokenList {
    int32_t ids[MAX_AFFIX_TOKENS];
    size_t count;
} TokenList;

typedef struct TrieNode TrieNode;

typedef struct Trie {
    TrieNode *nodes;
    size_t size;
} Trie;

/* The tokens that lay out an infill prompt, in the order of the table in stops.c. */
typedef enum InfillRole {
    INFILL_PREFIX,
    INFILL_SUFFIX,
    INFILL_MIDDLE,
    INFILL_PAD,
    INFILL_REPOSITORY,
    INFILL_FILE,
    N_INFILL_ROLES,
} InfillRole;

struct QuernVocab {
    Gguf gguf;        /* empty if the keys were lent */
    json_t *pipeline; /* NULL unless we converted it */

    int32_t n_tokens;
    const Text *stored;    /* as tokenizer.ggml.tokens has them */
    const Text *spellings; /* as the model has them */
    Text *unescaped;       /* owns those, in RWKV's vocabulary */
    uint8_t *types, *flags;
    double *scores;
    TokenIndex index;
    size_t max_spelling;
    int32_t bos, eos, unknown;
    int32_t infill[N_INFILL_ROLES];
    TokenList before, after; /* what QUERN_ADD_SPECIAL adds */
    bool doubles_separator, uncased;
    bool keeps_words; /* ASCII letters, after a space or not, reach the model as they are */

    TextStep steps[MAX_STEPS];
    int n_steps, first_inner; /* steps from that one on see single units */
    AddedSet added, added_later;
    Cuts cuts;
    unsigned start_flags; /* the SliceFlags that matter to any step */
    const Pre *pre;
    PairSet joined; /* bytes that are side by side in some token */

    ModelRun *model;
    Merges merges;         /* without any, BPE goes by scores */
    int32_t byte_ids[256]; /* for byte-level text, or for byte fallback */
    int32_t lone_ids[256]; /* the tokens that are spelled with one byte */
    bool from_bytes;       /* BPE starts from bytes, not characters */
    bool byte_fallback, fuse_unknown;
    bool skip_missing;       /* BPE merges across what it cannot spell */
    bool whole, whole_lines; /* see PRE_WHOLE */
    bool inexact_sums;       /* adding scores rounds, so a piece cannot be divided */
    double unknown_score;
    Text word_start, word_inner, word_end; /* what marks each place in a word */
    size_t max_word_chars;
    Trie trie; /* RWKV's */

    bool spells_bytes;
    Text space; /* what stands for a space in tokens */
    enum { SPACE_NEVER, SPACE_FIRST, SPACE_AFTER_BREAKS } added_space;
    uint8_t *pieces; /* what each token decodes to */
    uint32_t *piece_starts;
};

/* Loads from keys that must outlast the vocabulary. */
QuernStatus qn_vocab_load(QuernVocab **vocab, const Gguf *gguf, QuernError *err);

/* quern_vocab_open(), with these keys in the place of the file's. */
QuernStatus qn_vocab_open(QuernVocab **vocab, const char *path, const Gguf *keys, QuernError *err);

/* The two loaders. Each hides tokens, calls qn_vocab_index(), and adds all steps but the model. */
QuernStatus qn_load_ggml(QuernVocab *v, const Gguf *gguf, QuernError *err);
QuernStatus qn_load_pipeline(QuernVocab *v, const Gguf *gguf, QuernError *err);

/* Two parts of the second. */
QuernStatus qn_load_normalizer(QuernVocab *v, const Gguf *gguf, QuernError *err);
QuernStatus qn_load_pre_tokenizer(QuernVocab *v, const Gguf *gguf, QuernError *err);

/* Part of the first: unescapes RWKV's tokens, and indexes them. */
QuernStatus qn_rwkv_load(QuernVocab *v, QuernError *err);

/* Also finds the byte tokens, so `from_bytes` must be settled. */
QuernStatus qn_vocab_index(QuernVocab *v, QuernError *err);

/* Takes over the step's pattern, even if it fails. */
QuernStatus qn_vocab_add_step(QuernVocab *v, TextStep step, QuernError *err);
#define ADD_STEP(...) TRY(qn_vocab_add_step(v, (TextStep){__VA_ARGS__}, err))

/* The step that turns spaces into `mark`. */
TextStep qn_mark_spaces(QuernVocab *v, Text mark);

/* The token that a key names, or `otherwise`; NO_TOKEN if that is out of range. */
int32_t qn_vocab_key_id(const QuernVocab *v, const Gguf *gguf, const char *key, int32_t otherwise);
void qn_flag_listed(QuernVocab *v, const Gguf *gguf, const char *key, TokenFlags flag);
bool qn_key_flag(const Gguf *gguf, const char *key, bool otherwise);
Text qn_key_text(const Gguf *gguf, const char *key);
QuernStatus qn_key_charsmap(const Gguf *gguf, Text *charsmap, QuernError *err);

/* Finds the infill tokens, and marks those that end generation. With `retype`, it also changes
 * types as llama.cpp does. */
void qn_mark_stops(QuernVocab *v, const Gguf *gguf, bool retype);

/* Reads tokenizer.ggml.merges, or our own list. Of two equal merges, the first or the last counts.
 */
QuernStatus qn_merges_load(QuernVocab *v, const Gguf *gguf, bool last_wins, QuernError *err);

/* Works out `pre`, `cuts`, `joined` and `keeps_words` from the steps, and may add one. */
QuernStatus qn_plan_cuts(QuernVocab *v, QuernError *err);

QuernStatus qn_pieces_build(QuernVocab *v, QuernError *err);

/* The token that the model has for a spelling. */
static inline int32_t model_token(const QuernVocab *v, Text spelling) {
    const int32_t id = qn_index_find(&v->index, spelling);
    return id == NO_TOKEN || v->flags[id] & TOKEN_HIDDEN ? NO_TOKEN : id;
}

static inline bool is_padding(const QuernVocab *v, int32_t id) {
    return id >= v->n_tokens || v->types[id] == TOKEN_UNUSED;
}
