/* Reads GBNF. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "grammar/charset.h"
#include "grammar/syntax.h"
#include "tokenizer/encode.h"
#include "tokenizer/tokens.h"
#include "tokenizer/unicode.h"

/* A longer repetition is made of blocks of this many, so its size is the logarithm of its count. */
enum { BLOCK = 256, MAX_SHOWN = 100 };

typedef struct Parser {
    Syntax *syntax;
    const QuernVocab *vocab;
    const char *start, *at, *end;
    Interner names; /* of the rules */
    Buffer leaf;
    int depth;
    QuernError *err;
} Parser;

static PRINTF_LIKE(4, 5) void describe(const Parser *p, const char *place, QuernStatus status,
                                       const char *format, ...) {
    int line = 1, column = 1;
    for (const char *c = p->start; c < place; c++) {
        const bool ends_line = *c == '\n' || (*c == '\r' && (c + 1 == p->end || c[1] != '\n'));
        if (ends_line) {
            line++;
            column = 1;
        } else if (!is_continuation(*c)) {
            column++;
        }
    }
    char why[256];
    va_list args;
    va_start(args, format);
    vsnprintf(why, sizeof(why), format, args);
    va_end(args);
    qn_error_set(p->err, status, "line %d, column %d: %s", line, column, why);
}

#define WRONG(p, place, ...) (describe(p, place, QUERN_ERR_FORMAT, __VA_ARGS__), QUERN_ERR_FORMAT)
#define TOO_MUCH(p, place, ...)                                                                    \
    (describe(p, place, QUERN_ERR_UNSUPPORTED, __VA_ARGS__), QUERN_ERR_UNSUPPORTED)

static int peek(const Parser *p) {
    return p->at < p->end ? (uint8_t)*p->at : EOF;
}

static bool take(Parser *p, const char *word) {
    if (!text_starts((Text){p->at, p->end - p->at}, text_of(word))) return false;
    p->at += strlen(word);
    return true;
}

static bool at_line_end(const Parser *p) {
    return peek(p) == '\n' || peek(p) == '\r' || peek(p) == EOF;
}

static void skip_space(Parser *p, bool lines) {
    for (bool comment = false; p->at < p->end; p->at++) {
        if (at_line_end(p) && !lines) return;
        comment = !at_line_end(p) && (comment || *p->at == '#');
        if (!comment && !at_line_end(p) && *p->at != ' ' && *p->at != '\t') return;
    }
}

static bool in_name(int c) {
    const bool is_letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
    return is_letter || (c >= '0' && c <= '9') || c == '-' || c == '_';
}

/* These go on harmlessly once memory has run out, until check_size() sees it. */
static uint32_t add(Parser *p, Expr expr) {
    Buffer *exprs = &p->syntax->exprs;
    buffer_add(exprs, &expr, sizeof(expr));
    return exprs->failed ? 0 : BUFFER_COUNT(*exprs, Expr) - 1;
}

static Expr add_leaf(Parser *p, ExprKind kind) {
    return (Expr){kind, .value = qn_intern(&p->syntax->leaves, p->leaf.data, p->leaf.size)};
}

static uint32_t find_rule(Parser *p, Text name) {
    const uint32_t rule = qn_intern(&p->names, name.data, name.size);
    if (rule == BUFFER_COUNT(p->syntax->rules, Rule))
        BUFFER_PUSH(&p->syntax->rules, Rule, {.first_use = p->at - p->start});
    return rule;
}

static void define(Parser *p, uint32_t rule, Expr body) {
    if (rule < BUFFER_COUNT(p->syntax->rules, Rule))
        BUFFER_AT(p->syntax->rules, Rule, rule).body = add(p, body);
}

static uint32_t as_rule(Parser *p, Expr expr) {
    if (expr.kind == EXPR_RULE) return expr.value;
    const uint32_t name[] = {0, p->names.count}; /* which no text can spell */
    const uint32_t rule = find_rule(p, (Text){(const char *)name, sizeof(name)});
    define(p, rule, expr);
    return rule;
}

static Expr pair(Parser *p, ExprKind kind, Expr first, Expr second) {
    second.before = add(p, first);
    return (Expr){kind, .value = add(p, second)};
}

static Expr repeat(Parser *p, uint32_t rule, uint32_t least, uint32_t most) {
    const bool open = most == UNBOUNDED;
    if (least <= BLOCK && (open || most <= BLOCK))
        return (Expr){EXPR_REPEAT, rule, .least = least, .most = most};
    if (least && least < most) {
        const Expr head = repeat(p, rule, least, least);
        return pair(p, EXPR_SEQUENCE, head, repeat(p, rule, 0, open ? most : most - least));
    }
    const uint32_t block = as_rule(p, repeat(p, rule, BLOCK, BLOCK));
    const uint32_t n_blocks = most / BLOCK, rest = most % BLOCK;
    const Expr all = pair(p, EXPR_SEQUENCE, repeat(p, block, n_blocks, n_blocks),
                          repeat(p, rule, least ? rest : 0, rest));
    if (least) return all;
    const Expr fewer =
        pair(p, EXPR_SEQUENCE, repeat(p, block, 0, n_blocks - 1), repeat(p, rule, 0, BLOCK - 1));
    return pair(p, EXPR_CHOICE, fewer, all);
}

static QuernStatus check_size(const Parser *p) {
    const Syntax *s = p->syntax;
    if (s->exprs.failed || s->rules.failed || s->leaves.failed || p->names.failed || p->leaf.failed)
        return FAIL_MEMORY(p->err);
    if (BUFFER_COUNT(s->exprs, Expr) <= GRAMMAR_MAX_NODES) return QUERN_OK;
    return TOO_MUCH(p, p->at, "more than %d parts, which is the limit", GRAMMAR_MAX_NODES);
}

static QuernStatus read_escape(Parser *p, uint32_t *code) {
    static const char letters[] = "nrt\\\"[]-^/'", meanings[] = "\n\r\t\\\"[]-^/'";
    const char *start = p->at - 1;
    int n_digits = 0;
    if (take(p, "x"))
        n_digits = 2;
    else if (take(p, "u"))
        n_digits = 4;
    else if (take(p, "U"))
        n_digits = 8;
    if (n_digits) {
        if (!qn_read_hex(&p->at, p->end, n_digits, code))
            return WRONG(p, start, "\\%c needs %d hexadecimal digits", start[1], n_digits);
        return QUERN_OK;
    }
    const char *letter = memchr(letters, peek(p), sizeof(letters) - 1);
    if (!letter) return WRONG(p, start, "unknown escape");
    *code = (uint8_t)meanings[letter - letters];
    p->at++;
    return QUERN_OK;
}

/* `opening` is the quote or the bracket that the character is in. */
static QuernStatus read_character(Parser *p, const char *opening, uint32_t *code) {
    if (peek(p) == EOF) return WRONG(p, opening, "this %c is never closed", *opening);
    if (take(p, "\\")) return read_escape(p, code);
    if (take(p, "\r\n")) { /* as the file would be with plain line ends */
        *code = '\n';
        return QUERN_OK;
    }
    const Char c = read_char((const uint8_t *)p->at, p->end - p->at);
    if (is_invalid(c)) return WRONG(p, p->at, "not valid UTF-8");
    *code = c.code;
    p->at += c.size;
    return QUERN_OK;
}

static QuernStatus parse_literal(Parser *p, Expr *expr) {
    const char *opening = p->at++;
    for (p->leaf.size = 0; !take(p, "\"");) {
        const char *start = p->at;
        uint32_t code;
        uint8_t bytes[4];
        TRY(read_character(p, opening, &code));
        if (code > MAX_CODE || !utf8proc_codepoint_valid(code))
            return WRONG(p, start, "U+%04X is not a character", code);
        buffer_add(&p->leaf, bytes, utf8proc_encode_char(code, bytes));
    }
    *expr = add_leaf(p, EXPR_TEXT);
    return QUERN_OK;
}

static QuernStatus parse_class(Parser *p, Expr *expr) {
    const char *opening = p->at++;
    const bool any = *opening == '.', negate = any || take(p, "^");
    for (p->leaf.size = 0; !any && !take(p, "]");) {
        const char *start = p->at;
        uint32_t low, high;
        TRY(read_character(p, opening, &low));
        high = low;
        if (p->end - p->at > 1 && p->at[1] != ']' && take(p, "-"))
            TRY(read_character(p, opening, &high));
        if (high < low) return WRONG(p, start, "the range runs backwards");
        if (low <= MAX_CODE) charset_add(&p->leaf, low, MIN(high, MAX_CODE));
    }
    qn_charset_finish(&p->leaf, 0, negate);
    *expr = add_leaf(p, EXPR_SET);
    return QUERN_OK;
}

static QuernStatus find_token(Parser *p, const char *start, uint32_t *token) {
    const char *close = memchr(p->at, '>', p->end - p->at);
    if (!close) return WRONG(p, start, "this < is never closed");
    p->at = close + 1;
    const Text name = {start, p->at - start};
    int32_t *ids;
    size_t count;
    TRY(quern_tokenize(p->vocab, name.data, name.size, QUERN_PARSE_SPECIAL, &ids, &count, p->err));
    /* Some tokenizers put a space before any text. */
    const bool found = count && text_equal(qn_token_piece(p->vocab, ids[count - 1]), name);
    if (found) *token = ids[count - 1];
    free(ids);
    if (found) return QUERN_OK;
    return WRONG(p, start, "%.*s is not one token of this model", (int)MIN(name.size, MAX_SHOWN),
                 start);
}

static QuernStatus parse_token(Parser *p, Expr *expr) {
    *expr = (Expr){.kind = take(p, "!") ? EXPR_OTHER_TOKEN : EXPR_TOKEN};
    const char *start = p->at;
    if (!take(p, "<")) return WRONG(p, start, "expected a token after !");
    if (!take(p, "[")) return find_token(p, start, &expr->value);
    if (!qn_read_count(&p->at, p->end, &expr->value) || !take(p, "]>"))
        return WRONG(p, start, "expected a token's id, such as <[100]>");
    if (expr->value < (uint32_t)qn_vocab_size(p->vocab)) return QUERN_OK;
    return WRONG(p, start, "the id is outside the vocabulary of %d tokens",
                 qn_vocab_size(p->vocab));
}

static QuernStatus parse_name(Parser *p, Expr *expr) {
    const char *end = p->at;
    while (end < p->end && in_name(*end)) end++;
    if (end == p->at) return WRONG(p, p->at, "expected the name of a rule");
    *expr = (Expr){EXPR_RULE, .value = find_rule(p, (Text){p->at, end - p->at})};
    p->at = end;
    return QUERN_OK;
}

static QuernStatus parse_choice(Parser *p, Expr *expr);

static QuernStatus parse_group(Parser *p, Expr *expr) {
    const char *opening = p->at++;
    if (++p->depth > GRAMMAR_MAX_NESTING)
        return TOO_MUCH(p, opening, "nested more than %d deep, which is the limit",
                        GRAMMAR_MAX_NESTING);
    TRY(parse_choice(p, expr));
    p->depth--;
    return take(p, ")") ? QUERN_OK : WRONG(p, opening, "this ( is never closed");
}

static QuernStatus parse_atom(Parser *p, Expr *expr) {
    switch (peek(p)) {
    case '"': return parse_literal(p, expr);
    case '[':
    case '.': return parse_class(p, expr);
    case '<':
    case '!': return parse_token(p, expr);
    case '(': return parse_group(p, expr);
    default: break;
    }
    if (in_name(peek(p))) return parse_name(p, expr);
    if (take(p, "::=")) return WRONG(p, p->at - 3, "a rule starts before the last one has ended");
    return WRONG(p, p->at, "expected a literal, a class, a token, a group or a rule's name");
}

static QuernStatus parse_bounds(Parser *p, uint32_t *least, uint32_t *most) {
    const char *opening = p->at - 1;
    skip_space(p, p->depth);
    const bool counted = qn_read_count(&p->at, p->end, least);
    skip_space(p, p->depth);
    if (take(p, ",")) {
        skip_space(p, p->depth);
        qn_read_count(&p->at, p->end, most);
        skip_space(p, p->depth);
    } else {
        *most = *least;
    }
    if (!counted || !take(p, "}")) return WRONG(p, opening, "expected {m}, {m,} or {m,n}");
    if (*least > GRAMMAR_MAX_REPEAT || *most == GRAMMAR_MAX_REPEAT + 1)
        return TOO_MUCH(p, opening, "more than %d repeats, which is the limit", GRAMMAR_MAX_REPEAT);
    return *least <= *most ? QUERN_OK : WRONG(p, opening, "the bounds run backwards");
}

static QuernStatus parse_item(Parser *p, Expr *expr) {
    TRY(parse_atom(p, expr));
    for (;;) {
        TRY(check_size(p));
        skip_space(p, p->depth);
        uint32_t least = 0, most = UNBOUNDED;
        if (take(p, "{"))
            TRY(parse_bounds(p, &least, &most));
        else if (take(p, "+"))
            least = 1;
        else if (take(p, "?"))
            most = 1;
        else if (!take(p, "*"))
            return QUERN_OK;
        *expr = repeat(p, as_rule(p, *expr), least, most);
    }
}

/* A bar at the start of a line can only go on with the rule above. */
static bool take_bar(Parser *p) {
    const char *start = p->at;
    skip_space(p, true);
    if (take(p, "|")) return true;
    p->at = start;
    return false;
}

static QuernStatus parse_choice(Parser *p, Expr *expr) {
    *expr = (Expr){.kind = EXPR_CHOICE};
    do {
        Expr sequence = {EXPR_SEQUENCE, .before = expr->value}, item;
        for (skip_space(p, true); !at_line_end(p) && peek(p) != '|' && peek(p) != ')';) {
            TRY(parse_item(p, &item));
            item.before = sequence.value;
            sequence.value = add(p, item);
        }
        expr->value = add(p, sequence);
        TRY(check_size(p));
    } while (take_bar(p));
    return QUERN_OK;
}

/* Of two definitions the later counts, as in llama.cpp. */
static QuernStatus parse_rule(Parser *p) {
    Expr name, body;
    TRY(parse_name(p, &name));
    skip_space(p, false);
    if (!take(p, "::=")) return WRONG(p, p->at, "expected ::=");
    TRY(parse_choice(p, &body));
    if (!at_line_end(p)) return WRONG(p, p->at, "this ) closes nothing");
    define(p, name.value, body);
    return check_size(p);
}

static QuernStatus parse_rules(Parser *p) {
    add(p, (Expr){0});
    find_rule(p, TEXT("root"));
    TRY(check_size(p));
    for (skip_space(p, true); p->at < p->end; skip_space(p, true)) TRY(parse_rule(p));
    for (uint32_t i = 0; i < p->names.count; i++) {
        const Rule rule = BUFFER_AT(p->syntax->rules, Rule, i);
        if (rule.body) continue;
        return WRONG(p, p->start + rule.first_use, "the rule %.*s is not defined",
                     (int)MIN(interned_size(&p->names, i), MAX_SHOWN),
                     (const char *)interned(&p->names, i));
    }
    return QUERN_OK;
}

QuernStatus qn_gbnf_parse(Syntax *syntax, const QuernVocab *vocab, const char *text, size_t size,
                          QuernError *err) {
    *syntax = (Syntax){0};
    if (size > GRAMMAR_MAX_BYTES)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "has %zu bytes; the limit is %d", size,
                    GRAMMAR_MAX_BYTES);
    Parser p = {syntax, vocab, text, text, text + size, .err = err};
    if (take(&p, "\xff\xfe") || take(&p, "\xfe\xff"))
        return FAIL(err, QUERN_ERR_FORMAT, "is UTF-16 text, not UTF-8");
    if (take(&p, "\xef\xbb\xbf")) p.start = p.at;
    const QuernStatus status = parse_rules(&p);
    qn_intern_free(&p.names);
    free(p.leaf.data);
    return status;
}

void qn_syntax_free(Syntax *syntax) {
    free(syntax->exprs.data);
    free(syntax->rules.data);
    qn_intern_free(&syntax->leaves);
}
