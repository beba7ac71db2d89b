/* Building terms in a normal form, and taking their derivatives. */
#include "grammar/terms.h"

#include <assert.h>
#include <stdlib.h>

#include "tokenizer/unicode.h"

/* Where a term is nullable (matches the empty text): a bit for each at_start + 2 * at_end. */
enum { NOWHERE = 0, AT_START = 0xa, AT_END = 0xc, ANYWHERE = 0xf };

#define NULLABLE(t, term) term_word(t, term, 1)

static bool is_spent(const Terms *t) {
    return t->steps < 0 || interner_bytes(&t->pool) > MAX_TERM_BYTES;
}

static Term make(Terms *t, TermKind kind, uint32_t places, const void *parts, size_t size) {
    t->steps -= 1 + size / 32;
    t->key.size = 0;
    buffer_add(&t->key, (uint32_t[]){kind, places}, 2 * sizeof(uint32_t));
    buffer_add(&t->key, parts, size);
    return t->key.failed || is_spent(t) ? TERM_NONE : qn_intern(&t->pool, t->key.data, t->key.size);
}

#define MAKE(t, kind, places, ...)                                                                 \
    make(t, kind, places, (uint32_t[]){__VA_ARGS__}, sizeof((uint32_t[]){__VA_ARGS__}))

QuernStatus qn_terms_init(Terms *t, QuernError *err) {
    static const uint32_t places[] = {NOWHERE, ANYWHERE, ANYWHERE, AT_START, AT_END};
    *t = (Terms){.steps = MAX_TERM_STEPS};
    buffer_room(&t->stack, 1);
    for (size_t kind = 0; kind < COUNT(places); kind++) make(t, kind, places[kind], NULL, 0);
    return qn_terms_check(t, err);
}

QuernStatus qn_terms_check(const Terms *t, QuernError *err) {
    if (t->pool.failed || t->stack.failed || t->key.failed) return FAIL_MEMORY(err);
    if (!is_spent(t)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED,
                "too intricate; converting it passes the limit of %d steps or %d MiB",
                MAX_TERM_STEPS, MAX_TERM_BYTES >> 20);
}

void qn_terms_free(Terms *t) {
    qn_intern_free(&t->pool);
    free(t->stack.data);
    free(t->key.data);
}

static Term then(Terms *t, Term a, Term b) {
    if (a == TERM_NONE || b == TERM_NONE) return TERM_NONE;
    if (a == TERM_EMPTY || (a == TERM_ALL && b == TERM_ALL)) return b;
    return b == TERM_EMPTY ? a : MAKE(t, TERM_THEN, NULLABLE(t, a) & NULLABLE(t, b), a, b);
}

/* Flat, sorted and without repeats, which is what keeps a term's derivatives finite. */
static Term join(Terms *t, TermKind kind, size_t start) {
    const Term neutral = kind == TERM_OR ? TERM_NONE : TERM_ALL;
    const Term absorbing = kind == TERM_OR ? TERM_ALL : TERM_NONE;
    const size_t end = t->stack.size;
    uint32_t places = NULLABLE(t, neutral);
    for (size_t i = start / sizeof(Term); i < end / sizeof(Term); i++) {
        const Term part = BUFFER_AT(t->stack, Term, i);
        if (part == absorbing) return part;
        places = kind == TERM_OR ? places | NULLABLE(t, part) : places & NULLABLE(t, part);
        if (TERM_KIND(t, part) == kind)
            for (size_t j = 0; j < TERM_COUNT(t, part); j++) terms_push(t, TERM_PART(t, part, j));
        else if (part != neutral)
            terms_push(t, part);
    }
    t->steps -= (t->stack.size - end) / sizeof(Term);
    qn_sort_rows(&t->stack, end, 1);
    const Term *parts = (const Term *)(t->stack.data + end);
    const size_t size = t->stack.size - end;
    if (!size) return neutral;
    return size == sizeof(Term) ? *parts : make(t, kind, places, parts, size);
}

Term qn_term_list(Terms *t, TermKind kind, size_t start) {
    assert(kind == TERM_THEN || kind == TERM_OR || kind == TERM_AND);
    Term term = TERM_EMPTY;
    if (kind != TERM_THEN)
        term = join(t, kind, start);
    else
        for (size_t i = BUFFER_COUNT(t->stack, Term); i-- > start / sizeof(Term);)
            term = then(t, BUFFER_AT(t->stack, Term, i), term);
    t->stack.size = start;
    return term;
}

Term qn_term_pair(Terms *t, TermKind kind, Term a, Term b) {
    const size_t start = t->stack.size;
    terms_push(t, a);
    terms_push(t, b);
    return qn_term_list(t, kind, start);
}

Term qn_term_set(Terms *t, size_t start, bool negate) {
    qn_charset_finish(&t->stack, start, negate);
    const size_t size = t->stack.size - start;
    t->stack.size = start;
    return size ? make(t, TERM_SET, NOWHERE, t->stack.data + start, size) : TERM_NONE;
}

Term qn_term_range(Terms *t, uint32_t low, uint32_t high) {
    return low <= high ? MAKE(t, TERM_SET, NOWHERE, low, high) : TERM_NONE;
}

Term qn_term_text(Terms *t, Text text) {
    const size_t start = t->stack.size;
    for (size_t at = 0; at < text.size;) {
        const Char c = read_char((const uint8_t *)text.data + at, text.size - at);
        terms_push(t, qn_term_range(t, c.code, c.code));
        at += c.size;
    }
    return qn_term_list(t, TERM_THEN, start);
}

Term qn_term_not(Terms *t, Term term) {
    if (term == TERM_NONE || term == TERM_ALL) return term == TERM_NONE ? TERM_ALL : TERM_NONE;
    return MAKE(t, TERM_NOT, ANYWHERE ^ NULLABLE(t, term), term);
}

Term qn_term_repeat(Terms *t, Term term, uint32_t least, uint32_t most) {
    if (least > most) return TERM_NONE;
    if (!most || term == TERM_NONE) return least ? TERM_NONE : TERM_EMPTY;
    if (least == 1 && most == 1) return term;
    return MAKE(t, TERM_REPEAT, least ? NULLABLE(t, term) : ANYWHERE, term, least, most);
}

static Term multiple(Terms *t, uint32_t modulus, uint32_t rest, uint32_t places, bool in_fraction) {
    uint64_t padded = rest;
    for (uint32_t i = 0; i < places; i++) padded = padded * 10 % modulus;
    return MAKE(t, TERM_MULTIPLE, padded ? NOWHERE : ANYWHERE, modulus, rest, places, in_fraction);
}

Term qn_term_multiple(Terms *t, uint32_t modulus, uint32_t places) {
    return multiple(t, modulus, 0, places, false);
}

static Term derive_multiple(Terms *t, Term term, CodeRange *codes) {
    const uint32_t modulus = TERM_PART(t, term, 0), rest = TERM_PART(t, term, 1);
    const uint32_t places = TERM_PART(t, term, 2), in_fraction = TERM_PART(t, term, 3);
    const uint32_t code = codes->low, digit = code - '0';
    if (code <= '9') codes->high = MIN(codes->high, MAX(code, '-' - 1));
    if (code == '.') return multiple(t, modulus, rest, places, true);
    if (code == '-') return term;
    if (digit > 9) return TERM_NONE;
    if (in_fraction && !places) return digit ? TERM_NONE : term;
    const uint32_t places_left = in_fraction ? places - 1 : places;
    return multiple(t, modulus, (rest * 10 + digit) % modulus, places_left, in_fraction);
}

static Term derive_set(const Terms *t, Term term, CodeRange *codes) {
    size_t low = 0, high = TERM_COUNT(t, term) / 2;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (TERM_PART(t, term, 2 * middle + 1) < codes->low)
            low = middle + 1;
        else
            high = middle;
    }
    if (2 * low == TERM_COUNT(t, term)) return TERM_NONE;
    const uint32_t first = TERM_PART(t, term, 2 * low), last = TERM_PART(t, term, 2 * low + 1);
    codes->high = MIN(codes->high, codes->low < first ? first - 1 : last);
    return codes->low < first ? TERM_NONE : TERM_EMPTY;
}

static Term derive_then(Terms *t, Term term, bool at_start, CodeRange *codes) {
    const size_t start = t->stack.size;
    while (TERM_KIND(t, term) == TERM_THEN) {
        const Term head = TERM_PART(t, term, 0), rest = TERM_PART(t, term, 1);
        terms_push(t, then(t, qn_term_derivative(t, head, at_start, codes), rest));
        term = term_can_be_empty(t, head, at_start, false) ? rest : TERM_NONE;
    }
    terms_push(t, qn_term_derivative(t, term, at_start, codes));
    return qn_term_list(t, TERM_OR, start);
}

static Term derive_repeat(Terms *t, Term term, bool at_start, CodeRange *codes) {
    const Term body = TERM_PART(t, term, 0), head = qn_term_derivative(t, body, at_start, codes);
    if (head == TERM_NONE) return head;
    const uint32_t least = TERM_PART(t, term, 1), most = TERM_PART(t, term, 2);
    const bool owed = least && !term_can_be_empty(t, body, at_start, false);
    return then(t, head, qn_term_repeat(t, body, owed ? least - 1 : 0, maximum_after(most, 1)));
}

Term qn_term_derivative(Terms *t, Term term, bool at_start, CodeRange *codes) {
    const size_t start = t->stack.size;
    if (--t->steps < 0) return TERM_NONE;
    switch (TERM_KIND(t, term)) {
    case TERM_ALL: return term;
    case TERM_SET: return derive_set(t, term, codes);
    case TERM_THEN: return derive_then(t, term, at_start, codes);
    case TERM_REPEAT: return derive_repeat(t, term, at_start, codes);
    case TERM_MULTIPLE: return derive_multiple(t, term, codes);
    case TERM_NOT:
        return qn_term_not(t, qn_term_derivative(t, TERM_PART(t, term, 0), at_start, codes));
    case TERM_OR:
    case TERM_AND:
        for (size_t i = 0; i < TERM_COUNT(t, term); i++)
            terms_push(t, qn_term_derivative(t, TERM_PART(t, term, i), at_start, codes));
        return qn_term_list(t, TERM_KIND(t, term), start);
    default: return TERM_NONE;
    }
}

bool qn_term_matches(Terms *t, Term term, Text text) {
    for (size_t at = 0; at < text.size && term != TERM_NONE && term != TERM_ALL;) {
        const Char c = read_char((const uint8_t *)text.data + at, text.size - at);
        term = qn_term_derivative(t, term, at == 0, &(CodeRange){c.code, c.code});
        at += c.size;
    }
    return term_can_be_empty(t, term, !text.size, true);
}
