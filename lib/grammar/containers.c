/* The rules that JSON Schema gives for arrays and objects. */
#include "grammar/schema.h"

enum {
    MAX_KEY_PATTERNS = 16,
    MAX_COUNTED = 256, /* keys that are not named, where maxProperties has them counted */
};

/* Before draft 2020-12, `items` could be the list, with `additionalItems` for the rest. */
static const json_t *leading_items(const json_t *schema) {
    const json_t *items = json_object_get(schema, "items");
    return json_is_array(items) ? items : json_object_get(schema, "prefixItems");
}

QuernStatus qn_demand_element(Converter *c, const Demand *d, size_t index, Demand *element) {
    *element = (Demand){0};
    EACH_PART(part, d) {
        const json_t *own = json_array_get(leading_items(*part), index);
        const json_t *rest = json_object_get(*part, "items");
        if (json_is_array(rest) && json_object_get(*part, "prefixItems"))
            return REFUSE(c, *part, "items", QUERN_ERR_FORMAT, "is a list beside prefixItems");
        if (json_is_array(rest)) rest = json_object_get(*part, "additionalItems");
        TRY(qn_demand_add(c, element, own ? own : rest));
    }
    return QUERN_OK;
}

/* Rule @aN-I has what follows I elements. */
QuernStatus qn_write_array(Converter *c, const Demand *d, uint32_t id) {
    const CodeRange sizes = qn_demand_sizes(d, "minItems", "maxItems");
    size_t n_leading = 1;
    EACH_PART(part, d) n_leading = MAX(n_leading, json_array_size(leading_items(*part)));
    for (uint32_t i = 0;; i++) {
        qn_put(c, "@a%u-%u ::= %s", id, i, i < sizes.low ? "[]" : "@ws \"]\"");
        if (i == sizes.high || sizes.low > sizes.high) break;
        Demand element;
        TRY(qn_demand_element(c, d, i, &element));
        qn_put(c, " | (%s @ws", i ? "\",\"" : "");
        qn_put_demand(c, &element);
        if (i == n_leading) {
            qn_put(c, ")");
            qn_put_bounds(c, MAX(sizes.low, i + 1) - i, maximum_after(sizes.high, i));
            qn_put(c, " @ws \"]\"");
            break;
        }
        qn_put(c, ") @a%u-%u\n", id, i + 1);
    }
    qn_put(c, "\n");
    return QUERN_OK;
}

/* The keys that propertyNames allows. */
static QuernStatus names_term(Converter *c, const Demand *d, Term *term) {
    Terms *t = &c->terms;
    Demand names = {0};
    EACH_PART(part, d) TRY(qn_demand_add(c, &names, json_object_get(*part, "propertyNames")));
    const json_t *owner, *value;
    if (qn_demand_choice(&names, &owner))
        return REFUSE(c, owner, "", QUERN_ERR_UNSUPPORTED,
                      "anyOf and oneOf are not supported in propertyNames");
    TRY(qn_demand_refuse(c, &names, TYPE_STRING));
    *term = TERM_NONE;
    if (!(qn_demand_types(&names, false) & TYPE_STRING)) return QUERN_OK;
    owner = qn_demand_values(&names);
    if (!owner) return qn_string_term(c, &names, term);

    const size_t start = t->stack.size;
    for (size_t i = 0; (value = qn_listed_value(owner, i)); i++) {
        bool admits;
        TRY(qn_demand_admits(c, &names, owner, value, &admits));
        if (admits && json_is_string(value)) terms_push(t, qn_term_text(t, text_of_json(value)));
    }
    *term = qn_term_list(t, TERM_OR, start);
    return QUERN_OK;
}

static QuernStatus key_pattern(Converter *c, const json_t *schema, const char *key, Term *term) {
    return qn_pattern_term(c, schema, "patternProperties", text_of(key), term);
}

QuernStatus qn_demand_member(Converter *c, const Demand *d, Text key, Demand *member) {
    *member = (Demand){0};
    EACH_PART(part, d) {
        const json_t *properties = json_object_get(*part, "properties");
        json_t *schema = json_object_getn(properties, key.data, key.size);
        bool known = schema;
        TRY(qn_demand_add(c, member, schema));
        const char *pattern;
        json_object_foreach(json_object_get(*part, "patternProperties"), pattern, schema) {
            Term term;
            TRY(key_pattern(c, *part, pattern, &term));
            if (!qn_term_matches(&c->terms, term, key)) continue;
            known = true;
            TRY(qn_demand_add(c, member, schema));
        }
        if (!known) TRY(qn_demand_add(c, member, json_object_get(*part, "additionalProperties")));
    }
    return qn_terms_check(&c->terms, c->err);
}

/* OpenAPI's discriminator, which pydantic writes too, names a key that must be there. */
json_t *qn_demand_keys(Converter *c, const Demand *d) {
    json_t *keys = json_object(), *value;
    const char *key;
    int failed = 0;
    EACH_PART(part, d) {
        json_object_foreach(json_object_get(*part, "properties"), key, value) {
            failed |= json_object_set_new(keys, key, json_false());
        }
    }
    EACH_PART(part, d) {
        size_t i;
        json_array_foreach(json_object_get(*part, "required"), i, value) {
            failed |= json_object_set_new(keys, json_string_value(value), json_true());
        }
        value = json_object_get(json_object_get(*part, "discriminator"), "propertyName");
        key = json_string_value(value);
        if (key && json_object_get(keys, key))
            failed |= json_object_set_new(keys, key, json_true());
    }
    c->terms.steps -= 4 * json_object_size(keys);
    if (!failed) return keys;
    json_decref(keys);
    return NULL;
}

/* A schema that lists keys gets no others written, unless additionalProperties asks for them. */
static bool takes_any_key(const Demand *d) {
    bool listed = false, asked = false;
    EACH_PART(part, d) {
        const json_t *others = json_object_get(*part, "additionalProperties");
        if (json_is_false(others)) return false;
        asked |= others != NULL;
        listed |=
            json_object_get(*part, "properties") || json_object_get(*part, "patternProperties");
    }
    return asked || !listed;
}

bool qn_demand_is_open(const Demand *d) {
    EACH_PART(part, d) {
        if (json_object_size(json_object_get(*part, "patternProperties"))) return true;
    }
    return takes_any_key(d);
}

typedef struct KeyPattern {
    const json_t *owner, *schema;
    Term term;
} KeyPattern;

static QuernStatus list_patterns(Converter *c, const Demand *d, KeyPattern *list, int *count) {
    *count = 0;
    EACH_PART(part, d) {
        const char *pattern;
        json_t *schema;
        json_object_foreach(json_object_get(*part, "patternProperties"), pattern, schema) {
            if (*count == MAX_KEY_PATTERNS)
                return REFUSE(c, *part, "patternProperties", QUERN_ERR_UNSUPPORTED,
                              "more than %d patterns, which is the limit", MAX_KEY_PATTERNS);
            list[*count] = (KeyPattern){*part, schema, TERM_NONE};
            TRY(key_pattern(c, *part, pattern, &list[(*count)++].term));
        }
    }
    return QUERN_OK;
}

/* Rule @xN is a member whose key is not named, and matches one pattern at most. */
static QuernStatus write_others(Converter *c, const Demand *d, uint32_t id, json_t *keys,
                                Term names) {
    Terms *t = &c->terms;
    KeyPattern patterns[MAX_KEY_PATTERNS + 1] = {0};
    int count;
    TRY(list_patterns(c, d, patterns, &count));
    const size_t start = t->stack.size;
    const char *key;
    json_t *required;
    json_object_foreach(keys, key, required) terms_push(t, qn_term_text(t, text_of(key)));
    names = qn_term_pair(t, TERM_AND, names, qn_term_not(t, qn_term_list(t, TERM_OR, start)));

    qn_put(c, "@x%u ::= []", id);
    /* One alternative for each pattern, and perhaps a last one for keys that match none. */
    const int n_alternatives = takes_any_key(d) ? count + 1 : count;
    for (int i = 0; i < n_alternatives; i++) {
        Demand member = {0};
        EACH_PART(part, d) {
            const json_t *others = json_object_get(*part, "additionalProperties");
            TRY(qn_demand_add(c, &member,
                              *part == patterns[i].owner ? patterns[i].schema : others));
        }
        terms_push(t, names);
        for (int j = 0; j < count; j++)
            terms_push(t, j == i ? patterns[j].term : qn_term_not(t, patterns[j].term));
        qn_put(c, " |");
        qn_put_term(c, qn_term_list(t, TERM_AND, start), true);
        qn_put(c, " @is");
        qn_put_demand(c, &member);
    }
    qn_put(c, "\n");
    return QUERN_OK;
}

/* Members are counted up to `top`, past which their number makes no difference. */
typedef struct Tally {
    uint32_t id, top;
    CodeRange sizes;
} Tally;

/* Rule @oN-I-K has what follows the place of I named keys, with K members written. */
static void write_step(Converter *c, const Tally *t, uint32_t place, uint32_t count,
                       const char *member, uint32_t next_place) {
    if (count == t->sizes.high) return;
    qn_put(c, " | %s@ws @%s%u", count ? "\",\" " : "", member, t->id);
    if (next_place != place) qn_put(c, "-%u", place);
    qn_put(c, " @o%u-%u-%u", t->id, next_place, MIN(count + 1, t->top));
}

static QuernStatus write_named(Converter *c, const Demand *d, const Tally *t, json_t *keys,
                               Term names) {
    uint32_t place = 0;
    const char *key;
    json_t *required;
    json_object_foreach(keys, key, required) {
        Demand member;
        TRY(qn_demand_member(c, d, text_of(key), &member));
        member.impossible |= !qn_term_matches(&c->terms, names, text_of(key));
        qn_put(c, "@m%u-%u ::=", t->id, place);
        qn_put_string(c, text_of(key));
        qn_put(c, " @is");
        qn_put_demand(c, &member);
        for (uint32_t count = 0; count <= MIN(place, t->top); count++) {
            qn_put(c, "\n@o%u-%u-%u ::= []", t->id, place, count);
            if (json_is_false(required)) qn_put(c, " | @o%u-%u-%u", t->id, place + 1, count);
            write_step(c, t, place, count, "m", place + 1);
        }
        qn_put(c, "\n");
        place++;
    }
    return QUERN_OK;
}

static QuernStatus write_members(Converter *c, const Demand *d, uint32_t id, json_t *keys) {
    const uint32_t n_keys = json_object_size(keys);
    const bool open = qn_demand_is_open(d);
    Tally t = {id, .sizes = qn_demand_sizes(d, "minProperties", "maxProperties")};
    if (!open && t.sizes.high >= n_keys) t.sizes.high = UNBOUNDED;
    if (t.sizes.high != UNBOUNDED) t.sizes.high = MIN(t.sizes.high, n_keys + MAX_COUNTED);
    t.top = t.sizes.high != UNBOUNDED ? t.sizes.high : MAX(MIN(t.sizes.low, n_keys + 1), 1);

    uint32_t n_required = 0;
    const char *key;
    json_t *required;
    json_object_foreach(keys, key, required) n_required += json_is_true(required);
    EACH_PART(part, d) {
        if (open && json_number_value(json_object_get(*part, "minProperties")) > n_required + 1)
            return REFUSE(c, *part, "minProperties", QUERN_ERR_UNSUPPORTED,
                          "cannot be kept, since keys that are not named could repeat");
    }
    Term names;
    TRY(names_term(c, d, &names));
    TRY(write_named(c, d, &t, keys, names));
    for (uint32_t count = 0; count <= t.top; count++) {
        qn_put(c, "@o%u-%u-%u ::= %s", id, n_keys, count, count < t.sizes.low ? "[]" : "@ws \"}\"");
        if (open) write_step(c, &t, n_keys, count, "x", n_keys);
        qn_put(c, "\n");
    }
    return open ? write_others(c, d, id, keys, names) : QUERN_OK;
}

QuernStatus qn_write_object(Converter *c, const Demand *d, uint32_t id) {
    json_t *keys = qn_demand_keys(c, d);
    if (!keys) return FAIL_MEMORY(c->err);
    const QuernStatus status = write_members(c, d, id, keys);
    json_decref(keys);
    return status;
}
