/* The methods of Python's strings. */
#include "jinja/value.h"

enum { BACKWARDS = 1, MUST_FIND = 2 };

size_t qn_tpl_search(Run *r, String s, size_t from, String wanted) {
    spend(r, 1);
    if (wanted.size > s.size - from) return SIZE_MAX;
    if (!wanted.size) return from;
    const char *found = memmem(s.data + from, s.size - from, wanted.data, wanted.size);
    const size_t end = found ? (size_t)(found - s.data) + wanted.size : s.size;
    spend(r, (end - from) / (wanted.size < 32 ? BYTES_SEARCHED : BYTES_DECODED));
    return found ? end - wanted.size : SIZE_MAX;
}

static size_t search_from(Run *r, String s, String wanted, bool backwards) {
    if (!backwards) return qn_tpl_search(r, s, 0, wanted);
    for (size_t end = s.size + 1; end-- > wanted.size;) {
        spend(r, !(end % BYTES_DECODED) + wanted.size / BYTES_COPIED);
        if (text_ends((Text){s.data, end}, string_text(wanted))) return end - wanted.size;
    }
    return SIZE_MAX;
}

static bool is_among(Run *r, String s, size_t at, Char c, Value chars) {
    spend(r, 1);
    if (!is_given(chars)) return is_python_space(c.code);
    return qn_tpl_search(r, *chars.string, 0, substring(s, at, at + c.size)) != SIZE_MAX;
}

/* Takes off the characters that are among `chars`, or with `among` false those that are not. */
static String skip_chars(Run *r, String s, Value chars, int sides, bool among) {
    while (sides & TRIM_LEFT && s.size) {
        const Char c = char_at(s, 0);
        if (is_among(r, s, 0, c, chars) != among) break;
        s = substring(s, c.size, s.size);
    }
    while (sides & TRIM_RIGHT && s.size) {
        const Char c = char_before(s, s.size);
        if (is_among(r, s, s.size - c.size, c, chars) != among) break;
        s = substring(s, 0, s.size - c.size);
    }
    return s;
}

String qn_tpl_strip(Run *r, String s, Value chars, int sides) {
    if (is_given(chars)) qn_tpl_string(r, chars);
    return skip_chars(r, s, chars, sides, true);
}

static String self_of(Run *r, const Call *c) {
    return qn_tpl_string(r, c->self);
}

static Value strip(Run *r, const Call *c) {
    return string_like(r, qn_tpl_strip(r, self_of(r, c), c->args[0], c->option), c->self);
}

static String separator(Run *r, Value v) {
    const String s = qn_tpl_string(r, v);
    if (!s.size) RAISE(r, "the separator is empty");
    return s;
}

/* Takes a piece off one end of `rest`. Returns false, and takes nothing, if it is the last. */
static bool next_piece(Run *r, String *rest, Value by, bool backwards, String *piece) {
    const String s = *rest;
    size_t start, end;
    if (is_given(by)) {
        start = search_from(r, s, *by.string, backwards);
        if (start == SIZE_MAX) return false;
        end = start + by.string->size;
    } else {
        const size_t left = skip_chars(r, s, NONE, backwards ? TRIM_RIGHT : TRIM_LEFT, false).size;
        if (!left) return false;
        start = end = backwards ? left : s.size - left;
    }
    const String before = substring(s, 0, start), after = substring(s, end, s.size);
    *piece = backwards ? after : before;
    *rest = backwards ? before : after;
    return true;
}

static Value split(Run *r, const Call *c) {
    const Value by = c->args[0];
    const uint64_t limit = qn_tpl_integer(r, c->args[1], -1);
    const bool backwards = c->option;
    if (is_given(by)) separator(r, by);
    List list = {0};
    String rest = self_of(r, c), piece;
    for (;;) {
        if (!is_given(by)) rest = qn_tpl_strip(r, rest, NONE, backwards ? TRIM_RIGHT : TRIM_LEFT);
        if (list.count == limit || !next_piece(r, &rest, by, backwards, &piece)) break;
        qn_tpl_push(r, &list, string_like(r, piece, c->self));
    }
    if (rest.size || is_given(by)) qn_tpl_push(r, &list, string_like(r, rest, c->self));
    const Value pieces = list_value(r, V_LIST, list);
    return backwards ? qn_tpl_slice(r, pieces, NONE, NONE, int_value(-1)) : pieces;
}

static Value partition(Run *r, const Call *c) {
    const String s = self_of(r, c), by = separator(r, c->args[0]);
    size_t start = search_from(r, s, by, c->option), end = start + by.size;
    if (start == SIZE_MAX) start = end = c->option ? 0 : s.size;
    const size_t cuts[] = {0, start, end, s.size};
    List list = {0};
    for (int i = 0; i < 3; i++)
        qn_tpl_push(r, &list, string_like(r, substring(s, cuts[i], cuts[i + 1]), c->self));
    return list_value(r, V_TUPLE, list);
}

static bool ends_line(int32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

List qn_tpl_lines(Run *r, String s, bool keep_ends) {
    List lines = {0};
    size_t start = 0;
    spend(r, s.size / BYTES_DECODED);
    for (size_t at = 0, next; at < s.size; at = next) {
        const Char c = char_at(s, at);
        next = at + c.size;
        if (!ends_line(c.code)) continue;
        if (c.code == '\r' && next < s.size && s.data[next] == '\n') next++;
        qn_tpl_push(r, &lines, string_value(r, substring(s, start, keep_ends ? next : at)));
        start = next;
    }
    if (start < s.size) qn_tpl_push(r, &lines, string_value(r, substring(s, start, s.size)));
    return lines;
}

static Value split_lines(Run *r, const Call *c) {
    return list_value(r, V_LIST, qn_tpl_lines(r, self_of(r, c), qn_tpl_truth(c->args[0])));
}

/* The part between the second and third arguments. */
static String window(Run *r, const Call *c) {
    return *qn_tpl_slice(r, c->self, c->args[1], c->args[2], NONE).string;
}

static bool has_affix(Run *r, String s, String affix, bool at_end) {
    spend(r, 1 + affix.size / BYTES_COPIED);
    return (at_end ? text_ends : text_starts)(string_text(s), string_text(affix));
}

static Value starts_or_ends(Run *r, const Call *c) {
    const String s = window(r, c);
    Value wanted = c->args[0];
    const List all = wanted.kind == V_TUPLE ? *wanted.list : (List){.values = &wanted, .count = 1};
    for (size_t i = 0; i < all.count; i++)
        if (has_affix(r, s, qn_tpl_string(r, list_at(&all, i)), c->option)) return bool_value(true);
    return bool_value(false);
}

static Value remove_affix(Run *r, const Call *c) {
    const String s = self_of(r, c), affix = qn_tpl_string(r, c->args[0]);
    if (!has_affix(r, s, affix, c->option)) return c->self;
    const size_t start = c->option ? 0 : affix.size;
    return string_like(r, substring(s, start, start + s.size - affix.size), c->self);
}

static Value find(Run *r, const Call *c) {
    const String s = self_of(r, c);
    const size_t at =
        search_from(r, window(r, c), qn_tpl_string(r, c->args[0]), c->option & BACKWARDS);
    if (at == SIZE_MAX && c->option & MUST_FIND) RAISE(r, "the substring is not there");
    if (at == SIZE_MAX) return int_value(-1);
    const size_t start = is_given(c->args[1]) ? qn_tpl_offset(r, s, c->args[1].integer) : 0;
    return int_value(qn_tpl_count_chars(r, substring(s, 0, start + at)));
}

static Value count(Run *r, const Call *c) {
    const String s = window(r, c), wanted = qn_tpl_string(r, c->args[0]);
    if (!wanted.size) return int_value(qn_tpl_count_chars(r, s) + 1);
    int64_t n = 0;
    for (size_t at = 0; (at = qn_tpl_search(r, s, at, wanted)) != SIZE_MAX; at += wanted.size) n++;
    return int_value(n);
}

/* With the option it is the filter, which makes strings of whatever it is given. */
Value qn_tpl_replace(Run *r, const Call *c) {
    String (*const as_string)(Run *, Value) = c->option ? qn_tpl_str : qn_tpl_string;
    const String s = as_string(r, c->self), old = as_string(r, c->args[0]);
    const bool markup = c->self.markup && !c->option;
    const String with = as_string(r, markup ? qn_tpl_escape(r, c->args[1]) : c->args[1]);
    String out = {0};
    size_t done = 0;
    uint64_t left = is_given(c->args[2]) ? qn_tpl_integer(r, c->args[2], -1) : -1;
    for (size_t at = 0; left && (at = qn_tpl_search(r, s, at, old)) != SIZE_MAX; left--) {
        qn_tpl_add(r, &out, substring(s, done, at));
        qn_tpl_add(r, &out, with);
        at += old.size;
        done = at;
        if (at == s.size) break;
        if (!old.size) at += char_at(s, at).size;
    }
    qn_tpl_add(r, &out, substring(s, done, s.size));
    return string_like(r, out, (Value){.markup = markup});
}

static Value join(Run *r, const Call *c) {
    const List items = qn_tpl_items(r, c->args[0]);
    String out = {0};
    spend(r, items.count);
    for (size_t i = 0; i < items.count; i++) {
        const Value item = list_at(&items, i);
        if (i) qn_tpl_add(r, &out, *c->self.string);
        qn_tpl_add(r, &out, qn_tpl_string(r, c->self.markup ? qn_tpl_escape(r, item) : item));
    }
    return string_like(r, out, c->self);
}

Value qn_tpl_pad(Run *r, const Call *c) {
    const String s = qn_tpl_str(r, c->self);
    const bool zeros = c->option == PAD_ZEROS;
    const String usual = zeros ? OWN("0") : OWN(" ");
    const String fill = c->args[1].kind == V_ABSENT ? usual : qn_tpl_string(r, c->args[1]);
    if (qn_tpl_count_chars(r, fill) != 1) RAISE(r, "the filling is not one character");
    const int64_t width = qn_tpl_integer(r, c->args[0], 80), size = qn_tpl_count_chars(r, s);
    const int64_t gap = MAX(width, size) - size;
    int64_t before = c->option == PAD_RIGHT ? 0 : gap;
    /* As in Python, an odd gap's extra character goes first only if the width is odd too. */
    if (c->option == PAD_CENTER) before = gap / 2 + (gap & width & 1);
    const size_t sign = zeros && s.size && (*s.data == '-' || *s.data == '+');
    String out = substring(s, 0, sign);
    qn_tpl_add_copies(r, &out, fill, before);
    qn_tpl_add(r, &out, substring(s, sign, s.size));
    qn_tpl_add_copies(r, &out, fill, gap - before);
    return string_like(r, out, c->self);
}

const Builtin qn_tpl_string_methods[] = {
    {"strip", strip, TRIM_BOTH, 0, {"chars"}},
    {"lstrip", strip, TRIM_LEFT, 0, {"chars"}},
    {"rstrip", strip, TRIM_RIGHT, 0, {"chars"}},
    {"split", split, 0, 0, {"sep", "maxsplit"}},
    {"rsplit", split, BACKWARDS, 0, {"sep", "maxsplit"}},
    {"splitlines", split_lines, 0, 0, {"keepends"}},
    {"partition", partition, 0, 1, {"sep"}},
    {"rpartition", partition, BACKWARDS, 1, {"sep"}},
    {"startswith", starts_or_ends, 0, 1, {"prefix", "start", "end"}},
    {"endswith", starts_or_ends, BACKWARDS, 1, {"suffix", "start", "end"}},
    {"removeprefix", remove_affix, 0, 1, {"prefix"}},
    {"removesuffix", remove_affix, BACKWARDS, 1, {"suffix"}},
    {"find", find, 0, 1, {"sub", "start", "end"}},
    {"rfind", find, BACKWARDS, 1, {"sub", "start", "end"}},
    {"index", find, MUST_FIND, 1, {"sub", "start", "end"}},
    {"rindex", find, MUST_FIND | BACKWARDS, 1, {"sub", "start", "end"}},
    {"count", count, 0, 1, {"sub", "start", "end"}},
    {"replace", qn_tpl_replace, 0, 2, {"old", "new", "count"}},
    {"join", join, 0, 1, {"iterable"}},
    {"format", qn_tpl_format, 0, 0, {"*"}},
    {"ljust", qn_tpl_pad, PAD_RIGHT, 1, {"width", "fillchar"}},
    {"rjust", qn_tpl_pad, PAD_LEFT, 1, {"width", "fillchar"}},
    {"center", qn_tpl_pad, PAD_CENTER, 1, {"width", "fillchar"}},
    {"zfill", qn_tpl_pad, PAD_ZEROS, 1, {"width"}},
    {"lower", qn_tpl_change_case, .option = CASE_LOWER},
    {"upper", qn_tpl_change_case, .option = CASE_UPPER},
    {"capitalize", qn_tpl_change_case, .option = CASE_CAPITAL},
    {"title", qn_tpl_change_case, .option = CASE_TITLE},
    {"islower", qn_tpl_classify, .option = ALL_LOWER},
    {"isupper", qn_tpl_classify, .option = ALL_UPPER},
    {"isspace", qn_tpl_classify, .option = ALL_SPACE},
    {"isalpha", qn_tpl_classify, .option = ALL_ALPHA},
    {"isdecimal", qn_tpl_classify, .option = ALL_DECIMAL},
    {"isdigit", qn_tpl_classify, .option = ALL_DECIMAL},
    {"isalnum", qn_tpl_classify, .option = ALL_ALNUM},
    {"isascii", qn_tpl_classify, .option = ALL_ASCII},
    {.name = "casefold"},
    {.name = "encode"},
    {.name = "expandtabs"},
    {.name = "format_map"},
    {.name = "isidentifier"},
    {.name = "isnumeric"},
    {.name = "isprintable"},
    {.name = "istitle"},
    {.name = "maketrans"},
    {.name = "swapcase"},
    {.name = "translate"},
    {0},
};
