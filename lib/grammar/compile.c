/* From a tree to a network. Each part is built knowing the node that follows it. */
#include <stdlib.h>

#include "grammar/network.h"
#include "grammar/syntax.h"
#include "tokenizer/tokens.h"

enum { MAX_SHARED = 64 }; /* bytes, which bounds the recursion */

typedef struct Compiler {
    const Syntax *syntax;
    Buffer nodes;
    bool full;
} Compiler;

static uint32_t add(Compiler *c, Node node) {
    const size_t count = BUFFER_COUNT(c->nodes, Node);
    if (count < GRAMMAR_MAX_NODES) buffer_add(&c->nodes, &node, sizeof(node));
    c->full |= BUFFER_COUNT(c->nodes, Node) == count;
    return c->full ? NODE_FAIL : count;
}

static uint32_t either(Compiler *c, uint32_t a, uint32_t b) {
    return a == NODE_FAIL ? b : add(c, (Node){NODE_FORK, .next = a, .other = b});
}

static uint32_t byte_range(Compiler *c, uint8_t low, uint8_t high, uint32_t next) {
    return add(c, (Node){NODE_BYTE, low, high, .next = next});
}

/* A call at the end of a rule is a jump, so that right recursion needs no stack. */
static uint32_t call(Compiler *c, uint32_t rule, uint32_t next) {
    if (next == NODE_RETURN) return FIRST_RULE + rule;
    return add(c, (Node){NODE_CALL, .next = next, .other = rule});
}

static void patch(Compiler *c, uint32_t fork, uint32_t other) {
    if (fork < BUFFER_COUNT(c->nodes, Node)) BUFFER_AT(c->nodes, Node, fork).other = other;
}

static uint32_t compile_set(Compiler *c, uint32_t leaf, uint32_t next) {
    const CodeRange *ranges = interned(&c->syntax->leaves, leaf);
    uint32_t first = NODE_FAIL;
    ByteRanges bytes;
    for (size_t i = 0; i < interned_size(&c->syntax->leaves, leaf) / sizeof(*ranges); i++) {
        for (CodeRange rest = ranges[i]; qn_take_utf8(&rest, &bytes);) {
            uint32_t node = next;
            for (int j = bytes.size; j-- > 0;)
                node = byte_range(c, bytes.low[j], bytes.high[j], node);
            first = either(c, first, node);
        }
    }
    return first;
}

static Text leaf_text(const Compiler *c, uint32_t leaf) {
    return (Text){interned(&c->syntax->leaves, leaf), interned_size(&c->syntax->leaves, leaf)};
}

static uint32_t compile_text(Compiler *c, Text text, size_t from, uint32_t next) {
    for (size_t i = text.size; i-- > from && !c->full;)
        next = byte_range(c, text.data[i], text.data[i], next);
    return next;
}

/* An alternative, as the literal that it starts with and the rest. */
typedef struct Branch {
    Text text;
    uint32_t next;
} Branch;

static int compare_branches(const void *a, const void *b) {
    return compare_texts(((const Branch *)a)->text, ((const Branch *)b)->text);
}

/* Sorted branches share their first bytes, so that a long list of words makes small states. */
static uint32_t compile_trie(Compiler *c, const Branch *branches, size_t count, size_t depth) {
    uint32_t first = NODE_FAIL;
    for (size_t i = 0, n; i < count; i += n) {
        const Branch *b = &branches[i];
        const bool shares = depth < MIN(b->text.size, MAX_SHARED);
        n = 1;
        while (shares && i + n < count && b[n].text.data[depth] == b->text.data[depth]) n++;
        const uint32_t node = n == 1 ? compile_text(c, b->text, depth, b->next)
                                     : byte_range(c, b->text.data[depth], b->text.data[depth],
                                                  compile_trie(c, b, n, depth + 1));
        first = either(c, first, node);
    }
    return first;
}

/* A token that stops inside a character counts as one with the bytes that finish it. */
static uint32_t compile_other_token(Compiler *c, uint32_t token, uint32_t next) {
    const uint32_t node = add(c, (Node){NODE_OTHER_TOKEN, .next = next, .other = token});
    for (const Tail *t = qn_tails + 1; t < qn_tails + N_TAILS; t++)
        byte_range(c, t->low, t->high, t->then ? node + t->then : next);
    return node;
}

static uint32_t compile_repeat(Compiler *c, const Expr *e, uint32_t next) {
    uint32_t first = next;
    if (e->most == UNBOUNDED) {
        first = add(c, (Node){NODE_FORK, .next = next});
        patch(c, first, call(c, e->value, first));
    } else {
        for (uint32_t i = e->least; i < e->most; i++)
            first = either(c, next, call(c, e->value, first));
    }
    for (uint32_t i = 0; i < e->least; i++) first = call(c, e->value, first);
    return first;
}

static uint32_t compile(Compiler *c, uint32_t expr, uint32_t next);

static Branch compile_branch(Compiler *c, uint32_t expr, uint32_t next) {
    const Expr *exprs = (const Expr *)c->syntax->exprs.data;
    if (exprs[expr].kind != EXPR_SEQUENCE) return (Branch){TEXT(""), compile(c, expr, next)};
    for (uint32_t part = exprs[expr].value; part; part = exprs[part].before) {
        if (!exprs[part].before && exprs[part].kind == EXPR_TEXT)
            return (Branch){leaf_text(c, exprs[part].value), next};
        next = compile(c, part, next);
    }
    return (Branch){TEXT(""), next};
}

static uint32_t compile_choice(Compiler *c, const Expr *e, uint32_t next) {
    Buffer list = {0};
    for (uint32_t part = e->value; part; part = BUFFER_AT(c->syntax->exprs, Expr, part).before)
        BUFFER_PUSH(&list, Branch, compile_branch(c, part, next));
    const size_t count = BUFFER_COUNT(list, Branch);
    if (count) qsort(list.data, count, sizeof(Branch), compare_branches);
    const uint32_t first = compile_trie(c, (const Branch *)list.data, count, 0);
    c->nodes.failed |= list.failed;
    free(list.data);
    return first;
}

static uint32_t compile(Compiler *c, uint32_t expr, uint32_t next) {
    const Expr *e = &BUFFER_AT(c->syntax->exprs, Expr, expr);
    if (c->full) return NODE_FAIL;
    switch (e->kind) {
    case EXPR_TEXT: return compile_text(c, leaf_text(c, e->value), 0, next);
    case EXPR_SET: return compile_set(c, e->value, next);
    case EXPR_RULE: return call(c, e->value, next);
    case EXPR_TOKEN: return add(c, (Node){NODE_TOKEN, .next = next, .other = e->value});
    case EXPR_OTHER_TOKEN: return compile_other_token(c, e->value, next);
    case EXPR_REPEAT: return compile_repeat(c, e, next);
    case EXPR_CHOICE: return compile_choice(c, e, next);
    case EXPR_SEQUENCE: break;
    }
    const Branch branch = compile_branch(c, expr, next);
    return compile_text(c, branch.text, 0, branch.next);
}

typedef struct Liveness {
    uint32_t first_edge;    /* that leads here: twice its node, plus 1 if it is the second */
    uint32_t next_edges[2]; /* that lead where this node's own two do */
    uint32_t next_found;
    int needs; /* live successors, before this node is live */
} Liveness;

static void link_edges(const Node *nodes, Liveness *live, uint32_t count) {
    for (uint32_t i = FIRST_RULE; i < count; i++) {
        const bool calls = nodes[i].kind == NODE_CALL;
        const uint32_t targets[] = {nodes[i].next, nodes[i].other + (calls ? FIRST_RULE : 0)};
        const int n_edges = calls || nodes[i].kind == NODE_FORK ? 2 : 1;
        live[i].needs = calls ? 2 : 1; /* a call needs both its rule and what follows */
        for (int k = 0; k < n_edges; k++) {
            live[i].next_edges[k] = live[targets[k]].first_edge;
            live[targets[k]].first_edge = 2 * i + k;
        }
    }
}

/* Makes each node that cannot reach the end of its rule fail at once. */
static QuernStatus prune(Node *nodes, uint32_t count, QuernError *err) {
    Liveness *live = calloc(count, sizeof(*live));
    if (!live) return FAIL_MEMORY(err);
    link_edges(nodes, live, count);
    /* A breadth-first search back from the two ends. next_found links its queue. */
    uint32_t last = NODE_ACCEPT;
    live[NODE_RETURN].next_found = last;
    for (uint32_t at = NODE_RETURN; at; at = live[at].next_found) {
        for (uint32_t e = live[at].first_edge; e; e = live[e / 2].next_edges[e % 2]) {
            const uint32_t from = e / 2;
            if (--live[from].needs != 0) continue;
            live[last].next_found = from;
            last = from;
        }
    }
    for (uint32_t i = 0; i < count; i++)
        if (live[i].needs > 0) nodes[i].kind = NODE_FAIL;
    free(live);
    return QUERN_OK;
}

static void find_classes(Grammar *g) {
    bool starts[257] = {[256] = true};
    for (const Node *node = g->nodes; node < g->nodes + g->n_nodes; node++)
        if (node->kind == NODE_BYTE) starts[node->low] = starts[node->high + 1] = true;
    for (int byte = 0; byte < 256; byte++) {
        g->classes[byte] = g->n_classes;
        if (starts[byte + 1]) g->class_ends[g->n_classes++] = byte;
    }
}

static QuernStatus build(Grammar *g, const Syntax *syntax, QuernError *err) {
    Compiler c = {.syntax = syntax};
    g->n_rules = BUFFER_COUNT(syntax->rules, Rule);
    for (uint32_t i = 0; i < FIRST_RULE + g->n_rules; i++)
        add(&c, (Node){.kind = i < FIRST_RULE ? i : NODE_FORK});
    for (uint32_t i = 0; i < g->n_rules; i++)
        patch(&c, FIRST_RULE + i, compile(&c, BUFFER_AT(syntax->rules, Rule, i).body, NODE_RETURN));
    g->start = call(&c, ROOT_RULE, NODE_ACCEPT);
    g->nodes = (Node *)c.nodes.data;
    g->n_nodes = BUFFER_COUNT(c.nodes, Node);
    if (c.nodes.failed) return FAIL_MEMORY(err);
    if (c.full)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "needs more than %d nodes, which is the limit",
                    GRAMMAR_MAX_NODES);
    TRY(prune(g->nodes, g->n_nodes, err));
    if (g->nodes[g->start].kind == NODE_FAIL)
        return FAIL(err, QUERN_ERR_FORMAT, "no text can satisfy it");
    find_classes(g);
    return QUERN_OK;
}

QuernStatus qn_grammar_new(Grammar **grammar, const Lexicon *lexicon, const char *gbnf, size_t size,
                           QuernError *err) {
    *grammar = NULL;
    Grammar *g = calloc(1, sizeof(*g));
    if (!g) return FAIL_MEMORY(err);
    g->lexicon = lexicon;
    Syntax syntax;
    QuernStatus status = qn_gbnf_parse(&syntax, lexicon->vocab, size ? gbnf : "", size, err);
    if (!status) status = build(g, &syntax, err);
    qn_syntax_free(&syntax);
    if (status)
        qn_grammar_free(g);
    else
        *grammar = g;
    return status;
}

size_t qn_grammar_bytes(const Grammar *grammar) {
    return sizeof(*grammar) + grammar->n_nodes * sizeof(Node);
}

void qn_grammar_free(Grammar *grammar) {
    if (!grammar) return;
    free(grammar->nodes);
    free(grammar);
}
