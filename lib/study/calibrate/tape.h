/* Running a model one op at a time over many chunks of text. Only the weights of that op are in
 * memory, beside the values that later ops still need. */
#pragma once

#include "base/pool.h"
#include "run/context.h"

/* What the tapes of one model share. */
typedef struct OpRunner {
    QuernModel *model;
    const Graph *graph;
    QuernContext *ctx;
    Pool *pool;      /* the context's, for the work between ops */
    int *last_reads; /* by ValueId: the last op that needs the value */
    bool exact;      /* set it for the bits of a plain run, rather than products in fixed point */
} OpRunner;

/* `source` has to outlast the runner. Close it even on failure. */
QuernStatus qn_op_runner_open(OpRunner *runner, const Source *source, int chunk_length, int threads,
                              bool bf16_inputs, QuernError *err);
void qn_op_runner_close(OpRunner *runner);

/* Rows that stand in for a weight's own, such as those that it was quantized to. */
typedef struct WeightOverride {
    const WeightType *type;
    const uint8_t *bytes; /* NULL for the source's */
    bool mapped;          /* from a file */
} WeightOverride;

/* The activations of some chunks of text at one point in the model. */
typedef struct Tape {
    const OpRunner *runner;
    const WeightOverride *overrides; /* by WeightId; NULL for the original model */
    int32_t *tokens;                 /* the caller fills these in */
    int n_chunks, length;
    float **values; /* by ValueId: a row for each token, or NULL */
} Tape;

/* Free the tape even on failure. */
QuernStatus qn_tape_init(Tape *tape, const OpRunner *runner, int n_chunks, int length,
                         QuernError *err);
void qn_tape_free(Tape *tape);

static inline size_t tape_rows(const Tape *tape) {
    return (size_t)tape->n_chunks * tape->length;
}

/* Runs the op with this number, whose inputs are on the tape, and keeps them. */
QuernStatus qn_tape_run(Tape *tape, int op, QuernError *err);

/* Drops the values that no op after this one needs, except the model's output. */
void qn_tape_forget(Tape *tape, int op);

/* Runs the ops from `first` to before `end`, forgetting as it goes. */
QuernStatus qn_tape_play(Tape *tape, int first, int end, QuernError *err);

/* Copies an op's output from a tape of the same size. */
QuernStatus qn_tape_copy(Tape *to, const Tape *from, ValueId value, QuernError *err);

/* Rows of a value, one after another. Those of a slice are copied to `space`. */
const float *qn_tape_read(const Tape *tape, ValueId value, size_t first_row, int n_rows,
                          float *space);

/* Fills `ids` with an op's tables and matrices, and returns their number. */
int qn_op_weights(const Op *op, WeightId ids[MAX_PARTS]);
