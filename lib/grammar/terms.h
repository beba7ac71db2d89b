/* Regular languages with intersection and complement, for what a schema says of one string or
 * number. Brzozowski's derivatives match them, and give the states of their automata. */
#pragma once

#include "base/error.h"
#include "grammar/charset.h"
#include "grammar/syntax.h"
#include "tokenizer/tokens.h"

/* Equal terms have equal numbers. */
typedef uint32_t Term;

/* The first five kinds have one term each, with the kind's number. */
typedef enum TermKind {
    TERM_NONE,
    TERM_EMPTY,
    TERM_ALL,
    TERM_START, /* the empty text, at the start alone */
    TERM_END,
    TERM_SET,      /* its parts are CodeRanges */
    TERM_THEN,     /* two terms */
    TERM_OR,       /* any number */
    TERM_AND,      /* likewise */
    TERM_NOT,      /* one */
    TERM_REPEAT,   /* a term, least, most */
    TERM_MULTIPLE, /* a modulus, the remainder so far, the decimal places left, whether in them */
} TermKind;

enum { MAX_TERM_STEPS = 1 << 23, MAX_TERM_BYTES = 32 << 20 };

typedef struct Terms {
    Interner pool;
    Buffer stack; /* the parts of terms in the making */
    Buffer key;
    int64_t steps; /* left */
} Terms;

/* Past a limit or out of memory, the functions below still return, with terms that mean nothing. */
QuernStatus qn_terms_init(Terms *t, QuernError *err);
QuernStatus qn_terms_check(const Terms *t, QuernError *err);
void qn_terms_free(Terms *t);

/* A term is stored as its kind, the places where it can be empty, and its parts. */
static inline uint32_t term_word(const Terms *t, Term term, size_t i) {
    return ((const uint32_t *)interned(&t->pool, term))[i];
}

#define TERM_KIND(t, term) term_word(t, term, 0)
#define TERM_PART(t, term, i) term_word(t, term, 2 + (i))
#define TERM_COUNT(t, term) (interned_size(&(t)->pool, term) / sizeof(uint32_t) - 2)

static inline bool term_can_be_empty(const Terms *t, Term term, bool at_start, bool at_end) {
    return term_word(t, term, 1) >> (at_start + 2 * at_end) & 1;
}

static inline void terms_push(Terms *t, Term term) {
    buffer_add(&t->stack, &term, sizeof(term));
}

/* These two take their parts off the stack, from byte `start` on. The kind is THEN, OR or AND. */
Term qn_term_list(Terms *t, TermKind kind, size_t start);
Term qn_term_set(Terms *t, size_t start, bool negate);

Term qn_term_pair(Terms *t, TermKind kind, Term a, Term b);
Term qn_term_range(Terms *t, uint32_t low, uint32_t high);
Term qn_term_text(Terms *t, Text text);
Term qn_term_not(Terms *t, Term term);
Term qn_term_repeat(Terms *t, Term term, uint32_t least, uint32_t most);

/* The plain decimal numbers that are multiples of modulus / 10^places. It checks no syntax. */
Term qn_term_multiple(Terms *t, uint32_t modulus, uint32_t places);

/* What may follow the character `codes->low`. It lowers `codes->high` until all of the range would
 * give the same. */
Term qn_term_derivative(Terms *t, Term term, bool at_start, CodeRange *codes);

bool qn_term_matches(Terms *t, Term term, Text text);

/* The texts in which an ECMA-262 regular expression finds a match. */
QuernStatus qn_term_pattern(Terms *t, Text pattern, Term *term, QuernError *err);
