/* Checks a batch whole, before any of it runs. */
#include "run/pass.h"

QuernStatus qn_check_ids(const int32_t *ids, size_t n_ids, int32_t vocab_size, const char *what,
                         QuernError *err) {
    for (size_t i = 0; i < n_ids; i++)
        if (ids[i] < 0 || ids[i] >= vocab_size)
            return FAIL(err, QUERN_ERR_ARGUMENT,
                        "%s: id %d at position %zu is outside the vocabulary of %d tokens", what,
                        ids[i], i, vocab_size);
    return QUERN_OK;
}

static QuernStatus check_inputs(const QuernContext *ctx, const Batch *batch, QuernError *err) {
    const Graph *g = ctx->graph;
    const int n_inputs = ctx->entry->n_inputs;
    if (batch->n_rows <= 0 || (g->vocab_size && !batch->tokens))
        return FAIL(err, QUERN_ERR_ARGUMENT, "a batch of %d rows: at least 1 token is needed",
                    batch->n_rows);
    for (int i = 0; i < n_inputs; i++)
        if (!batch->inputs[i])
            return FAIL(err, QUERN_ERR_ARGUMENT, "the batch has no rows for input %d", i);
    const bool has_more = n_inputs || batch->segments || batch->rope_positions || batch->joined;
    if (g->short_context && has_more)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "a model with LongRoPE takes only tokens");
    if (ctx->cache.has_encoder && has_more)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "an encoder-decoder takes only tokens");
    return QUERN_OK;
}

static QuernStatus check_row(const Graph *g, const Batch *batch, int row, QuernError *err) {
    const int token = batch->tokens ? batch->tokens[row] : 0;
    const bool supplied = is_supplied(batch, row);
    if (supplied && !qn_supplied_width(g))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "row %d: the model takes only tokens", row);
    if (batch->tokens && !supplied && (token < 0 || token >= g->vocab_size))
        return FAIL(err, QUERN_ERR_ARGUMENT, "token %d: the vocabulary has ids 0 to %d", token,
                    g->vocab_size - 1);
    const int n_segments = MAX(g->n_segments, 1);
    if (batch->segments && batch->segments[row] >= n_segments)
        return FAIL(err, QUERN_ERR_ARGUMENT, "segment %d: the model has 0 to %d",
                    batch->segments[row], n_segments - 1);
    if (!batch->rope_positions) return QUERN_OK;
    const RopePosition at = batch->rope_positions[row];
    const int32_t axes[] = {at.t, at.y, at.x};
    for (size_t i = 0; i < COUNT(axes); i++)
        if (axes[i] < 0 || axes[i] >= MAX_CONTEXT)
            return FAIL(err, QUERN_ERR_ARGUMENT, "rope position %d: the range is 0 to %d", axes[i],
                        MAX_CONTEXT - 1);
    return QUERN_OK;
}

static QuernStatus check_rows(const QuernContext *ctx, const Batch *batch, int32_t *growth,
                              QuernError *err) {
    const int n_sequences = ctx->plan.capacity.sequences;
    for (int row = 0; row < batch->n_rows; row++) {
        const int seq = sequence_of(batch, row);
        TRY(check_row(ctx->graph, batch, row, err));
        if (seq < 0 || seq >= n_sequences)
            return FAIL(err, QUERN_ERR_ARGUMENT, "sequence %d: the context has 0 to %d", seq,
                        n_sequences - 1);
        const int64_t next = (int64_t)ctx->cache.lengths[seq] + growth[seq]++;
        if (batch->positions && batch->positions[row] != next)
            return FAIL(err, QUERN_ERR_ARGUMENT, "position %d: the next of sequence %d is %lld",
                        batch->positions[row], seq, (long long)next);
        const int32_t start = ctx->graph->answer_start;
        if (next && next == encoded_length(&ctx->cache, seq) && batch->tokens[row] != start)
            return FAIL(err, QUERN_ERR_ARGUMENT,
                        "sequence %d: it was cut to its encoded input, which token %d must follow",
                        seq, start);
    }
    return QUERN_OK;
}

static QuernStatus check_room(QuernContext *ctx, const int32_t *growth, int n_rows,
                              QuernError *err) {
    const Capacity *c = &ctx->plan.capacity;
    for (int seq = 0; seq < c->sequences; seq++) {
        const long long length = (long long)ctx->cache.lengths[seq] + growth[seq];
        if (length > c->positions)
            return FAIL(err, QUERN_ERR_FULL, "a sequence of %lld tokens: the %s only %d", length,
                        c->positions < c->tokens ? "model has positions for" : "context holds",
                        c->positions);
    }
    if (!qn_cache_has_room(&ctx->cache, growth, c->sequences))
        return FAIL(err, QUERN_ERR_FULL, "%d more tokens: the context of %d has no room for them",
                    n_rows, c->tokens);
    return QUERN_OK;
}

static QuernStatus check_encoding(QuernContext *ctx, const Batch *batch, QuernError *err) {
    int32_t *started = cleared_per_sequence(ctx);
    for (int row = 0; row < batch->n_rows; row++) {
        const int seq = sequence_of(batch, row);
        if (row && seq == sequence_of(batch, row - 1)) continue;
        if (ctx->cache.lengths[seq] || started[seq]++)
            return FAIL(err, QUERN_ERR_ARGUMENT,
                        "sequence %d: an encoder takes each sequence whole, in one run of rows",
                        seq);
    }
    return QUERN_OK;
}

static QuernStatus check_joins(const Capacity *c, const Batch *batch, QuernError *err) {
    int n_rows = 0, n_wanted = 0; /* of the run of joined rows so far */
    for (int row = 0; row < batch->n_rows; row++) {
        n_rows++;
        n_wanted += batch->wanted && batch->wanted[row];
        if (n_rows > c->rows || n_wanted > c->wanted)
            return FAIL(err, QUERN_ERR_ARGUMENT,
                        "row %d: a pass joins up to %d rows, of which %d may be wanted", row,
                        c->rows, c->wanted);
        if (!batch->joined[row])
            n_rows = n_wanted = 0;
        else if (row + 1 == batch->n_rows || sequence_of(batch, row + 1) != sequence_of(batch, row))
            return FAIL(err, QUERN_ERR_ARGUMENT, "row %d: it is joined to no row of its sequence",
                        row);
    }
    return QUERN_OK;
}

QuernStatus qn_check_batch(QuernContext *ctx, const Batch *batch, QuernError *err) {
    TRY(check_inputs(ctx, batch, err));
    int32_t *growth = cleared_per_sequence(ctx);
    TRY(check_rows(ctx, batch, growth, err));
    TRY(check_room(ctx, growth, batch->n_rows, err));
    if (ctx->graph->kind == MODEL_ENCODER) return check_encoding(ctx, batch, err);
    if (!batch->joined || !joins_matter(ctx->graph)) return QUERN_OK;
    return check_joins(&ctx->plan.capacity, batch, err);
}
