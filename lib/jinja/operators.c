/* Python's operators. */
#include <math.h>

#include "jinja/value.h"

const char *const qn_tpl_operators[N_OPERATORS] = {
    "+", "-", "*", "/", "//", "%", "**", "~", "==", "!=", "<", "<=", ">", ">=", "in", "not in",
};

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent /= 2) {
        if (exponent % 2 && __builtin_mul_overflow(*result, base, result)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

static Value on_integers(Run *r, Operator op, int64_t a, int64_t b) {
    int64_t result;
    bool overflow;
    switch (op) {
    case DO_ADD: overflow = __builtin_add_overflow(a, b, &result); break;
    case DO_SUBTRACT: overflow = __builtin_sub_overflow(a, b, &result); break;
    case DO_MULTIPLY: overflow = __builtin_mul_overflow(a, b, &result); break;
    case DO_POWER: overflow = power_overflows(a, b, &result); break;
    default:
        if (!b) RAISE(r, "divides by zero");
        if (b == -1) return op == DO_MODULO ? int_value(0) : on_integers(r, DO_SUBTRACT, 0, a);
        /* C rounds a quotient towards zero, and Python rounds it down. */
        const bool rounded_up = a % b && (a < 0) != (b < 0);
        if (op == DO_MODULO) return int_value(rounded_up ? a % b + b : a % b);
        return int_value(rounded_up ? a / b - 1 : a / b);
    }
    if (overflow) UNSUPPORTED(r, "integers of over 64 bits");
    return int_value(result);
}

static double real_power(Run *r, double a, double b) {
    const double result = pow(a, b);
    if (!isfinite(result) && isfinite(a) && isfinite(b)) RAISE(r, "a power has no real value");
    return result;
}

static double on_reals(Run *r, Operator op, double a, double b) {
    if (op == DO_ADD) return a + b;
    if (op == DO_SUBTRACT) return a - b;
    if (op == DO_MULTIPLY) return a * b;
    if (op == DO_POWER) return real_power(r, a, b);
    if (b == 0) RAISE(r, "divides by zero");
    if (op == DO_DIVIDE) return a / b;
    spend(r, 256); /* fmod() may loop once for each power of two between a and b */
    const double rest = fmod(a, b);
    const bool rounded_up = rest != 0 && (rest < 0) != (b < 0);
    if (op == DO_MODULO && rest == 0) return copysign(0, b);
    if (op == DO_MODULO) return rounded_up ? rest + b : rest;

    /* The quotient is whole but for rounding error, so take the nearest whole number. */
    const double quotient = (a - rest) / b - (rounded_up ? 1 : 0), whole = floor(quotient);
    if (quotient == 0) return copysign(0, a / b);
    return quotient - whole > 0.5 ? whole + 1 : whole;
}

/* The sum takes over the room after its left part, so building a string bit by bit is linear. */
static Value join_strings(Run *r, Value left, String right) {
    String sum = left.kind == V_STRING ? *left.string : qn_tpl_str(r, left);
    if (left.kind == V_STRING && sum.capacity) left.string->capacity = 0;
    qn_tpl_add(r, &sum, right);
    return string_value(r, sum);
}

static Value add_strings(Run *r, Value a, Value b) {
    if (!a.markup && !b.markup) return join_strings(r, a, *b.string);
    Value sum = join_strings(r, qn_tpl_escape(r, a), *qn_tpl_escape(r, b).string);
    sum.markup = true;
    return sum;
}

static void extend(Run *r, List *list, const List *more) {
    for (size_t i = 0; i < more->count; i++) qn_tpl_push(r, list, list_at(more, i));
}

static Value add_lists(Run *r, Value a, Value b) {
    List sum = a.list->capacity ? *a.list : (List){0};
    if (!sum.capacity) extend(r, &sum, a.list);
    a.list->capacity = 0;
    extend(r, &sum, b.list);
    return list_value(r, a.kind, sum);
}

static Value repeat(Run *r, Value v, int64_t times) {
    if (v.kind == V_STRING) {
        String out = {0};
        qn_tpl_add_copies(r, &out, *v.string, times);
        return string_like(r, out, v);
    }
    List list = {0};
    for (; v.list->count && times > 0; times--) extend(r, &list, v.list);
    return list_value(r, v.kind, list);
}

static Value arithmetic(Run *r, Operator op, Value a, Value b) {
    if (is_integer(a) && is_integer(b) && op != DO_DIVIDE && (op != DO_POWER || b.integer >= 0))
        return on_integers(r, op, a.integer, b.integer);
    if (is_numeric(a) && is_numeric(b))
        return float_value(on_reals(r, op, qn_tpl_real(r, a), qn_tpl_real(r, b)));
    if (op == DO_ADD && a.kind == b.kind && a.kind == V_STRING) return add_strings(r, a, b);
    if (op == DO_ADD && a.kind == b.kind && is_array(a)) return add_lists(r, a, b);
    if (op == DO_MULTIPLY && (is_integer(a) || is_integer(b))) {
        const Value what = is_integer(a) ? b : a, times = is_integer(a) ? a : b;
        if (what.kind == V_STRING || is_array(what)) return repeat(r, what, times.integer);
    }
    if (op == DO_MODULO && a.kind == V_STRING) return qn_tpl_percent(r, *a.string, b);
    if (a.kind == V_UNDEFINED || b.kind == V_UNDEFINED)
        qn_tpl_type_error(r, a.kind == V_UNDEFINED ? a : b, "an operand");
    RAISE(r, "cannot apply %s to %s and %s", qn_tpl_operators[op], qn_tpl_type(a), qn_tpl_type(b));
}

static bool contains(Run *r, Value whole, Value part) {
    if (whole.kind == V_STRING)
        return qn_tpl_search(r, *whole.string, 0, qn_tpl_string(r, part)) != SIZE_MAX;
    if (whole.kind == V_DICT) {
        qn_tpl_need_hashable(r, part);
        return qn_tpl_find(r, whole.dict, part);
    }
    const List items = qn_tpl_items(r, whole);
    for (size_t i = 0; i < items.count; i++)
        if (qn_tpl_equal(r, list_at(&items, i), part)) return true;
    return false;
}

static bool is_ordered(Run *r, Operator op, Value a, Value b) {
    const int order = qn_tpl_order(r, a, b);
    if (!order) return op == DO_AT_MOST || op == DO_AT_LEAST;
    return order == (op == DO_LESS || op == DO_AT_MOST ? -1 : 1);
}

Value qn_tpl_operate(Run *r, Operator op, Value a, Value b) {
    switch (op) {
    case DO_CONCAT: return join_strings(r, a, qn_tpl_str(r, b));
    case DO_EQUAL:
    case DO_UNEQUAL: return bool_value(qn_tpl_equal(r, a, b) == (op == DO_EQUAL));
    case DO_LESS:
    case DO_AT_MOST:
    case DO_GREATER:
    case DO_AT_LEAST: return bool_value(is_ordered(r, op, a, b));
    case DO_IN:
    case DO_NOT_IN: return bool_value(contains(r, b, a) == (op == DO_IN));
    default: return arithmetic(r, op, a, b);
    }
}

Value qn_tpl_negate(Run *r, Value v) {
    return is_integer(v) ? on_integers(r, DO_SUBTRACT, 0, v.integer)
                         : float_value(-qn_tpl_real(r, v));
}
