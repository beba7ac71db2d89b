/* Bounds on numbers, as terms over their digits. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "grammar/schema.h"

enum {
    WHOLE_DIGITS = 18, /* so any reader's 64 bits hold the number */
    FRACTION_DIGITS = 20,
    MAX_MODULUS = 10000,
    SMALL_MODULUS = 100, /* with a larger one, counting digits too would take too many states */
};

void qn_decimal(char text[DECIMAL_SIZE], double value) {
    char brief[32], digits[20];
    for (int places = 0; places <= 16; places++) {
        snprintf(brief, sizeof(brief), "%.*e", places, fabs(value));
        if (strtod(brief, NULL) == fabs(value)) break;
    }
    int n_digits = 0;
    const char *at = brief;
    for (; *at && *at != 'e'; at++)
        if (*at >= '0' && *at <= '9') digits[n_digits++] = *at;
    const int point = *at ? (int)strtol(at + 1, NULL, 10) + 1 : 1;
    if (value < 0) *text++ = '-';
    for (int i = MIN(point - 1, 0); i < MAX(n_digits, point); i++) {
        if (i == point) *text++ = '.';
        *text++ = i >= 0 && i < n_digits ? digits[i] : '0';
    }
    *text = '\0';
}

/* A bound that reading may have rounded moves inwards, as an exclusive one does. */
static double inner_bound(const json_t *bound, bool exclusive, double inwards) {
    if (!json_is_number(bound)) return -inwards;
    const double value = json_number_value(bound);
    return exclusive || fabs(value) > 0x1p53 ? nextafter(value, inwards) : value;
}

/* Draft 4 has a flag beside the bound; later drafts have a second bound. */
static double lowest(const json_t *schema, const char *plain, const char *exclusive, int sign) {
    const json_t *strict = json_object_get(schema, exclusive);
    const double inwards = sign * (double)INFINITY;
    return fmax(sign * inner_bound(json_object_get(schema, plain), json_is_true(strict), inwards),
                sign * inner_bound(strict, true, inwards));
}

Interval qn_number_interval(const Demand *d) {
    Interval all = {-INFINITY, INFINITY};
    EACH_PART(part, d) {
        all.low = fmax(all.low, lowest(*part, "minimum", "exclusiveMinimum", 1));
        all.high = fmin(all.high, -lowest(*part, "maximum", "exclusiveMaximum", -1));
        const Text format = text_of_json(json_object_get(*part, "format"));
        if (text_equal(format, TEXT("int32")))
            all = (Interval){fmax(all.low, INT32_MIN), fmin(all.high, INT32_MAX)};
    }
    return all;
}

static Term then(Terms *t, Term a, Term b) {
    return qn_term_pair(t, TERM_THEN, a, b);
}

static Term symbol(Terms *t, char c) {
    return qn_term_range(t, c, c);
}

static Term digits(Terms *t, uint32_t least, uint32_t most) {
    return qn_term_repeat(t, qn_term_range(t, '0', '9'), least, most);
}

/* Of the well-formed numbers, those without a sign that are above a bound, or equal to it too. */
static Term above(Terms *t, double bound, bool equal) {
    char text[DECIMAL_SIZE];
    qn_decimal(text, bound);
    const size_t n_whole = strcspn(text, ".");
    Term term = TERM_ALL;
    if (!equal) term = then(t, term, then(t, qn_term_range(t, '1', '9'), term));
    for (size_t i = strlen(text); i-- > 0;) {
        term = then(t, symbol(t, text[i]), term);
        if (text[i] == '.') continue;
        const uint32_t left = i < n_whole ? n_whole - i - 1 : 0;
        const Term higher =
            then(t, qn_term_range(t, text[i] + 1, '9'), then(t, digits(t, left, left), TERM_ALL));
        term = qn_term_pair(t, TERM_OR, term, higher);
    }
    return qn_term_pair(t, TERM_OR, term, then(t, digits(t, n_whole + 1, n_whole + 1), TERM_ALL));
}

/* The numbers x with sign * x >= bound. `own` and `other` spell that sign and its opposite. */
static Term from(Terms *t, double bound, Term own, Term other) {
    if (isinf(bound)) return bound < 0 ? TERM_ALL : TERM_NONE;
    if (bound > 0) return then(t, own, above(t, bound, true));
    return qn_term_not(t, then(t, other, above(t, -bound, false)));
}

static QuernStatus multiples(Converter *c, const json_t *schema, double step, Term *term) {
    if (step == 0) return REFUSE(c, schema, "multipleOf", QUERN_ERR_FORMAT, "must be above 0");
    char text[DECIMAL_SIZE];
    qn_decimal(text, step);
    uint32_t modulus = 0;
    for (const char *at = text; *at && modulus <= MAX_MODULUS; at++)
        if (*at != '.') modulus = modulus * 10 + (*at - '0');
    if (modulus > MAX_MODULUS)
        return REFUSE(c, schema, "multipleOf", QUERN_ERR_UNSUPPORTED,
                      "its digits make a number above %d, which is the limit", MAX_MODULUS);
    const char *point = strchr(text, '.');
    *term = qn_term_multiple(&c->terms, modulus, point ? strlen(point + 1) : 0);
    return QUERN_OK;
}

static QuernStatus find_limits(Converter *c, const Demand *d, Term *term, uint32_t *modulus) {
    Terms *t = &c->terms;
    const Interval range = qn_number_interval(d);
    const size_t start = t->stack.size;
    terms_push(t, from(t, range.low, TERM_EMPTY, symbol(t, '-')));
    terms_push(t, from(t, -range.high, symbol(t, '-'), TERM_EMPTY));
    *modulus = 1;
    EACH_PART(part, d) {
        const json_t *step = json_object_get(*part, "multipleOf");
        if (!step) continue;
        TRY(multiples(c, *part, json_number_value(step), term));
        TRY(qn_terms_check(t, c->err));
        *modulus = MAX(*modulus, TERM_PART(t, *term, 0));
        terms_push(t, *term);
    }
    *term = qn_term_list(t, TERM_AND, start);
    return QUERN_OK;
}

QuernStatus qn_number_limits(Converter *c, const Demand *d, Term *term) {
    uint32_t modulus;
    return find_limits(c, d, term, &modulus);
}

static int digits_to_pass(double bound) {
    return isinf(bound) || fabs(bound) < 1 ? 0 : (int)log10(fabs(bound)) + 2;
}

/* An exponent is written only where there are no limits, and never one that could overflow. */
QuernStatus qn_number_term(Converter *c, const Demand *d, bool whole, Term *term) {
    Term limits;
    uint32_t modulus;
    TRY(find_limits(c, d, &limits, &modulus));
    const Interval range = qn_number_interval(d);
    const int most = MAX(WHOLE_DIGITS, MAX(digits_to_pass(range.low), digits_to_pass(range.high)));
    char count[24] = "*", fraction[24] = "", pattern[160];
    if (modulus <= SMALL_MODULUS) sprintf(count, "{0,%d}", most - 1);
    if (!whole) sprintf(fraction, "(\\.\\d{1,%d})?", FRACTION_DIGITS);
    const bool loose = !whole && limits == TERM_ALL;
    sprintf(pattern, "^%s-?(0|[1-9]\\d%s)%s%s$", loose ? "" : "(?!-[0.]*$)", count, fraction,
            loose ? "([eE](-\\d{1,3}|\\+?[01]?\\d{1,2}))?" : "");
    TRY(qn_pattern_term(c, NULL, "", text_of(pattern), term));
    *term = qn_term_pair(&c->terms, TERM_AND, *term, limits);
    return QUERN_OK;
}
