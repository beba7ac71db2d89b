/* What the recurrent ops share: taking a unit of a sequence through its tokens one by one, and back
 * after a cut. An op brings the rule for one token. */
#pragma once

#include <string.h>

#include "cpu.h"

typedef struct Unit {
    const CpuProgram *program;
    const Op *op;
    const struct Rule *rule;
    Recurrence sizes;
    int index;
    float *state;
    float *input, *output, *tables; /* working space */
} Unit;

typedef struct Rule {
    void (*begin)(const Unit *u); /* fills the tables; may be NULL */
    /* Collects all that changes the state. After a cut, `step` runs on a log of these alone. */
    void (*gather)(const Unit *u, int row, float *input);
    void (*step)(const Unit *u, const float *input);
    void (*store)(const Unit *u, int row);
} Rule;

void qn_cpu_recur(CpuProgram *p, const Op *op, const Rule *rule);

/* The bytes that each thread needs, with so many floats of tables. */
size_t qn_cpu_recur_scratch(const CpuProgram *p, const Op *op, size_t tables);

/* Copies `n` floats and pads them with zeros to whole spans. */
static inline void copy_padded(float *out, const float *in, int n) {
    memcpy(out, in, n * sizeof(float));
    memset(out + n, 0, (ROUND_UP(n, SPAN) - n) * sizeof(float));
}

static inline const float *row_of(const Unit *u, ValueId value, int row) {
    return stored_row(u->program, value, row);
}
