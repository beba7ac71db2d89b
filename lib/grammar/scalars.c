/* What a demand says of strings, and of values that are listed. */
#include <stdio.h>

#include "grammar/schema.h"

#define LEAP_PAIR "(0[48]|[2468][048]|[13579][26])"
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|(\\d\\d" LEAP_PAIR "|" LEAP_PAIR "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[-+]" CLOCK ")"
#define SPAN "\\d{1,9}"
#define HOURS "T(" SPAN "H(" SPAN "M(" SPAN "S)?)?|" SPAN "M(" SPAN "S)?|" SPAN "S)"
#define DAYS "(" SPAN "Y(" SPAN "M(" SPAN "D)?)?|" SPAN "M(" SPAN "D)?|" SPAN "D)"
#define HEX "[0-9a-fA-F]"
#define UUID(version, variant)                                                                     \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define H16 HEX "{1,4}"
#define UP_TO(n) "((" H16 ":){0," #n "}" H16 ")?"
// clang-format off
#define IPV6 \
    "((" H16 ":){7}" H16 \
    "|::" UP_TO(6) \
    "|" UP_TO(0) "::" UP_TO(5) \
    "|" UP_TO(1) "::" UP_TO(4) \
    "|" UP_TO(2) "::" UP_TO(3) \
    "|" UP_TO(3) "::" UP_TO(2) \
    "|" UP_TO(4) "::" UP_TO(1) \
    "|" UP_TO(5) "::" UP_TO(0) \
    "|" UP_TO(6) "::" \
    "|::(ffff:)?" IPV4 ")"
// clang-format on
#define LABEL "[a-zA-Z0-9]([-a-zA-Z0-9]{0,46}[a-zA-Z0-9])?"
#define ATOM "[-\\w!#$%&'*+/=?^`{|}~]+"
#define EMAIL ATOM "(\\." ATOM ")*@([a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*\\.)+[a-zA-Z]{2,}"
#define URI_CHAR(more) "([-\\w.~!$&'()*+,;=" more "]|%" HEX HEX ")"
#define AUTHORITY "//(" URI_CHAR(":") "+@)?" URI_CHAR("") "*(:\\d+)?(/" URI_CHAR(":@/") "*)?"
#define PATH(first) "/?(" first URI_CHAR(":@/") "*)?"
#define QUERY "(\\?" URI_CHAR(":@/?") "*)?(#" URI_CHAR(":@/?") "*)?"
#define URI "[a-zA-Z][-a-zA-Z0-9+.]*:(" AUTHORITY "|" PATH(URI_CHAR(":@")) ")" QUERY
#define RELATIVE "(" AUTHORITY "|" PATH(URI_CHAR("@") "+/") "|/?" URI_CHAR("@") "+)" QUERY
#define BASE64(set) "(" set "{4})*(" set "{2}==|" set "{3}=)?"
#define WHOLE(pattern) "^(" pattern ")$"

static const struct {
    const char *names, *pattern;
} formats[] = {
    {" date ", WHOLE(DATE)},
    {" time ", WHOLE(TIME)},
    {" date-time ", WHOLE(DATE "T" TIME)},
    {" duration ", WHOLE("P(" DAYS "(" HOURS ")?|" HOURS "|" SPAN "W)")},
    {" uuid ", WHOLE(UUID(HEX, HEX))},
    {" uuid1 ", WHOLE(UUID("1", "[89abAB]"))},
    {" uuid3 ", WHOLE(UUID("3", "[89abAB]"))},
    {" uuid4 ", WHOLE(UUID("4", "[89abAB]"))},
    {" uuid5 ", WHOLE(UUID("5", "[89abAB]"))},
    {" uuid7 ", WHOLE(UUID("7", "[89abAB]"))},
    {" ipv4 ", WHOLE(IPV4)},
    {" ipv6 ", WHOLE(IPV6)},
    {" ipvanyaddress ", WHOLE(IPV4 "|" IPV6)},
    {" hostname idn-hostname ", WHOLE(LABEL "(\\." LABEL "){0,4}")},
    {" email idn-email ", WHOLE(EMAIL)},
    {" uri url iri ", WHOLE(URI)},
    {" uri-reference iri-reference ", WHOLE(URI "|" RELATIVE)},
    {" json-pointer ", WHOLE("(/([^~]|~[01])*)?")},
    {" byte base64 ", WHOLE(BASE64("[A-Za-z0-9+/]"))},
    {" base64url ", WHOLE(BASE64("[-\\w]"))},
    {" binary password path file-path directory-path ", ""},
};

QuernStatus qn_pattern_term(Converter *c, const json_t *schema, const char *keyword, Text pattern,
                            Term *term) {
    const uint32_t id = qn_intern(&c->patterns, pattern.data, pattern.size);
    c->terms.steps -= 1 + pattern.size / 64;
    if (c->patterns.failed) return FAIL_MEMORY(c->err);
    if (id < BUFFER_COUNT(c->pattern_terms, Term)) {
        *term = BUFFER_AT(c->pattern_terms, Term, id);
        return QUERN_OK;
    }
    const QuernStatus status = qn_term_pattern(&c->terms, pattern, term, c->err);
    if (status) qn_schema_place(c, schema, keyword);
    TRY(status);
    BUFFER_PUSH(&c->pattern_terms, Term, *term);
    return c->pattern_terms.failed ? FAIL_MEMORY(c->err) : QUERN_OK;
}

static QuernStatus format_term(Converter *c, const json_t *schema, const char *name, Term *term) {
    char word[64];
    snprintf(word, sizeof(word), " %s ", name);
    for (size_t i = 0; i < COUNT(formats); i++)
        if (strstr(formats[i].names, word))
            return qn_pattern_term(c, schema, "format", text_of(formats[i].pattern), term);
    return REFUSE(c, schema, "format", QUERN_ERR_UNSUPPORTED, "%.60s is not supported", name);
}

QuernStatus qn_string_term(Converter *c, const Demand *d, Term *term) {
    Terms *t = &c->terms;
    const size_t start = t->stack.size;
    const CodeRange sizes = qn_demand_sizes(d, "minLength", "maxLength");
    if (sizes.low || sizes.high != UNBOUNDED)
        terms_push(t, qn_term_repeat(t, qn_term_range(t, 0, MAX_CODE), sizes.low, sizes.high));
    EACH_PART(part, d) {
        const json_t *pattern = json_object_get(*part, "pattern");
        const char *format = json_string_value(json_object_get(*part, "format"));
        Term both[] = {TERM_ALL, TERM_ALL};
        if (pattern) TRY(qn_pattern_term(c, *part, "pattern", text_of_json(pattern), &both[0]));
        if (format) TRY(format_term(c, *part, format, &both[1]));
        buffer_add(&t->stack, both, sizeof(both));
    }
    *term = qn_term_list(t, TERM_AND, start);
    return QUERN_OK;
}

const json_t *qn_demand_values(const Demand *d) {
    const json_t *owner = NULL;
    EACH_PART(part, d) {
        if (json_is_null(*part)) return NULL;
        if (!owner && (json_object_get(*part, "const") || json_object_get(*part, "enum")))
            owner = *part;
    }
    return owner;
}

const json_t *qn_listed_value(const json_t *owner, size_t i) {
    const json_t *one = json_object_get(owner, "const");
    if (one) return i == 0 ? one : NULL;
    return json_array_get(json_object_get(owner, "enum"), i);
}

/* Unlike json_equal(), this takes 1 and 1.0 for the same. */
static bool same_value(Converter *c, const json_t *a, const json_t *b) {
    c->terms.steps--;
    if (!a || !b) return false;
    if (json_is_number(a) && json_is_number(b) && json_typeof(a) != json_typeof(b))
        return json_number_value(a) == json_number_value(b);
    if (!json_is_array(a) && !json_is_object(a)) return json_equal(a, b);
    if (json_typeof(a) != json_typeof(b) || json_array_size(a) != json_array_size(b) ||
        json_object_size(a) != json_object_size(b))
        return false;
    for (size_t i = 0; i < json_array_size(a); i++)
        if (!same_value(c, json_array_get(a, i), json_array_get(b, i))) return false;
    const char *key;
    json_t *member;
    json_object_foreach((json_t *)a, key, member) {
        if (!same_value(c, member, json_object_get(b, key))) return false;
    }
    return true;
}

static bool is_listed(Converter *c, const json_t *list, const json_t *value) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (same_value(c, json_array_get(list, i), value)) return true;
    return false;
}

QuernStatus qn_demand_admits(Converter *c, const Demand *d, const json_t *owner,
                             const json_t *value, bool *admits) {
    *admits = qn_demand_types(d, false) & qn_value_type(value);
    c->terms.steps -= d->count;
    EACH_PART(part, d) {
        const json_t *one = json_object_get(*part, "const"), *all = json_object_get(*part, "enum");
        const bool from_this_enum = *part == owner && !one;
        if (*admits && one) *admits = same_value(c, one, value);
        if (*admits && all && !from_this_enum) *admits = is_listed(c, all, value);
    }
    Term term;
    if (*admits && json_is_string(value)) {
        TRY(qn_string_term(c, d, &term));
        *admits = qn_term_matches(&c->terms, term, text_of_json(value));
    } else if (*admits && json_is_number(value)) {
        char text[DECIMAL_SIZE];
        qn_decimal(text, json_number_value(value));
        TRY(qn_number_limits(c, d, &term));
        *admits = qn_term_matches(&c->terms, term, text_of(text));
    }
    return qn_terms_check(&c->terms, c->err);
}
