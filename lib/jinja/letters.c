/* Capitals and classes of characters, as Python has them. */
#include "jinja/value.h"

enum { DOTTED_I = 0x130, DOT_ABOVE = 0x307, SIGMA = 0x3a3, FINAL_SIGMA = 0x3c2 };

static bool is_upper(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_LU || utf8proc_tolower(code) != code;
}

static bool is_lower(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_LL || utf8proc_toupper(code) != code;
}

static bool is_cased(int32_t code) {
    return is_upper(code) || is_lower(code);
}

static void add_lower(Run *r, String *out, String s, size_t at) {
    const Char c = char_at(s, at);
    const size_t end = at + c.size;
    const bool ends_word = c.code == SIGMA && at && is_cased(char_before(s, at).code) &&
                           (end == s.size || !is_cased(char_at(s, end).code));
    qn_tpl_add_char(r, out, ends_word ? FINAL_SIGMA : utf8proc_tolower(c.code), origin_at(s, at));
    if (c.code == DOTTED_I) qn_tpl_add_char(r, out, DOT_ABOVE, origin_at(s, at));
}

/* The small letters that become several capitals, such as U+00DF, are those that fold to several.
 */
static void add_upper(Run *r, String *out, int32_t code, bool as_title, TextOrigin origin) {
    int32_t codes[4];
    utf8proc_ssize_t n = utf8proc_decompose_char(code, codes, 4, UTF8PROC_CASEFOLD, NULL);
    if (n < 2 || n > 4 || utf8proc_category(code) == UTF8PROC_CATEGORY_LU) {
        codes[0] = code;
        n = 1;
    }
    for (int i = 0; i < n; i++) {
        const int32_t title = i ? codes[i] : utf8proc_totitle(codes[i]);
        qn_tpl_add_char(r, out, as_title ? title : utf8proc_toupper(codes[i]), origin);
    }
}

static bool wants_capital(Casing casing, int32_t before) {
    switch (casing) {
    case CASE_LOWER: return false;
    case CASE_UPPER: return true;
    case CASE_CAPITAL: return before < 0;
    case CASE_TITLE: return before < 0 || !is_cased(before);
    default:
        return before < 0 || is_python_space(before) ||
               (before && before < 0x80 && strchr("-({[<", before));
    }
}

String qn_tpl_recase(Run *r, String s, Casing casing) {
    const bool as_title = casing == CASE_CAPITAL || casing == CASE_TITLE;
    String out = OWN("");
    int32_t before = -1;
    spend(r, 2 * s.size);
    for (size_t at = 0; at < s.size;) {
        const Char c = char_at(s, at);
        if (is_invalid(c))
            qn_tpl_add(r, &out, substring(s, at, at + 1));
        else if (wants_capital(casing, before))
            add_upper(r, &out, c.code, as_title, origin_at(s, at));
        else
            add_lower(r, &out, s, at);
        before = c.code;
        at += c.size;
    }
    return out;
}

Value qn_tpl_change_case(Run *r, const Call *c) {
    const String changed = qn_tpl_recase(r, qn_tpl_str(r, c->self), c->option);
    return string_like(r, changed, c->option == CASE_WORDS ? NONE : c->self);
}

static bool belongs(int32_t code, int group) {
    switch (group) {
    case ALL_LOWER: return !is_upper(code);
    case ALL_UPPER: return !is_lower(code);
    case ALL_SPACE: return is_python_space(code);
    case ALL_ALPHA: return char_class(code) == CHAR_LETTER;
    case ALL_DECIMAL: return utf8proc_category(code) == UTF8PROC_CATEGORY_ND;
    case ALL_ALNUM: return char_class(code) & (CHAR_LETTER | CHAR_NUMBER);
    default: return code < 0x80;
    }
}

Value qn_tpl_classify(Run *r, const Call *c) {
    const String s = qn_tpl_str(r, c->self);
    const bool needs_case = c->option == ALL_LOWER || c->option == ALL_UPPER;
    bool any = c->option == ALL_ASCII;
    for (size_t at = 0; at < s.size; at += char_at(s, at).size) {
        const int32_t code = char_at(s, at).code;
        spend(r, 1);
        if (!belongs(code, c->option)) return bool_value(false);
        any = any || !needs_case || is_cased(code);
    }
    return bool_value(any);
}
