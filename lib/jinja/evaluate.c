/* Working out the values of expressions. */
#include "jinja/syntax.h"

static Value look_up(Run *r, const Scope *scope, Value name) {
    for (int n = 1; scope; scope = scope->outer, n++) {
        const Value *found = qn_tpl_find(r, &scope->names, name);
        if (found) return *found;
        if (n % 4 == 0) spend(r, 1);
    }
    const Builtin *global = qn_tpl_global(*name.string);
    if (global) return (Value){.kind = V_FUNCTION, .function = NEW(r, Function, global, NONE)};
    return (Value){.kind = V_UNDEFINED, .string = name.string};
}

static Value make_list(Run *r, const Scope *scope, const Node *node) {
    List list = {0};
    for (const Node *element = node->b; element; element = element->next)
        qn_tpl_push(r, &list, qn_tpl_evaluate(r, scope, element));
    return list_value(r, node->kind == EXPR_LIST ? V_LIST : V_TUPLE, list);
}

static Value make_dict(Run *r, const Scope *scope, const Node *node) {
    Dict *dict = NEW(r, Dict, 0);
    for (const Node *element = node->b; element; element = element->next->next) {
        const Value key = qn_tpl_evaluate(r, scope, element);
        qn_tpl_put(r, dict, key, qn_tpl_evaluate(r, scope, element->next));
    }
    return (Value){.kind = V_DICT, .dict = dict};
}

static const Value *argument(Run *r, Args args, size_t i, const Node *param) {
    if (i < args.n_positional) return &args.pairs[i].value;
    return qn_tpl_find(r, &(Dict){(Pair *)args.pairs, args.count, 0}, param->value);
}

/* A default sees every parameter, even those after it. */
static Value call_macro(Run *r, const Macro *macro, Args args) {
    Scope *scope = NEW(r, Scope, .outer = macro->scope);
    size_t i = 0, used = 0;
    for (const Node *param = macro->node->c; param; param = param->next) {
        const Value *given = argument(r, args, i++, param);
        const Value missing = {.kind = V_UNDEFINED, .string = param->value.string};
        qn_tpl_put(r, &scope->names, param->value, given ? *given : missing);
        if (given) used++;
    }
    if (used < args.count)
        RAISE(r, "%.*s has arguments that it does not take", SHOWN(*macro->node->value.string));
    i = 0;
    for (const Node *param = macro->node->c; param; param = param->next, i++)
        if (param->a && !argument(r, args, i, param))
            qn_tpl_put(r, &scope->names, param->value, qn_tpl_evaluate(r, scope, param->a));
    return qn_tpl_capture(r, scope, macro->node->b);
}

/* A call, a filter or a test. Not inlined, so that other expressions nest in less stack. */
static __attribute__((noinline)) Value call(Run *r, const Scope *scope, const Node *node, Value a) {
    Pair few[4], *pairs = few;
    size_t capacity = COUNT(few);
    Args args = {0};
    for (const Node *arg = node->b; arg; arg = arg->next) {
        const bool named = arg->kind == EXPR_KEYWORD;
        pairs = qn_tpl_grow(r, pairs, args.count, &capacity, sizeof(*pairs));
        pairs[args.count++] = (Pair){named ? arg->value : (Value){0},
                                     qn_tpl_evaluate(r, scope, named ? arg->a : arg)};
        if (!named) args.n_positional++;
    }
    args.pairs = pairs;
    r->line = node->line;
    if (node->builtin) return qn_tpl_call(r, node->builtin, a, args);
    if (node->kind != EXPR_CALL) qn_tpl_unknown_builtin(r, node);
    if (a.kind == V_MACRO) return call_macro(r, a.macro, args);
    if (a.kind != V_FUNCTION) qn_tpl_type_error(r, a, "something to call");
    return qn_tpl_call(r, a.function->builtin, a.function->self, args);
}

static Value optional(Run *r, const Scope *scope, const Node *node, Value otherwise) {
    return node ? qn_tpl_evaluate(r, scope, node) : otherwise;
}

static Value slice(Run *r, const Scope *scope, const Node *node, Value whole) {
    const Value start = optional(r, scope, node->b, NONE), stop = optional(r, scope, node->c, NONE);
    return qn_tpl_slice(r, whole, start, stop, optional(r, scope, node->d, NONE));
}

static Value compare(Run *r, const Scope *scope, const Node *link, Value left) {
    for (; link; link = link->next) {
        const Value right = qn_tpl_evaluate(r, scope, link->b);
        if (!qn_tpl_operate(r, link->op, left, right).integer) return bool_value(false);
        left = right;
    }
    return bool_value(true);
}

static Value apply_sign(Run *r, Operator op, Value v) {
    if (op == DO_SUBTRACT) return qn_tpl_negate(r, v);
    return is_integer(v) ? int_value(v.integer) : float_value(qn_tpl_real(r, v));
}

/* `a` is the value of the node's first operand. */
static Value finish(Run *r, const Scope *scope, const Node *node, Value a) {
    switch (node->kind) {
    case EXPR_CONSTANT: return node->value;
    case EXPR_NAME: return look_up(r, scope, node->value);
    case EXPR_LIST:
    case EXPR_TUPLE: return make_list(r, scope, node);
    case EXPR_DICT: return make_dict(r, scope, node);
    case EXPR_ATTRIBUTE: return qn_tpl_attribute(r, a, node->value);
    case EXPR_ITEM: return qn_tpl_item(r, a, qn_tpl_evaluate(r, scope, node->b));
    case EXPR_SLICE: return slice(r, scope, node, a);
    case EXPR_SIGN: return apply_sign(r, node->op, a);
    case EXPR_NOT: return bool_value(!qn_tpl_truth(a));
    case EXPR_BINARY: return qn_tpl_operate(r, node->op, a, qn_tpl_evaluate(r, scope, node->b));
    case EXPR_COMPARE: return compare(r, scope, node->b, a);
    case EXPR_AND: return qn_tpl_truth(a) ? qn_tpl_evaluate(r, scope, node->b) : a;
    case EXPR_OR: return qn_tpl_truth(a) ? a : qn_tpl_evaluate(r, scope, node->b);
    case EXPR_TERNARY: return optional(r, scope, qn_tpl_truth(a) ? node->b : node->c, UNDEFINED);
    case EXPR_CAPTURE: return qn_tpl_capture(r, scope, node->b);
    default: return call(r, scope, node, a);
    }
}

Value qn_tpl_evaluate(Run *r, const Scope *scope, const Node *node) {
    r->line = node->line;
    descend(r);
    const Value a = optional(r, scope, node->a, NONE);
    r->line = node->line;
    const Value result = finish(r, scope, node, a);
    ascend(r);
    return result;
}
