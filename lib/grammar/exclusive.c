/* A grammar cannot count how many alternatives match, so oneOf is written as anyOf where no value
 * that we write for one of them can satisfy another. Each function here tries to prove that: it
 * sets *apart if nothing written for `a` is valid for `b`, and leaves it false when in doubt. */
#include "grammar/schema.h"

enum { MAX_PROOF_DEPTH = 12 };

static QuernStatus prove(Converter *c, const Demand *a, const Demand *b, int depth, bool *apart);

static bool sizes_differ(const Demand *a, const Demand *b, const char *least, const char *most) {
    const CodeRange x = qn_demand_sizes(a, least, most), y = qn_demand_sizes(b, least, most);
    return x.high < y.low || y.high < x.low;
}

static QuernStatus prove_arrays(Converter *c, const Demand *a, const Demand *b, int depth,
                                bool *apart) {
    *apart = sizes_differ(a, b, "minItems", "maxItems");
    const uint32_t n_sure = MAX(qn_demand_sizes(a, "minItems", "maxItems").low,
                                qn_demand_sizes(b, "minItems", "maxItems").low);
    for (uint32_t i = 0; i < MIN(n_sure, MAX_PROOF_DEPTH) && !*apart; i++) {
        Demand x, y;
        TRY(qn_demand_element(c, a, i, &x));
        TRY(qn_demand_element(c, b, i, &y));
        TRY(prove(c, &x, &y, depth + 1, apart));
    }
    return QUERN_OK;
}

static QuernStatus prove_member(Converter *c, const Demand *a, const Demand *b, Text key, int depth,
                                bool *apart) {
    Demand x, y;
    TRY(qn_demand_member(c, a, key, &x));
    TRY(qn_demand_member(c, b, key, &y));
    return prove(c, &x, &y, depth + 1, apart);
}

/* One key tells them apart if either needs it. */
static QuernStatus prove_by_keys(Converter *c, const Demand *a, json_t *keys, const Demand *b,
                                 int depth, bool *apart) {
    const char *name;
    json_t *value;
    json_object_foreach(keys, name, value) {
        if (json_is_true(value)) TRY(prove_member(c, a, b, text_of(name), depth, apart));
        if (*apart) return QUERN_OK;
    }
    EACH_PART(part, b) {
        size_t i;
        json_array_foreach(json_object_get(*part, "required"), i, value) {
            const json_t *named = json_object_get(keys, json_string_value(value));
            *apart = !named && !qn_demand_is_open(a);
            if (!*apart && !json_is_true(named))
                TRY(prove_member(c, a, b, text_of_json(value), depth, apart));
            if (*apart) return QUERN_OK;
        }
    }
    return QUERN_OK;
}

static QuernStatus prove_objects(Converter *c, const Demand *a, const Demand *b, int depth,
                                 bool *apart) {
    json_t *keys = qn_demand_keys(c, a);
    if (!keys) return FAIL_MEMORY(c->err);
    *apart = false;
    const QuernStatus status = prove_by_keys(c, a, keys, b, depth, apart);
    json_decref(keys);
    return status;
}

static QuernStatus prove_values(Converter *c, const Demand *a, const Demand *b, const json_t *owner,
                                bool *apart) {
    const json_t *value;
    bool both = false;
    for (size_t i = 0; !both && (value = qn_listed_value(owner, i)); i++) {
        TRY(qn_demand_admits(c, a, owner, value, &both));
        if (both) TRY(qn_demand_admits(c, b, owner, value, &both));
    }
    *apart = !both;
    return QUERN_OK;
}

static QuernStatus prove_branches(Converter *c, const Demand *a, const Demand *b,
                                  const json_t *choice, bool of_a, int depth, bool *apart) {
    *apart = true;
    for (size_t i = 0; i < json_array_size(choice) && *apart; i++) {
        Demand branch;
        TRY(qn_demand_branch(c, of_a ? a : b, choice, i, &branch));
        TRY(prove(c, of_a ? &branch : a, of_a ? b : &branch, depth + 1, apart));
    }
    return QUERN_OK;
}

static QuernStatus prove(Converter *c, const Demand *a, const Demand *b, int depth, bool *apart) {
    c->terms.steps -= 16 + 4 * (a->count + b->count);
    TRY(qn_terms_check(&c->terms, c->err));
    *apart = !(qn_demand_types(a, false) & qn_demand_types(b, false));
    if (*apart || !b->count || depth > MAX_PROOF_DEPTH) return QUERN_OK;

    const json_t *owner, *choice = qn_demand_choice(a, &owner);
    if (choice) return prove_branches(c, a, b, choice, true, depth, apart);
    choice = qn_demand_choice(b, &owner);
    if (choice) return prove_branches(c, a, b, choice, false, depth, apart);
    owner = qn_demand_values(qn_demand_values(a) ? a : b);
    if (owner) return prove_values(c, a, b, owner, apart);

    const unsigned types = qn_demand_types(a, true) & qn_demand_types(b, false);
    const Interval x = qn_number_interval(a), y = qn_number_interval(b);
    *apart = !(types & (TYPE_NULL | TYPE_BOOLEAN)) &&
             (!(types & TYPE_NUMBER) || x.high < y.low || y.high < x.low) &&
             (!(types & TYPE_STRING) || sizes_differ(a, b, "minLength", "maxLength"));
    if (*apart && types & TYPE_ARRAY) TRY(prove_arrays(c, a, b, depth, apart));
    if (*apart && types & TYPE_OBJECT) TRY(prove_objects(c, a, b, depth, apart));
    return QUERN_OK;
}

QuernStatus qn_check_exclusive(Converter *c, const Demand *d, const json_t *owner) {
    const json_t *choice = json_object_get(owner, "oneOf");
    for (size_t i = 0; i < json_array_size(choice); i++) {
        Demand own;
        TRY(qn_demand_branch(c, d, choice, i, &own));
        for (size_t j = 0; j < json_array_size(choice); j++) {
            if (i == j) continue;
            Demand other = {0};
            bool apart;
            TRY(qn_demand_add(c, &other, json_array_get(choice, j)));
            TRY(prove(c, &own, &other, 0, &apart));
            if (apart) continue;
            const QuernStatus status = REFUSE(c, owner, "oneOf", QUERN_ERR_UNSUPPORTED,
                                              "alternatives %zu and %zu might both match", i, j);
            qn_error_hint(c->err, "use anyOf, or give each a required key with its own const");
            return status;
        }
    }
    return QUERN_OK;
}
