/* What changes from one pass to the next. It reaches a back end as the contents of a buffer, so a
 * GPU can replay one recorded program. */
#pragma once

#include "graph/graph.h"

typedef struct StepRow {
    int32_t token, segment, sequence;
    int32_t position;         /* in its sequence, and so in the cache */
    int32_t rope_position;    /* that its queries and keys are rotated for */
    int32_t rope_dy, rope_dx; /* what the axes y and x add to that; 0 in text */
    union {
        int32_t joined_end; /* two-way attention sees the positions below this */
        int32_t n_input;    /* in an encoder-decoder's answer: the positions before that */
    };
    int32_t length;               /* of its sequence, after this pass */
    int32_t next;                 /* its sequence's next row, or -1 */
    int32_t rewound;              /* the sequence was cut since it last ran */
    int32_t long_rope;            /* the sequence is rotated by Rope's long_frequencies */
    int32_t tables[N_PAGE_KINDS]; /* where its sequence's page numbers start in step_pages() */
} StepRow;

/* The rows are followed by the indexes of the wanted ones, ascending, then by that of each
 * sequence's first, and then by page numbers. */
typedef struct Step {
    int32_t n_rows, n_wanted, n_sequences, n_pages;
    StepRow rows[];
} Step;

/* The first position that a row's queries see, and the one after the last. */
static inline int seen_first(const StepRow *row, const Attend *op) {
    const int start = op->scope == SEES_ANSWER ? row->n_input : 0;
    return op->window ? MAX(row->position + 1 - op->window, start) : start;
}

static inline int seen_end(const StepRow *row, const Attend *op) {
    if (op->scope == SEES_INPUT) return row->n_input;
    if (op->sees_joined) return row->joined_end;
    if (!op->bidirectional) return row->position + 1;
    const int ahead = row->joined_end - row->position;
    return row->position + (op->window ? MIN(ahead, op->window) : ahead);
}

static inline int32_t *step_wanted(const Step *step) {
    return (int32_t *)(step->rows + step->n_rows);
}

static inline int32_t *step_firsts(const Step *step) {
    return step_wanted(step) + step->n_wanted;
}

static inline int32_t *step_pages(const Step *step) {
    return step_firsts(step) + step->n_sequences;
}

static inline size_t step_bytes(size_t n_rows, size_t n_wanted, size_t n_sequences,
                                size_t n_pages) {
    return sizeof(Step) + n_rows * sizeof(StepRow) +
           (n_wanted + n_sequences + n_pages) * sizeof(int32_t);
}
