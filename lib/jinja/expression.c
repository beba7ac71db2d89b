/* Parsing expressions, from the tightest binding to the loosest. */
#include "jinja/syntax.h"

void qn_tpl_unexpected(Parser *p, const char *wanted) {
    p->r->line = p->at->line;
    if (p->at->kind == LEX_END) BAD_SYNTAX(p->r, "expected %s before the end", wanted);
    if (p->at->kind == LEX_CLOSE) BAD_SYNTAX(p->r, "expected %s before the tag's end", wanted);
    BAD_SYNTAX(p->r, "expected %s, not '%.*s'", wanted, SHOWN(p->at->text));
}

void qn_tpl_expect(Parser *p, const char *word) {
    if (take(p, word)) return;
    String quoted = {0};
    qn_tpl_addf(p->r, &quoted, FROM_TEMPLATE, "'%s'", word);
    qn_tpl_add(p->r, &quoted, OWN("\0"));
    qn_tpl_unexpected(p, quoted.data);
}

Value qn_tpl_parse_name(Parser *p) {
    if (p->at->kind != LEX_NAME) qn_tpl_unexpected(p, "a name");
    return string_value(p->r, advance(p)->text);
}

static Node *with_value(Parser *p, NodeKind kind, Node *a, Value value) {
    Node *node = new_node(p, kind, a, NULL);
    node->value = value;
    return node;
}

/* Whether a list that `end` closes has another element. A comma may follow the last. */
static bool has_more(Parser *p, const Node *first, const char *end) {
    if (first && !is_word(p->at, end)) qn_tpl_expect(p, ",");
    return !take(p, end);
}

static Node *parse_container(Parser *p, NodeKind kind, const char *end) {
    Node *node = new_node(p, kind, NULL, NULL);
    for (Node **tail = &node->b; has_more(p, node->b, end); tail = &(*tail)->next) {
        *tail = qn_tpl_parse_expression(p);
        if (kind != EXPR_DICT) continue;
        qn_tpl_expect(p, ":");
        tail = &(*tail)->next;
        *tail = qn_tpl_parse_expression(p);
    }
    return node;
}

/* Strings side by side are one. */
static Node *parse_literal(Parser *p) {
    Value value = advance(p)->literal;
    if (value.kind != V_STRING) return with_value(p, EXPR_CONSTANT, NULL, value);
    String all = *value.string;
    while (p->at->literal.kind == V_STRING) qn_tpl_add(p->r, &all, *advance(p)->literal.string);
    return with_value(p, EXPR_CONSTANT, NULL, string_value(p->r, own(string_text(all))));
}

Node *qn_tpl_parse_primary(Parser *p) {
    if (p->at->kind == LEX_LITERAL) return parse_literal(p);
    if (take(p, "true") || take(p, "True"))
        return with_value(p, EXPR_CONSTANT, NULL, bool_value(1));
    if (take(p, "false") || take(p, "False"))
        return with_value(p, EXPR_CONSTANT, NULL, bool_value(0));
    if (take(p, "none") || take(p, "None")) return with_value(p, EXPR_CONSTANT, NULL, NONE);
    if (p->in_macro && (take(p, "varargs") || take(p, "kwargs") || take(p, "caller")))
        UNSUPPORTED(p->r, "'%.*s' in macros", SHOWN(p->at[-1].text));
    if (p->at->kind == LEX_NAME) return with_value(p, EXPR_NAME, NULL, qn_tpl_parse_name(p));
    if (take(p, "[")) return parse_container(p, EXPR_LIST, "]");
    if (take(p, "{")) return parse_container(p, EXPR_DICT, "}");
    if (!take(p, "(")) qn_tpl_unexpected(p, "a value");
    Node *inner = is_word(p->at, ")") ? new_node(p, EXPR_TUPLE, NULL, NULL)
                                      : qn_tpl_parse_tuple(p, qn_tpl_parse_expression);
    qn_tpl_expect(p, ")");
    return inner;
}

/* After the opening parenthesis. */
static Node *parse_arguments(Parser *p) {
    Node *first = NULL;
    bool named = false;
    for (Node **tail = &first; has_more(p, first, ")"); tail = &(*tail)->next) {
        if (take(p, "*") || take(p, "**")) UNSUPPORTED(p->r, "arguments with * or **");
        if (p->at->kind == LEX_NAME && is_word(p->at + 1, "=")) {
            const Value name = qn_tpl_parse_name(p);
            advance(p);
            *tail = with_value(p, EXPR_KEYWORD, qn_tpl_parse_expression(p), name);
            named = true;
        } else {
            if (named) qn_tpl_unexpected(p, "an argument with a name");
            *tail = qn_tpl_parse_expression(p);
        }
    }
    return first;
}

static Node *parse_bound(Parser *p) {
    return is_word(p->at, ":") || is_word(p->at, "]") ? NULL : qn_tpl_parse_expression(p);
}

static Node *parse_subscript(Parser *p, Node *whole) {
    Node *node = new_node(p, EXPR_ITEM, whole, parse_bound(p));
    if (take(p, ":")) {
        node->kind = EXPR_SLICE;
        node->c = parse_bound(p);
        if (take(p, ":")) node->d = parse_bound(p);
    } else if (!node->b) {
        qn_tpl_unexpected(p, "an index");
    }
    if (take(p, ",")) UNSUPPORTED(p->r, "several indexes in one bracket");
    qn_tpl_expect(p, "]");
    return node;
}

static Node *parse_call(Parser *p, Node *callee) {
    Node *node = new_node(p, EXPR_CALL, callee, NULL);
    node->b = parse_arguments(p);
    return node;
}

static Node *parse_postfix(Parser *p, Node *node) {
    for (;;) {
        if (take(p, "["))
            node = parse_subscript(p, node);
        else if (take(p, "("))
            node = parse_call(p, node);
        else if (!take(p, "."))
            return node;
        else if (p->at->literal.kind == V_INT)
            node = new_node(p, EXPR_ITEM, node, parse_literal(p));
        else
            node = with_value(p, EXPR_ATTRIBUTE, node, qn_tpl_parse_name(p));
    }
}

void qn_tpl_unknown_builtin(Run *r, const Node *node) {
    UNSUPPORTED(r, "the %s '%.*s'", node->kind == EXPR_TEST ? "test" : "filter",
                SHOWN(*node->value.string));
}

static Node *parse_builtin(Parser *p, NodeKind kind, Node *input) {
    Node *node = with_value(p, kind, input, qn_tpl_parse_name(p));
    node->builtin = (kind == EXPR_TEST ? qn_tpl_test : qn_tpl_filter)(*node->value.string);
    if (!node->builtin && !p->conditions && !p->unknown) p->unknown = node;
    if (take(p, "(")) node->b = parse_arguments(p);
    return node;
}

Node *qn_tpl_parse_filter(Parser *p, Node *input) {
    return parse_builtin(p, EXPR_FILTER, input);
}

/* A test's one argument needs no parentheses. */
static Node *parse_test(Parser *p, Node *input) {
    const bool negated = take(p, "not");
    Node *node = parse_builtin(p, EXPR_TEST, input);
    const Lexeme *next = p->at;
    const bool ends = is_word(next - 1, ")") || is_word(next, "else") || is_word(next, "or") ||
                      is_word(next, "and");
    if (!ends && (next->kind == LEX_NAME || next->kind == LEX_LITERAL || is_word(next, "[") ||
                  is_word(next, "{")))
        node->b = parse_postfix(p, qn_tpl_parse_primary(p));
    return negated ? new_node(p, EXPR_NOT, node, NULL) : node;
}

static Node *parse_signed(Parser *p) {
    const bool minus = take(p, "-");
    if (!minus && !take(p, "+")) return parse_postfix(p, qn_tpl_parse_primary(p));
    descend(p->r);
    Node *node = new_node(p, EXPR_SIGN, parse_signed(p), NULL);
    node->op = minus ? DO_SUBTRACT : DO_ADD;
    ascend(p->r);
    return node;
}

static Node *parse_filtered(Parser *p) {
    for (Node *node = parse_signed(p);;) {
        if (take(p, "|"))
            node = qn_tpl_parse_filter(p, node);
        else if (take(p, "is"))
            node = parse_test(p, node);
        else if (take(p, "("))
            node = parse_call(p, node);
        else
            return node;
    }
}

/* Takes an operator from `first` to `last`, and makes a node for it. */
static Node *take_operator(Parser *p, Operator first, Operator last, Node *left) {
    for (Operator op = first; op <= last; op++) {
        const bool two_words = op == DO_NOT_IN && is_word(p->at, "not") && is_word(p->at + 1, "in");
        if (!two_words && !is_word(p->at, qn_tpl_operators[op])) continue;
        p->at += two_words;
        advance(p);
        Node *node = new_node(p, EXPR_BINARY, left, NULL);
        node->op = op;
        return node;
    }
    return NULL;
}

/* Unlike Python's, Jinja's power groups to the left. */
static Node *parse_arithmetic(Parser *p, size_t level) {
    static const Operator levels[][2] = {{DO_ADD, DO_SUBTRACT},
                                         {DO_CONCAT, DO_CONCAT},
                                         {DO_MULTIPLY, DO_MODULO},
                                         {DO_POWER, DO_POWER}};
    if (level == COUNT(levels)) return parse_filtered(p);
    Node *left = parse_arithmetic(p, level + 1);
    for (Node *node; (node = take_operator(p, levels[level][0], levels[level][1], left));
         left = node)
        node->b = parse_arithmetic(p, level + 1);
    return left;
}

static Node *parse_comparison(Parser *p) {
    Node *left = parse_arithmetic(p, 0), *links = NULL;
    for (Node **tail = &links; (*tail = take_operator(p, DO_EQUAL, DO_NOT_IN, NULL));) {
        (*tail)->b = parse_arithmetic(p, 0);
        tail = &(*tail)->next;
    }
    return links ? new_node(p, EXPR_COMPARE, left, links) : left;
}

static Node *parse_not(Parser *p) {
    descend(p->r);
    Node *node = take(p, "not") ? new_node(p, EXPR_NOT, parse_not(p), NULL) : parse_comparison(p);
    ascend(p->r);
    return node;
}

static Node *parse_and(Parser *p) {
    Node *node = parse_not(p);
    while (take(p, "and")) node = new_node(p, EXPR_AND, node, parse_not(p));
    return node;
}

Node *qn_tpl_parse_or(Parser *p) {
    Node *node = parse_and(p);
    while (take(p, "or")) node = new_node(p, EXPR_OR, node, parse_and(p));
    return node;
}

Node *qn_tpl_parse_expression(Parser *p) {
    const Node *unknown = p->unknown;
    descend(p->r);
    Node *node = qn_tpl_parse_or(p);
    while (take(p, "if")) {
        node = new_node(p, EXPR_TERNARY, qn_tpl_parse_or(p), node);
        if (take(p, "else")) node->c = qn_tpl_parse_expression(p);
        p->unknown = unknown;
    }
    ascend(p->r);
    return node;
}

/* One element alone is itself. */
Node *qn_tpl_parse_tuple(Parser *p, NodeParser *element) {
    Node *first = element(p);
    if (!is_word(p->at, ",")) return first;
    for (Node *last = first; take(p, ",") && p->at->kind != LEX_CLOSE && !is_word(p->at, ")");)
        last = last->next = element(p);
    return new_node(p, EXPR_TUPLE, NULL, first);
}
