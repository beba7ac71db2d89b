/* Cutting a checked batch into passes. */
#pragma once

#include <string.h>

#include "run/context_internal.h"

/* Appends as many rows as a pass takes, from `first` on, to their sequences, and gives the devices
 * their step. A row is wanted unless its place in `outputs` is negative, or that is NULL. The pass
 * ends before any later row at which LongRoPE switches. */
void qn_start_pass(QuernContext *ctx, const QuernBatch *batch, const int32_t *outputs,
                   const uint8_t *segments, int first);

/* long_rope.c */

/* Spares the short frequencies where none of a batch's logits would come from them. */
void qn_expect_batch(QuernContext *ctx, const QuernBatch *batch);

/* If a sequence's next token needs the other frequencies, computes its tokens again with those. */
void qn_switch_rope(QuernContext *ctx, int seq);

static inline int sequence_of(const QuernBatch *batch, int row) {
    return batch->sequences ? batch->sequences[row] : 0;
}

static inline int32_t *cleared_per_sequence(QuernContext *ctx) {
    return memset(ctx->per_sequence, 0, ctx->plan.capacity.sequences * sizeof(int32_t));
}
