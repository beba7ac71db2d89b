/* From the automaton's bytes to tokens and their masks. */
#include <assert.h>
#include <stdlib.h>

#include "grammar/states.h"
#include "tokenizer/tokens.h"

enum {
    CACHE_BYTES = MATCHER_MAX_BYTES / 4, /* past this, all but the stacks is forgotten */
    MAX_PROOF_STATES = 48,               /* past this, a trie is the quicker way */
};

/* Stands for a state that takes any text, to compare real ones with. */
#define TAKES_ALL STATE_UNKNOWN

typedef struct Pair {
    State a, b;
} Pair;

struct Matcher {
    States states;
    State state;
    Interner masked; /* the states that have a mask */
    Buffer masks;
    State last; /* to have got a mask, and that mask for the sliced tokens alone */
    Buffer last_sliced;
    Interner proof; /* the Pairs that must agree */
    State path[];   /* by depth in a trie */
};

static QuernStatus check(const Matcher *m, QuernError *err) {
    const States *s = &m->states;
    if (!s->status) return QUERN_OK;
    if (s->status == QUERN_ERR_MEMORY) return FAIL_MEMORY(err);
    if (s->steps < 0)
        return FAIL(
            err, QUERN_ERR_UNSUPPORTED,
            "grammar: too ambiguous; matching passes the limit of %d steps, plus %d a token",
            MATCHER_MAX_STEPS, MATCHER_MEAN_STEPS);
    return FAIL(err, QUERN_ERR_UNSUPPORTED,
                "grammar: too ambiguous or too deep; matching takes more than the limit of %d MiB",
                MATCHER_MAX_BYTES >> 20);
}

static void forget_masks(Matcher *m) {
    qn_intern_clear(&m->masked);
    m->last = STATE_DEAD;
    m->masks.size = m->states.owner_bytes = 0;
}

/* A grammar that is slow at every token is refused too, not only one that is slow at once. */
static void allow_steps(States *s) {
    s->steps = MIN(s->steps + MATCHER_MEAN_STEPS, MATCHER_MAX_STEPS);
}

/* Starts a call. States keep their numbers until the next. */
static bool begin(Matcher *m) {
    States *s = &m->states;
    if (s->status) return false;
    allow_steps(s);
    if (qn_states_bytes(s) - interner_bytes(&s->stacks) > CACHE_BYTES) {
        forget_masks(m);
        m->state = qn_states_forget(s, m->state);
    }
    return !s->status;
}

static bool accepts(const States *s, State state) {
    size_t count;
    const Item *items = state_items(s, state, &count);
    return count && items[0].node == NODE_ACCEPT;
}

static State read_text(States *s, State state, int32_t token) {
    size_t size;
    const char *text = quern_token_text(s->grammar->lexicon->vocab, token, &size);
    for (size_t i = 0; i < size && state != STATE_DEAD; i++) state = states_move(s, state, text[i]);
    return size ? state : STATE_DEAD;
}

/* Joins `others` with where a token leads as a token, rather than as text. */
static State read_whole(States *s, State state, int32_t token, State others) {
    const int tail = s->grammar->lexicon->tails[token];
    size_t count;
    const Item *items = state_items(s, state, &count);
    for (const Item *item = items; item < items + count; item++) {
        const Node *node = &s->grammar->nodes[item->node];
        const bool same = node->other == (uint32_t)token;
        if (node->kind == NODE_TOKEN && same)
            BUFFER_PUSH(&s->seeds, Item, {node->next, item->stack, item->rule});
        else if (node->kind == NODE_OTHER_TOKEN && !same && tail != TAIL_INVALID)
            BUFFER_PUSH(&s->seeds, Item,
                        {tail ? item->node + tail : node->next, item->stack, item->rule});
    }
    if (!s->seeds.size) return others;
    items = state_items(s, others, &count);
    buffer_add(&s->seeds, items, count * sizeof(*items));
    return qn_states_close(s);
}

static State read_token(States *s, State state, int32_t token) {
    const Lexicon *l = s->grammar->lexicon;
    if (token < 0 || token >= l->n_tokens) return STATE_DEAD;
    if (!quern_token_ends_text(l->vocab, token))
        return read_whole(s, state, token, read_text(s, state, token));
    if (!accepts(s, state) && !accepts(s, read_whole(s, state, token, STATE_DEAD)))
        return STATE_DEAD;
    BUFFER_PUSH(&s->seeds, Item, {.node = NODE_ACCEPT});
    return qn_states_close(s);
}

static State move_or_stay(States *s, State state, uint8_t byte) {
    return state == TAKES_ALL ? state : states_move(s, state, byte);
}

/* Whether two states treat all these bytes alike, from place `at` on. Where they lead is left for
 * the proof to go on with. */
static bool agree_on_bytes(Matcher *m, Pair pair, const ByteRanges *bytes, int at) {
    States *s = &m->states;
    const Grammar *g = s->grammar;
    if (pair.a == pair.b || pair.a == STATE_DEAD || pair.b == STATE_DEAD) return pair.a == pair.b;
    if (at == bytes->size || at == sizeof(bytes->low)) {
        qn_intern(&m->proof, &pair, sizeof(pair));
        return true;
    }
    Pair previous = {STATE_DEAD, STATE_DEAD};
    for (int c = g->classes[bytes->low[at]]; c <= g->classes[bytes->high[at]]; c++) {
        const uint8_t byte = g->class_ends[c];
        const Pair next = {states_move(s, pair.a, byte), move_or_stay(s, pair.b, byte)};
        if (next.a == previous.a && next.b == previous.b) continue;
        if (!agree_on_bytes(m, next, bytes, at + 1)) return false;
        previous = next;
    }
    return true;
}

static bool agree_on_character(Matcher *m, Pair pair, const Alphabet *alphabet) {
    ByteRanges bytes;
    for (int i = 0; i < alphabet->count; i++)
        for (CodeRange rest = alphabet->ranges[i]; qn_take_utf8(&rest, &bytes);)
            if (!agree_on_bytes(m, pair, &bytes, 0)) return false;
    return true;
}

/* Whether the current state and another take the same texts, of those that the first `n_slices`
 * could hold. False may only mean that it was too much work to tell. */
static bool agrees_with(Matcher *m, State other, int n_slices) {
    Interner *proof = &m->proof;
    qn_intern_clear(proof);
    qn_intern(proof, &(Pair){m->state, other}, sizeof(Pair));
    uint32_t done = 0;
    for (int depth = 0; depth < MAX_SLICED_CHARS; depth++)
        for (const uint32_t end = proof->count; done < end; done++)
            if (proof->count > MAX_PROOF_STATES ||
                !agree_on_character(m, *(const Pair *)interned(proof, done),
                                    &qn_alphabets[n_slices - 1]))
                return false;
    return !proof->failed;
}

static void walk_trie(Matcher *m, const Buffer *trie, uint64_t *mask) {
    const TrieNode *nodes = (const TrieNode *)trie->data;
    const size_t count = BUFFER_COUNT(*trie, TrieNode);
    m->path[0] = m->state;
    for (size_t i = 0; i < count;) {
        const TrieNode *node = &nodes[i];
        const State next = states_move(&m->states, m->path[node->depth], node->byte);
        if (next == STATE_DEAD) {
            i = node->after;
            continue;
        }
        m->path[node->depth + 1] = next;
        if (node->token != NO_TOKEN) mask_add(mask, node->token);
        i++;
    }
}

static void add_whole_tokens(const Matcher *m, uint64_t *mask) {
    const Grammar *g = m->states.grammar;
    const Lexicon *l = g->lexicon;
    size_t count;
    const Item *items = state_items(&m->states, m->state, &count);
    int32_t excluded = NO_TOKEN; /* from a wildcard that has been added */
    for (const Item *item = items; item < items + count; item++) {
        const Node *node = &g->nodes[item->node];
        const int32_t id = (int32_t)node->other;
        if (node->kind == NODE_TOKEN) {
            if (id < l->n_tokens && !quern_token_ends_text(l->vocab, id)) mask_add(mask, id);
        } else if (node->kind == NODE_OTHER_TOKEN && excluded == NO_TOKEN) {
            excluded = id;
            for (size_t i = 0; i < l->mask_size / sizeof(*mask); i++) {
                const uint64_t own_bit = i == (size_t)id / 64 ? UINT64_C(1) << id % 64 : 0;
                mask[i] |= l->valid[i] & ~own_bit;
            }
        } else if (node->kind == NODE_OTHER_TOKEN && excluded != id) {
            if (excluded < l->n_tokens && mask_has(l->valid, excluded)) mask_add(mask, excluded);
        }
    }
}

/* In a counted repetition each state is new, but differs from the last only far ahead. */
static void find_sliced(Matcher *m, uint64_t *mask) {
    const Lexicon *l = m->states.grammar->lexicon;
    if (m->last != STATE_DEAD && agrees_with(m, m->last, N_ALPHABETS)) return;
    int n_whole = N_ALPHABETS;
    while (n_whole && !agrees_with(m, TAKES_ALL, n_whole)) n_whole--;
    if (n_whole)
        memcpy(mask, l->sliced[n_whole - 1], l->mask_size);
    else
        memset(mask, 0, l->mask_size);
    for (int i = n_whole; i < N_ALPHABETS; i++) walk_trie(m, &l->tries[i], mask);
}

static QuernStatus fill_mask(Matcher *m, uint64_t *mask, QuernError *err) {
    const Lexicon *l = m->states.grammar->lexicon;
    uint64_t *sliced = buffer_reuse(&m->last_sliced, l->mask_size);
    if (!sliced) return FAIL_MEMORY(err);
    find_sliced(m, sliced);
    m->last = m->state;
    memcpy(mask, sliced, l->mask_size);
    walk_trie(m, &l->tries[N_ALPHABETS], mask);
    add_whole_tokens(m, mask);
    for (size_t i = 0; i < BUFFER_COUNT(l->end_tokens, int32_t); i++) {
        const int32_t id = BUFFER_AT(l->end_tokens, int32_t, i);
        if (read_token(&m->states, m->state, id) != STATE_DEAD) mask_add(mask, id);
    }
    TRY(check(m, err));
    for (size_t i = 0; i < l->mask_size / sizeof(*mask); i++)
        if (mask[i]) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "grammar: the model has no token %s",
                accepts(&m->states, m->state) ? "to end the text" : "for what must come next");
}

QuernStatus qn_matcher_mask(Matcher *m, const uint64_t **mask, QuernError *err) {
    *mask = NULL;
    if (!begin(m)) return check(m, err);
    const size_t size = m->states.grammar->lexicon->mask_size;
    const size_t place = size * qn_intern(&m->masked, &m->state, sizeof(m->state));
    if (m->masked.failed) return FAIL_MEMORY(err);
    if (place == m->masks.size) {
        uint64_t *fresh = buffer_room(&m->masks, size);
        const QuernStatus status = fresh ? fill_mask(m, fresh, err) : FAIL_MEMORY(err);
        if (status) forget_masks(m);
        TRY(status);
        m->masks.size += size;
        m->states.owner_bytes = m->masks.size;
    }
    assert(place + size <= m->masks.size);
    *mask = (const uint64_t *)(m->masks.data + place);
    return QUERN_OK;
}

int32_t qn_matcher_reach(Matcher *m, const int32_t *tokens, int32_t n_tokens) {
    if (!begin(m)) return 0;
    State state = m->state;
    for (int32_t n = 0; n < n_tokens; n++) {
        if (n) allow_steps(&m->states);
        state = read_token(&m->states, state, tokens[n]);
        if (state == STATE_DEAD) return n;
    }
    return n_tokens;
}

bool qn_matcher_allows(Matcher *m, int32_t token) {
    return qn_matcher_reach(m, &token, 1);
}

QuernStatus qn_matcher_advance(Matcher *m, int32_t token, QuernError *err) {
    if (!begin(m)) return check(m, err);
    const State next = read_token(&m->states, m->state, token);
    TRY(check(m, err));
    if (next == STATE_DEAD)
        return FAIL(err, QUERN_ERR_ARGUMENT, "grammar: token %d cannot come here", token);
    m->state = next;
    return QUERN_OK;
}

bool qn_matcher_is_complete(const Matcher *m) {
    return m->state != STATE_DEAD && accepts(&m->states, m->state);
}

size_t qn_matcher_bytes(const Matcher *m) {
    return sizeof(*m) + qn_states_capacity(&m->states) + interner_capacity(&m->masked) +
           interner_capacity(&m->proof) + m->masks.capacity + m->last_sliced.capacity;
}

static void free_parts(Matcher *m) {
    qn_states_free(&m->states);
    qn_intern_free(&m->masked);
    qn_intern_free(&m->proof);
    free(m->masks.data);
    free(m->last_sliced.data);
}

void qn_matcher_reset(Matcher *m) {
    States *s = &m->states;
    const Grammar *grammar = s->grammar;
    if (s->status || m->masked.failed || qn_states_bytes(s) > CACHE_BYTES) {
        free_parts(m);
        *m = (Matcher){0};
        qn_states_init(s, grammar);
    }
    s->steps = MATCHER_MAX_STEPS;
    BUFFER_PUSH(&s->seeds, Item, {.node = grammar->start});
    m->state = qn_states_close(s);
}

QuernStatus qn_matcher_new(Matcher **matcher, const Grammar *grammar, QuernError *err) {
    *matcher = NULL;
    Matcher *m = calloc(1, sizeof(*m) + (grammar->lexicon->longest + 1) * sizeof(State));
    if (!m) return FAIL_MEMORY(err);
    qn_states_init(&m->states, grammar);
    qn_matcher_reset(m);
    const QuernStatus status = check(m, err);
    if (status)
        qn_matcher_free(m);
    else
        *matcher = m;
    return status;
}

void qn_matcher_free(Matcher *m) {
    if (!m) return;
    free_parts(m);
    free(m);
}
