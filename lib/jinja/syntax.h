/* A template's tokens, the tree that is made of them, and the scopes in which that runs. */
#pragma once

#include "jinja/value.h"

typedef enum LexemeKind {
    LEX_END,
    LEX_TEXT,
    LEX_OPEN_TAG,
    LEX_OPEN_PRINT,
    LEX_CLOSE,
    LEX_NAME,
    LEX_SYMBOL,
    LEX_LITERAL,
} LexemeKind;

typedef struct Lexeme {
    LexemeKind kind;
    int line;
    String text;
    Value literal;
} Lexeme;

/* The list ends with a LEX_END, and keeps nothing of `source`. */
const Lexeme *qn_tpl_lex(Run *r, Text source);

/* The comments say what a node's fields hold. `b...` is a list, linked by `next`. */
typedef enum NodeKind {
    EXPR_CONSTANT,  /* value */
    EXPR_NAME,      /* value */
    EXPR_LIST,      /* [b...] */
    EXPR_TUPLE,     /* (b...) */
    EXPR_DICT,      /* {b...}, keys and values in turn */
    EXPR_ATTRIBUTE, /* a.value */
    EXPR_ITEM,      /* a[b] */
    EXPR_SLICE,     /* a[b:c:d] */
    EXPR_CALL,      /* a(b...) */
    EXPR_FILTER,    /* a | value(b...) */
    EXPR_TEST,      /* a is value(b...) */
    EXPR_KEYWORD,   /* value=a, as an argument or a parameter */
    EXPR_SIGN,      /* op a */
    EXPR_NOT,       /* not a */
    EXPR_BINARY,    /* a op b */
    EXPR_COMPARE,   /* a b..., where each is an EXPR_BINARY without its a */
    EXPR_AND,       /* a and b */
    EXPR_OR,        /* a or b */
    EXPR_TERNARY,   /* b if a else c */
    EXPR_CAPTURE,   /* what the statements b... write, in a scope of their own */
    STMT_PRINT,     /* {{ a }}, and plain text */
    STMT_IF,        /* if a: b... else: c... */
    STMT_FOR,       /* for target in a if d: b... else: c... */
    STMT_SET,       /* set target = a */
    STMT_WITH,      /* with c..., each a STMT_SET: b... */
    STMT_MACRO,     /* macro value(c...): b... */
    STMT_BREAK,
    STMT_CONTINUE,
} NodeKind;

typedef struct Node {
    NodeKind kind;
    Operator op;
    int line;
    Value value;
    const Builtin *builtin; /* of a filter or test; NULL if we lack it */
    struct Node *a, *b, *c, *d, *target, *next;
} Node;

typedef struct Parser {
    Run *r;
    const Lexeme *at;
    int conditions; /* around this place; as in Jinja, an unknown filter there fails only if run */
    const Node *unknown; /* the first such filter or test elsewhere */
    bool in_loop, in_macro;
} Parser;

static inline Node *new_node(Parser *p, NodeKind kind, Node *a, Node *b) {
    return NEW(p->r, Node, .kind = kind, .line = p->r->line, .a = a, .b = b);
}

static inline bool is_word(const Lexeme *lexeme, const char *word) {
    return (lexeme->kind == LEX_NAME || lexeme->kind == LEX_SYMBOL) &&
           string_is(lexeme->text, word);
}

static inline const Lexeme *advance(Parser *p) {
    p->r->line = p->at->line;
    return p->at++;
}

static inline bool take(Parser *p, const char *word) {
    return is_word(p->at, word) && advance(p);
}

/* expression.c */
_Noreturn void qn_tpl_unexpected(Parser *p, const char *wanted);
void qn_tpl_expect(Parser *p, const char *word);
Value qn_tpl_parse_name(Parser *p);
typedef Node *NodeParser(Parser *p);
NodeParser qn_tpl_parse_expression, qn_tpl_parse_or, qn_tpl_parse_primary;
Node *qn_tpl_parse_tuple(Parser *p, NodeParser *element);
Node *qn_tpl_parse_filter(Parser *p, Node *input);
_Noreturn void qn_tpl_unknown_builtin(Run *r, const Node *node);

struct Template {
    ArenaBlock *blocks;
    const Node *body;
};

typedef struct Scope {
    Dict names;
    const struct Scope *outer;
} Scope;

typedef struct Macro {
    const Node *node;
    const Scope *scope;
} Macro;

/* evaluate.c */
Value qn_tpl_evaluate(Run *r, const Scope *scope, const Node *node);

/* execute.c */
Value qn_tpl_capture(Run *r, const Scope *outer, const Node *body);
