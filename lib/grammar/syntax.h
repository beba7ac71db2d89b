/* GBNF as a tree. */
#pragma once

#include "grammar/grammar.h"
#include "grammar/intern.h"

#define UNBOUNDED UINT32_MAX

/* What is left of a repetition's maximum once `count` have been taken. */
static inline uint32_t maximum_after(uint32_t most, uint32_t count) {
    return most == UNBOUNDED ? UNBOUNDED : most - count;
}

typedef enum ExprKind {
    EXPR_TEXT,        /* `value` is one of the leaves: UTF-8 */
    EXPR_SET,         /* or CodeRanges */
    EXPR_RULE,        /* `value` is its number */
    EXPR_TOKEN,       /* `value` is its id */
    EXPR_OTHER_TOKEN, /* any but that one */
    EXPR_SEQUENCE,    /* `value` is the last part */
    EXPR_CHOICE,      /* likewise */
    EXPR_REPEAT,      /* `value` is the rule to repeat */
} ExprKind;

/* They are numbered from 1, so that 0 can end a list. */
typedef struct Expr {
    ExprKind kind;
    uint32_t value;
    uint32_t before; /* the part before this one */
    uint32_t least, most;
} Expr;

typedef struct Rule {
    uint32_t body;
    uint32_t first_use; /* a place in the text */
} Rule;

enum { ROOT_RULE };

typedef struct Syntax {
    Buffer exprs, rules;
    Interner leaves;
} Syntax;

/* Every rule has a body if this succeeds. Free the syntax in any case. */
QuernStatus qn_gbnf_parse(Syntax *syntax, const QuernVocab *vocab, const char *text, size_t size,
                          QuernError *err);
void qn_syntax_free(Syntax *syntax);
