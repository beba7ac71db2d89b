/* Making values, checking their types and comparing them. */
#include "jinja/value.h"

const char *qn_tpl_type(Value v) {
    static const char *const names[] = {
        [V_ABSENT] = "nothing",
        [V_UNDEFINED] = "an undefined value",
        [V_NONE] = "None",
        [V_BOOL] = "a boolean",
        [V_INT] = "an integer",
        [V_FLOAT] = "a float",
        [V_STRING] = "a string",
        [V_LIST] = "a list",
        [V_TUPLE] = "a tuple",
        [V_RANGE] = "a range",
        [V_VIEW] = "a view of a dict",
        [V_GENERATOR] = "a generator",
        [V_DICT] = "a dict",
        [V_NAMESPACE] = "a namespace",
        [V_LOOP] = "a loop",
        [V_MACRO] = "a macro",
        [V_FUNCTION] = "a function",
    };
    return names[v.kind];
}

void qn_tpl_type_error(Run *r, Value v, const char *wanted) {
    if (v.kind == V_UNDEFINED && v.string) RAISE(r, "'%.*s' is undefined", SHOWN(*v.string));
    RAISE(r, "needs %s, not %s", wanted, qn_tpl_type(v));
}

String qn_tpl_string(Run *r, Value v) {
    if (v.kind != V_STRING) qn_tpl_type_error(r, v, "a string");
    return substring(*v.string, 0, v.string->size);
}

int64_t qn_tpl_integer(Run *r, Value v, int64_t if_absent) {
    if (v.kind == V_ABSENT) return if_absent;
    if (!is_integer(v)) qn_tpl_type_error(r, v, "an integer");
    return v.integer;
}

double qn_tpl_real(Run *r, Value v) {
    if (!is_numeric(v)) qn_tpl_type_error(r, v, "a number");
    return v.kind == V_FLOAT ? v.real : (double)v.integer;
}

bool qn_tpl_truth(Value v) {
    switch (v.kind) {
    case V_ABSENT:
    case V_UNDEFINED:
    case V_NONE: return false;
    case V_BOOL:
    case V_INT: return v.integer;
    case V_FLOAT: return v.real != 0;
    case V_STRING: return v.string->size;
    case V_LIST:
    case V_TUPLE:
    case V_RANGE:
    case V_VIEW: return v.list->count;
    case V_DICT: return v.dict->count;
    default: return true;
    }
}

/* A long double holds any integer or double exactly. */
static int order_numbers(Value a, Value b) {
    const long double x = a.kind == V_FLOAT ? a.real : (long double)a.integer;
    const long double y = b.kind == V_FLOAT ? b.real : (long double)b.integer;
    if (x < y) return -1;
    if (x > y) return 1;
    return x == y ? 0 : UNORDERED;
}

/* How many elements two lists start with alike. */
static size_t common_start(Run *r, const List *a, const List *b) {
    size_t i = 0;
    descend(r);
    while (i < MIN(a->count, b->count) && qn_tpl_equal(r, list_at(a, i), list_at(b, i))) i++;
    ascend(r);
    return i;
}

static bool equal_dicts(Run *r, const Dict *a, const Dict *b) {
    bool equal = a->count == b->count;
    descend(r);
    for (size_t i = 0; equal && i < a->count; i++) {
        const Value *other = qn_tpl_find(r, b, a->pairs[i].key);
        equal = other && qn_tpl_equal(r, a->pairs[i].value, *other);
    }
    ascend(r);
    return equal;
}

bool qn_tpl_equal(Run *r, Value a, Value b) {
    spend(r, 1);
    if (is_numeric(a) && is_numeric(b)) return !order_numbers(a, b);
    if (a.kind != b.kind) return false;
    switch (a.kind) {
    case V_UNDEFINED:
    case V_NONE: return true;
    case V_STRING:
        if (a.string->size == b.string->size) spend(r, a.string->size / BYTES_COPIED);
        return text_equal(string_text(*a.string), string_text(*b.string));
    case V_LIST:
    case V_TUPLE:
    case V_RANGE:
        return a.list->count == b.list->count && common_start(r, a.list, b.list) == a.list->count;
    case V_VIEW: UNSUPPORTED(r, "comparing views of dicts");
    case V_DICT: return equal_dicts(r, a.dict, b.dict);
    default: return a.list == b.list;
    }
}

static int order_sizes(size_t a, size_t b) {
    return (a > b) - (a < b);
}

int qn_tpl_order(Run *r, Value a, Value b) {
    spend(r, 1);
    if (is_numeric(a) && is_numeric(b)) return order_numbers(a, b);
    if (a.kind == V_STRING && b.kind == V_STRING) {
        const size_t size = MIN(a.string->size, b.string->size);
        spend(r, size / BYTES_COPIED);
        const int order = memcmp(a.string->data, b.string->data, size);
        if (order) return order < 0 ? -1 : 1;
        return order_sizes(a.string->size, b.string->size);
    }
    if (!is_array(a) || a.kind != b.kind)
        RAISE(r, "cannot compare %s with %s", qn_tpl_type(a), qn_tpl_type(b));
    const size_t i = common_start(r, a.list, b.list);
    if (i == MIN(a.list->count, b.list->count)) return order_sizes(a.list->count, b.list->count);
    descend(r);
    const int order = qn_tpl_order(r, list_at(a.list, i), list_at(b.list, i));
    ascend(r);
    return order;
}

static void merge_sort(Run *r, Pair *pairs, Pair *spare, size_t count, int first) {
    if (count < 2) return;
    const size_t half = count / 2;
    merge_sort(r, pairs, spare, half, first);
    merge_sort(r, pairs + half, spare, count - half, first);
    memcpy(spare, pairs, half * sizeof(*pairs));
    for (size_t left = 0, right = half; left < half;) {
        Pair *out = &pairs[left + right - half];
        const bool swap =
            right < count && qn_tpl_order(r, pairs[right].key, spare[left].key) == first;
        *out = swap ? pairs[right++] : spare[left++];
    }
}

/* By key. Unlike qsort() it is stable, and a comparison may fail. */
void qn_tpl_sort(Run *r, Pair *pairs, size_t count, bool reverse) {
    merge_sort(r, pairs, qn_tpl_alloc(r, count / 2, sizeof(*pairs)), count, reverse ? 1 : -1);
}

/* Looking for names is most of what a template does, and few have the size of the one wanted. */
Value *qn_tpl_find(Run *r, const Dict *dict, Value key) {
    spend(r, dict->count / 8);
    for (size_t i = 0; i < dict->count; i++) {
        const Value other = dict->pairs[i].key;
        if (key.kind == V_STRING && other.kind == V_STRING &&
            key.string->size != other.string->size)
            continue;
        if (qn_tpl_equal(r, key, other)) return &dict->pairs[i].value;
    }
    return NULL;
}

void qn_tpl_need_hashable(Run *r, Value key) {
    if (key.kind == V_LIST || key.kind == V_DICT) qn_tpl_type_error(r, key, "a key");
    if (key.kind != V_TUPLE) return;
    descend(r);
    spend(r, key.list->count);
    for (size_t i = 0; i < key.list->count; i++) qn_tpl_need_hashable(r, list_at(key.list, i));
    ascend(r);
}

static void add_pair(Run *r, Dict *dict, Value key, Value value) {
    dict->pairs = qn_tpl_grow(r, dict->pairs, dict->count, &dict->capacity, sizeof(Pair));
    dict->pairs[dict->count++] = (Pair){key, value};
}

void qn_tpl_put(Run *r, Dict *dict, Value key, Value value) {
    qn_tpl_need_hashable(r, key);
    Value *place = qn_tpl_find(r, dict, key);
    if (place)
        *place = value;
    else
        add_pair(r, dict, key, value);
}

static Value string_from(Run *r, Text text, TextOrigin origin) {
    String s = own(text);
    if (origin != FROM_TEMPLATE) s.origins = memset(qn_tpl_alloc(r, s.size, 1), origin, s.size);
    return string_value(r, s);
}

static Value dict_from_json(Run *r, const JsonPlace *place, OriginRule *rule) {
    Dict *dict = NEW(r, Dict, 0);
    json_t *object = (json_t *)place->value, *member;
    const char *key;
    size_t size;
    json_object_keylen_foreach(object, key, size, member) {
        const Value value = qn_tpl_from_json(r, &(JsonPlace){place, key, member}, rule);
        add_pair(r, dict, string_from(r, (Text){key, size}, FROM_DATA), value);
    }
    return (Value){.kind = V_DICT, .dict = dict};
}

static Value list_from_json(Run *r, const JsonPlace *place, OriginRule *rule) {
    List list = {0};
    for (size_t i = 0; i < json_array_size(place->value); i++) {
        const JsonPlace element = {place, NULL, json_array_get(place->value, i)};
        qn_tpl_push(r, &list, qn_tpl_from_json(r, &element, rule));
    }
    return list_value(r, V_LIST, list);
}

/* Strings are borrowed. Without a rule they count as the template's. */
Value qn_tpl_from_json(Run *r, const JsonPlace *place, OriginRule *rule) {
    const json_t *json = place->value;
    if (json_is_string(json))
        return string_from(r, json_as_text(json), rule ? rule(place) : FROM_TEMPLATE);
    if (json_is_integer(json)) return int_value(json_integer_value(json));
    if (json_is_real(json)) return float_value(json_real_value(json));
    if (json_is_boolean(json)) return bool_value(json_is_true(json));
    if (json_is_absent(json)) return NONE;
    descend(r);
    const Value value = (json_is_array(json) ? list_from_json : dict_from_json)(r, place, rule);
    ascend(r);
    return value;
}
