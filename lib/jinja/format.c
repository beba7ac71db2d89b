/* The commoner forms of Python's two ways to fill in a string: % and str.format(). */
#include <inttypes.h>
#include <math.h>

#include "jinja/value.h"

enum { MAX_FIELD = 100 };

typedef struct Field {
    bool left, zeros, plus;
    int width, precision; /* the second is -1 if not given */
    char type;
} Field;

static bool skip(String s, size_t *at, char c) {
    const bool found = *at < s.size && s.data[*at] == c;
    *at += found;
    return found;
}

static int read_number(Run *r, String s, size_t *at) {
    int number = 0;
    for (; *at < s.size && s.data[*at] >= '0' && s.data[*at] <= '9'; ++*at) {
        spend(r, 1);
        number = number * 10 + (s.data[*at] - '0');
        if (number > MAX_FIELD) PAST_LIMIT(r, "%d for a number in a format", MAX_FIELD);
    }
    return number;
}

static Field read_field(Run *r, String s, size_t *at, char left_flag) {
    Field f = {0};
    f.left = skip(s, at, left_flag);
    f.plus = skip(s, at, '+');
    f.zeros = skip(s, at, '0');
    f.width = read_number(r, s, at);
    f.precision = skip(s, at, '.') ? read_number(r, s, at) : -1;
    if (*at < s.size) f.type = s.data[(*at)++];
    return f;
}

static void add_digits(Run *r, String *out, Field f, Value v) {
    if (f.type == 'f' || f.type == 'e' || f.type == 'g') {
        const char format[] = {'%', '.', '*', f.type, '\0'};
        qn_tpl_addf(r, out, FROM_TEMPLATE, format, f.precision, fabs(qn_tpl_real(r, v)));
    } else if (f.type == 'd' || f.type == 'i' || f.type == 'x') {
        const int64_t n = qn_tpl_integer(r, v, 0);
        qn_tpl_addf(r, out, FROM_TEMPLATE, f.type == 'x' ? "%.*" PRIx64 : "%.*" PRIu64,
                    MAX(f.precision, 1), n < 0 ? -(uint64_t)n : (uint64_t)n);
    } else {
        UNSUPPORTED(r, "formats with '%c'", f.type ? f.type : ' ');
    }
}

static void add_field(Run *r, String *out, Field f, Value v) {
    String body = {0}, sign = {0};
    if (f.type == 's' || f.type == 'r') {
        if (f.type == 's') body = qn_tpl_str(r, v);
        if (f.type == 'r') qn_tpl_repr(r, &body, v);
        if (f.precision >= 0) body = substring(body, 0, qn_tpl_offset(r, body, f.precision));
        f.zeros = false;
    } else {
        add_digits(r, &body, f, v);
        if (signbit(qn_tpl_real(r, v)))
            sign = OWN("-");
        else if (f.plus)
            sign = OWN("+");
    }
    const int64_t gap = f.width ? f.width - (int64_t)(sign.size + qn_tpl_count_chars(r, body)) : 0;
    qn_tpl_add_copies(r, out, OWN(" "), f.left || f.zeros ? 0 : gap);
    qn_tpl_add(r, out, sign);
    qn_tpl_add_copies(r, out, OWN("0"), f.zeros && !f.left ? gap : 0);
    qn_tpl_add(r, out, body);
    qn_tpl_add_copies(r, out, OWN(" "), f.left ? gap : 0);
}

/* The text from *at to the next `end`, which is skipped. */
static String read_until(Run *r, String s, size_t *at, String end) {
    const size_t start = *at, found = qn_tpl_search(r, s, start, end);
    if (found == SIZE_MAX) RAISE(r, "a format lacks a '%.*s'", SHOWN(end));
    *at = found + end.size;
    return substring(s, start, found);
}

static Value by_name(Run *r, const Dict *dict, String name) {
    const Value *found = dict ? qn_tpl_find(r, dict, string_value(r, name)) : NULL;
    if (!found) RAISE(r, "a format has no value for '%.*s'", SHOWN(name));
    return *found;
}

Value qn_tpl_percent(Run *r, String format, Value values) {
    const List list = values.kind == V_TUPLE ? *values.list : (List){.values = &values, .count = 1};
    const Dict *dict = values.kind == V_DICT ? values.dict : NULL;
    String out = {0};
    size_t used = 0;
    for (size_t at = 0; at < format.size;) {
        spend(r, 1);
        if (!skip(format, &at, '%') || (at < format.size && format.data[at] == '%')) {
            qn_tpl_add(r, &out, substring(format, at, at + 1));
            at++;
            continue;
        }
        const bool named = skip(format, &at, '(');
        if (!named && used == list.count) RAISE(r, "a format has too few values");
        Value v =
            named ? by_name(r, dict, read_until(r, format, &at, OWN(")"))) : list_at(&list, used++);
        const Field f = read_field(r, format, &at, '-');
        if (v.kind == V_FLOAT && (f.type == 'd' || f.type == 'i') && fabs(v.real) < 0x1p63)
            v = int_value((int64_t)v.real);
        add_field(r, &out, f, v);
    }
    /* Python takes anything with items for a mapping, and does not mind if that goes unused. */
    const bool has_items = dict || values.kind == V_LIST || values.kind == V_UNDEFINED;
    if (used < list.count && !has_items) RAISE(r, "a format has too many values");
    return string_value(r, out);
}

static Value argument_for(Run *r, Args args, String name, size_t *next) {
    spend(r, name.size);
    for (size_t i = 0; i < name.size; i++)
        if (strchr(".[{", name.data[i])) UNSUPPORTED(r, "the format field '%.*s'", SHOWN(name));
    size_t at = 0;
    const size_t index = name.size ? (size_t)read_number(r, name, &at) : (*next)++;
    if (at < name.size) return by_name(r, &(Dict){(Pair *)args.pairs, args.count, 0}, name);
    if (index >= args.n_positional) RAISE(r, "a format has too few values");
    return args.pairs[index].value;
}

/* Fills in {name!conversion:spec}. */
static void add_braced(Run *r, String *out, String inside, Args args, size_t *next) {
    size_t at = 0;
    while (at < inside.size && inside.data[at] != '!' && inside.data[at] != ':') at++;
    Value v = argument_for(r, args, substring(inside, 0, at), next);
    if (skip(inside, &at, '!') && at < inside.size) {
        String text = {0};
        add_field(r, &text, (Field){.precision = -1, .type = inside.data[at++]}, v);
        v = string_value(r, text);
    }
    const bool has_spec = skip(inside, &at, ':') && at < inside.size;
    const bool right = skip(inside, &at, '>');
    Field f = read_field(r, inside, &at, '<');
    if (at < inside.size || (has_spec && !f.type && v.kind == V_FLOAT))
        UNSUPPORTED(r, "the format '{%.*s}'", SHOWN(inside));
    if (!f.type) f.type = has_spec && is_integer(v) ? 'd' : 's';
    f.left |= f.type == 's' && !right;
    add_field(r, out, f, v);
}

Value qn_tpl_format(Run *r, const Call *c) {
    const String format = *c->self.string;
    String out = {0};
    for (size_t at = 0, next = 0; at < format.size;) {
        const String one = substring(format, at, at + 1);
        const char byte = format.data[at++];
        spend(r, 1);
        if ((byte != '{' && byte != '}') || skip(format, &at, byte))
            qn_tpl_add(r, &out, one);
        else if (byte == '{')
            add_braced(r, &out, read_until(r, format, &at, OWN("}")), c->all, &next);
        else
            RAISE(r, "a format has a lone '}'");
    }
    return string_value(r, out);
}
