/* Tests, global functions, the methods of lists and dicts, and calling any builtin. */
#include <time.h>

#include "jinja/value.h"

#define KIND(name) (1 << V_##name)

enum {
    SEQUENCES =
        KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT),
    ITERABLES = SEQUENCES | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION),
};

static Value is_of_kind(Run *r, const Call *c) {
    (void)r;
    return bool_value(c->option >> c->self.kind & 1);
}

static Value is_constant(Run *r, const Call *c) {
    (void)r;
    return bool_value(c->self.kind == V_BOOL && c->self.integer == c->option);
}

static Value is_same(Run *r, const Call *c) {
    const Value a = c->self, b = c->args[0];
    if (a.kind != b.kind || a.kind == V_UNDEFINED) return bool_value(false);
    return bool_value(a.kind <= V_STRING ? qn_tpl_equal(r, a, b) : a.list == b.list);
}

static Value has_remainder(Run *r, const Call *c) {
    const Value divisor = c->args[0].kind == V_ABSENT ? int_value(2) : c->args[0];
    const Value rest = qn_tpl_operate(r, DO_MODULO, c->self, divisor);
    return bool_value(qn_tpl_equal(r, rest, int_value(c->option)));
}

static Value compare(Run *r, const Call *c) {
    return qn_tpl_operate(r, c->option, c->self, c->args[0]);
}

static const Builtin tests[] = {
    {"defined", is_of_kind, .option = ~KIND(UNDEFINED)},
    {"undefined", is_of_kind, .option = KIND(UNDEFINED)},
    {"none", is_of_kind, .option = KIND(NONE)},
    {"boolean", is_of_kind, .option = KIND(BOOL)},
    {"integer", is_of_kind, .option = KIND(INT)},
    {"float", is_of_kind, .option = KIND(FLOAT)},
    {"number", is_of_kind, .option = KIND(BOOL) | KIND(INT) | KIND(FLOAT)},
    {"string", is_of_kind, .option = KIND(STRING)},
    {"mapping", is_of_kind, .option = KIND(DICT)},
    {"sequence", is_of_kind, .option = SEQUENCES},
    {"iterable", is_of_kind, .option = ITERABLES},
    {"callable", is_of_kind, .option = CALLABLES},
    {"true", is_constant, .option = true},
    {"false", is_constant, .option = false},
    {"lower", qn_tpl_classify, .option = ALL_LOWER},
    {"upper", qn_tpl_classify, .option = ALL_UPPER},
    {"odd", has_remainder, .option = 1},
    {"even", has_remainder, .option = 0},
    {"divisibleby", has_remainder, 0, 1, {"num"}},
    {"sameas", is_same, 0, 1, {"other"}},
    {"in", compare, DO_IN, 1, {"seq"}},
    {"==", compare, DO_EQUAL, 1, {"b"}},
    {"eq", compare, DO_EQUAL, 1, {"b"}},
    {"equalto", compare, DO_EQUAL, 1, {"b"}},
    {"!=", compare, DO_UNEQUAL, 1, {"b"}},
    {"ne", compare, DO_UNEQUAL, 1, {"b"}},
    {"<", compare, DO_LESS, 1, {"b"}},
    {"lt", compare, DO_LESS, 1, {"b"}},
    {"lessthan", compare, DO_LESS, 1, {"b"}},
    {"<=", compare, DO_AT_MOST, 1, {"b"}},
    {"le", compare, DO_AT_MOST, 1, {"b"}},
    {">", compare, DO_GREATER, 1, {"b"}},
    {"gt", compare, DO_GREATER, 1, {"b"}},
    {"greaterthan", compare, DO_GREATER, 1, {"b"}},
    {">=", compare, DO_AT_LEAST, 1, {"b"}},
    {"ge", compare, DO_AT_LEAST, 1, {"b"}},
    {0},
};

static Value range(Run *r, const Call *c) {
    const bool alone = c->args[1].kind == V_ABSENT;
    const int64_t first = qn_tpl_integer(r, c->args[0], 0);
    return qn_tpl_range(r, alone ? 0 : first, qn_tpl_integer(r, c->args[1], first),
                        qn_tpl_integer(r, c->args[2], 1));
}

static void put_all(Run *r, Dict *dict, Value from) {
    if (from.kind == V_UNDEFINED) qn_tpl_type_error(r, from, "a dict");
    const List pairs =
        from.kind == V_DICT ? qn_tpl_view(r, from.dict, VIEW_ITEMS) : qn_tpl_items(r, from);
    for (size_t i = 0; i < pairs.count; i++) {
        const List pair = qn_tpl_items(r, list_at(&pairs, i));
        if (pair.count != 2) RAISE(r, "a dict is made of pairs");
        qn_tpl_put(r, dict, list_at(&pair, 0), list_at(&pair, 1));
    }
}

static Value make_dict(Run *r, const Call *c) {
    Dict *dict = NEW(r, Dict, 0);
    if (c->all.n_positional > 1) RAISE(r, "a dict is made of one thing, and of names");
    if (c->all.n_positional) put_all(r, dict, c->all.pairs[0].value);
    for (size_t i = c->all.n_positional; i < c->all.count; i++)
        qn_tpl_put(r, dict, c->all.pairs[i].key, c->all.pairs[i].value);
    return (Value){.kind = c->option, .dict = dict};
}

static Value raise_exception(Run *r, const Call *c) {
    const String message = qn_tpl_str(r, c->args[0]);
    RAISE(r, "%.*s", (int)MIN(message.size, 700), message.data);
}

static Value strftime_now(Run *r, const Call *c) {
    String format = qn_tpl_string(r, c->args[0]), out = {0};
    TextOrigin origin = FROM_TEMPLATE;
    char text[512];
    spend(r, sizeof(text) + format.size);
    for (size_t i = 0; i < format.size; i++) origin = MAX(origin, origin_at(format, i));
    /* The dot tells an empty result from one that does not fit. */
    qn_tpl_add(r, &format, OWN(".\0"));
    struct tm now;
    const size_t size =
        localtime_r(&r->now, &now) ? strftime(text, sizeof(text), format.data, &now) : 0;
    if (!size) PAST_LIMIT(r, "%zu bytes in a date", sizeof(text) - 2);
    qn_tpl_add_as(r, &out, (Text){text, size - 1}, origin);
    return string_value(r, out);
}

static const Builtin globals[] = {
    {"range", range, 0, 1, {"start", "stop", "step"}},
    {"namespace", make_dict, V_NAMESPACE, 0, {"*"}},
    {"dict", make_dict, V_DICT, 0, {"*"}},
    {"raise_exception", raise_exception, 0, 1, {"message"}},
    {"strftime_now", strftime_now, 0, 1, {"format"}},
    {.name = "cycler"},
    {.name = "joiner"},
    {.name = "lipsum"},
    {0},
};

static Value get(Run *r, const Call *c) {
    qn_tpl_need_hashable(r, c->args[0]);
    const Value *found = qn_tpl_find(r, c->self.dict, c->args[0]);
    if (found) return *found;
    return c->args[1].kind == V_ABSENT ? NONE : c->args[1];
}

static Value view(Run *r, const Call *c) {
    return list_value(r, V_VIEW, qn_tpl_view(r, c->self.dict, c->option));
}

/* Nothing can change a list or a dict, so either is its own copy. */
static Value copy(Run *r, const Call *c) {
    (void)r;
    return c->self;
}

static Value index_or_count(Run *r, const Call *c) {
    int64_t count = 0;
    for (size_t i = 0; i < c->self.list->count; i++) {
        if (!qn_tpl_equal(r, list_at(c->self.list, i), c->args[0])) continue;
        if (c->option) return int_value(i);
        count++;
    }
    if (c->option) RAISE(r, "the value is not in the list");
    return int_value(count);
}

static Value cycle(Run *r, const Call *c) {
    const Value index = qn_tpl_loop_field(r, c->self.loop, string_value(r, OWN("index0")));
    if (!c->all.n_positional) RAISE(r, "there is nothing to cycle through");
    return c->all.pairs[index.integer % c->all.n_positional].value;
}

/* The sandbox makes methods undefined if they would change their owner. */
enum { HIDDEN = -1 };

static const Builtin dict_methods[] = {
    {"get", get, 0, 1, {"key", "default"}},
    {"items", view, .option = VIEW_ITEMS},
    {"keys", view, .option = VIEW_KEYS},
    {"values", view, .option = VIEW_VALUES},
    {"copy", .run = copy},
    {.name = "fromkeys"},
    {"clear", .option = HIDDEN},
    {"pop", .option = HIDDEN},
    {"popitem", .option = HIDDEN},
    {"setdefault", .option = HIDDEN},
    {"update", .option = HIDDEN},
    {0},
};

static const Builtin list_methods[] = {
    {"index", index_or_count, true, 1, {"value"}},
    {"count", index_or_count, false, 1, {"value"}},
    {"copy", .run = copy},
    {0},
};

static const Builtin loop_methods[] = {{"cycle", cycle, 0, 0, {"*"}}, {.name = "changed"}, {0}};

static const Builtin *find_builtin(const Builtin *table, String name) {
    for (; table && table->name && name.size; table++)
        if (*table->name == *name.data && string_is(name, table->name)) return table;
    return NULL;
}

const Builtin *qn_tpl_filter(String name) {
    const Builtin *found = find_builtin(qn_tpl_value_filters, name);
    return found ? found : find_builtin(qn_tpl_list_filters, name);
}

const Builtin *qn_tpl_test(String name) {
    return find_builtin(tests, name);
}

const Builtin *qn_tpl_global(String name) {
    return find_builtin(globals, name);
}

bool qn_tpl_method(Run *r, Value self, Value name, Value *method) {
    static const Builtin *const tables[V_FUNCTION + 1] = {
        [V_STRING] = qn_tpl_string_methods, [V_LIST] = list_methods, [V_TUPLE] = list_methods,
        [V_RANGE] = list_methods,           [V_DICT] = dict_methods, [V_LOOP] = loop_methods,
    };
    const Builtin *found = find_builtin(tables[self.kind], *name.string);
    if (!found) return false;
    if (found->option == HIDDEN)
        *method = (Value){.kind = V_UNDEFINED, .string = name.string};
    else
        *method = (Value){.kind = V_FUNCTION, .function = NEW(r, Function, found, self)};
    return true;
}

static size_t place_of(Run *r, const Builtin *builtin, String name) {
    for (size_t i = 0; i < MAX_PARAMS && builtin->params[i]; i++)
        if (string_is(name, builtin->params[i])) return i;
    RAISE(r, "%s has no parameter '%.*s'", builtin->name, SHOWN(name));
}

Value qn_tpl_call(Run *r, const Builtin *builtin, Value self, Args args) {
    if (!builtin->run) UNSUPPORTED(r, "the function '%s'", builtin->name);
    Call call = {.self = self, .all = args, .option = builtin->option};
    const bool takes_any = builtin->params[0] && *builtin->params[0] == '*';
    for (size_t i = 0; !takes_any && i < args.count; i++) {
        const size_t at =
            i < args.n_positional ? i : place_of(r, builtin, *args.pairs[i].key.string);
        if (at >= MAX_PARAMS || !builtin->params[at] || call.args[at].kind != V_ABSENT)
            RAISE(r, "%s has too many arguments", builtin->name);
        call.args[at] = args.pairs[i].value;
    }
    for (int i = 0; i < builtin->n_required; i++)
        if (call.args[i].kind == V_ABSENT)
            RAISE(r, "%s needs the argument '%s'", builtin->name, builtin->params[i]);
    descend(r);
    const Value result = builtin->run(r, &call);
    ascend(r);
    return result;
}
