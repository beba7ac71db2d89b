/* An Earley parser whose sets are the states of an automaton, built as bytes ask for them.
 *
 * An item does not name the position where its rule began, but the calls that wait for the rule.
 * So equal situations anywhere in the text are one state, and a step that has been taken once is a
 * look-up. Any grammar works, left-recursive or ambiguous, in polynomial time. */
#pragma once

#include "grammar/network.h"

typedef uint32_t State;

enum { STATE_DEAD };
#define STATE_UNKNOWN UINT32_MAX

typedef struct Item {
    uint32_t node;
    uint32_t stack, rule; /* at the rule's end, go on with the calls of it that the stack has */
} Item;

typedef struct States {
    const Grammar *grammar;
    Interner sets;    /* by state, the sorted items that wait for input or accept */
    Buffer moves;     /* by state and class of byte */
    Interner stacks;  /* sorted lists of calls */
    Interner kernels; /* items that have just moved */
    Buffer closures;  /* the state that each of those led to */

    Buffer seeds; /* of Item, for qn_states_close() */
    Interner agenda;
    Buffer calls, sorted, found, queue;
    struct Prediction *predictions; /* by rule */
    uint64_t round, n_searches;

    int64_t steps;      /* left until the owner gives more */
    size_t owner_bytes; /* that count against the limit too */
    QuernStatus status; /* after a failure, every new step leads to STATE_DEAD */
} States;

/* A failure of these two shows in `status`. The second keeps `state` alone, and renumbers it. */
void qn_states_init(States *s, const Grammar *grammar);
State qn_states_forget(States *s, State state);
void qn_states_free(States *s);

/* What it remembers, and all that it has allocated. */
size_t qn_states_bytes(const States *s);
size_t qn_states_capacity(const States *s);

/* The state of all that follows from the seeds, which it uses up. */
State qn_states_close(States *s);

State qn_states_find_move(States *s, State from, uint8_t byte);

static inline State states_move(States *s, State from, uint8_t byte) {
    const Grammar *g = s->grammar;
    const State to = BUFFER_AT(s->moves, State, (size_t)from * g->n_classes + g->classes[byte]);
    return to == STATE_UNKNOWN ? qn_states_find_move(s, from, byte) : to;
}

/* They move when a state is added. */
static inline const Item *state_items(const States *s, State state, size_t *count) {
    *count = interned_size(&s->sets, state) / sizeof(Item);
    return interned(&s->sets, state);
}
