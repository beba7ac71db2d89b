/* Whether the arguments that a model wrote freely fit a strict tool's schema. The schema's grammar
 * cannot tell, since it leaves valid texts out, such as those with the keys in another order.
 * docs/chat.md lists the keywords that are checked. */
#include <math.h>

#include "chat/internal.h"

/* References can go round in circles, and alternatives multiply. Past these nothing fits. */
enum { MAX_DEPTH = 512, MAX_STEPS = 1 << 22 };

typedef struct Checker {
    const json_t *root;
    int depth;
    int64_t steps; /* that are left */
} Checker;

static bool fits(Checker *c, const json_t *schema, const json_t *value);

/* Unlike json_equal(), it takes 1 for 1.0. */
static bool is_same(const json_t *a, const json_t *b) {
    if (json_is_number(a) && json_is_number(b)) return json_number_value(a) == json_number_value(b);
    if (!json_is_array(a) && !json_is_object(a)) return json_equal(a, b);
    bool same = b && json_typeof(a) == json_typeof(b) && json_array_size(a) == json_array_size(b) &&
                json_object_size(a) == json_object_size(b);
    for (size_t i = 0; same && i < json_array_size(a); i++)
        same = is_same(json_array_get(a, i), json_array_get(b, i));
    const char *key;
    json_t *member;
    json_object_foreach((json_t *)a, key, member) {
        same = same && is_same(member, json_object_get(b, key));
    }
    return same;
}

static bool has_type(const json_t *type, const json_t *value) {
    static const char *const names[] = {
        [JSON_OBJECT] = "object",  [JSON_ARRAY] = "array", [JSON_STRING] = "string",
        [JSON_INTEGER] = "number", [JSON_REAL] = "number", [JSON_TRUE] = "boolean",
        [JSON_FALSE] = "boolean",  [JSON_NULL] = "null",
    };
    const Text name = json_as_text(type);
    const double number = json_number_value(value);
    if (text_equal(name, TEXT("integer"))) return json_is_number(value) && number == floor(number);
    return text_equal(name, text_of(names[json_typeof(value)]));
}

static bool matches_one(Checker *c, const json_t *list, const json_t *value,
                        bool (*matches)(const json_t *, const json_t *)) {
    for (size_t i = 0; i < json_array_size(list); i++, c->steps--)
        if (matches(json_array_get(list, i), value)) return true;
    return !json_is_array(list);
}

/* NaN if there is none, which no comparison fails by. */
static double bound(const json_t *schema, const char *keyword) {
    const json_t *number = json_object_get(schema, keyword);
    return json_is_number(number) ? json_number_value(number) : NAN;
}

static bool is_within(const json_t *schema, const char *least, const char *most, double number) {
    return !(number < bound(schema, least) || number > bound(schema, most));
}

static bool number_fits(const json_t *schema, double number) {
    if (number <= bound(schema, "exclusiveMinimum")) return false;
    if (number >= bound(schema, "exclusiveMaximum")) return false;
    return is_within(schema, "minimum", "maximum", number);
}

static bool array_fits(Checker *c, const json_t *schema, const json_t *array) {
    const json_t *firsts = json_object_get(schema, "prefixItems");
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *own = json_array_get(firsts, i);
        if (!fits(c, own ? own : json_object_get(schema, "items"), json_array_get(array, i)))
            return false;
    }
    return is_within(schema, "minItems", "maxItems", (double)json_array_size(array));
}

static bool object_fits(Checker *c, const json_t *schema, const json_t *object) {
    const json_t *required = json_object_get(schema, "required");
    for (size_t i = 0; i < json_array_size(required); i++, c->steps--) {
        const Text name = json_as_text(json_array_get(required, i));
        if (!json_object_getn(object, name.data, name.size)) return false;
    }
    const json_t *others = json_object_get(schema, "patternProperties")
                               ? NULL
                               : json_object_get(schema, "additionalProperties");
    const char *key;
    json_t *member;
    json_object_foreach((json_t *)object, key, member) {
        const json_t *own = json_object_get(json_object_get(schema, "properties"), key);
        if (!fits(c, own ? own : others, member)) return false;
    }
    return true;
}

/* NULL unless it is a path of plain keys into this schema. */
static const json_t *resolve(Checker *c, Text ref) {
    const json_t *target = text_starts(ref, TEXT("#")) ? c->root : NULL;
    for (size_t at = 2, size; target && at <= ref.size; at += size + 1) {
        size = strcspn(ref.data + at, "/");
        target = json_object_getn(target, ref.data + at, size);
        c->steps -= (int64_t)size;
    }
    return target;
}

static size_t count_fitting(Checker *c, const json_t *schemas, const json_t *value) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(schemas) && c->steps >= 0; i++)
        count += fits(c, json_array_get(schemas, i), value);
    return count;
}

static bool subschemas_fit(Checker *c, const json_t *schema, const json_t *value) {
    const json_t *all = json_object_get(schema, "allOf"), *any = json_object_get(schema, "anyOf"),
                 *one = json_object_get(schema, "oneOf");
    /* Two alternatives may differ only in what is not checked, so oneOf counts as anyOf. */
    return count_fitting(c, all, value) == json_array_size(all) &&
           (!any || count_fitting(c, any, value)) && (!one || count_fitting(c, one, value)) &&
           fits(c, resolve(c, field_text(schema, "$ref")), value);
}

static bool keywords_fit(Checker *c, const json_t *schema, const json_t *value) {
    const json_t *type = json_object_get(schema, "type"), *only = json_object_get(schema, "const");
    if (json_is_string(type) ? !has_type(type, value) : !matches_one(c, type, value, has_type))
        return false;
    if (only && !is_same(only, value)) return false;
    if (!matches_one(c, json_object_get(schema, "enum"), value, is_same)) return false;
    if (json_is_number(value)) return number_fits(schema, json_number_value(value));
    if (json_is_array(value)) return array_fits(c, schema, value);
    return !json_is_object(value) || object_fits(c, schema, value);
}

static bool fits(Checker *c, const json_t *schema, const json_t *value) {
    if (c->depth == MAX_DEPTH) c->steps = 0;
    if (--c->steps < 0) return false;
    if (!json_is_object(schema)) return !json_is_false(schema);
    c->depth++;
    const bool result = keywords_fit(c, schema, value) && subschemas_fit(c, schema, value);
    c->depth--;
    return result;
}

bool qn_arguments_fit(const json_t *schema, const json_t *arguments) {
    return fits(&(Checker){.root = schema, .steps = MAX_STEPS}, schema, arguments);
}
