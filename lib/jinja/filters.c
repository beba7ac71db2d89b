/* The filters that take one value: text and numbers. */
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "jinja/value.h"

static Value fall_back(Run *r, const Call *c) {
    const bool missing =
        c->self.kind == V_UNDEFINED || (qn_tpl_truth(c->args[1]) && !qn_tpl_truth(c->self));
    if (!missing) return c->self;
    return c->args[0].kind == V_ABSENT ? string_value(r, OWN("")) : c->args[0];
}

static Value to_string(Run *r, const Call *c) {
    return string_like(r, qn_tpl_str(r, c->self), (Value){.markup = c->option || c->self.markup});
}

static Value escape(Run *r, const Call *c) {
    return qn_tpl_escape(r, c->self);
}

static Value trim(Run *r, const Call *c) {
    return string_like(r, qn_tpl_strip(r, qn_tpl_str(r, c->self), c->args[0], TRIM_BOTH), c->self);
}

static Value indent(Run *r, const Call *c) {
    String text = qn_tpl_string(r, c->self), margin = {0}, out = {0};
    if (c->args[0].kind == V_STRING)
        margin = *c->args[0].string;
    else
        qn_tpl_add_copies(r, &margin, OWN(" "), qn_tpl_integer(r, c->args[0], 4));
    qn_tpl_add(r, &text, OWN("\n"));
    const List lines = qn_tpl_lines(r, text, false);
    const bool indents_first = qn_tpl_truth(c->args[1]), indents_blank = qn_tpl_truth(c->args[2]);
    for (size_t i = 0; i < lines.count; i++) {
        const String line = *lines.values[i].string;
        if (i) qn_tpl_add(r, &out, OWN("\n"));
        const bool indents = i == 0 ? indents_first : line.size || indents_blank;
        if (indents) qn_tpl_add(r, &out, margin);
        qn_tpl_add(r, &out, line);
    }
    return string_like(r, out, c->self);
}

static Value format(Run *r, const Call *c) {
    const Args args = c->all;
    List values = {0};
    for (size_t i = 0; i < args.n_positional; i++) qn_tpl_push(r, &values, args.pairs[i].value);
    if (values.count && values.count < args.count)
        RAISE(r, "format takes only one kind of argument");
    const Value named = {.kind = V_DICT, .dict = &(Dict){(Pair *)args.pairs, args.count, 0}};
    return qn_tpl_percent(r, qn_tpl_str(r, c->self),
                          values.count < args.count ? named : list_value(r, V_TUPLE, values));
}

/* A terminated copy without the spaces and underscores that Python allows; NULL if it is empty. */
static const char *numeral(Run *r, Value v) {
    const String s = qn_tpl_strip(r, *v.string, NONE, TRIM_BOTH);
    char *copy = qn_tpl_alloc(r, s.size + 1, 1), *end = copy;
    spend(r, 16 + s.size);
    for (size_t i = 0; i < s.size; i++) {
        const bool between = i && i + 1 < s.size && isdigit((uint8_t)s.data[i - 1]) &&
                             isdigit((uint8_t)s.data[i + 1]);
        if (s.data[i] != '_' || !between) *end++ = s.data[i] ? s.data[i] : '?';
    }
    *end = 0;
    return s.size ? copy : NULL;
}

static bool read_real(Run *r, Value v, double *real) {
    if (is_numeric(v) || v.kind == V_UNDEFINED) {
        *real = qn_tpl_real(r, v);
        return true;
    }
    const char *text = v.kind == V_STRING ? numeral(r, v) : NULL;
    if (!text || strpbrk(text, "xX(")) return false;
    char *end;
    *real = strtod(text, &end);
    return !*end;
}

static Value to_float(Run *r, const Call *c) {
    double real;
    if (read_real(r, c->self, &real)) return float_value(real);
    return c->args[0].kind == V_ABSENT ? float_value(0) : c->args[0];
}

static Value to_int(Run *r, const Call *c) {
    if (is_integer(c->self)) return int_value(c->self.integer);
    const int64_t base = qn_tpl_integer(r, c->args[1], 10);
    const char *text = c->self.kind == V_STRING ? numeral(r, c->self) : NULL;
    if (text && base >= 2 && base <= 36) {
        char *end;
        errno = 0;
        const int64_t integer = strtoll(text, &end, (int)base);
        if (!*end && errno) UNSUPPORTED(r, "integers of over 64 bits");
        if (!*end) return int_value(integer);
    }
    double real;
    if (!read_real(r, c->self, &real) || !isfinite(real))
        return c->args[0].kind == V_ABSENT ? int_value(0) : c->args[0];
    if (fabs(real) >= 0x1p63) UNSUPPORTED(r, "integers of over 64 bits");
    return int_value((int64_t)real);
}

static Value absolute(Run *r, const Call *c) {
    if (!is_integer(c->self)) return float_value(fabs(qn_tpl_real(r, c->self)));
    return c->self.integer < 0 ? qn_tpl_negate(r, c->self) : int_value(c->self.integer);
}

static Value to_digits(Run *r, const Call *c) {
    const double x = qn_tpl_real(r, c->self);
    const int64_t digits = qn_tpl_integer(r, c->args[0], 0);
    const String method = is_given(c->args[1]) ? qn_tpl_string(r, c->args[1]) : OWN("common");
    if (digits < 0 || digits > 18) UNSUPPORTED(r, "rounding to %lld digits", (long long)digits);
    if (string_is(method, "ceil") || string_is(method, "floor")) {
        const double scale = pow(10, (double)digits);
        const double whole = string_is(method, "ceil") ? ceil(x * scale) : floor(x * scale);
        /* Python goes through an integer, which has no negative zero. */
        return float_value((whole + 0.0) / scale);
    }
    if (!string_is(method, "common")) RAISE(r, "round has no method '%.*s'", SHOWN(method));
    if (is_integer(c->self)) return int_value(c->self.integer);
    char text[400];
    spend(r, 100 + snprintf(text, sizeof(text), "%.*f", (int)digits, x));
    return float_value(strtod(text, NULL));
}

const Builtin qn_tpl_value_filters[] = {
    {"default", fall_back, 0, 0, {"default_value", "boolean"}},
    {"d", fall_back, 0, 0, {"default_value", "boolean"}},
    {"tojson", qn_tpl_tojson, 0, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"string", to_string, .option = false},
    {"safe", to_string, .option = true},
    {"escape", .run = escape},
    {"e", .run = escape},
    {"trim", trim, 0, 0, {"chars"}},
    {"indent", indent, 0, 0, {"width", "first", "blank"}},
    {"replace", qn_tpl_replace, true, 2, {"old", "new", "count"}},
    {"center", qn_tpl_pad, PAD_CENTER, 0, {"width"}},
    {"format", format, 0, 0, {"*"}},
    {"lower", qn_tpl_change_case, .option = CASE_LOWER},
    {"upper", qn_tpl_change_case, .option = CASE_UPPER},
    {"capitalize", qn_tpl_change_case, .option = CASE_CAPITAL},
    {"title", qn_tpl_change_case, .option = CASE_WORDS},
    {"int", to_int, 0, 0, {"default", "base"}},
    {"float", to_float, 0, 0, {"default"}},
    {"abs", .run = absolute},
    {"round", to_digits, 0, 0, {"precision", "method"}},
    {0},
};
