/* Writes a term as the rules of its automaton, one for each state. */
#include "grammar/schema.h"

/* A length beside a pattern multiplies its states, so a very large maximum is lowered. */
enum { COUNTED_STATES = 16384, ALWAYS_COUNTED = 256 };

typedef struct Place {
    Term term;
    uint32_t at_start;
} Place;

typedef struct TermState {
    Place place;
    CodeRange left; /* the characters that must and may still come */
} TermState;

typedef struct Edge {
    Term to, set;
} Edge;

typedef struct Transition {
    Term to;
    CodeRange codes;
} Transition;

/* An alternation stays apart as several states: the matcher can follow them together, and joining
 * them here could take exponential room. */
static void find_steps(Terms *t, Place place, Buffer *steps) {
    steps->size = 0;
    for (CodeRange codes = {0}; codes.low <= MAX_CODE; codes.low = codes.high + 1) {
        codes.high = MAX_CODE;
        const Term to = qn_term_derivative(t, place.term, place.at_start, &codes);
        if (TERM_KIND(t, to) == TERM_OR)
            for (size_t i = 0; i < TERM_COUNT(t, to); i++)
                BUFFER_PUSH(steps, Transition, {TERM_PART(t, to, i), codes});
        else if (to != TERM_NONE)
            BUFFER_PUSH(steps, Transition, {to, codes});
    }
    qn_sort_rows(steps, 0, sizeof(Transition) / sizeof(uint32_t));
}

static void add_edges(Converter *c, Place place) {
    Terms *t = &c->terms;
    find_steps(t, place, &c->steps);
    const Transition *steps = (const Transition *)c->steps.data;
    const size_t start = t->stack.size, count = BUFFER_COUNT(c->steps, Transition);
    for (size_t i = 0; i < count; i++) {
        charset_add(&t->stack, steps[i].codes.low, steps[i].codes.high);
        if (i + 1 == count || steps[i + 1].to != steps[i].to)
            BUFFER_PUSH(&c->edges, Edge, {steps[i].to, qn_term_set(t, start, false)});
    }
    BUFFER_PUSH(&c->edge_ends, uint32_t, BUFFER_COUNT(c->edges, Edge));
}

/* The edges out of a place, worked out on first use. They last until the next call. */
static const Edge *find_edges(Converter *c, Place place, size_t *count) {
    const uint32_t id = qn_intern(&c->places, &place, sizeof(place));
    if (id == BUFFER_COUNT(c->edge_ends, uint32_t)) add_edges(c, place);
    c->gbnf->failed |=
        c->places.failed || c->steps.failed || c->edges.failed || c->edge_ends.failed;
    *count = 0;
    if (c->gbnf->failed || !c->edges.size) return NULL;
    const uint32_t first = id ? BUFFER_AT(c->edge_ends, uint32_t, id - 1) : 0;
    *count = BUFFER_AT(c->edge_ends, uint32_t, id) - first;
    c->terms.steps -= *count;
    return &BUFFER_AT(c->edges, Edge, first);
}

static uint32_t count_places(Converter *c, Place first) {
    Interner seen = {0};
    qn_intern(&seen, &first, sizeof(first));
    for (uint32_t id = 0; id < seen.count; id++) {
        size_t count;
        const Edge *edges = find_edges(c, *(const Place *)interned(&seen, id), &count);
        for (size_t i = 0; i < count; i++)
            qn_intern(&seen, &(Place){edges[i].to, 0}, sizeof(Place));
    }
    const uint32_t count = MAX(seen.count, 1);
    c->gbnf->failed |= seen.failed;
    qn_intern_free(&seen);
    return count;
}

/* Counting apart from the rest of an intersection needs each derivative only once. */
static TermState first_state(Converter *c, Term term) {
    Terms *t = &c->terms;
    TermState state = {{term, true}, {0, UNBOUNDED}};
    if (TERM_KIND(t, term) != TERM_AND) return state;
    const Term any = qn_term_range(t, 0, MAX_CODE);
    const size_t start = t->stack.size;
    for (size_t i = 0; i < TERM_COUNT(t, term); i++) {
        const Term part = TERM_PART(t, term, i);
        if (TERM_KIND(t, part) == TERM_REPEAT && TERM_PART(t, part, 0) == any)
            state.left = (CodeRange){MAX(state.left.low, TERM_PART(t, part, 1)),
                                     MIN(state.left.high, TERM_PART(t, part, 2))};
        else
            terms_push(t, part);
    }
    state.place.term = qn_term_list(t, TERM_AND, start);
    if (state.left.high == UNBOUNDED) return state;
    const uint32_t n = count_places(c, state.place);
    const uint32_t room = MAX(MAX(n, ALWAYS_COUNTED), COUNTED_STATES / n);
    state.left.high = MIN(state.left.high, state.left.low + room);
    return state;
}

static uint32_t state_rule(Converter *c, TermState state) {
    return qn_intern(&c->states, &state, sizeof(state));
}

static uint32_t set_rule(Converter *c, Term set) {
    return qn_intern(&c->sets, &set, sizeof(set));
}

void qn_put_term(Converter *c, Term term, bool quoted) {
    qn_put(c, quoted ? " @q @t%u @q" : " @t%u", state_rule(c, first_state(c, term)));
}

static void put_edges(Converter *c, TermState state) {
    const CodeRange left = state.left;
    const bool ends = term_can_be_empty(&c->terms, state.place.term, state.place.at_start, true);
    qn_put(c, ends && !left.low ? " \"\"" : " []");
    size_t count;
    const Edge *edges = find_edges(c, state.place, &count);
    for (size_t i = 0; i < count && left.high; i++) {
        const CodeRange rest = {left.low ? left.low - 1 : 0, maximum_after(left.high, 1)};
        const TermState next = {{edges[i].to, false}, rest};
        qn_put(c, " | @c%u @t%u", set_rule(c, edges[i].set), state_rule(c, next));
    }
}

void qn_write_state(Converter *c, uint32_t id) {
    const TermState state = *(const TermState *)interned(&c->states, id);
    const Terms *t = &c->terms;
    const Term term = state.place.term;
    qn_put(c, "@t%u ::=", id);
    if (TERM_KIND(t, term) == TERM_REPEAT && TERM_KIND(t, TERM_PART(t, term, 0)) == TERM_SET &&
        !state.left.low && state.left.high == UNBOUNDED) {
        qn_put(c, " @c%u", set_rule(c, TERM_PART(t, term, 0)));
        qn_put_bounds(c, TERM_PART(t, term, 1), TERM_PART(t, term, 2));
    } else {
        put_edges(c, state);
    }
    qn_put(c, "\n");
}
