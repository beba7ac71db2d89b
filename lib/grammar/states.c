/* Earley's predict, scan and complete steps, with each set cached as a state of an automaton. */
#include "grammar/states.h"

#include <stdlib.h>

/* The stack of a rule that began in the set being built. Within a stack, a part of that stack. */
#define HERE UINT32_MAX

#define WIDTH(type) (sizeof(type) / sizeof(uint32_t))

typedef struct Call {
    uint32_t callee;
    Item then;
} Call;

/* In sorted order. */
typedef struct Calls {
    const Call *calls;
    size_t count;
} Calls;

typedef struct ListedCall {
    Call call;
    uint32_t before; /* the same rule's previous one, plus 1 */
} ListedCall;

/* What the set being built knows of a rule. */
typedef struct Prediction {
    uint64_t search;    /* the last one for a stack that came by */
    uint64_t round;     /* the rest is stale unless this is the current one */
    uint32_t last_call; /* plus 1 */
    uint32_t stack;     /* HERE until it is known */
    bool ended;         /* without any input */
} Prediction;

static void schedule(States *s, Item item) {
    s->steps--;
    qn_intern(&s->agenda, &item, sizeof(item));
}

static void predict(States *s, Call call) {
    Prediction *p = &s->predictions[call.callee];
    if (p->round != s->round) {
        *p = (Prediction){.round = s->round, .stack = HERE};
        schedule(s, (Item){FIRST_RULE + call.callee, HERE, call.callee});
    }
    BUFFER_PUSH(&s->calls, ListedCall, {call, p->last_call});
    if (!s->calls.failed) p->last_call = BUFFER_COUNT(s->calls, ListedCall);
    if (p->ended) schedule(s, call.then);
}

static Calls stack_calls(const States *s, uint32_t stack) {
    return (Calls){interned(&s->stacks, stack), interned_size(&s->stacks, stack) / sizeof(Call)};
}

static size_t first_call(Calls all, uint32_t callee) {
    size_t low = 0, high = all.count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (all.calls[middle].callee < callee)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* A rule's stack has the calls of it, and those of its callers that began at the same place.
 * Leaving the others out is what lets states recur. */
static uint32_t find_stack(States *s, Calls all, uint32_t rule) {
    s->n_searches++;
    s->found.size = s->queue.size = 0;
    BUFFER_PUSH(&s->queue, uint32_t, rule);
    for (size_t at = 0; at < BUFFER_COUNT(s->queue, uint32_t); at++) {
        const uint32_t callee = BUFFER_AT(s->queue, uint32_t, at);
        if (s->predictions[callee].search == s->n_searches) continue;
        s->predictions[callee].search = s->n_searches;
        for (size_t i = first_call(all, callee); i < all.count && all.calls[i].callee == callee;) {
            const Call *call = &all.calls[i++];
            buffer_add(&s->found, call, sizeof(*call));
            if (call->then.stack == HERE) BUFFER_PUSH(&s->queue, uint32_t, call->then.rule);
        }
    }
    s->steps -= 4 * BUFFER_COUNT(s->found, Call);
    qn_sort_rows(&s->found, 0, WIDTH(Call));
    return qn_intern(&s->stacks, s->found.data, s->found.size);
}

static void complete(States *s, Item item) {
    if (item.stack == HERE) {
        const ListedCall *calls = (const ListedCall *)s->calls.data;
        Prediction *p = &s->predictions[item.rule];
        p->ended = true;
        for (uint32_t i = p->last_call; i; i = calls[i - 1].before)
            schedule(s, calls[i - 1].call.then);
        return;
    }
    for (size_t i = first_call(stack_calls(s, item.stack), item.rule); s->steps >= 0; i++) {
        const Calls all = stack_calls(s, item.stack); /* which a new stack moves */
        if (i == all.count || all.calls[i].callee != item.rule) break;
        Item then = all.calls[i].then;
        if (then.stack == HERE) then.stack = find_stack(s, all, then.rule);
        schedule(s, then);
    }
}

static void process(States *s, Item item) {
    const Node *node = &s->grammar->nodes[item.node];
    const Item next = {node->next, item.stack, item.rule};
    switch (node->kind) {
    case NODE_FAIL: break;
    case NODE_RETURN: complete(s, item); break;
    case NODE_CALL: predict(s, (Call){node->other, next}); break;
    case NODE_FORK:
        if (node->next != NODE_FAIL) schedule(s, next);
        schedule(s, (Item){node->other, item.stack, item.rule});
        break;
    default: buffer_add(&s->seeds, &item, sizeof(item));
    }
}

/* Gives the rules that began in this set their stacks, wherever the seeds name them. */
static void settle_stacks(States *s) {
    s->sorted.size = 0;
    for (size_t i = 0; i < BUFFER_COUNT(s->calls, ListedCall); i++)
        buffer_add(&s->sorted, &BUFFER_AT(s->calls, ListedCall, i).call, sizeof(Call));
    qn_sort_rows(&s->sorted, 0, WIDTH(Call));
    const Calls all = {(const Call *)s->sorted.data, BUFFER_COUNT(s->sorted, Call)};
    for (size_t i = 0; i < BUFFER_COUNT(s->seeds, Item) && s->steps >= 0; i++, s->steps--) {
        Item *item = &BUFFER_AT(s->seeds, Item, i);
        if (item->stack != HERE) continue;
        Prediction *p = &s->predictions[item->rule];
        if (p->stack == HERE) p->stack = find_stack(s, all, item->rule);
        item->stack = p->stack;
    }
}

size_t qn_states_bytes(const States *s) {
    return interner_bytes(&s->sets) + interner_bytes(&s->stacks) + interner_bytes(&s->kernels) +
           interner_bytes(&s->agenda) + s->moves.size + s->closures.size + s->owner_bytes;
}

size_t qn_states_capacity(const States *s) {
    return interner_capacity(&s->sets) + interner_capacity(&s->stacks) +
           interner_capacity(&s->kernels) + interner_capacity(&s->agenda) + s->moves.capacity +
           s->closures.capacity + s->seeds.capacity + s->calls.capacity + s->sorted.capacity +
           s->found.capacity + s->queue.capacity + s->grammar->n_rules * sizeof(Prediction);
}

/* Records in `status` that memory or steps have run out, and returns true if neither has. */
static bool check_limits(States *s) {
    if (s->sets.failed || s->moves.failed || s->stacks.failed || s->kernels.failed ||
        s->closures.failed || s->seeds.failed || s->agenda.failed || s->calls.failed ||
        s->sorted.failed || s->found.failed || s->queue.failed)
        s->status = QUERN_ERR_MEMORY;
    else if (s->steps < 0 || qn_states_bytes(s) > MATCHER_MAX_BYTES)
        s->status = QUERN_ERR_UNSUPPORTED;
    return !s->status;
}

/* The state that has just the seeds. */
static State add_state(States *s) {
    const Grammar *g = s->grammar;
    const size_t row_size = g->n_classes * sizeof(State);
    State *row = buffer_room(&s->moves, row_size);
    if (!row || !check_limits(s)) return STATE_DEAD;
    const uint32_t n_known = s->sets.count;
    const State state = qn_intern(&s->sets, s->seeds.data, s->seeds.size);
    if (s->sets.count == n_known) return state;

    memset(row, STATE_DEAD, row_size);
    s->moves.size += row_size;
    for (size_t i = 0; i < BUFFER_COUNT(s->seeds, Item); i++) {
        const Node *node = &g->nodes[BUFFER_AT(s->seeds, Item, i).node];
        if (node->kind != NODE_BYTE) continue;
        for (int c = g->classes[node->low]; c <= g->classes[node->high]; c++)
            row[c] = STATE_UNKNOWN;
    }
    return state;
}

static State find_closure(States *s) {
    qn_intern_clear(&s->agenda);
    s->round++;
    s->calls.size = 0;
    for (size_t i = 0; i < BUFFER_COUNT(s->seeds, Item); i++)
        schedule(s, BUFFER_AT(s->seeds, Item, i));
    s->seeds.size = 0;
    for (uint32_t i = 0; i < s->agenda.count; i++) {
        if (i % 1024 == 0 && !check_limits(s)) break;
        if (s->steps < 0) break;
        process(s, *(const Item *)interned(&s->agenda, i));
    }
    settle_stacks(s);
    qn_sort_rows(&s->seeds, 0, WIDTH(Item));
    return add_state(s);
}

State qn_states_close(States *s) {
    State state = STATE_DEAD;
    qn_sort_rows(&s->seeds, 0, WIDTH(Item));
    s->steps -= BUFFER_COUNT(s->seeds, Item);
    const uint32_t kernel = qn_intern(&s->kernels, s->seeds.data, s->seeds.size);
    if (check_limits(s)) {
        if (kernel == BUFFER_COUNT(s->closures, State))
            BUFFER_PUSH(&s->closures, State, find_closure(s));
        if (check_limits(s)) state = BUFFER_AT(s->closures, State, kernel);
    }
    s->seeds.size = 0;
    return state;
}

/* One search settles all the neighbouring bytes that move the same items. */
State qn_states_find_move(States *s, State from, uint8_t byte) {
    if (s->status) return STATE_DEAD;
    const Grammar *g = s->grammar;
    size_t count;
    const Item *items = state_items(s, from, &count);
    int low = 0, high = 255;
    s->steps -= count / 8;
    for (const Item *item = items; item < items + count; item++) {
        const Node *node = &g->nodes[item->node];
        if (node->kind != NODE_BYTE) continue;
        if (byte < node->low) {
            high = MIN(high, node->low - 1);
        } else if (byte > node->high) {
            low = MAX(low, node->high + 1);
        } else {
            low = MAX(low, node->low);
            high = MIN(high, node->high);
            BUFFER_PUSH(&s->seeds, Item, {node->next, item->stack, item->rule});
        }
    }
    const State to = qn_states_close(s);
    for (int c = g->classes[low]; c <= g->classes[high]; c++)
        BUFFER_AT(s->moves, State, (size_t)from * g->n_classes + c) = to;
    return to;
}

State qn_states_forget(States *s, State state) {
    s->found.size = 0;
    buffer_add(&s->found, interned(&s->sets, state), interned_size(&s->sets, state));
    qn_intern_clear(&s->sets);
    qn_intern_clear(&s->kernels);
    s->moves.size = s->closures.size = 0;
    add_state(s); /* STATE_DEAD */
    buffer_add(&s->seeds, s->found.data, s->found.size);
    state = add_state(s);
    s->seeds.size = 0;
    return state;
}

void qn_states_init(States *s, const Grammar *grammar) {
    *s = (States){grammar, .predictions = calloc(grammar->n_rules, sizeof(*s->predictions))};
    add_state(s); /* STATE_DEAD */
    if (!s->predictions || !check_limits(s)) s->status = QUERN_ERR_MEMORY;
}

void qn_states_free(States *s) {
    Interner *interners[] = {&s->sets, &s->stacks, &s->kernels, &s->agenda};
    Buffer *buffers[] = {&s->moves,  &s->closures, &s->seeds, &s->calls,
                         &s->sorted, &s->found,    &s->queue};
    for (size_t i = 0; i < COUNT(interners); i++) qn_intern_free(interners[i]);
    for (size_t i = 0; i < COUNT(buffers); i++) free(buffers[i]->data);
    free(s->predictions);
}
