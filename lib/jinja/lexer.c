/* Source text to lexemes, with Jinja's trim_blocks and lstrip_blocks. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include "jinja/syntax.h"

typedef struct Lexer {
    Run *r;
    String source; /* terminated */
    size_t at;
    Lexeme *lexemes;
    size_t count, capacity;
} Lexer;

/* Every kind of line end becomes a newline, and the last is dropped. */
static String clean_source(Run *r, Text source) {
    char *text = qn_tpl_alloc(r, source.size + 1, 1);
    size_t n = 0;
    source = without_bom(source);
    for (size_t i = 0; i < source.size; i++) {
        const bool is_return = source.data[i] == '\r';
        text[n++] = is_return ? '\n' : source.data[i];
        if (is_return && i + 1 < source.size && source.data[i + 1] == '\n') i++;
    }
    if (n && text[n - 1] == '\n') n--;
    text[n] = 0;
    return own((Text){text, n});
}

static const char *here(const Lexer *l) {
    return l->source.data + l->at;
}

static void move_to(Lexer *l, size_t end) {
    for (; l->at < end; l->at++) l->r->line += *here(l) == '\n';
}

static bool skip(Lexer *l, const char *word) {
    const size_t size = strlen(word);
    if (strncmp(here(l), word, size) != 0) return false;
    move_to(l, l->at + size);
    return true;
}

static size_t after_space(const Lexer *l, size_t at) {
    const String s = l->source;
    while (at < s.size && is_python_space(char_at(s, at).code)) at += char_at(s, at).size;
    return at;
}

static void add(Lexer *l, LexemeKind kind, size_t end, Value literal) {
    l->lexemes = qn_tpl_grow(l->r, l->lexemes, l->count, &l->capacity, sizeof(Lexeme));
    l->lexemes[l->count++] = (Lexeme){kind, l->r->line, substring(l->source, l->at, end), literal};
    move_to(l, end);
}

/* Adds the text before the tag that starts at `tag`, less the space that the tag takes. */
static void lex_text(Lexer *l, size_t tag) {
    const char *s = l->source.data;
    const size_t bare =
        l->at + qn_tpl_strip(l->r, substring(l->source, l->at, tag), NONE, TRIM_RIGHT).size;
    size_t end = tag;
    if (tag < l->source.size && s[tag + 2] == '-') {
        end = bare;
    } else if (tag < l->source.size && s[tag + 1] != '{' && s[tag + 2] != '+') {
        while (end > bare && s[end - 1] != '\n') end--;
        if (end && s[end - 1] != '\n') end = tag;
    }
    if (end > l->at) add(l, LEX_TEXT, end, NONE);
    move_to(l, tag);
}

/* Skips `end` with its sign, if that is next, and the space that it takes. */
static bool skip_close(Lexer *l, const char *end) {
    const char *s = here(l);
    const bool is_print = *end == '}', has_sign = *s == '-' || (*s == '+' && !is_print);
    if (strncmp(s + has_sign, end, 2) != 0) return false;
    move_to(l, l->at + has_sign + 2);
    if (*s == '-') move_to(l, after_space(l, l->at));
    if (!has_sign && !is_print) skip(l, "\n");
    return true;
}

/* Python's escapes with digits. Returns the code, and moves *at past them. */
static int32_t read_code(Lexer *l, size_t *at, int base, int most) {
    char digits[9] = {0};
    int n = 0;
    for (const char *s = l->source.data + *at; n < most; n++) {
        if (base == 8 ? s[n] < '0' || s[n] > '7' : !isxdigit((uint8_t)s[n])) break;
        digits[n] = s[n];
    }
    const long code = strtol(digits, NULL, base);
    if ((base == 16 && n < most) || code > 0x10ffff) BAD_SYNTAX(l->r, "a string has a bad escape");
    if (code >= 0xd800 && code < 0xe000) UNSUPPORTED(l->r, "surrogates in strings");
    *at += n;
    return (int32_t)code;
}

/* `at` is just after a backslash. Returns where the escape ends. */
static size_t lex_escape(Lexer *l, String *out, size_t at) {
    static const char letters[] = "\\'\"abfnrtv", codes[] = "\\'\"\a\b\f\n\r\t\v";
    const char c = l->source.data[at], *known = c ? strchr(letters, c) : NULL;
    int32_t code = '\\';
    if (c == '\n') return at + 1;
    if (c == 'N') UNSUPPORTED(l->r, "the escape \\N");
    if (known) {
        code = (uint8_t)codes[known - letters];
        at++;
    } else if (c == 'x' || c == 'u' || c == 'U') {
        at++;
        const int unicode_digits = c == 'u' ? 4 : 8;
        code = read_code(l, &at, 16, c == 'x' ? 2 : unicode_digits);
    } else if (c >= '0' && c <= '7') {
        code = read_code(l, &at, 8, 3);
    }
    qn_tpl_add_char(l->r, out, code, FROM_TEMPLATE);
    return at;
}

static void lex_string(Lexer *l) {
    const String s = l->source;
    String out = {0};
    size_t at = l->at + 1;
    while (s.data[at] != *here(l)) {
        if (at++ == s.size) BAD_SYNTAX(l->r, "a string is never closed");
        if (s.data[at - 1] == '\\')
            at = lex_escape(l, &out, at);
        else
            qn_tpl_add(l->r, &out, substring(s, at - 1, at));
    }
    add(l, LEX_LITERAL, at + 1, string_value(l->r, own(string_text(out))));
}

static size_t after_digits(const char *s, size_t at, int (*is_digit)(int)) {
    while (is_digit((uint8_t)s[at]) || (s[at] == '_' && is_digit((uint8_t)s[at + 1]))) at++;
    return at;
}

/* Where a number ends that may go on from `at` with a fraction or an exponent. */
static size_t after_real(const char *s, size_t at) {
    if (s[at] == '.' && isdigit((uint8_t)s[at + 1])) at = after_digits(s, at + 1, isdigit);
    if (s[at] != 'e' && s[at] != 'E') return at;
    const size_t digits = at + 1 + (s[at + 1] == '+' || s[at + 1] == '-');
    return isdigit((uint8_t)s[digits]) ? after_digits(s, digits, isdigit) : at;
}

static int base_of(const char *number) {
    if (*number != '0') return 10;
    switch (number[1]) {
    case 'x':
    case 'X': return 16;
    case 'o':
    case 'O': return 8;
    case 'b':
    case 'B': return 2;
    default: return 10;
    }
}

static void lex_number(Lexer *l) {
    const char *s = here(l);
    const int base = base_of(s);
    const size_t start = base == 10 ? 0 : 2;
    const size_t whole = after_digits(s, start, base == 16 ? isxdigit : isdigit);
    /* After a dot it is an index, as in a.0.1. */
    const size_t size = base == 10 && s[-1] != '.' ? after_real(s, whole) : whole;
    char *digits = qn_tpl_alloc(l->r, size + 1, 1), *end = digits;
    for (size_t i = start; i < size; i++)
        if (s[i] != '_') *end++ = s[i];
    *end = 0;
    errno = 0;
    const Value number =
        size > whole ? float_value(strtod(digits, &end)) : int_value(strtoll(digits, &end, base));
    if (*end || !*digits) BAD_SYNTAX(l->r, "'%.*s' is not a number", (int)MIN(size, 80), s);
    if (errno && size == whole) UNSUPPORTED(l->r, "integers of over 64 bits");
    add(l, LEX_LITERAL, l->at + size, number);
}

static size_t after_name(const Lexer *l) {
    size_t at = l->at;
    while (at < l->source.size && qn_is_word(char_at(l->source, at).code))
        at += char_at(l->source, at).size;
    return at;
}

/* Returns how it changes the depth of brackets. */
static int lex_symbol(Lexer *l) {
    const char *s = here(l);
    if (!*s || !strchr("+-*/%~[](){}=<>.:|,!", *s))
        BAD_SYNTAX(l->r, "'%.*s' has no meaning here", (int)char_at(l->source, l->at).size, s);
    const bool is_doubled = strchr("*/", *s) && s[1] == *s;
    const bool is_comparison = strchr("=<>!", *s) && s[1] == '=';
    add(l, LEX_SYMBOL, l->at + (is_doubled || is_comparison ? 2 : 1), NONE);
    if (strchr("([{", *s)) return 1;
    return strchr(")]}", *s) ? -1 : 0;
}

static void lex_code(Lexer *l, const char *end) {
    const int first_line = l->r->line;
    for (int depth = 0;;) {
        move_to(l, after_space(l, l->at));
        const int line = l->r->line;
        if (depth <= 0 && skip_close(l, end)) {
            add(l, LEX_CLOSE, l->at, NONE);
            l->lexemes[l->count - 1].line = line;
            return;
        }
        if (l->at == l->source.size) break;
        const size_t name_end = isdigit((uint8_t)*here(l)) ? 0 : after_name(l);
        if (!name_end)
            lex_number(l);
        else if (name_end > l->at)
            add(l, LEX_NAME, name_end, NONE);
        else if (*here(l) == '"' || *here(l) == '\'')
            lex_string(l);
        else
            depth += lex_symbol(l);
    }
    l->r->line = first_line;
    BAD_SYNTAX(l->r, "a tag or a bracket is never closed");
}

static size_t after_opening(const Lexer *l, size_t tag) {
    const char sign = l->source.data[tag + 2];
    return tag + (sign == '-' || sign == '+' ? 3 : 2);
}

/* If the tag at `tag` holds just `word`, where its closing starts; otherwise 0. */
static size_t bare_tag(const Lexer *l, size_t tag, const char *word) {
    size_t at = after_space(l, after_opening(l, tag));
    if (strncmp(l->source.data + at, word, strlen(word)) != 0) return 0;
    at = after_space(l, at + strlen(word));
    const char *s = l->source.data + at;
    if (*s == '-' || *s == '+') s++;
    return strncmp(s, "%}", 2) ? 0 : at;
}

static void lex_raw(Lexer *l) {
    if (!skip(l, "%}")) skip_close(l, "%}");
    for (size_t tag = l->at;; tag += 2) {
        tag = qn_tpl_search(l->r, l->source, tag, OWN("{%"));
        if (tag == SIZE_MAX) BAD_SYNTAX(l->r, "'raw' is never ended");
        const size_t close = bare_tag(l, tag, "endraw");
        if (!close) continue;
        lex_text(l, tag);
        move_to(l, close);
        skip_close(l, "%}");
        return;
    }
}

static void lex_tag(Lexer *l) {
    const char kind = here(l)[1];
    const size_t raw = kind == '%' ? bare_tag(l, l->at, "raw") : 0;
    if (raw) {
        move_to(l, raw);
        lex_raw(l);
    } else if (kind == '#') {
        move_to(l, after_opening(l, l->at));
        if (qn_tpl_search(l->r, l->source, l->at, OWN("#}")) == SIZE_MAX)
            BAD_SYNTAX(l->r, "a comment is never closed");
        while (!skip_close(l, "#}")) move_to(l, l->at + 1);
    } else {
        add(l, kind == '%' ? LEX_OPEN_TAG : LEX_OPEN_PRINT, after_opening(l, l->at), NONE);
        lex_code(l, kind == '%' ? "%}" : "}}");
    }
}

const Lexeme *qn_tpl_lex(Run *r, Text source) {
    Lexer l = {.r = r, .source = clean_source(r, source)};
    const char *s = l.source.data;
    while (l.at < l.source.size) {
        size_t tag = l.at;
        while (tag < l.source.size && !(s[tag] == '{' && s[tag + 1] && strchr("{%#", s[tag + 1])))
            tag++;
        lex_text(&l, tag);
        if (tag < l.source.size) lex_tag(&l);
    }
    add(&l, LEX_END, l.at, NONE);
    return l.lexemes;
}
