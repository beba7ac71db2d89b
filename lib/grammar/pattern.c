/* Reads a schema's regular expression: ECMA-262's, with a few of Python's spellings. */
#include <ctype.h>

#include "grammar/terms.h"
#include "tokenizer/unicode.h"

typedef struct Reader {
    Terms *terms;
    const char *at, *end;
    int depth;
    QuernError *err;
} Reader;

#define WRONG(r, why) FAIL((r)->err, QUERN_ERR_FORMAT, why)
#define UNSUPPORTED(r, what) FAIL((r)->err, QUERN_ERR_UNSUPPORTED, what " is not supported")

/* In the place of a character, for an escape that stands for many. */
#define MANY UINT32_MAX

static bool sees(const Reader *r, const char *word) {
    return text_starts((Text){r->at, r->end - r->at}, text_of(word));
}

static bool take(Reader *r, const char *word) {
    const bool found = sees(r, word);
    if (found) r->at += strlen(word);
    return found;
}

static uint32_t take_char(Reader *r) {
    const Char c = read_char((const uint8_t *)r->at, r->end - r->at);
    r->at += c.size;
    return c.code;
}

static const struct {
    char letter;
    CodeRange ranges[11]; /* up to one that is all zero */
} shorthands[] = {
    {'d', {{'0', '9'}}},
    {'w', {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}},
    {'s',
     {{'\t', '\r'},
      {' ', ' '},
      {0xa0, 0xa0},
      {0x1680, 0x1680},
      {0x2000, 0x200a},
      {0x2028, 0x2029},
      {0x202f, 0x202f},
      {0x205f, 0x205f},
      {0x3000, 0x3000},
      {0xfeff, 0xfeff}}},
};

static bool add_shorthand(Buffer *set, uint32_t letter) {
    for (size_t i = 0; i < COUNT(shorthands); i++) {
        if ((letter | 32) != (uint32_t)shorthands[i].letter) continue;
        const size_t start = set->size;
        for (const CodeRange *range = shorthands[i].ranges; range->high; range++)
            charset_add(set, range->low, range->high);
        qn_charset_finish(set, start, letter < 'a');
        return true;
    }
    return false;
}

static QuernStatus add_category(Reader *r, bool negate) {
    const char *close = take(r, "{") ? memchr(r->at, '}', r->end - r->at) : NULL;
    if (!close) return WRONG(r, "\\p needs a category in braces");
    const Text name = {r->at, close - r->at};
    r->at = close + 1;
    r->terms->steps -= MAX_CODE / 4;
    TRY(qn_terms_check(r->terms, r->err));

    Buffer *set = &r->terms->stack;
    const size_t start = set->size;
    bool inside = false;
    for (uint32_t code = 0, low = 0; name.size && code <= MAX_CODE + 1; code++) {
        const bool was_inside = inside;
        inside = code <= MAX_CODE && text_starts((Text){utf8proc_category_string(code), 2}, name);
        if (inside && !was_inside) low = code;
        if (was_inside && !inside) charset_add(set, low, code - 1);
    }
    if (set->size == start && !set->failed)
        return UNSUPPORTED(r, "a property other than a general category, such as \\p{Lu},");
    qn_charset_finish(set, start, negate);
    return QUERN_OK;
}

static bool read_unicode(Reader *r, uint32_t *code) {
    if (take(r, "{")) {
        const char *close = memchr(r->at, '}', MIN(r->end - r->at, 7));
        return close && close > r->at && qn_read_hex(&r->at, r->end, (int)(close - r->at), code) &&
               take(r, "}") && *code <= MAX_CODE;
    }
    if (!qn_read_hex(&r->at, r->end, 4, code)) return false;
    const char *start = r->at;
    uint32_t low;
    /* Two escapes may be a surrogate pair. */
    const bool is_high = *code >= 0xd800 && *code < 0xdc00;
    if (is_high && take(r, "\\u") && qn_read_hex(&r->at, r->end, 4, &low) && low >= 0xdc00 &&
        low <= LAST_SURROGATE)
        *code = 0x10000 + ((*code & 0x3ff) << 10 | (low & 0x3ff));
    else
        r->at = start;
    return true;
}

/* Gives a character, or gives MANY and puts their ranges on the stack. */
static QuernStatus read_member(Reader *r, bool in_class, uint32_t *code) {
    static const char letters[] = "nrtfv0b", meanings[] = "\n\r\t\f\v\0\b";
    const bool escaped = take(r, "\\");
    if (r->at == r->end) return WRONG(r, "it ends inside a class or an escape");
    const uint32_t c = *code = take_char(r);
    if (!escaped || c > 0x7f || !isalnum(c)) return QUERN_OK;
    if (c == 'x' || c == 'u') {
        const bool read = c == 'x' ? qn_read_hex(&r->at, r->end, 2, code) : read_unicode(r, code);
        return read ? QUERN_OK : WRONG(r, "an escape lacks its hexadecimal digits");
    }
    const bool octal = c == '0' && r->at < r->end && isdigit((uint8_t)*r->at);
    const char *letter = octal || (c == 'b' && !in_class) ? NULL : strchr(letters, (int)c);
    *code = letter ? (uint8_t)meanings[letter - letters] : MANY;
    if (letter || add_shorthand(&r->terms->stack, c)) return QUERN_OK;
    if (c == 'p' || c == 'P') return add_category(r, c == 'P');
    return FAIL(r->err, QUERN_ERR_UNSUPPORTED, "\\%c is not supported", (char)c);
}

static QuernStatus read_class(Reader *r) {
    Buffer *set = &r->terms->stack;
    while (!take(r, "]")) {
        if (sees(r, "[:")) return UNSUPPORTED(r, "a POSIX class");
        uint32_t low, high;
        TRY(read_member(r, true, &low));
        high = low;
        if (low != MANY && !sees(r, "-]") && take(r, "-")) TRY(read_member(r, true, &high));
        if (high == MANY && low != MANY) { /* the dash stands for itself */
            charset_add(set, '-', '-');
            high = low;
        }
        if (high < low) return WRONG(r, "a range runs backwards");
        if (low != MANY) charset_add(set, low, high);
    }
    return QUERN_OK;
}

static QuernStatus read_set(Reader *r, Term *term) {
    Buffer *set = &r->terms->stack;
    const size_t start = set->size;
    bool negate = take(r, ".");
    if (negate) {
        charset_add(set, '\n', '\n');
        charset_add(set, '\r', '\r');
        charset_add(set, 0x2028, 0x2029);
    } else if (take(r, "[")) {
        negate = take(r, "^");
        TRY(read_class(r));
    } else {
        uint32_t code;
        TRY(read_member(r, false, &code));
        if (code != MANY) charset_add(set, code, code);
    }
    *term = qn_term_set(r->terms, start, negate);
    return QUERN_OK;
}

static QuernStatus read_choice(Reader *r, Term before, Term after, Term *term);

static QuernStatus read_group(Reader *r, Term after, Term *term) {
    if (++r->depth > GRAMMAR_MAX_NESTING)
        return FAIL(r->err, QUERN_ERR_UNSUPPORTED, "nested more than %d deep, which is the limit",
                    GRAMMAR_MAX_NESTING);
    TRY(read_choice(r, TERM_EMPTY, after, term));
    r->depth--;
    return take(r, ")") ? QUERN_OK : WRONG(r, "a ( is never closed");
}

static QuernStatus read_atom(Reader *r, Term *term) {
    if (take(r, "^") || take(r, "\\A")) {
        *term = TERM_START;
        return QUERN_OK;
    }
    if (take(r, "$") || take(r, "\\Z") || take(r, "\\z")) {
        *term = TERM_END;
        return QUERN_OK;
    }
    *term = TERM_NONE;
    if (sees(r, "*") || sees(r, "+") || sees(r, "?")) return WRONG(r, "nothing to repeat");
    if (sees(r, "{,")) return UNSUPPORTED(r, "{,n}");
    if (!take(r, "(")) return read_set(r, term);
    if (sees(r, "?=") || sees(r, "?!")) return UNSUPPORTED(r, "a lookahead inside a group");
    if (sees(r, "?<=") || sees(r, "?<!")) return UNSUPPORTED(r, "a lookbehind");
    if (take(r, "?<") || take(r, "?P<")) {
        while (r->at < r->end && *r->at++ != '>') continue;
    } else if (!take(r, "?:") && sees(r, "?")) {
        return UNSUPPORTED(r, "a group with flags");
    }
    return read_group(r, TERM_EMPTY, term);
}

/* Braces that hold anything else are text. */
static bool take_bounds(Reader *r, uint32_t *least, uint32_t *most) {
    const char *start = r->at;
    if (take(r, "{") && qn_read_count(&r->at, r->end, least)) {
        *most = take(r, ",") ? UNBOUNDED : *least;
        qn_read_count(&r->at, r->end, most);
        if (take(r, "}")) return true;
    }
    r->at = start;
    return false;
}

static QuernStatus read_item(Reader *r, Term *term) {
    TRY(read_atom(r, term));
    TRY(qn_terms_check(r->terms, r->err));
    uint32_t least = 0, most = UNBOUNDED;
    if (take(r, "+"))
        least = 1;
    else if (take(r, "?"))
        most = 1;
    else if (!take(r, "*") && !take_bounds(r, &least, &most))
        return QUERN_OK;
    if (least > most) return WRONG(r, "the bounds of a repetition run backwards");
    take(r, "?"); /* a lazy repetition matches the same texts */
    *term = qn_term_repeat(r->terms, *term, least, most);
    return QUERN_OK;
}

/* Where `after` takes the term to the text's end, a lookahead is an intersection with the rest. */
static QuernStatus read_sequence(Reader *r, Term after, Term *term) {
    Terms *t = r->terms;
    const size_t start = t->stack.size;
    while (r->at < r->end && !sees(r, "|") && !sees(r, ")")) {
        const bool negate = sees(r, "(?!");
        if (after == TERM_ALL && (take(r, "(?=") || take(r, "(?!"))) {
            Term ahead, rest;
            TRY(read_group(r, after, &ahead));
            r->depth++;
            TRY(read_sequence(r, after, &rest));
            r->depth--;
            after = qn_term_pair(t, TERM_AND, negate ? qn_term_not(t, ahead) : ahead, rest);
            break;
        }
        TRY(read_item(r, term));
        terms_push(t, *term);
    }
    terms_push(t, after);
    *term = qn_term_list(t, TERM_THEN, start);
    return QUERN_OK;
}

static QuernStatus read_choice(Reader *r, Term before, Term after, Term *term) {
    Terms *t = r->terms;
    const size_t start = t->stack.size;
    do {
        const bool anchored = sees(r, "^") && !sees(r, "^?") && !sees(r, "^*") && !sees(r, "^{");
        TRY(read_sequence(r, after, term));
        terms_push(t, qn_term_pair(t, TERM_THEN, anchored ? TERM_EMPTY : before, *term));
    } while (take(r, "|"));
    *term = qn_term_list(t, TERM_OR, start);
    return QUERN_OK;
}

QuernStatus qn_term_pattern(Terms *t, Text pattern, Term *term, QuernError *err) {
    Reader r = {t, pattern.data, pattern.data + pattern.size, .err = err};
    t->steps -= pattern.size / 8;
    TRY(read_choice(&r, TERM_ALL, TERM_ALL, term));
    return r.at == r.end ? qn_terms_check(t, err) : WRONG(&r, "a ) closes nothing");
}
