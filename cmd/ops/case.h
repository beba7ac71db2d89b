/* One op at one size, inside the smallest model that can feed it. */
#pragma once

#include "run/context.h"

typedef struct Case {
    const WeightType *type; /* of the weights, or of the cache */
    OpKind kind;
    int rows;

    int cols, outputs; /* of the input and of each part; a scan's outputs are its state */
    int n_parts;       /* the second part is F16 if `mixed` */
    bool mixed, bias, residual, gated, times, combined;
    bool exact; /* a product's inputs, even after its norm, are ones that 8 bits hold */
    Activation activation;
    enum { NO_NORM, RMS_NORM, LAYER_NORM } norm; /* of the input, or of queries and keys */

    int n_experts, n_chosen;
    Scoring scoring;

    Heads heads; /* of attention; a delta op's queries stand for its values */
    int taps;
    bool adjacent, sinks, bidirectional;
    bool rewound; /* the history ends with a cut */
    Pooling pooling;
    int pairs, window;
    int sequences, history; /* rows go round the sequences, each this long already */
} Case;

enum { CASE_VOCAB = 61 };

extern const char *const op_names[N_OP_KINDS + 1]; /* ends with NULL */

/* Calls `visit` for each case to check, or to time, and says whether every call returned true.
 * It stops at the first that does not. */
bool for_each_case(bool timed, bool (*visit)(const Case *c));

/* Such as "rows=5 cols=512 outputs=2x33 gated". */
void case_describe(const Case *c, char *text, size_t size);

/* What an op cannot avoid: reading its weights or history once, and its multiply-adds. */
typedef struct CaseCost {
    double bytes, macs;
} CaseCost;

CaseCost case_cost(const Case *c);

/* Loads the case's model, with seeded weights. Its op is the first of that kind. */
QuernStatus case_model(QuernModel **model, const Case *c, const QuernModelParams *params,
                       QuernError *err);

typedef struct CaseRun {
    QuernContext *ctx;
    int op;
    float *output;
    size_t n_outputs;
} CaseRun;

/* Runs the history and then the rows, keeping the op's output. The op can then be run again. If the
 * device lacks the case's type, it leaves no context. */
QuernStatus case_run(CaseRun *run, const Case *c, const QuernModelParams *params, QuernError *err);
void case_run_free(CaseRun *run);
