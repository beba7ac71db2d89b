#include "tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"

enum { MAX_PATTERN = 1 << 16, MAX_NESTING = 64, MAX_STACK = 256 << 20 };

struct RegexScratch {
    pcre2_match_data *match;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
};

/* Rewrites the places where Oniguruma and PCRE2 read the same pattern differently. */
typedef struct Translator {
    const char *at, *end;
    Buffer out;
    int class_depth, group_depth;
    size_t atom;                /* where the latest thing that can be repeated starts in `out` */
    size_t groups[MAX_NESTING]; /* where the open groups do */
    const char *refusal;
} Translator;

#define WORD_IN_CLASS "\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}"
#define WORD_BODY WORD_IN_CLASS "\\xb2\\xb3\\xb9\\xbc-\\xbe"
#define WORD "[" WORD_BODY "]"

static const struct {
    char letter;
    const char *alone, *in_class;
} escapes[] = {
    /* PCRE2's own \s also takes U+180E. */
    {'s', "\\p{White_Space}", "\\p{White_Space}"},
    {'S', "\\P{White_Space}", "\\P{White_Space}"},
    {'w', WORD, WORD_IN_CLASS},
    {'W', "[^" WORD_BODY "]", NULL},
    {'h', "[0-9A-Fa-f]", "0-9A-Fa-f"},
    {'H', "[^0-9A-Fa-f]", NULL},
    {'v', "\\x0b", "\\x0b"},
    {'b', "(?:(?<=" WORD ")(?!" WORD ")|(?<!" WORD ")(?=" WORD "))", "\\x08"},
    {'B', "(?:(?<=" WORD ")(?=" WORD ")|(?<!" WORD ")(?!" WORD "))", NULL},
    {'C', NULL, NULL},
    {'K', NULL, NULL},
};

static void put(Translator *t, const char *text) {
    buffer_add(&t->out, text, strlen(text));
}

static void copy(Translator *t, size_t size) {
    buffer_add(&t->out, t->at, size);
    t->at += size;
}

static bool looking_at(const Translator *t, const char *text) {
    return (size_t)(t->end - t->at) >= strlen(text) && !memcmp(t->at, text, strlen(text));
}

static pcre2_code *compile(const void *pattern, size_t size, int *cause) {
    PCRE2_SIZE offset;
    return pcre2_compile(pattern, size, PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, cause, &offset,
                         NULL);
}

/* PCRE2 takes a script's bare name to include the characters that it shares with others. */
static void translate_property(Translator *t, const char *close) {
    char script[80];
    int cause;
    snprintf(script, sizeof(script), "\\%c{sc:%.*s}", t->at[1], (int)MIN(close - t->at - 3, 64),
             t->at + 3);
    pcre2_code *known = compile(script, strlen(script), &cause);
    if (!known && cause == PCRE2_ERROR_HEAP_FAILED) t->out.failed = true;
    if (known)
        put(t, script);
    else
        buffer_add(&t->out, t->at, close + 1 - t->at);
    t->at = close + 1;
    pcre2_code_free(known);
}

static void translate_escape(Translator *t) {
    const size_t left = t->end - t->at;
    for (size_t i = 0; left > 1 && i < COUNT(escapes); i++) {
        if (escapes[i].letter != t->at[1]) continue;
        const char *with = t->class_depth ? escapes[i].in_class : escapes[i].alone;
        if (with)
            put(t, with);
        else
            t->refusal = "it has an escape that PCRE2 would read differently";
        t->at += 2;
        return;
    }
    const char *close = memchr(t->at, '}', left);
    if (close && (looking_at(t, "\\p{") || looking_at(t, "\\P{"))) {
        translate_property(t, close);
    } else if (close && looking_at(t, "\\x{")) {
        copy(t, close + 1 - t->at);
    } else if (left >= 6 && t->at[1] == 'u') {
        put(t, "\\x{");
        t->at += 2;
        copy(t, 4);
        put(t, "}");
    } else {
        copy(t, MIN(left, 2));
    }
}

static void translate_in_class(Translator *t) {
    if (looking_at(t, "&&") || looking_at(t, "[^") || looking_at(t, "[:")) {
        t->refusal = "it has a class made by intersection, negation or name inside another";
    } else if (*t->at == '[') {
        t->class_depth++;
        t->at++;
    } else if (*t->at == ']' && --t->class_depth) {
        t->at++;
    } else {
        copy(t, 1);
    }
}

/* In Ruby's syntax {,n} counts from zero, and a + after {n,m} repeats it. */
static bool translate_count(Translator *t) {
    const char *close = t->at + 1;
    while (close < t->end && (isdigit((uint8_t)*close) || *close == ',')) close++;
    if (close == t->end || *close != '}' || close == t->at + 1) return false;
    put(t, t->at[1] == ',' ? "{0" : "{");
    t->at++;
    copy(t, close + 1 - t->at);
    if (looking_at(t, "+") && buffer_room(&t->out, 3)) {
        uint8_t *atom = t->out.data + t->atom;
        memmove(atom + 3, atom, t->out.size - t->atom);
        atom[0] = '(', atom[1] = '?', atom[2] = ':';
        t->out.size += 3;
        put(t, ")");
    }
    return true;
}

static void translate_outside(Translator *t) {
    const char c = *t->at;
    if (c == '{' && translate_count(t)) return;
    if ((c & 0xc0) != 0x80) t->atom = t->out.size;
    if (c == '\\') {
        translate_escape(t);
    } else if (c == '[') {
        t->class_depth = 1;
        copy(t, 1 + looking_at(t, "[^"));
        if (looking_at(t, "]")) copy(t, 1);
    } else if (c == '(' && t->group_depth == MAX_NESTING) {
        t->refusal = "its groups nest too deeply";
    } else if (c == '(') {
        t->groups[t->group_depth++] = t->atom;
        const bool dot_takes_all = looking_at(t, "(?m");
        put(t, dot_takes_all ? "(?s" : "(");
        t->at += dot_takes_all ? 3 : 1;
    } else {
        if (c == ')' && t->group_depth) t->atom = t->groups[--t->group_depth];
        copy(t, 1);
    }
}

QuernStatus qn_regex_compile(Regex **regex, Text pattern, QuernError *err) {
    Translator t = {.at = pattern.data, .end = pattern.data + pattern.size};
    if (pattern.size > MAX_PATTERN) t.refusal = "it is longer than 65536 bytes";
    put(&t, "(*LF)");
    while (t.at < t.end && !t.refusal) {
        if (!t.class_depth)
            translate_outside(&t);
        else if (*t.at == '\\')
            translate_escape(&t);
        else
            translate_in_class(&t);
    }
    int cause = 0;
    pcre2_code *code = t.refusal || t.out.failed ? NULL : compile(t.out.data, t.out.size, &cause);
    free(t.out.data);
    *regex = (Regex *)code;
    if (code) {
        pcre2_jit_compile(code, PCRE2_JIT_COMPLETE); /* where it fails, PCRE2 interprets */
        return QUERN_OK;
    }
    if (t.out.failed || cause == PCRE2_ERROR_HEAP_FAILED) return FAIL_MEMORY(err);
    PCRE2_UCHAR why[128] = "";
    pcre2_get_error_message(cause, why, sizeof(why));
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "pattern '%.*s': %s", (int)MIN(pattern.size, 400),
                pattern.data, t.refusal ? t.refusal : (const char *)why);
}

void qn_regex_free(Regex *regex) {
    pcre2_code_free((pcre2_code *)regex);
}

void qn_regex_scratch_free(RegexScratch *scratch) {
    if (!scratch) return;
    pcre2_match_data_free(scratch->match);
    pcre2_match_context_free(scratch->context);
    pcre2_jit_stack_free(scratch->stack);
    free(scratch);
}

static RegexScratch *new_scratch(void) {
    RegexScratch *s = malloc(sizeof(*s));
    if (!s) return NULL;
    *s = (RegexScratch){pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL),
                        pcre2_jit_stack_create(32 << 10, MAX_STACK, NULL)};
    if (!s->match || !s->context) {
        qn_regex_scratch_free(s);
        return NULL;
    }
    pcre2_jit_stack_assign(s->context, NULL, s->stack);
    pcre2_set_match_limit(s->context, 1 << 30);
    return s;
}

int qn_regex_find(const Regex *regex, RegexScratch **scratch, const uint8_t *text, size_t size,
                  size_t from, Range *match) {
    if (!*scratch) *scratch = new_scratch();
    RegexScratch *s = *scratch;
    if (!s) return -1;
    const int found = pcre2_match((const pcre2_code *)regex, text, size, from, PCRE2_NO_UTF_CHECK,
                                  s->match, s->context);
    if (found < 0) return found == PCRE2_ERROR_NOMATCH ? 0 : -1;
    const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(s->match);
    *match = (Range){ends[0], ends[1]};
    return 1;
}
