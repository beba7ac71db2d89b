/* Cutting a checked batch into passes. */
#pragma once

#include <stdlib.h>
#include <string.h>

#include "run/context_internal.h"

/* Appends as many rows as a pass takes, from `first` on, to their sequences, and gives the devices
 * their step and their inputs. A row is wanted unless its place in `outputs` is negative, or that
 * is NULL. The pass ends before any later row at which LongRoPE switches. */
void qn_start_pass(QuernContext *ctx, const Batch *batch, const int32_t *outputs, int first);

/* Gives a token its place in the KV cache, and computes nothing. */
void qn_append_token(QuernContext *ctx, int seq, int32_t token);

/* encoder.c */

/* The rows of an encoder-decoder's batch that the decoder runs, and their places in the outputs. */
typedef struct Answers {
    Batch batch;
    const int32_t *outputs;
} Answers;

/* Appends the rows that are input, gives the wanted ones their logits, and lists the others. */
QuernStatus qn_take_inputs(QuernContext *ctx, const Batch *batch, Answers *answers,
                           QuernError *err);

/* Starts a pass of the encoder for inputs that these answers still lack; false if there is none. */
bool qn_start_encoding(QuernContext *ctx, const Answers *answers);

/* batch.c. It changes nothing. */
QuernStatus qn_check_batch(QuernContext *ctx, const Batch *batch, QuernError *err);

/* supply.c. The pass starts at row `first` of the batch. */

/* The end of the ops, from `first_op` up to at most `end_op`, that can run before the pass's
 * supplied rows have to enter. */
int qn_supply_stop(const QuernContext *ctx, const Batch *batch, int first, int first_op,
                   int end_op);

/* Lets them enter the output of an op that has just run, if that takes any. */
QuernStatus qn_supply(QuernContext *ctx, const Batch *batch, int first, int op, QuernError *err);

/* long_rope.c */

/* Spares the short frequencies where none of a batch's logits would come from them. */
void qn_expect_batch(QuernContext *ctx, const Batch *batch);

/* If a sequence's next token needs the other frequencies, computes its tokens again with those. */
void qn_switch_rope(QuernContext *ctx, int seq);

static inline bool reserve(Allocation *a, size_t size) {
    if (size <= a->size) return true;
    void *grown = realloc(a->data, size);
    if (grown) *a = (Allocation){grown, size};
    return grown;
}

static inline int sequence_of(const Batch *batch, int row) {
    return batch->sequences ? batch->sequences[row] : 0;
}

static inline bool is_supplied(const Batch *batch, int row) {
    return batch->supplied && batch->supplied[row];
}

/* Whether a row and the next must go in one pass. */
static inline bool is_joined(const Graph *g, const Batch *batch, int row) {
    if (g->kind != MODEL_ENCODER) return joins_matter(g) && batch->joined && batch->joined[row];
    return row + 1 < batch->n_rows && sequence_of(batch, row + 1) == sequence_of(batch, row);
}

static inline int32_t *output_rows(const QuernContext *ctx) {
    return ctx->output_rows.data;
}

static inline int32_t *cleared_per_sequence(QuernContext *ctx) {
    return memset(ctx->per_sequence, 0, ctx->plan.capacity.sequences * sizeof(int32_t));
}
