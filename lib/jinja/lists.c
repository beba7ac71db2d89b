/* The filters that go through a sequence. */
#include "jinja/value.h"

enum { REJECT = 1, BY_ATTRIBUTE = 2 };

static Value path_key(Run *r, String part) {
    int64_t index = 0;
    size_t n = 0;
    for (; n < MIN(part.size, 18) && part.data[n] >= '0' && part.data[n] <= '9'; n++)
        index = index * 10 + (part.data[n] - '0');
    return n && n == part.size ? int_value(index) : string_value(r, part);
}

/* Follows a path such as "function.name" or "0". */
static Value follow(Run *r, Value v, Value path, Value otherwise) {
    spend(r, 1);
    if (!is_given(path)) return v;
    if (path.kind != V_STRING) return qn_tpl_item(r, v, path);
    const String s = *path.string;
    for (size_t at = 0, end; at <= s.size; at = end + 1) {
        end = qn_tpl_search(r, s, at, OWN("."));
        end = MIN(end, s.size);
        v = qn_tpl_item(r, v, path_key(r, substring(s, at, end)));
        if (v.kind == V_UNDEFINED && is_given(otherwise)) v = otherwise;
    }
    return v;
}

/* Each item, with what it is compared by as its key. */
static Pair *keyed(Run *r, const List *items, Value case_sensitive, Value path) {
    Pair *pairs = qn_tpl_alloc(r, items->count, sizeof(*pairs));
    for (size_t i = 0; i < items->count; i++) {
        const Value item = list_at(items, i);
        Value key = follow(r, item, path, NONE);
        if (key.kind == V_STRING && !qn_tpl_truth(case_sensitive))
            key = string_value(r, qn_tpl_recase(r, *key.string, CASE_LOWER));
        pairs[i] = (Pair){key, item};
    }
    return pairs;
}

static Value length(Run *r, const Call *c) {
    return int_value(qn_tpl_length(r, c->self));
}

static Value to_list(Run *r, const Call *c) {
    return list_value(r, V_LIST, qn_tpl_items(r, c->self));
}

static Value first_or_last(Run *r, const Call *c) {
    const bool last = c->option;
    if (c->self.kind == V_STRING) return qn_tpl_item(r, c->self, int_value(last ? -1 : 0));
    if (c->self.kind == V_GENERATOR && last) qn_tpl_type_error(r, c->self, "a list");
    const List items = qn_tpl_items(r, c->self);
    if (!items.count) return UNDEFINED;
    if (c->self.kind == V_GENERATOR)
        *c->self.list = (List){.values = items.values + 1, .count = items.count - 1};
    return list_at(&items, last ? items.count - 1 : 0);
}

static Value reverse(Run *r, const Call *c) {
    const bool is_string = c->self.kind == V_STRING;
    Value v = qn_tpl_slice(r, is_string ? c->self : to_list(r, c), NONE, NONE, int_value(-1));
    if (!is_string && c->self.kind != V_GENERATOR) v.kind = V_GENERATOR;
    return v;
}

static Value join(Run *r, const Call *c) {
    const List items = qn_tpl_items(r, c->self);
    const String between = c->args[0].kind == V_ABSENT ? OWN("") : qn_tpl_str(r, c->args[0]);
    String out = {0};
    for (size_t i = 0; i < items.count; i++) {
        if (i) qn_tpl_add(r, &out, between);
        qn_tpl_add(r, &out, qn_tpl_str(r, follow(r, list_at(&items, i), c->args[1], NONE)));
    }
    return string_value(r, out);
}

static List pairs_of(Run *r, Value v) {
    if (v.kind != V_DICT) qn_tpl_type_error(r, v, "a dict");
    return qn_tpl_view(r, v.dict, VIEW_ITEMS);
}

static Value to_pairs(Run *r, const Call *c) {
    return list_value(r, V_GENERATOR,
                      c->self.kind == V_UNDEFINED ? (List){0} : pairs_of(r, c->self));
}

static Value sorted(Run *r, Pair *pairs, size_t count, Value backwards) {
    qn_tpl_sort(r, pairs, count, qn_tpl_truth(backwards));
    List list = {0};
    for (size_t i = 0; i < count; i++) qn_tpl_push(r, &list, pairs[i].value);
    return list_value(r, V_LIST, list);
}

static Value sort(Run *r, const Call *c) {
    const Value path = c->args[2];
    if (path.kind == V_STRING && qn_tpl_search(r, *path.string, 0, OWN(",")) != SIZE_MAX)
        UNSUPPORTED(r, "sorting by several attributes");
    const List items = qn_tpl_items(r, c->self);
    Pair *pairs = keyed(r, &items, c->args[1], path);
    /* Jinja's keys are lists, so those that are equal need have no order. */
    for (size_t i = 0; i < items.count; i++) {
        Value *key = qn_tpl_copy(r, &pairs[i].key, sizeof(*key));
        pairs[i].key = list_value(r, V_LIST, (List){.values = key, .count = 1});
    }
    return sorted(r, pairs, items.count, c->args[0]);
}

static Value dict_sort(Run *r, const Call *c) {
    const String by = is_given(c->args[1]) ? qn_tpl_string(r, c->args[1]) : OWN("key");
    const bool by_value = string_is(by, "value");
    if (!by_value && !string_is(by, "key")) RAISE(r, "dictsort goes by 'key' or by 'value'");
    const List items = pairs_of(r, c->self);
    return sorted(r, keyed(r, &items, c->args[0], int_value(by_value)), items.count, c->args[2]);
}

static Value unique(Run *r, const Call *c) {
    const List items = qn_tpl_items(r, c->self);
    const Pair *pairs = keyed(r, &items, c->args[0], c->args[1]);
    Dict seen = {0};
    for (size_t i = 0; i < items.count; i++)
        if (!qn_tpl_find(r, &seen, pairs[i].key))
            qn_tpl_put(r, &seen, pairs[i].key, pairs[i].value);
    return list_value(r, V_GENERATOR, qn_tpl_view(r, &seen, VIEW_VALUES));
}

static Value extreme(Run *r, const Call *c) {
    const List items = qn_tpl_items(r, c->self);
    if (!items.count) return UNDEFINED;
    const Pair *pairs = keyed(r, &items, c->args[0], c->args[1]), *best = pairs;
    for (size_t i = 1; i < items.count; i++)
        if (qn_tpl_order(r, pairs[i].key, best->key) == c->option) best = &pairs[i];
    return best->value;
}

static Value sum(Run *r, const Call *c) {
    const List items = qn_tpl_items(r, c->self);
    Value total = c->args[1].kind == V_ABSENT ? int_value(0) : c->args[1];
    for (size_t i = 0; i < items.count; i++)
        total = qn_tpl_operate(r, DO_ADD, total, follow(r, list_at(&items, i), c->args[0], NONE));
    return total;
}

static Value batch(Run *r, const Call *c) {
    const List items = qn_tpl_items(r, c->self);
    const int64_t size = qn_tpl_integer(r, c->args[0], 0);
    if (size < 1) RAISE(r, "a batch needs a size");
    List rows = {0};
    for (size_t i = 0; i < items.count;) {
        List row = {0};
        for (; row.count < (size_t)size && (i < items.count || is_given(c->args[1])); i++)
            qn_tpl_push(r, &row, i < items.count ? list_at(&items, i) : c->args[1]);
        qn_tpl_push(r, &rows, list_value(r, V_LIST, row));
    }
    return list_value(r, V_GENERATOR, rows);
}

static Value shift(Run *r, Args *args) {
    if (!args->n_positional) RAISE(r, "a filter lacks an argument");
    args->count--;
    args->n_positional--;
    return args->pairs++->value;
}

/* Applies the filter or test that the first argument names, with the others. */
static Value apply(Run *r, Value item, Args args, bool is_test) {
    const String name = qn_tpl_string(r, shift(r, &args));
    const Builtin *builtin = (is_test ? qn_tpl_test : qn_tpl_filter)(name);
    if (!builtin) UNSUPPORTED(r, "the %s '%.*s'", is_test ? "test" : "filter", SHOWN(name));
    spend(r, 8);
    return qn_tpl_call(r, builtin, item, args);
}

/* These two take anything false, such as None, for an empty list. */
static List items_if_any(Run *r, Value v) {
    return qn_tpl_truth(v) ? qn_tpl_items(r, v) : (List){0};
}

static Value attribute_of(Run *r, const Call *c) {
    return follow(r, c->self, c->args[0], c->args[1]);
}

static Value map(Run *r, const Call *c) {
    static const Builtin getter = {"map", attribute_of, 0, 1, {"attribute", "default"}};
    const List items = items_if_any(r, c->self);
    List list = {0};
    for (size_t i = 0; i < items.count; i++) {
        const Value item = list_at(&items, i);
        qn_tpl_push(r, &list,
                    c->all.n_positional ? apply(r, item, c->all, false)
                                        : qn_tpl_call(r, &getter, item, c->all));
    }
    return list_value(r, V_GENERATOR, list);
}

static Value choose(Run *r, const Call *c) {
    const List items = items_if_any(r, c->self);
    Args args = c->all;
    const Value path = c->option & BY_ATTRIBUTE ? shift(r, &args) : NONE;
    List list = {0};
    for (size_t i = 0; i < items.count; i++) {
        Value verdict = follow(r, list_at(&items, i), path, NONE);
        if (args.n_positional) verdict = apply(r, verdict, args, true);
        if (qn_tpl_truth(verdict) != (c->option & REJECT))
            qn_tpl_push(r, &list, list_at(&items, i));
    }
    return list_value(r, V_GENERATOR, list);
}

const Builtin qn_tpl_list_filters[] = {
    {"length", .run = length},
    {"count", .run = length},
    {"list", .run = to_list},
    {"first", first_or_last, .option = false},
    {"last", first_or_last, .option = true},
    {"reverse", .run = reverse},
    {"items", .run = to_pairs},
    {"join", join, 0, 0, {"d", "attribute"}},
    {"sort", sort, 0, 0, {"reverse", "case_sensitive", "attribute"}},
    {"dictsort", dict_sort, 0, 0, {"case_sensitive", "by", "reverse"}},
    {"unique", unique, 0, 0, {"case_sensitive", "attribute"}},
    {"min", extreme, -1, 0, {"case_sensitive", "attribute"}},
    {"max", extreme, 1, 0, {"case_sensitive", "attribute"}},
    {"sum", sum, 0, 0, {"attribute", "start"}},
    {"batch", batch, 0, 1, {"linecount", "fill_with"}},
    {"map", map, 0, 0, {"*"}},
    {"select", choose, 0, 0, {"*"}},
    {"reject", choose, REJECT, 0, {"*"}},
    {"selectattr", choose, BY_ATTRIBUTE, 0, {"*"}},
    {"rejectattr", choose, BY_ATTRIBUTE | REJECT, 0, {"*"}},
    {0},
};
