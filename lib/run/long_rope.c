/* Switching a sequence between LongRoPE's two sets of frequencies, as transformers does when it
 * generates. A row's logits are then those of the text up to that row, however it was batched. */
#include <assert.h>

#include "run/pass.h"

enum { REREAD_ROWS = 512 };

void qn_expect_batch(QuernContext *ctx, const Batch *batch) {
    LongRope *rope = &ctx->cache.rope;
    if (!rope->short_context) return;

    /* Counts each sequence's rows up to its first wanted one, and then stays at -1. */
    int32_t *growth = cleared_per_sequence(ctx);
    for (int row = 0; row < batch->n_rows; row++) {
        const int seq = sequence_of(batch, row);
        if (growth[seq] < 0) continue;
        growth[seq]++;
        rope->expected[seq] = MAX(rope->expected[seq], ctx->cache.lengths[seq] + growth[seq]);
        if (output_rows(ctx)[row] >= 0) growth[seq] = -1;
    }
}

void qn_switch_rope(QuernContext *ctx, int seq) {
    Cache *cache = &ctx->cache;
    const int length = cache->lengths[seq];
    if (!switches_rope(cache, seq, length)) return;
    assert(length <= cache->n_kept);
    cache->rope.is_long[seq] = !cache->rope.is_long[seq];
    cache->rope.expected[seq] = MAX(cache->rope.expected[seq], length + 1);
    qn_cache_cut(cache, seq, 0);

    int32_t sequences[REREAD_ROWS];
    for (int i = 0; i < REREAD_ROWS; i++) sequences[i] = seq;
    for (int done = 0; done < length; done += ctx->step->n_rows) {
        const Batch batch = {.n_rows = MIN(length - done, REREAD_ROWS),
                             .tokens = cache_tokens(cache, seq) + done,
                             .sequences = sequences};
        qn_start_pass(ctx, &batch, NULL, 0);
        qn_execute(&ctx->executor, ctx->entry->first_op, ctx->entry->end_op);
    }
}
