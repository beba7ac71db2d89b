/* Parsing statements, and so whole templates. */
#include <stdlib.h>

#include "jinja/syntax.h"

static Node *parse_statement(Parser *p);

static void close_tag(Parser *p) {
    if (p->at->kind != LEX_CLOSE) qn_tpl_unexpected(p, "the tag's end");
    advance(p);
}

/* Whether the tag that comes next is one that divides or ends a block. */
static bool at_divider(const Parser *p) {
    if (p->at->kind != LEX_OPEN_TAG) return false;
    const Lexeme *word = p->at + 1;
    return is_word(word, "else") || is_word(word, "elif") ||
           (word->kind == LEX_NAME && text_starts(string_text(word->text), TEXT("end")));
}

static Node *parse_statements(Parser *p) {
    Node *first = NULL;
    descend(p->r);
    for (Node **tail = &first; p->at->kind != LEX_END && !at_divider(p); tail = &(*tail)->next)
        *tail = parse_statement(p);
    ascend(p->r);
    return first;
}

/* From the end of one tag to the word in the tag that ends the block. */
static Node *parse_block(Parser *p) {
    take(p, ":");
    close_tag(p);
    Node *body = parse_statements(p);
    if (p->at->kind != LEX_END) advance(p);
    return body;
}

static void parse_if(Parser *p, Node *node) {
    p->conditions++;
    for (;; node = node->c) {
        node->a = qn_tpl_parse_tuple(p, qn_tpl_parse_or);
        node->b = parse_block(p);
        if (!take(p, "elif")) break;
        node->c = new_node(p, STMT_IF, NULL, NULL);
    }
    if (take(p, "else")) node->c = parse_block(p);
    p->conditions--;
}

static Node *parse_target(Parser *p) {
    descend(p->r);
    Node *node;
    if (take(p, "(")) {
        node = qn_tpl_parse_tuple(p, parse_target);
        qn_tpl_expect(p, ")");
    } else {
        node = qn_tpl_parse_primary(p);
        if (node->kind != EXPR_NAME) BAD_SYNTAX(p->r, "only a name can be assigned to");
        if (take(p, ".")) {
            node = new_node(p, EXPR_ATTRIBUTE, node, NULL);
            node->value = qn_tpl_parse_name(p);
        }
    }
    ascend(p->r);
    return node;
}

static void parse_for(Parser *p, Node *node) {
    node->target = qn_tpl_parse_tuple(p, parse_target);
    qn_tpl_expect(p, "in");
    node->a = qn_tpl_parse_tuple(p, qn_tpl_parse_or);
    if (take(p, "if")) node->d = qn_tpl_parse_expression(p);
    if (take(p, "recursive")) UNSUPPORTED(p->r, "recursive loops");
    const bool outer = p->in_loop;
    p->in_loop = true;
    node->b = parse_block(p);
    p->in_loop = outer;
    if (take(p, "else")) node->c = parse_block(p);
}

/* A block whose text is wanted as a value, which nothing may jump out of. */
static Node *parse_closed_block(Parser *p) {
    const bool outer = p->in_loop;
    p->in_loop = false;
    Node *body = parse_block(p);
    p->in_loop = outer;
    return body;
}

static Node *parse_capture(Parser *p, bool starts_with_filter) {
    Node *capture = new_node(p, EXPR_CAPTURE, NULL, NULL), *node = capture;
    if (starts_with_filter) node = qn_tpl_parse_filter(p, node);
    while (take(p, "|")) node = qn_tpl_parse_filter(p, node);
    capture->b = parse_closed_block(p);
    return node;
}

static void parse_set(Parser *p, Node *node) {
    node->target = qn_tpl_parse_tuple(p, parse_target);
    if (take(p, "=")) {
        node->a = qn_tpl_parse_tuple(p, qn_tpl_parse_expression);
    } else {
        node->a = parse_capture(p, false);
        qn_tpl_expect(p, "endset");
    }
}

static void parse_filter_block(Parser *p, Node *node) {
    node->a = parse_capture(p, true);
}

/* It marks the assistant's words for training, and changes no text. */
static void parse_generation(Parser *p, Node *node) {
    node->b = parse_closed_block(p);
}

static void parse_with(Parser *p, Node *node) {
    for (Node **tail = &node->c; p->at->kind != LEX_CLOSE; tail = &(*tail)->next) {
        if (node->c) qn_tpl_expect(p, ",");
        *tail = new_node(p, STMT_SET, NULL, NULL);
        (*tail)->target = qn_tpl_parse_tuple(p, parse_target);
        qn_tpl_expect(p, "=");
        (*tail)->a = qn_tpl_parse_expression(p);
    }
    node->b = parse_block(p);
}

static void parse_macro(Parser *p, Node *node) {
    node->value = qn_tpl_parse_name(p);
    qn_tpl_expect(p, "(");
    for (Node **tail = &node->c; !take(p, ")"); tail = &(*tail)->next) {
        if (node->c) qn_tpl_expect(p, ",");
        *tail = new_node(p, EXPR_KEYWORD, NULL, NULL);
        (*tail)->value = qn_tpl_parse_name(p);
        if (take(p, "=")) (*tail)->a = qn_tpl_parse_expression(p);
    }
    const bool outer = p->in_macro;
    p->in_macro = true;
    node->b = parse_closed_block(p);
    p->in_macro = outer;
}

static void parse_jump(Parser *p, Node *node) {
    if (!p->in_loop)
        UNSUPPORTED(p->r, "'%s' outside a loop's own body",
                    node->kind == STMT_BREAK ? "break" : "continue");
}

static const struct {
    const char *word, *end;
    NodeKind kind;
    void (*parse)(Parser *p, Node *node);
} tags[] = {
    {"if", "endif", STMT_IF, parse_if},
    {"for", "endfor", STMT_FOR, parse_for},
    {"set", NULL, STMT_SET, parse_set},
    {"macro", "endmacro", STMT_MACRO, parse_macro},
    {"filter", "endfilter", STMT_PRINT, parse_filter_block},
    {"with", "endwith", STMT_WITH, parse_with},
    {"generation", "endgeneration", STMT_WITH, parse_generation},
    {"break", NULL, STMT_BREAK, parse_jump},
    {"continue", NULL, STMT_CONTINUE, parse_jump},
};

static void parse_tag(Parser *p, Node *node) {
    for (size_t i = 0; i < COUNT(tags); i++) {
        if (!take(p, tags[i].word)) continue;
        node->kind = tags[i].kind;
        tags[i].parse(p, node);
        if (tags[i].end) qn_tpl_expect(p, tags[i].end);
        return;
    }
    const Value name = qn_tpl_parse_name(p);
    UNSUPPORTED(p->r, "the tag '%.*s'", SHOWN(*name.string));
}

static Node *parse_statement(Parser *p) {
    const Lexeme *first = advance(p);
    Node *node = new_node(p, STMT_PRINT, NULL, NULL);
    if (first->kind == LEX_TEXT) {
        node->a = new_node(p, EXPR_CONSTANT, NULL, NULL);
        node->a->value = string_value(p->r, first->text);
        return node;
    }
    if (first->kind == LEX_OPEN_TAG)
        parse_tag(p, node);
    else
        node->a = qn_tpl_parse_tuple(p, qn_tpl_parse_expression);
    close_tag(p);
    return node;
}

typedef struct Compilation {
    Text source;
    Template *result;
} Compilation;

static void compile(Run *r, void *arg) {
    Compilation *c = arg;
    Parser p = {.r = r, .at = qn_tpl_lex(r, c->source)};
    const Node *body = parse_statements(&p);
    if (p.at->kind != LEX_END) {
        advance(&p);
        BAD_SYNTAX(r, "'%.*s' belongs to no block", SHOWN(p.at->text));
    }
    if (p.unknown) {
        r->line = p.unknown->line;
        qn_tpl_unknown_builtin(r, p.unknown);
    }
    c->result = NEW(r, Template, .body = body);
    c->result->blocks = r->blocks;
}

QuernStatus qn_template_compile(Template **compiled, Text source, QuernError *err) {
    *compiled = NULL;
    if (source.size > TEMPLATE_MAX_SOURCE)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "has %zu bytes; the limit is %d", source.size,
                    TEMPLATE_MAX_SOURCE);
    Run r;
    Compilation c = {source, NULL};
    const QuernStatus status = qn_tpl_attempt(&r, compile, &c, err);
    if (status) qn_tpl_free_blocks(r.blocks);
    *compiled = c.result;
    return status;
}

void qn_template_free(Template *compiled) {
    if (compiled) qn_tpl_free_blocks(compiled->blocks);
}
