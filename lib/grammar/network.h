/* A compiled grammar: a graph over bytes in which rules call each other. */
#pragma once

#include "grammar/lexicon.h"

typedef enum NodeKind {
    NODE_FAIL,
    NODE_RETURN,
    NODE_ACCEPT,
    NODE_FORK,        /* goes to both `next` and `other` */
    NODE_CALL,        /* runs the rule `other`, then goes to `next` */
    NODE_BYTE,        /* takes one from `low` to `high` */
    NODE_TOKEN,       /* takes the token `other` */
    NODE_OTHER_TOKEN, /* any token but `other`; the node t places on finishes qn_tails[t] */
} NodeKind;

/* The first three kinds have one node each, with the kind's number. Then come the rules' starts. */
enum { FIRST_RULE = NODE_ACCEPT + 1 };

typedef struct Node {
    uint8_t kind, low, high;
    uint32_t next, other;
} Node;

/* Every path can be finished, so a matcher that has a node left is never stuck. */
struct Grammar {
    const Lexicon *lexicon;
    Node *nodes;
    uint32_t start, n_nodes, n_rules;

    /* Runs of bytes that no node tells apart. */
    uint32_t n_classes;
    uint8_t classes[256];    /* by byte */
    uint8_t class_ends[256]; /* by class: its last byte */
};
