/* Writing GBNF: references, literals, and the ways that JSON can spell a character. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "grammar/schema.h"

/* JSON's short escapes. */
static const char escaped[] = "\"\\\b\f\n\r\t", escapes[] = "\"\\bfnrt";

void qn_put(Converter *c, const char *format, ...) {
    char text[256];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    c->terms.steps -= 2;
    for (const char *at = text; *at && c->terms.steps >= 0;) {
        const size_t size = strcspn(at, "@");
        buffer_add(c->gbnf, at, size);
        at += size;
        if (!*at) break;
        buffer_add(c->gbnf, c->name, strlen(c->name));
        buffer_add(c->gbnf, "-", 1);
        at++;
    }
}

static void add_literal_byte(Buffer *gbnf, uint8_t byte) {
    char text[8];
    if (byte < ' ' || byte == '"' || byte == '\\')
        buffer_add(gbnf, text, sprintf(text, byte < ' ' ? "\\x%02x" : "\\%c", byte));
    else
        buffer_add(gbnf, &byte, 1);
}

void qn_gbnf_add_literal(Buffer *gbnf, const char *text, size_t size) {
    buffer_add(gbnf, "\"", 1);
    for (size_t i = 0; i < size; i++) add_literal_byte(gbnf, text[i]);
    buffer_add(gbnf, "\"", 1);
}

void qn_put_string(Converter *c, Text text) {
    json_t *string = json_stringn(text.data, text.size);
    char *quoted = json_dumps(string, JSON_ENCODE_ANY);
    c->terms.steps -= text.size / 2;
    c->gbnf->failed |= !quoted;
    qn_put(c, " ");
    if (quoted && c->terms.steps >= 0) qn_gbnf_add_literal(c->gbnf, quoted, strlen(quoted));
    free(quoted);
    json_decref(string);
}

void qn_put_demand(Converter *c, const Demand *d) {
    c->terms.steps -= d->count;
    if (d->impossible)
        qn_put(c, " []");
    else
        qn_put(c, " @s%u", qn_intern(&c->demands, d->parts, d->count * sizeof(*d->parts)));
}

void qn_put_bounds(Converter *c, uint32_t least, uint32_t most) {
    if (most == UNBOUNDED)
        qn_put(c, "{%u,}", least);
    else
        qn_put(c, "{%u,%u}", least, most);
}

static bool set_has(Terms *t, Term set, CodeRange codes) {
    const uint32_t high = codes.high;
    return qn_term_derivative(t, set, false, &codes) != TERM_NONE && codes.high == high;
}

static void put_unescaped(Converter *c, Term set) {
    static const CodeRange plain[] = {{' ', '!'}, {'#', '['}, {']', MAX_CODE}};
    const Terms *t = &c->terms;
    qn_put(c, "[");
    for (size_t i = 0; i < TERM_COUNT(t, set); i += 2) {
        for (size_t j = 0; j < COUNT(plain); j++) {
            const uint32_t low = MAX(TERM_PART(t, set, i), plain[j].low);
            const uint32_t high = MIN(TERM_PART(t, set, i + 1), plain[j].high);
            if (low <= high) qn_put(c, "\\U%08x-\\U%08x", low, high);
        }
    }
    qn_put(c, "]");
}

static void put_controls(Converter *c, Term set, uint32_t sixteens) {
    char digits[32];
    int n = 0;
    for (uint32_t i = 0, code = 16 * sixteens; i < 16; i++, code++)
        if (set_has(&c->terms, set, (CodeRange){code, code}))
            n += sprintf(digits + n, i < 10 ? "%x" : "%1$x%1$X", i);
    if (n) qn_put(c, " | \"\\\\u00%u\" [%s]", sixteens, digits);
}

/* A character is written as itself where JSON lets it be. Escapes for the others beyond ASCII are
 * there only in a set that has them all. */
void qn_write_set(Converter *c, uint32_t id) {
    const Term set = *(const Term *)interned(&c->sets, id);
    Terms *t = &c->terms;
    qn_put(c, "@c%u ::= ", id);
    put_unescaped(c, set);
    for (size_t i = 0; escaped[i]; i++)
        if (set_has(t, set, (CodeRange){escaped[i], escaped[i]}))
            qn_put(c, " | \"\\\\\\x%02x\"", escapes[i]);
    put_controls(c, set, 0);
    put_controls(c, set, 1);
    if (set_has(t, set, (CodeRange){0x7f, MAX_CODE})) qn_put(c, " | \"\\\\u\" @wide");
    if (set_has(t, set, (CodeRange){' ', '~'}))
        qn_put(c, " | \"\\\\/\" | \"\\\\u00\" ([2-6] @hex | \"7\" [0-9a-eA-E])");
    qn_put(c, "\n");
}
