/* The commonest splitter patterns, written out as scanners. They match at every position, and
 * patterns.c holds the expressions that they stand for. */
#include "tokenizer/steps.h"

typedef struct Cursor {
    const uint8_t *at, *end;
} Cursor;

/* Steps over one character if it is in one of the classes. */
static ALWAYS_INLINE bool take(Cursor *c, unsigned classes) {
    if (c->at == c->end) return false;
    const Char next = read_char(c->at, c->end - c->at);
    if (!(char_class(next.code) & classes)) return false;
    c->at += next.size;
    return true;
}

static ALWAYS_INLINE bool take_run(Cursor *c, unsigned classes) {
    const uint8_t *start = c->at;
    while (take(c, classes)) {
    }
    return c->at != start;
}

/* 's, 't, 'm, 'd, 're, 've and 'll. `fold` is the bit that tells ASCII's cases apart, or 0. */
static ALWAYS_INLINE bool take_contraction(Cursor *c, int fold, bool long_s) {
    const size_t left = c->end - c->at;
    if (*c->at != '\'' || left < 2) return false;
    const int a = c->at[1] | fold, b = left > 2 ? c->at[2] | fold : 0;
    size_t size = 0;
    if (a == 's' || a == 't' || a == 'm' || a == 'd') size = 2;
    if (((a == 'r' || a == 'v') && b == 'e') || (a == 'l' && b == 'l')) size = 3;
    if (long_s && read_char(c->at + 1, left - 1).code == 0x17f) size = 3;
    c->at += size;
    return size;
}

/* \s+(?!\S)|\s+, after \s*[\r\n]+ if `to_newline`. */
static void take_white(Cursor *c, bool to_newline) {
    const uint8_t *start = c->at, *last = start, *after_newline = NULL;
    for (const uint8_t *at = start; take(c, CHAR_WHITE); at = c->at) {
        last = at;
        if (*at == '\n' || *at == '\r') after_newline = c->at;
    }
    if (to_newline && after_newline)
        c->at = after_newline;
    else if (c->at < c->end && last > start)
        c->at = last;
}

static void take_gpt2(Cursor *c) {
    if (take_contraction(c, 0, false)) return;
    const uint8_t *start = c->at;
    c->at += *start == ' ';
    if (take_run(c, CHAR_LETTER) || take_run(c, CHAR_NUMBER) || take_run(c, CHAR_OTHER | CHAR_MARK))
        return;
    c->at = start;
    take_white(c, false);
}

static void take_llama3(Cursor *c, unsigned options) {
    const unsigned letters = CHAR_LETTER | (options & SCAN_MARKS ? CHAR_MARK : 0);
    const unsigned others = (CHAR_OTHER | CHAR_MARK) & ~letters;
    if (take_contraction(c, 32, options & SCAN_LONG_S)) return;
    const uint8_t *start = c->at;
    take(c, others | CHAR_BLANK);
    if (take_run(c, letters)) return;

    c->at = start;
    for (int n = options & SCAN_THREE_DIGITS ? 3 : 1; n && take(c, CHAR_NUMBER);) n--;
    if (c->at != start) return;

    c->at += *start == ' ';
    if (take_run(c, others)) {
        take_run(c, CHAR_NEWLINE);
        return;
    }
    c->at = start;
    take_white(c, true);
}

static ALWAYS_INLINE bool scan(const TextStep *step, Text text, size_t from, Range *match,
                               bool gpt2) {
    const uint8_t *data = (const uint8_t *)text.data;
    Cursor c = {data + from, data + text.size};
    if (gpt2)
        take_gpt2(&c);
    else
        take_llama3(&c, step->options);
    *match = (Range){from, c.at - data};
    return true;
}

bool qn_scan_gpt2(Encoder *e, const TextStep *step, Text text, size_t from, Range *match) {
    (void)e;
    return scan(step, text, from, match, true);
}

bool qn_scan_llama3(Encoder *e, const TextStep *step, Text text, size_t from, Range *match) {
    (void)e;
    return scan(step, text, from, match, false);
}
