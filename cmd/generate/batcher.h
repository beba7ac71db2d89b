/* Runs requests side by side in one context, a batch at a time, on the caller's thread.
 *
 * A row's logits depend only on the tokens before it. So a request may start from a copy of any
 * sequence that begins as it does, and may be dropped from a full cache and computed again, all
 * without a change to its result. */
#pragma once

#include "request.h"

/* Sequences beyond one for each request. They keep prefixes and finished texts for later ones. */
enum { KEPT_SEQUENCES = 8 };

typedef struct Batcher Batcher;

/* The context needs n_parallel + KEPT_SEQUENCES sequences, and room for any one request alone. Free
 * the batcher even after a failure. */
QuernStatus batcher_new(Batcher **batcher, QuernContext *ctx, int32_t n_parallel,
                        int32_t batch_size, QuernError *err);
void batcher_free(Batcher *batcher);

/* How many requests it holds. */
int32_t batcher_count(const Batcher *batcher);

/* Borrows a request until it is over. It must hold fewer than n_parallel. */
void batcher_add(Batcher *batcher, Request *request);

/* Runs one batch, and lets go of the requests that it ends. It must hold some. A failure is the
 * context's; a request's own is left in the request. */
QuernStatus batcher_step(Batcher *batcher, TileEncoder *tiles, QuernError *err);
