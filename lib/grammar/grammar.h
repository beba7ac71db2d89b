/* Constrained output: GBNF and JSON Schema, as described in docs/grammars.md.
 *
 * Make one Lexicon for a vocabulary, one Grammar for a constraint, and one Matcher for each
 * sequence. The first two never change, so threads may share them. Each must outlast what was made
 * from it. For every new token: get the mask, sample as if the logits outside it were -INFINITY,
 * and advance. Drafts need no undoing, since only sampled tokens advance a matcher. */
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "base/error.h"

enum {
    GRAMMAR_MAX_BYTES = 16 << 20,
    GRAMMAR_MAX_NESTING = 256,
    GRAMMAR_MAX_REPEAT = 1000000000,
    GRAMMAR_MAX_NODES = 1 << 22,  /* about one for each byte of a literal */
    MATCHER_MAX_BYTES = 64 << 20, /* of states, stacks and remembered masks */
    MATCHER_MAX_STEPS = 1 << 23,  /* of parsing, for one token or mask */
    MATCHER_MEAN_STEPS = 1 << 17, /* what each gets once that has been used up */
};

/* A vocabulary's tokens, sorted for matching. That takes about 15 ms for 50,000. */
typedef struct Lexicon Lexicon;

/* Masks will cover `n_logits` ids, which may be more or fewer than the vocabulary has. */
QuernStatus qn_lexicon_new(Lexicon **lexicon, const QuernVocab *vocab, int32_t n_logits,
                           QuernError *err);
void qn_lexicon_free(Lexicon *lexicon);

typedef struct Grammar Grammar;

/* Compiles GBNF, which starts at the rule `root`. A bad grammar or schema gives QUERN_ERR_FORMAT,
 * and one that is past a limit or needs what quern lacks gives QUERN_ERR_UNSUPPORTED. Messages
 * start with the place, so put the input's name before them with qn_error_prefix(). */
QuernStatus qn_grammar_new(Grammar **grammar, const Lexicon *lexicon, const char *gbnf, size_t size,
                           QuernError *err);

/* Compiles a schema, whose numbers may be Jansson integers or reals. NULL stands for any JSON
 * object. The value comes between the texts `before` and `after`, which may be NULL. */
QuernStatus qn_grammar_from_schema(Grammar **grammar, const Lexicon *lexicon, const json_t *schema,
                                   const char *before, const char *after, QuernError *err);
void qn_grammar_free(Grammar *grammar);

/* The memory that it holds. */
size_t qn_grammar_bytes(const Grammar *grammar);

/* For grammars with several schemas in them, such as a choice of tools. The first appends whole
 * lines that define the rule `name`, and others whose names start with `name` and a dash. The
 * second appends a quoted literal; check the buffer's `failed` afterwards. */
QuernStatus qn_gbnf_add_schema(Buffer *gbnf, const char *name, const json_t *schema,
                               QuernError *err);
void qn_gbnf_add_literal(Buffer *gbnf, const char *text, size_t size);

/* A place in a grammar. It serves one thread at a time. */
typedef struct Matcher Matcher;

QuernStatus qn_matcher_new(Matcher **matcher, const Grammar *grammar, QuernError *err);
void qn_matcher_free(Matcher *matcher);

/* The memory that it holds, which grows as it is used. */
size_t qn_matcher_bytes(const Matcher *matcher);

/* Goes back to the start, and forgets any failure. */
void qn_matcher_reset(Matcher *matcher);

/* The tokens that may come next, valid until the next call on this matcher. It holds at least one,
 * or else the call fails, as it does past a limit. Tokens that end the text are in it only where
 * the grammar is complete, and other control tokens only where the grammar names them. */
QuernStatus qn_matcher_mask(Matcher *matcher, const uint64_t **mask, QuernError *err);

static inline bool mask_has(const uint64_t *mask, int32_t id) {
    return mask[id >> 6] >> (id & 63) & 1;
}

/* Whether the mask would hold a token. It gives false past a limit. */
bool qn_matcher_allows(Matcher *matcher, int32_t token);

/* How many of these tokens could come next, one after another. These two do without
 * masks, and so are what the tests hold masks to. */
int32_t qn_matcher_reach(Matcher *matcher, const int32_t *tokens, int32_t n_tokens);

/* A token that is not allowed gives QUERN_ERR_ARGUMENT and changes nothing. */
QuernStatus qn_matcher_advance(Matcher *matcher, int32_t token, QuernError *err);

/* Whether the text so far is a whole sentence of the grammar. It may still be able to go on. */
bool qn_matcher_is_complete(const Matcher *matcher);
