/* Gathering the schemas that apply to a value: keywords, references and alternatives. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "grammar/schema.h"

enum { TYPE_SCHEMA = TYPE_OBJECT | TYPE_BOOLEAN, NO_SIGN = 128, LIST_OF_TEXT = 256 };

typedef struct Keyword {
    const char *name;
    unsigned shape;    /* the types that its own value may have */
    unsigned bears_on; /* the types that it constrains; none if it only leads elsewhere */
    bool unsupported;
} Keyword;

/* Any other keyword is an annotation. */
static const Keyword keywords[] = {
    {"$ref", TYPE_STRING, 0, false},
    {"allOf", TYPE_ARRAY, 0, false},
    {"anyOf", TYPE_ARRAY, TYPE_ANY, false},
    {"oneOf", TYPE_ARRAY, TYPE_ANY, false},
    {"type", TYPE_STRING | TYPE_ARRAY | LIST_OF_TEXT, TYPE_ANY, false},
    {"enum", TYPE_ARRAY, TYPE_ANY, false},
    {"const", TYPE_ANY, TYPE_ANY, false},
    {"minimum", TYPE_NUMBER, TYPE_NUMBER, false},
    {"maximum", TYPE_NUMBER, TYPE_NUMBER, false},
    {"exclusiveMinimum", TYPE_NUMBER | TYPE_BOOLEAN, TYPE_NUMBER, false},
    {"exclusiveMaximum", TYPE_NUMBER | TYPE_BOOLEAN, TYPE_NUMBER, false},
    {"multipleOf", TYPE_NUMBER | NO_SIGN, TYPE_NUMBER, false},
    {"minLength", TYPE_INTEGER | NO_SIGN, TYPE_STRING, false},
    {"maxLength", TYPE_INTEGER | NO_SIGN, TYPE_STRING, false},
    {"pattern", TYPE_STRING, TYPE_STRING, false},
    {"format", TYPE_STRING, TYPE_STRING, false},
    {"items", TYPE_SCHEMA | TYPE_ARRAY, TYPE_ARRAY, false},
    {"prefixItems", TYPE_ARRAY, TYPE_ARRAY, false},
    {"additionalItems", TYPE_SCHEMA, TYPE_ARRAY, false},
    {"minItems", TYPE_INTEGER | NO_SIGN, TYPE_ARRAY, false},
    {"maxItems", TYPE_INTEGER | NO_SIGN, TYPE_ARRAY, false},
    {"properties", TYPE_OBJECT, TYPE_OBJECT, false},
    {"patternProperties", TYPE_OBJECT, TYPE_OBJECT, false},
    {"additionalProperties", TYPE_SCHEMA, TYPE_OBJECT, false},
    {"propertyNames", TYPE_SCHEMA, TYPE_OBJECT, false},
    {"required", TYPE_ARRAY | LIST_OF_TEXT, TYPE_OBJECT, false},
    {"minProperties", TYPE_INTEGER | NO_SIGN, TYPE_OBJECT, false},
    {"maxProperties", TYPE_INTEGER | NO_SIGN, TYPE_OBJECT, false},

    {"not", TYPE_SCHEMA, TYPE_ANY, true},
    {"if", TYPE_SCHEMA, TYPE_ANY, true},
    {"$dynamicRef", TYPE_ANY, TYPE_ANY, true},
    {"$recursiveRef", TYPE_ANY, TYPE_ANY, true},
    {"extends", TYPE_ANY, TYPE_ANY, true},
    {"disallow", TYPE_ANY, TYPE_ANY, true},
    {"divisibleBy", TYPE_ANY, TYPE_NUMBER, true},
    {"uniqueItems", TYPE_BOOLEAN, TYPE_ARRAY, true},
    {"contains", TYPE_SCHEMA, TYPE_ARRAY, true},
    {"unevaluatedItems", TYPE_SCHEMA, TYPE_ARRAY, true},
    {"unevaluatedProperties", TYPE_SCHEMA, TYPE_OBJECT, true},
    {"dependencies", TYPE_OBJECT, TYPE_OBJECT, true},
    {"dependentRequired", TYPE_OBJECT, TYPE_OBJECT, true},
    {"dependentSchemas", TYPE_OBJECT, TYPE_OBJECT, true},
};

#define EACH_KEYWORD(k) for (const Keyword *(k) = keywords; (k) < keywords + COUNT(keywords); (k)++)

/* Appends the way from `from` to `target`, and leaves the path as it was if there is none. */
static bool find_path(Buffer *path, const json_t *from, const json_t *target) {
    if (from == target) return true;
    const size_t size = path->size;
    const char *key;
    json_t *child;
    json_object_foreach((json_t *)from, key, child) {
        buffer_add(path, "/", 1);
        buffer_add(path, key, strlen(key));
        if (find_path(path, child, target)) return true;
        path->size = size;
    }
    for (size_t i = 0; i < json_array_size(from); i++) {
        char step[24];
        buffer_add(path, step, sprintf(step, "/%zu", i));
        if (find_path(path, json_array_get(from, i), target)) return true;
        path->size = size;
    }
    return false;
}

void qn_schema_place(const Converter *c, const json_t *schema, const char *keyword) {
    Buffer path = {0};
    find_path(&path, c->root, schema);
    char place[400];
    snprintf(place, sizeof(place), "#%.*s%s%s", (int)MIN(path.size, 300),
             path.size ? (const char *)path.data : "", *keyword ? "/" : "", keyword);
    free(path.data);
    qn_error_prefix(c->err, place);
}

unsigned qn_value_type(const json_t *value) {
    const double number = json_number_value(value);
    switch (json_typeof(value)) {
    case JSON_NULL: return TYPE_NULL;
    case JSON_STRING: return TYPE_STRING;
    case JSON_ARRAY: return TYPE_ARRAY;
    case JSON_OBJECT: return TYPE_OBJECT;
    case JSON_TRUE:
    case JSON_FALSE: return TYPE_BOOLEAN;
    default: return number == floor(number) ? TYPE_INTEGER : TYPE_FRACTION;
    }
}

/* 0 if a name is unknown. */
static unsigned named_types(const json_t *type) {
    static const char *const names[] = {"null",   "boolean", "integer", "number",
                                        "string", "array",   "object"};
    unsigned types = 0;
    for (size_t i = 0; i < json_array_size(type); i++) {
        const unsigned one = named_types(json_array_get(type, i));
        if (!one) return 0;
        types |= one;
    }
    for (size_t i = 0; i < COUNT(names); i++)
        if (text_equal(text_of_json(type), text_of(names[i]))) types = 1U << i;
    return types & TYPE_FRACTION ? types | TYPE_INTEGER : types;
}

static bool has_shape(const json_t *value, unsigned shape) {
    for (size_t i = 0; i < json_array_size(value) && shape & LIST_OF_TEXT; i++) {
        const Text text = text_of_json(json_array_get(value, i));
        if (!text.data || strlen(text.data) != text.size) return false;
    }
    return qn_value_type(value) & shape && !(shape & NO_SIGN && json_number_value(value) < 0);
}

static QuernStatus check_keywords(Converter *c, const json_t *schema, bool *constrains) {
    *constrains = false;
    EACH_KEYWORD(k) {
        const json_t *value = json_object_get(schema, k->name);
        if (!value) continue;
        c->terms.steps -= json_array_size(value) / 8;
        if (!has_shape(value, k->shape))
            return REFUSE(c, schema, k->name, QUERN_ERR_FORMAT, "cannot have such a value");
        *constrains |= k->bears_on != 0;
    }
    const json_t *type = json_object_get(schema, "type");
    if (!type || named_types(type)) return QUERN_OK;
    return REFUSE(c, schema, "type", QUERN_ERR_FORMAT,
                  "must be null, boolean, integer, number, string, array or object");
}

/* Follows one step of a JSON pointer, which is in a URI's fragment. */
static const json_t *follow(const json_t *from, const char **at, const char *end, Buffer *key) {
    for (key->size = 0; *at < end && **at != '/';) {
        uint32_t byte = (uint8_t) * (*at)++;
        if (byte == '~' && (**at == '0' || **at == '1'))
            byte = *(*at)++ == '0' ? '~' : '/';
        else if (byte == '%' && !qn_read_hex(at, end, 2, &byte))
            byte = '%';
        BUFFER_PUSH(key, uint8_t, byte);
    }
    if (!buffer_room(key, 1)) return NULL;
    const char *name = (const char *)key->data, *name_end = name + key->size;
    uint32_t index;
    if (!json_is_array(from)) return json_object_getn(from, name, key->size);
    return qn_read_count(&name, name_end, &index) && name == name_end ? json_array_get(from, index)
                                                                      : NULL;
}

static QuernStatus resolve(Converter *c, const json_t *schema, Text ref, const json_t **target) {
    if (!text_equal(ref, TEXT("#")) && !text_starts(ref, TEXT("#/")))
        return REFUSE(c, schema, "$ref", QUERN_ERR_UNSUPPORTED,
                      "%.200s: only pointers into this schema, such as #/$defs/name, are followed",
                      ref.data);
    Buffer key = {0};
    *target = c->root;
    for (const char *at = ref.data + 1, *end = ref.data + ref.size; *target && at++ < end;)
        *target = follow(*target, &at, end, &key);
    free(key.data);
    c->terms.steps -= ref.size / 8;
    if (key.failed) return FAIL_MEMORY(c->err);
    if (*target) return QUERN_OK;
    return REFUSE(c, schema, "$ref", QUERN_ERR_FORMAT, "%.200s is not in the schema", ref.data);
}

static bool has_part(const Demand *d, const json_t *wanted) {
    EACH_PART(part, d) {
        if (*part == wanted) return true;
    }
    return false;
}

QuernStatus qn_demand_mark(Converter *c, Demand *d, const json_t *mark) {
    if (d->count == MAX_DEMANDS)
        return REFUSE(c, mark, "", QUERN_ERR_UNSUPPORTED,
                      "more than %d schemas apply to one value, which is the limit", MAX_DEMANDS);
    d->parts[d->count++] = mark;
    return QUERN_OK;
}

/* An $id inside the schema changes what the references below it mean. */
static QuernStatus check_base(Converter *c, const json_t *schema) {
    const char *id = json_string_value(json_object_get(schema, "$id"));
    c->saw_id |= id && *id != '#' && schema != c->root;
    c->saw_ref |= json_object_get(schema, "$ref") != NULL;
    if (!c->saw_id || !c->saw_ref) return QUERN_OK;
    return REFUSE(c, schema, "", QUERN_ERR_UNSUPPORTED, "$ref with an inner $id is not supported");
}

static bool allows_all(const json_t *schema) {
    return json_is_true(schema) || (json_is_object(schema) && !json_object_size(schema));
}

static QuernStatus add(Converter *c, Demand *d, const json_t *schema, int depth) {
    d->impossible |= json_is_false(schema) || allows_all(json_object_get(schema, "not"));
    if (!schema || json_is_boolean(schema) || d->impossible) return QUERN_OK;
    if (!json_is_object(schema))
        return REFUSE(c, schema, "", QUERN_ERR_FORMAT, "a schema is an object, true or false");
    if (has_part(d, schema)) return QUERN_OK;
    if (depth > GRAMMAR_MAX_NESTING)
        return REFUSE(c, schema, "", QUERN_ERR_UNSUPPORTED,
                      "$ref and allOf go round in a circle, or more than %d deep",
                      GRAMMAR_MAX_NESTING);
    c->terms.steps -= COUNT(keywords);
    TRY(qn_terms_check(&c->terms, c->err));
    bool constrains;
    TRY(check_keywords(c, schema, &constrains));
    TRY(check_base(c, schema));
    if (constrains) TRY(qn_demand_mark(c, d, schema));

    const json_t *ref = json_object_get(schema, "$ref"), *all = json_object_get(schema, "allOf");
    const json_t *target = NULL;
    if (ref) TRY(resolve(c, schema, text_of_json(ref), &target));
    TRY(add(c, d, target, depth + 1));
    for (size_t i = 0; i < json_array_size(all); i++)
        TRY(add(c, d, json_array_get(all, i), depth + 1));
    return QUERN_OK;
}

QuernStatus qn_demand_add(Converter *c, Demand *d, const json_t *schema) {
    return add(c, d, schema, 0);
}

const json_t *qn_demand_choice(const Demand *d, const json_t **owner) {
    EACH_PART(part, d) {
        for (int i = 0; i < 2; i++) {
            const json_t *choice = json_object_get(*part, i ? "oneOf" : "anyOf");
            *owner = *part;
            if (choice && !has_part(d, choice)) return choice;
        }
    }
    return NULL;
}

QuernStatus qn_demand_branch(Converter *c, const Demand *d, const json_t *choice, size_t i,
                             Demand *branch) {
    *branch = *d;
    TRY(qn_demand_mark(c, branch, choice));
    return qn_demand_add(c, branch, json_array_get(choice, i));
}

/* A schema with no type but with, say, `properties` is taken to mean an object. */
unsigned qn_demand_types(const Demand *d, bool written) {
    unsigned types = d->impossible ? 0 : TYPE_ANY, implied = 0;
    EACH_PART(part, d) {
        const json_t *type = json_object_get(*part, "type");
        if (type) types &= named_types(type);
        if (type || json_object_get(*part, "enum") || json_object_get(*part, "const"))
            written = false;
        EACH_KEYWORD(k) {
            if (written && k->bears_on != TYPE_ANY && json_object_get(*part, k->name))
                implied |= k->bears_on;
        }
    }
    return written && implied ? types & implied : types;
}

static bool says_nothing(const Demand *d, const char *name, const json_t *value) {
    if (!strcmp(name, "uniqueItems"))
        return json_is_false(value) || qn_demand_sizes(d, "minItems", "maxItems").high <= 1;
    if (!strcmp(name, "not")) return json_is_false(value);
    return allows_all(value) && (strstr(name, "unevaluated") || strstr(name, "dependen"));
}

QuernStatus qn_demand_refuse(Converter *c, const Demand *d, unsigned types) {
    EACH_PART(part, d) {
        EACH_KEYWORD(k) {
            if (!k->unsupported || !(k->bears_on & types)) continue;
            const json_t *value = json_object_get(*part, k->name);
            if (value && !says_nothing(d, k->name, value))
                return REFUSE(c, *part, k->name, QUERN_ERR_UNSUPPORTED, "not supported");
        }
    }
    return QUERN_OK;
}

CodeRange qn_demand_sizes(const Demand *d, const char *least, const char *most) {
    CodeRange sizes = {0, UNBOUNDED};
    EACH_PART(part, d) {
        const double low = json_number_value(json_object_get(*part, least));
        const json_t *high = json_object_get(*part, most);
        sizes.low = MAX(sizes.low, (uint32_t)fmin(low, GRAMMAR_MAX_REPEAT + 1));
        if (high) sizes.high = fmin(sizes.high, fmin(json_number_value(high), GRAMMAR_MAX_REPEAT));
    }
    return sizes;
}
