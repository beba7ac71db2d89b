/* The inside of a context, and a way to watch a model run. */
#pragma once

#include "run/cache.h"
#include "run/executor.h"

/* Rope reduces its angles exactly only up to about 6.5 million radians. */
enum { MAX_CONTEXT = 1 << 22, MAX_SEQUENCES = 4096, MAX_PASS_ROWS = 1 << 16 };

struct QuernContext {
    QuernModel *model;
    const Graph *graph;
    Plan plan;
    Cache cache;
    Executor executor;

    Step *step;
    int32_t *per_sequence; /* working space */

    /* The latest batch. */
    int32_t n_rows;
    int32_t *outputs; /* for each row, which row of `logits` it has, or -1 */
    float *logits;
    size_t outputs_size, logits_size;
};

/* Fills in the defaults and checks the limits. The default length is the model's, or as much of it
 * as fits in the memory that was free when the model was loaded. The second also leaves room for a
 * draft model with a context as long. */
QuernStatus qn_context_capacity(Capacity *capacity, const QuernModel *model,
                                const QuernContextParams *params, QuernError *err);
QuernStatus qn_capacity_beside(Capacity *capacity, const QuernModel *model, const QuernModel *draft,
                               const QuernContextParams *params, QuernError *err);

/* Refuses an id outside the vocabulary, in a message that starts with `what`. */
QuernStatus qn_check_ids(const int32_t *ids, size_t n_ids, int32_t vocab_size, const char *what,
                         QuernError *err);

/* Says that a sequence is being given a text of this length, until it is next cut or replaced. With
 * LongRoPE all its rows then get the factors of the whole text, as in one call of transformers, and
 * none is computed twice. */
void qn_sequence_expect(QuernContext *ctx, int32_t seq, int32_t length);

/* A run of part of a model, such as a range of layers. Layers that it leaves out keep nothing of
 * these tokens. The ops before the first layer always run. LongRoPE takes the context's length for
 * that of the text.
 *
 * With a bidirectional model a batch holds whole sequences, one after another, each from position 0
 * and no longer than a pass. */
typedef struct Probe {
    int first_layer;
    const float *input; /* a row of that layer's input per token; NULL starts from the tokens */
    int end_op;         /* such as a layer's; 0 runs to the end and keeps the logits */

    const uint8_t *segments; /* for each row, its row in the model's table of segments; or NULL */

    /* Sees each op's output, a pass at a time; only wanted rows where the value says so. */
    void (*observe)(void *arg, const Op *op, const float *rows, int n_rows);

    /* If set, runs each pass itself, once the step is written. It needs an end_op. */
    QuernStatus (*run)(void *arg, int first_row, QuernError *err);
    void *arg;
} Probe;

QuernStatus qn_eval_probe(QuernContext *ctx, const QuernBatch *batch, const Probe *probe,
                          QuernError *err);

/* For an observer: reads a value that its op took or gave, a row for each of the op's rows. */
QuernStatus qn_read_operand(QuernContext *ctx, const Op *op, ValueId value, float *rows,
                            QuernError *err);
