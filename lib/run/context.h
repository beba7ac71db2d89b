/* What the library needs of a context beyond quern.h, and a way to watch a model run. */
#pragma once

#include "run/model.h"

/* Rope reduces its angles exactly only up to about 6.5 million radians. */
enum { MAX_CONTEXT = 1 << 22, MAX_SEQUENCES = 4096, MAX_PASS_ROWS = 1 << 16 };

/* Fills in the defaults and checks the limits. The default length is the model's, or as much of it
 * as fits in the memory that was free when the model was loaded. The second also leaves room for a
 * draft model with a context as long. */
QuernStatus qn_capacity_for(Capacity *capacity, const QuernModel *model,
                            const QuernContextParams *params, QuernError *err);
QuernStatus qn_capacity_beside(Capacity *capacity, const QuernModel *model, const QuernModel *draft,
                               const QuernContextParams *params, QuernError *err);

/* Refuses an id outside the vocabulary, in a message that starts with `what`. */
QuernStatus qn_check_ids(const int32_t *ids, size_t n_ids, int32_t vocab_size, const char *what,
                         QuernError *err);

/* Where the answer starts in an encoder-decoder's text; 0 if it does not, or for another model. */
int32_t qn_input_length(const Graph *graph, const int32_t *tokens, int32_t n_tokens);

/* Makes a text of two tokens or more into an input and an answer, by replacing those in its middle.
 * It leaves another model's alone. */
void qn_split_text(const Graph *graph, int32_t *tokens, int32_t n_tokens);

/* Makes a context that takes turns with `other`, as a draft's does with its target's. It shares the
 * threads of that one, if it asks for the same, and so cannot run once that is freed. */
QuernStatus qn_context_beside(QuernContext **ctx, QuernModel *model,
                              const QuernContextParams *params, const QuernContext *other,
                              QuernError *err);

/* Likewise, on the threads of `other` whatever the parameters say. */
QuernStatus qn_context_within(QuernContext **ctx, QuernModel *model,
                              const QuernContextParams *params, const QuernContext *other,
                              QuernError *err);

Pool *qn_context_pool(const QuernContext *ctx); /* for work between batches */
QuernModel *qn_context_model(const QuernContext *ctx);
const Graph *qn_context_graph(const QuernContext *ctx);
const Capacity *qn_context_capacity(const QuernContext *ctx);
size_t qn_context_cache_bytes(const QuernContext *ctx, int layer);
int32_t qn_context_batch_rows(const QuernContext *ctx); /* of the latest batch */

/* False once a device has failed, after which it fails every batch. */
bool qn_context_is_healthy(QuernContext *ctx);

/* Pages here are those of STATE_FULL, which are the first to run out. */
int qn_context_spare_pages(const QuernContext *ctx);
const int32_t *qn_sequence_pages(const QuernContext *ctx, int32_t seq);

/* Whether each sequence can grow by growth[seq] tokens. */
bool qn_context_has_room(QuernContext *ctx, const int32_t *growth);

/* The least length, other than 0, that a sequence can be cut to. */
int32_t qn_sequence_floor(const QuernContext *ctx, int32_t seq);

/* Whether a text of this length takes LongRoPE's long frequencies, and whether a sequence has. */
bool qn_text_is_long(const QuernContext *ctx, int32_t length);
bool qn_sequence_is_long(const QuernContext *ctx, int32_t seq);

/* Says that a sequence is being given a text of this length, until it is next cut or replaced. With
 * LongRoPE all its rows then get the factors of the whole text, as in one call of transformers, and
 * none is computed twice. */
void qn_sequence_expect(QuernContext *ctx, int32_t seq, int32_t length);

/* A row's place for RoPE. In text the three are equal, and most models turn by `t` alone. */
typedef struct RopePosition {
    int32_t t, y, x;
} RopePosition;

/* Rows without rope_positions turn by their position plus this, on all axes. A copy of the sequence
 * takes it along, and cutting it to 0 clears it. */
void qn_sequence_set_rope_offset(QuernContext *ctx, int32_t seq, int32_t offset);
int32_t qn_sequence_rope_offset(const QuernContext *ctx, int32_t seq);

/* The floats of a supplied row: an embedding as transformers scatters it, and then one more for
 * each deepstack layer. 0 if the model takes none. */
int qn_supplied_width(const Graph *graph);

/* Whether joined rows see each other in any layer. If not, Batch.joined is ignored. */
static inline bool joins_matter(const Graph *graph) {
    return graph->two_way;
}

/* Widens the passes of a context yet to be made, if need be, to take a run of so many joined rows.
 */
void qn_allow_joins(QuernContextParams *params, int32_t n_rows);

/* A QuernBatch, and what only some models take. Each array has an entry for each row.
 *
 * An encoder's batch holds whole sequences, one after another, and each is joined throughout. */
typedef struct Batch {
    int32_t n_rows;
    const int32_t *tokens; /* NULL for a model without a vocabulary */
    const int32_t *sequences, *positions;
    const bool *wanted;

    const float *inputs[MAX_PORTS]; /* one for each of the entry's */

    /* These are optional. LongRoPE, which computes a text again from its tokens, takes none. */
    const uint8_t *segments;            /* rows of the model's table of segments */
    const RopePosition *rope_positions; /* in place of the positions, for rotating */
    const bool *joined; /* to the next row, of the same sequence. Joined rows go in one pass, and
                         * see each other where attention is bidirectional. */
    const float *const *supplied; /* in place of the row's token, which is not read; or NULL */
} Batch;

/* quern_eval() and quern_logits(), for any kind of model and any of its outputs. */
QuernStatus qn_eval(QuernContext *ctx, const Batch *batch, QuernError *err);
const float *qn_output(const QuernContext *ctx, int index, int32_t row);

/* A run of part of a model, such as a range of layers. Layers that it leaves out keep nothing of
 * these tokens, and those that it runs may not depend on them (qn_first_source). The ops before the
 * first layer always run. LongRoPE takes the context's length for that of the text. */
typedef struct Probe {
    int first_layer;
    const float *input; /* a row of that layer's input per token; NULL starts from the tokens */
    int end_op;         /* such as a layer's; 0 runs to the end and keeps the outputs */

    /* Sees each op's output, a pass at a time; only wanted rows where the value says so. */
    void (*observe)(void *arg, const Op *op, const float *rows, int n_rows);

    /* If set, runs each pass itself, once the step is written. It needs an end_op. */
    QuernStatus (*run)(void *arg, int first_row, QuernError *err);
    void *arg;
} Probe;

QuernStatus qn_eval_probe(QuernContext *ctx, const Batch *batch, const Probe *probe,
                          QuernError *err);

/* For an observer: reads a value that its op took or gave, a row for each of the op's rows. */
QuernStatus qn_read_operand(QuernContext *ctx, const Op *op, ValueId value, float *rows,
                            QuernError *err);

/* For a probe's `run`, or to repeat an op of the latest pass. Values are ops' whole outputs. A
 * write takes a row for each of the pass's, and a read gives the first `n_floats` or, with 0, all.
 */
void qn_pass_write(QuernContext *ctx, ValueId value, const float *rows);
void qn_pass_run(QuernContext *ctx, int op);
QuernStatus qn_pass_read(QuernContext *ctx, ValueId value, float *rows, size_t n_floats,
                         QuernError *err);
