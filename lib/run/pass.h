/* Cutting a checked batch into passes. */
#pragma once

#include <string.h>

#include "run/context.h"

/* Appends as many rows as a pass takes, from `first` on, to their sequences, and gives the devices
 * their step. */
void qn_start_pass(QuernContext *ctx, const QuernBatch *batch, const uint8_t *segments, int first);

static inline int sequence_of(const QuernBatch *batch, int row) {
    return batch->sequences ? batch->sequences[row] : 0;
}

static inline int32_t *cleared_per_sequence(QuernContext *ctx) {
    return memset(ctx->per_sequence, 0, ctx->plan.capacity.sequences * sizeof(int32_t));
}
