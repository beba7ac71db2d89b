/* The rule for a demand, and the loop that writes rules until none is wanted. */
#include "grammar/schema.h"

#include <math.h>
#include <stdlib.h>

/* White space is bounded, or a model that wants to say something else would write it for ever.
 * Escaped surrogates come in pairs. */
static const char *const common_rules[] = {
    "@ws ::= \"\" | \" \" | \"\\n\" [ \\t]{0,40}\n",
    "@is ::= \":\" \" \"?\n",
    "@q ::= \"\\\"\"\n",
    "@hex ::= [0-9a-fA-F]\n",
    "@wide ::= \"00\" (\"7\" [fF] | [89a-fA-F] @hex) | \"0\" [1-9a-fA-F] @hex @hex\n",
    "  | ([1-9a-cA-CefEF] @hex | [dD] [0-7]) @hex @hex\n",
    "  | [dD] [89abAB] @hex @hex \"\\\\u\" [dD] [c-fC-F] @hex @hex\n",
};

static QuernStatus write_choice(Converter *c, const Demand *d, const json_t *choice,
                                const json_t *owner) {
    if (choice == json_object_get(owner, "oneOf")) TRY(qn_check_exclusive(c, d, owner));
    for (size_t i = 0; i < json_array_size(choice); i++) {
        Demand branch;
        TRY(qn_demand_branch(c, d, choice, i, &branch));
        qn_put(c, " |");
        qn_put_demand(c, &branch);
    }
    return QUERN_OK;
}

/* The schema that only this array or object satisfies, or NULL without memory. */
static json_t *describe_value(json_t *value) {
    const json_int_t size = (json_int_t)json_array_size(value);
    json_t *list = json_array(), *members = json_object(), *member;
    int failed = 0;
    size_t i;
    const char *key;
    json_array_foreach(value, i, member) {
        failed |= json_array_append_new(list, json_pack("{so}", "const", json_deep_copy(member)));
    }
    json_object_foreach(value, key, member) {
        failed |= json_array_append_new(list, json_string(key));
        failed |=
            json_object_set_new(members, key, json_pack("{so}", "const", json_deep_copy(member)));
    }
    json_t *schema = NULL;
    if (!failed && json_is_array(value))
        schema = json_pack("{ss sO sI sI}", "type", "array", "prefixItems", list, "minItems", size,
                           "maxItems", size);
    else if (!failed)
        schema = json_pack("{ss sO sO sb}", "type", "object", "properties", members, "required",
                           list, "additionalProperties", false);
    json_decref(list);
    json_decref(members);
    return schema;
}

/* The other keywords still apply to the value's parts, so it becomes one more schema. */
static QuernStatus put_container(Converter *c, const Demand *d, const json_t *value) {
    c->terms.steps -= json_dumpb(value, NULL, 0, JSON_COMPACT) * 4; /* for the copies */
    TRY(qn_terms_check(&c->terms, c->err));
    json_t *schema = describe_value((json_t *)value);
    if (json_array_append_new(c->made, schema)) return FAIL_MEMORY(c->err);
    Demand exact = *d;
    TRY(qn_demand_mark(c, &exact, json_null()));
    TRY(qn_demand_add(c, &exact, schema));
    qn_put_demand(c, &exact);
    return QUERN_OK;
}

static QuernStatus put_value(Converter *c, const Demand *d, const json_t *owner,
                             const json_t *value) {
    char text[DECIMAL_SIZE];
    switch (json_typeof(value)) {
    case JSON_ARRAY:
    case JSON_OBJECT: return put_container(c, d, value);
    case JSON_STRING: qn_put_string(c, text_of_json(value)); break;
    case JSON_INTEGER: qn_put(c, " \"%lld\"", (long long)json_integer_value(value)); break;
    case JSON_NULL: qn_put(c, " \"null\""); break;
    case JSON_TRUE: qn_put(c, " \"true\""); break;
    case JSON_FALSE: qn_put(c, " \"false\""); break;
    case JSON_REAL:
        if (fabs(json_real_value(value)) >= 0x1p53)
            return REFUSE(c, owner, "", QUERN_ERR_UNSUPPORTED,
                          "a const or an enum has a number too large to be read exactly");
        qn_decimal(text, json_real_value(value));
        qn_put(c, " ");
        qn_gbnf_add_literal(c->gbnf, text, strlen(text));
    }
    return QUERN_OK;
}

static QuernStatus write_values(Converter *c, const Demand *d, const json_t *owner) {
    const json_t *value;
    for (size_t i = 0; (value = qn_listed_value(owner, i)); i++) {
        bool admits;
        TRY(qn_demand_admits(c, d, owner, value, &admits));
        if (!admits) continue;
        TRY(qn_demand_refuse(c, d, qn_value_type(value)));
        qn_put(c, " |");
        TRY(put_value(c, d, owner, value));
    }
    return QUERN_OK;
}

static QuernStatus write_types(Converter *c, const Demand *d, uint32_t id) {
    const unsigned types = qn_demand_types(d, true);
    Term term;
    TRY(qn_demand_refuse(c, d, types));
    if (types & TYPE_NULL) qn_put(c, " | \"null\"");
    if (types & TYPE_BOOLEAN) qn_put(c, " | \"true\" | \"false\"");
    if (types & TYPE_NUMBER) {
        TRY(qn_number_term(c, d, !(types & TYPE_FRACTION), &term));
        qn_put(c, " |");
        qn_put_term(c, term, false);
    }
    if (types & TYPE_STRING) {
        TRY(qn_string_term(c, d, &term));
        qn_put(c, " |");
        qn_put_term(c, term, true);
    }
    if (types & TYPE_ARRAY) qn_put(c, " | \"[\" @a%u-0", id);
    if (types & TYPE_OBJECT) qn_put(c, " | \"{\" @o%u-0-0", id);
    qn_put(c, "\n");
    if (types & TYPE_ARRAY) TRY(qn_write_array(c, d, id));
    return types & TYPE_OBJECT ? qn_write_object(c, d, id) : QUERN_OK;
}

/* Alternatives start with the empty class, which matches nothing, so that each can have a bar. */
static QuernStatus write_demand(Converter *c, uint32_t id) {
    Demand d = {.count = (int)(interned_size(&c->demands, id) / sizeof(*d.parts))};
    memcpy(d.parts, interned(&c->demands, id), interned_size(&c->demands, id));
    c->terms.steps -= 32 * d.count;
    qn_put(c, "@s%u ::= []", id);
    const json_t *owner, *choice = qn_demand_choice(&d, &owner);
    if (!choice) owner = qn_demand_values(&d);
    if (!owner) return write_types(c, &d, id);
    TRY(choice ? write_choice(c, &d, choice, owner) : write_values(c, &d, owner));
    qn_put(c, "\n");
    return QUERN_OK;
}

static QuernStatus check(const Converter *c) {
    if (c->gbnf->failed || c->demands.failed || c->states.failed || c->sets.failed)
        return FAIL_MEMORY(c->err);
    if (c->gbnf->size > GRAMMAR_MAX_BYTES)
        return FAIL(c->err, QUERN_ERR_UNSUPPORTED,
                    "too intricate; its grammar passes the limit of %d MiB",
                    GRAMMAR_MAX_BYTES >> 20);
    return qn_terms_check(&c->terms, c->err);
}

static QuernStatus convert(Converter *c) {
    TRY(qn_terms_init(&c->terms, c->err));
    Demand root = {0};
    TRY(qn_demand_add(c, &root, c->root));
    buffer_add(c->gbnf, c->name, strlen(c->name));
    qn_put(c, " ::=");
    qn_put_demand(c, &root);
    qn_put(c, "\n");
    for (size_t i = 0; i < COUNT(common_rules); i++) qn_put(c, "%s", common_rules[i]);
    for (uint32_t id = 0; id < c->demands.count && !check(c); id++) TRY(write_demand(c, id));
    for (uint32_t id = 0; id < c->states.count && !check(c); id++) qn_write_state(c, id);
    for (uint32_t id = 0; id < c->sets.count && !check(c); id++) qn_write_set(c, id);
    return check(c);
}

QuernStatus qn_gbnf_add_schema(Buffer *gbnf, const char *name, const json_t *schema,
                               QuernError *err) {
    Converter c = {.made = json_pack("[{ss}]", "type", "object"), .gbnf = gbnf, .name = name};
    if (!c.made) return FAIL_MEMORY(err);
    c.root = schema ? schema : json_array_get(c.made, 0);
    c.err = err;
    const QuernStatus status = convert(&c);
    json_decref(c.made);
    qn_terms_free(&c.terms);
    Interner *interners[] = {&c.patterns, &c.places, &c.demands, &c.states, &c.sets};
    Buffer *buffers[] = {&c.pattern_terms, &c.edges, &c.edge_ends, &c.steps};
    for (size_t i = 0; i < COUNT(interners); i++) qn_intern_free(interners[i]);
    for (size_t i = 0; i < COUNT(buffers); i++) free(buffers[i]->data);
    return status;
}

QuernStatus qn_grammar_from_schema(Grammar **grammar, const Lexicon *lexicon, const json_t *schema,
                                   const char *before, const char *after, QuernError *err) {
    *grammar = NULL;
    Buffer gbnf = {0};
    buffer_add(&gbnf, "root ::= ", 9);
    if (before) qn_gbnf_add_literal(&gbnf, before, strlen(before));
    buffer_add(&gbnf, " j ", 3);
    if (after) qn_gbnf_add_literal(&gbnf, after, strlen(after));
    buffer_add(&gbnf, "\n", 1);
    QuernStatus status = qn_gbnf_add_schema(&gbnf, "j", schema, err);
    if (!status) status = qn_grammar_new(grammar, lexicon, (const char *)gbnf.data, gbnf.size, err);
    free(gbnf.data);
    return status;
}
