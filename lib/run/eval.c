/* Checks a batch, runs its passes and keeps their outputs. */
#include <stdlib.h>
#include <string.h>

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

static QuernStatus check_rows(const QuernContext *ctx, const QuernBatch *batch, int32_t *growth,
                              QuernError *err) {
    const int n_sequences = ctx->plan.capacity.sequences, vocab_size = ctx->graph->vocab_size;
    for (int row = 0; row < batch->n_rows; row++) {
        const int token = batch->tokens[row], seq = sequence_of(batch, row);
        if (token < 0 || token >= vocab_size)
            return FAIL(err, QUERN_ERR_ARGUMENT, "token %d: the vocabulary has ids 0 to %d", token,
                        vocab_size - 1);
        if (seq < 0 || seq >= n_sequences)
            return FAIL(err, QUERN_ERR_ARGUMENT, "sequence %d: the context has 0 to %d", seq,
                        n_sequences - 1);
        const int64_t next = (int64_t)ctx->cache.lengths[seq] + growth[seq]++;
        if (batch->positions && batch->positions[row] != next)
            return FAIL(err, QUERN_ERR_ARGUMENT, "position %d: the next of sequence %d is %lld",
                        batch->positions[row], seq, (long long)next);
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

static QuernStatus check_encoding(QuernContext *ctx, const QuernBatch *batch, const Probe *probe,
                                  QuernError *err) {
    int32_t *started = cleared_per_sequence(ctx);
    for (int row = 0; row < batch->n_rows; row++) {
        const int seq = sequence_of(batch, row), n_segments = MAX(ctx->graph->n_segments, 1);
        if (probe->segments && probe->segments[row] >= n_segments)
            return FAIL(err, QUERN_ERR_ARGUMENT, "segment %d: the model has 0 to %d",
                        probe->segments[row], n_segments - 1);
        if (!ctx->graph->bidirectional || (row && seq == sequence_of(batch, row - 1))) continue;
        if (ctx->cache.lengths[seq] || started[seq]++)
            return FAIL(err, QUERN_ERR_ARGUMENT,
                        "sequence %d: an encoder takes each sequence whole, in one run of rows",
                        seq);
    }
    return QUERN_OK;
}

static QuernStatus check_batch(QuernContext *ctx, const QuernBatch *batch, const Probe *probe,
                               QuernError *err) {
    if (batch->n_rows <= 0 || !batch->tokens)
        return FAIL(err, QUERN_ERR_ARGUMENT, "a batch of %d rows: at least 1 token is needed",
                    batch->n_rows);
    int32_t *growth = cleared_per_sequence(ctx);
    TRY(check_rows(ctx, batch, growth, err));
    TRY(check_room(ctx, growth, batch->n_rows, err));
    return check_encoding(ctx, batch, probe, err);
}

/* Numbers the wanted rows in `outputs`, if given, and returns their count. */
static int number_outputs(QuernContext *ctx, const QuernBatch *batch, int32_t *outputs) {
    int32_t *last_row = ctx->per_sequence;
    for (int row = 0; row < batch->n_rows; row++) last_row[sequence_of(batch, row)] = row;
    int count = 0;
    for (int row = 0; row < batch->n_rows; row++) {
        const bool wanted =
            batch->wanted ? batch->wanted[row] : last_row[sequence_of(batch, row)] == row;
        if (outputs) outputs[row] = wanted ? count : -1;
        count += wanted;
    }
    return count;
}

/* Returns `block`, grown if it can be; *size says whether it was. */
static void *reserve(void *block, size_t *size, size_t needed) {
    void *grown = needed > *size ? realloc(block, needed) : NULL;
    if (grown) *size = needed;
    return grown ? grown : block;
}

static size_t row_bytes(const Graph *g, ValueId value) {
    return g->values[value].width * sizeof(float);
}

static QuernStatus reserve_outputs(QuernContext *ctx, const QuernBatch *batch, bool with_logits,
                                   QuernError *err) {
    const size_t n_logits = with_logits ? number_outputs(ctx, batch, NULL) : 0;
    const size_t outputs_size = batch->n_rows * sizeof(int32_t);
    const size_t logits_size = n_logits * row_bytes(ctx->graph, ctx->graph->logits);
    ctx->outputs = reserve(ctx->outputs, &ctx->outputs_size, outputs_size);
    ctx->logits = reserve(ctx->logits, &ctx->logits_size, logits_size);
    if (ctx->outputs_size < outputs_size || ctx->logits_size < logits_size) return FAIL_MEMORY(err);
    number_outputs(ctx, batch, ctx->outputs);
    ctx->n_rows = with_logits ? batch->n_rows : 0;
    return QUERN_OK;
}

static int value_rows(const QuernContext *ctx, ValueId value) {
    return ctx->graph->values[value].wanted_only ? ctx->step->n_wanted : ctx->step->n_rows;
}

QuernStatus qn_pass_read(QuernContext *ctx, ValueId value, float *rows, size_t n_floats,
                         QuernError *err) {
    if (!n_floats) n_floats = (size_t)value_rows(ctx, value) * ctx->graph->values[value].width;
    return qn_executor_read(&ctx->executor, value, 0, rows, n_floats * sizeof(float), err);
}

void qn_pass_run(QuernContext *ctx, int op) {
    qn_execute(&ctx->executor, op, op + 1);
}

QuernStatus qn_read_operand(QuernContext *ctx, const Op *op, ValueId value, float *rows,
                            QuernError *err) {
    const Graph *g = ctx->graph;
    const Value *v = &g->values[value];
    const bool picked = g->values[op->out].wanted_only && !v->wanted_only;
    if (!picked && v->whole == value) return qn_pass_read(ctx, value, rows, 0, err);
    const size_t start = v->first * sizeof(float);
    for (int i = 0; i < value_rows(ctx, op->out); i++) {
        const int row = picked ? step_wanted(ctx->step)[i] : i;
        TRY(qn_executor_read(&ctx->executor, v->whole, start + row * row_bytes(g, v->whole),
                             rows + (size_t)i * v->width, row_bytes(g, value), err));
    }
    return QUERN_OK;
}

void qn_pass_write(QuernContext *ctx, ValueId value, const float *rows) {
    const size_t size = row_bytes(ctx->graph, value);
    if (value_rows(ctx, value) == ctx->step->n_rows) {
        qn_executor_write(&ctx->executor, value, 0, rows, ctx->step->n_rows * size);
        return;
    }
    for (int i = 0; i < ctx->step->n_wanted; i++)
        qn_executor_write(&ctx->executor, value, i * size,
                          (const uint8_t *)rows + step_wanted(ctx->step)[i] * size, size);
}

static QuernStatus run_observed(QuernContext *ctx, const Probe *probe, int index, QuernError *err) {
    const Op *op = &ctx->graph->ops[index];
    const int n_rows = value_rows(ctx, op->out);
    qn_execute(&ctx->executor, index, index + 1);
    if (!n_rows) return QUERN_OK;
    float *rows = malloc(n_rows * row_bytes(ctx->graph, op->out));
    if (!rows) return FAIL_MEMORY(err);
    const QuernStatus status = qn_pass_read(ctx, op->out, rows, 0, err);
    if (!status) probe->observe(probe->arg, op, rows, n_rows);
    free(rows);
    return status;
}

static QuernStatus run_pass(QuernContext *ctx, const Probe *probe, int first_row, QuernError *err) {
    const Graph *g = ctx->graph;
    const int first_op = probe->input ? g->layers[probe->first_layer].first_op : 0;
    const int end_op = probe->end_op ? probe->end_op : g->n_ops;
    if (probe->input) {
        const ValueId in = g->layers[probe->first_layer].in;
        qn_execute(&ctx->executor, 0, g->layers[0].first_op);
        qn_pass_write(ctx, in, probe->input + (size_t)first_row * g->values[in].width);
    }
    if (probe->observe)
        for (int i = first_op; i < end_op; i++) TRY(run_observed(ctx, probe, i, err));
    else
        qn_execute(&ctx->executor, first_op, end_op);

    if (probe->end_op || !ctx->step->n_wanted) return QUERN_OK;
    const size_t first_output = ctx->outputs[first_row + step_wanted(ctx->step)[0]];
    return qn_pass_read(ctx, g->logits, ctx->logits + first_output * g->values[g->logits].width, 0,
                        err);
}

static QuernStatus run_batch(QuernContext *ctx, const QuernBatch *batch, const Probe *probe,
                             QuernError *err) {
    TRY(check_batch(ctx, batch, probe, err));
    TRY(reserve_outputs(ctx, batch, !probe->end_op, err));
    qn_expect_batch(ctx, batch);
    for (int row = 0; row < batch->n_rows; row += ctx->step->n_rows) {
        qn_switch_rope(ctx, sequence_of(batch, row));
        qn_start_pass(ctx, batch, ctx->outputs, probe->segments, row);
        TRY(probe->run ? probe->run(probe->arg, row, err) : run_pass(ctx, probe, row, err));
    }
    return QUERN_OK;
}

QuernStatus qn_eval_probe(QuernContext *ctx, const QuernBatch *batch, const Probe *probe,
                          QuernError *err) {
    const Graph *g = ctx->graph;
    const int first = probe->first_layer, end_op = probe->end_op ? probe->end_op : g->n_ops;
    const int source = probe->input ? qn_first_source(g, first, end_op) : first;
    if (source < first)
        return FAIL(err, QUERN_ERR_ARGUMENT, "starting at layer %d: layer %d has to run too", first,
                    source);
    for (int row = 0; row < batch->n_rows; row++)
        qn_sequence_expect(ctx, sequence_of(batch, row), ctx->plan.capacity.positions);
    return run_batch(ctx, batch, probe, err);
}

QuernStatus quern_eval(QuernContext *ctx, const QuernBatch *batch, QuernError *err) {
    /* Callers read a vocabulary's worth of logits, and an encoder's rows are narrower. */
    if (ctx->graph->bidirectional)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "the model is an encoder, which has no logits");
    return run_batch(ctx, batch, &(Probe){0}, err);
}

const float *quern_logits(const QuernContext *ctx, int32_t row) {
    if (row < 0) row += ctx->n_rows;
    if (row < 0 || row >= ctx->n_rows || ctx->outputs[row] < 0) return NULL;
    return ctx->logits + (size_t)ctx->outputs[row] * ctx->graph->values[ctx->graph->logits].width;
}
