/* Values as text: Python's str(), repr() and json.dumps(), and the escaping of markup. An escape
 * has the origin of the character that it stands for. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "jinja/value.h"

/* The fewest digits that read back as `x`, which is about 0.DIGITS times ten to the result. Just
 * above a power of two, doubles are wider apart, so rounding up may do where rounding does not. */
static int shortest_digits(Run *r, double x, char digits[24]) {
    for (int n = 1;; n++) {
        char text[48], *at = text;
        uint64_t mantissa = 0;
        spend(r, 100);
        snprintf(text, sizeof(text), "%.*e", n - 1, x);
        for (; *at != 'e'; at++)
            if (*at >= '0' && *at <= '9') mantissa = mantissa * 10 + (*at - '0');
        const int exponent = (int)strtol(at + 1, NULL, 10) - (n - 1);
        for (int up = 0; up < 2; up++) {
            const int size = snprintf(digits, 24, "%" PRIu64, mantissa + up);
            snprintf(text, sizeof(text), "%se%d", digits, exponent);
            if (n == 17 || strtod(text, NULL) == x) return exponent + size;
        }
    }
}

static void print_real(Run *r, String *out, double x, bool as_json) {
    if (signbit(x) && !isnan(x)) qn_tpl_add(r, out, OWN("-"));
    if (!isfinite(x)) {
        static const char *const names[2][2] = {{"inf", "nan"}, {"Infinity", "NaN"}};
        qn_tpl_add(r, out, own(text_of(names[as_json][!!isnan(x)])));
        return;
    }
    static const char zeros[] = "0000000000000000";
    char d[24];
    const int point = shortest_digits(r, fabs(x), d), n = (int)strlen(d);
    if (point > 16 || point < -3)
        qn_tpl_addf(r, out, FROM_TEMPLATE, "%c%s%se%+03d", *d, n > 1 ? "." : "", d + 1, point - 1);
    else if (point <= 0)
        qn_tpl_addf(r, out, FROM_TEMPLATE, "0.%.*s%s", -point, zeros, d);
    else if (point >= n)
        qn_tpl_addf(r, out, FROM_TEMPLATE, "%s%.*s.0", d, point - n, zeros);
    else
        qn_tpl_addf(r, out, FROM_TEMPLATE, "%.*s.%s", point, d, d + point);
}

/* Writes what a character becomes, or returns false if it stays. */
typedef bool Escaper(int32_t code, int option, char out[16]);

static void add_escaped(Run *r, String *out, String s, Escaper *escape, int option) {
    size_t done = 0;
    spend(r, s.size / BYTES_DECODED);
    for (size_t at = 0; at < s.size;) {
        const Char c = char_at(s, at);
        char text[16];
        if (escape(c.code, option, text)) {
            spend(r, 4);
            qn_tpl_add(r, out, substring(s, done, at));
            qn_tpl_add_as(r, out, text_of(text), origin_at(s, at));
            done = at + c.size;
        }
        at += c.size;
    }
    qn_tpl_add(r, out, substring(s, done, s.size));
}

static bool escape_by_letter(int32_t code, const char *codes, const char *letters, char out[16]) {
    const char *found = code && code < 0x80 ? strchr(codes, code) : NULL;
    if (found) memcpy(out, (char[]){'\\', letters[found - codes], 0}, 3);
    return found;
}

static bool is_printable(int32_t code) {
    if (code < 0x80) return code >= ' ' && code != 0x7f;
    const utf8proc_category_t category = utf8proc_category(code);
    return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

static bool escape_for_python(int32_t code, int quote, char out[16]) {
    if (is_printable(code) && code != '\\' && code != quote) return false;
    if (escape_by_letter(code, "\\'\n\r\t", "\\'nrt", out)) return true;
    if (code < 0x100) return snprintf(out, 16, "\\x%02x", code);
    return snprintf(out, 16, code < 0x10000 ? "\\u%04x" : "\\U%08x", code);
}

static bool escape_for_json(int32_t code, int ascii, char out[16]) {
    if (code >= ' ' && code != '\\' && code != '"' && (code < 0x7f || !ascii)) return false;
    if (escape_by_letter(code, "\\\"\n\r\t\b\f", "\\\"nrtbf", out)) return true;
    if (code < 0x10000) return snprintf(out, 16, "\\u%04x", code);
    return snprintf(out, 16, "\\u%04x\\u%04x", 0xd7c0 + (code >> 10 & 0x7ff), 0xdc00 + code % 1024);
}

static bool escape_for_html(int32_t code, int unused, char out[16]) {
    static const char *const entities[] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['\''] = "&#39;", ['"'] = "&#34;"};
    (void)unused;
    return code < (int)COUNT(entities) && entities[code] && snprintf(out, 16, "%s", entities[code]);
}

Value qn_tpl_escape(Run *r, Value v) {
    if (v.markup) return v;
    String out = {0};
    add_escaped(r, &out, qn_tpl_str(r, v), escape_for_html, 0);
    return string_like(r, out, (Value){.markup = true});
}

static void repr_string(Run *r, String *out, Value v) {
    const String s = *v.string;
    const bool doubled = memchr(s.data, '\'', s.size) && !memchr(s.data, '"', s.size);
    const String quote = doubled ? OWN("\"") : OWN("'");
    if (v.markup) qn_tpl_add(r, out, OWN("Markup("));
    qn_tpl_add(r, out, quote);
    add_escaped(r, out, s, escape_for_python, *quote.data);
    qn_tpl_add(r, out, quote);
    if (v.markup) qn_tpl_add(r, out, OWN(")"));
}

static void repr_list(Run *r, String *out, Value v) {
    const List *list = v.list;
    if (v.kind == V_VIEW) qn_tpl_addf(r, out, FROM_TEMPLATE, "%s(", list->view);
    qn_tpl_add(r, out, v.kind == V_TUPLE ? OWN("(") : OWN("["));
    for (size_t i = 0; i < list->count; i++) {
        if (i) qn_tpl_add(r, out, OWN(", "));
        qn_tpl_repr(r, out, list_at(list, i));
    }
    if (v.kind == V_TUPLE && list->count == 1) qn_tpl_add(r, out, OWN(","));
    if (v.kind != V_TUPLE) qn_tpl_add(r, out, OWN("]"));
    if (v.kind != V_LIST) qn_tpl_add(r, out, OWN(")"));
}

static void repr_dict(Run *r, String *out, Value v) {
    qn_tpl_add(r, out, v.kind == V_DICT ? OWN("{") : OWN("<Namespace {"));
    for (size_t i = 0; i < v.dict->count; i++) {
        if (i) qn_tpl_add(r, out, OWN(", "));
        qn_tpl_repr(r, out, v.dict->pairs[i].key);
        qn_tpl_add(r, out, OWN(": "));
        qn_tpl_repr(r, out, v.dict->pairs[i].value);
    }
    qn_tpl_add(r, out, v.kind == V_DICT ? OWN("}") : OWN("}>"));
}

static void repr_range(Run *r, String *out, const List *range) {
    qn_tpl_addf(r, out, FROM_TEMPLATE, "range(%" PRId64 ", %" PRId64, range->start, range->stop);
    if (range->step != 1) qn_tpl_addf(r, out, FROM_TEMPLATE, ", %" PRId64, range->step);
    qn_tpl_add(r, out, OWN(")"));
}

void qn_tpl_repr(Run *r, String *out, Value v) {
    descend(r);
    switch (v.kind) {
    case V_UNDEFINED: qn_tpl_add(r, out, OWN("Undefined")); break;
    case V_NONE: qn_tpl_add(r, out, OWN("None")); break;
    case V_BOOL: qn_tpl_add(r, out, v.integer ? OWN("True") : OWN("False")); break;
    case V_INT: qn_tpl_addf(r, out, FROM_TEMPLATE, "%" PRId64, v.integer); break;
    case V_FLOAT: print_real(r, out, v.real, false); break;
    case V_STRING: repr_string(r, out, v); break;
    case V_LIST:
    case V_TUPLE:
    case V_VIEW: repr_list(r, out, v); break;
    case V_RANGE: repr_range(r, out, v.list); break;
    case V_DICT:
    case V_NAMESPACE: repr_dict(r, out, v); break;
    default: UNSUPPORTED(r, "printing %s", qn_tpl_type(v));
    }
    ascend(r);
}

String qn_tpl_str(Run *r, Value v) {
    if (v.kind == V_STRING) return qn_tpl_string(r, v);
    String out = OWN("");
    if (v.kind != V_UNDEFINED) qn_tpl_repr(r, &out, v);
    return out;
}

typedef struct Dumper {
    Run *r;
    String out, indent, comma, colon;
    bool ascii, indents, sorts;
    int level;
} Dumper;

static void dump(Dumper *d, Value v);

static void new_line(Dumper *d) {
    if (!d->indents) return;
    qn_tpl_add(d->r, &d->out, OWN("\n"));
    qn_tpl_add_copies(d->r, &d->out, d->indent, d->level);
}

static void dump_member(Dumper *d, Pair pair) {
    const bool bare = pair.key.kind != V_STRING;
    if (bare && !is_numeric(pair.key) && pair.key.kind != V_NONE)
        qn_tpl_type_error(d->r, pair.key, "a key that JSON can hold");
    if (bare) qn_tpl_add(d->r, &d->out, OWN("\""));
    dump(d, pair.key);
    if (bare) qn_tpl_add(d->r, &d->out, OWN("\""));
    qn_tpl_add(d->r, &d->out, d->colon);
    dump(d, pair.value);
}

static void dump_container(Dumper *d, Value v) {
    const bool is_dict = v.kind == V_DICT;
    const size_t count = is_dict ? v.dict->count : v.list->count;
    Pair *pairs = is_dict ? v.dict->pairs : NULL;
    if (is_dict && d->sorts) {
        pairs = qn_tpl_copy(d->r, pairs, count * sizeof(*pairs));
        qn_tpl_sort(d->r, pairs, count, false);
    }
    qn_tpl_add(d->r, &d->out, is_dict ? OWN("{") : OWN("["));
    d->level++;
    for (size_t i = 0; i < count; i++) {
        if (i) qn_tpl_add(d->r, &d->out, d->comma);
        new_line(d);
        if (is_dict)
            dump_member(d, pairs[i]);
        else
            dump(d, list_at(v.list, i));
    }
    d->level--;
    if (count) new_line(d);
    qn_tpl_add(d->r, &d->out, is_dict ? OWN("}") : OWN("]"));
}

static void dump(Dumper *d, Value v) {
    Run *r = d->r;
    descend(r);
    switch (v.kind) {
    case V_NONE: qn_tpl_add(r, &d->out, OWN("null")); break;
    case V_BOOL: qn_tpl_add(r, &d->out, v.integer ? OWN("true") : OWN("false")); break;
    case V_INT: qn_tpl_repr(r, &d->out, v); break;
    case V_FLOAT: print_real(r, &d->out, v.real, true); break;
    case V_STRING:
        qn_tpl_add(r, &d->out, OWN("\""));
        add_escaped(r, &d->out, *v.string, escape_for_json, d->ascii);
        qn_tpl_add(r, &d->out, OWN("\""));
        break;
    case V_LIST:
    case V_TUPLE:
    case V_DICT: dump_container(d, v); break;
    default: qn_tpl_type_error(r, v, "a value that JSON can hold");
    }
    ascend(r);
}

/* Jansson cannot write this: it has other floats and separators, and would lose the origins. */
Value qn_tpl_tojson(Run *r, const Call *c) {
    const Value indent = c->args[1], separators = c->args[2];
    Dumper d = {
        .r = r,
        .comma = is_given(indent) ? OWN(",") : OWN(", "),
        .colon = OWN(": "),
        .ascii = qn_tpl_truth(c->args[0]),
        .indents = is_given(indent),
        .sorts = qn_tpl_truth(c->args[3]),
    };
    if (indent.kind == V_STRING)
        d.indent = *indent.string;
    else if (d.indents)
        qn_tpl_add_copies(r, &d.indent, OWN(" "), qn_tpl_integer(r, indent, 0));
    if (is_given(separators)) {
        const List both = qn_tpl_items(r, separators);
        if (both.count != 2) RAISE(r, "tojson needs two separators");
        d.comma = qn_tpl_string(r, list_at(&both, 0));
        d.colon = qn_tpl_string(r, list_at(&both, 1));
    }
    dump(&d, c->self);
    return string_value(r, d.out);
}
