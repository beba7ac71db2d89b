/* Runs the passes of a batch and keeps their outputs. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "run/head.h"
#include "run/pass.h"

/* Numbers the wanted rows in `outputs`, if given, and returns their count. */
static int number_outputs(QuernContext *ctx, const Batch *batch, int32_t *outputs) {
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

static size_t row_bytes(const Graph *g, ValueId value) {
    return g->values[value].width * sizeof(float);
}

static QuernStatus reserve_outputs(QuernContext *ctx, const Batch *batch, bool keeps_outputs,
                                   QuernError *err) {
    const Graph *g = ctx->graph;
    const size_t n_kept = keeps_outputs ? number_outputs(ctx, batch, NULL) : 0;
    if (!reserve(&ctx->output_rows, batch->n_rows * sizeof(int32_t))) return FAIL_MEMORY(err);
    for (int i = 0; i < ctx->entry->n_outputs; i++)
        if (!reserve(&ctx->outputs[i], n_kept * row_bytes(g, ctx->entry->outputs[i])))
            return FAIL_MEMORY(err);
    number_outputs(ctx, batch, output_rows(ctx));
    ctx->n_rows = keeps_outputs ? batch->n_rows : 0;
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

/* Reads a value or a slice, for all the rows of the pass or only the wanted ones. */
static QuernStatus read_rows(QuernContext *ctx, ValueId value, bool wanted_only, float *rows,
                             QuernError *err) {
    const Graph *g = ctx->graph;
    const Value *v = &g->values[value];
    const bool picked = wanted_only && !v->wanted_only;
    if (!picked && v->whole == value) return qn_pass_read(ctx, value, rows, 0, err);
    const size_t start = v->first * sizeof(float);
    const int n_rows = wanted_only ? ctx->step->n_wanted : ctx->step->n_rows;
    for (int i = 0; i < n_rows; i++) {
        const int row = picked ? step_wanted(ctx->step)[i] : i;
        TRY(qn_executor_read(&ctx->executor, v->whole, start + row * row_bytes(g, v->whole),
                             rows + (size_t)i * v->width, row_bytes(g, value), err));
    }
    return QUERN_OK;
}

QuernStatus qn_read_operand(QuernContext *ctx, const Op *op, ValueId value, float *rows,
                            QuernError *err) {
    return read_rows(ctx, value, ctx->graph->values[op->out].wanted_only, rows, err);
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

static QuernStatus observe(QuernContext *ctx, const Probe *probe, int index, QuernError *err) {
    const Op *op = &ctx->graph->ops[index];
    const int n_rows = value_rows(ctx, op->out);
    if (!n_rows || !row_bytes(ctx->graph, op->out)) return QUERN_OK;
    float *rows = malloc(n_rows * row_bytes(ctx->graph, op->out));
    if (!rows) return FAIL_MEMORY(err);
    const QuernStatus status = qn_pass_read(ctx, op->out, rows, 0, err);
    if (!status) probe->observe(probe->arg, op, rows, n_rows);
    free(rows);
    return status;
}

/* Runs what a probe wants of some ops, in the pass that starts at `first_row` of the batch. */
static QuernStatus run_ops(QuernContext *ctx, const Batch *batch, int first_row, const Probe *probe,
                           OpRange ops, QuernError *err) {
    if (probe->end_op) ops.end = MIN(ops.end, probe->end_op);
    for (int first = ops.first, end; first < ops.end; first = end) {
        end = probe->observe ? first + 1 : qn_supply_stop(ctx, batch, first_row, first, ops.end);
        qn_execute(&ctx->executor, first, end);
        TRY(qn_supply(ctx, batch, first_row, end - 1, err));
        if (probe->observe) TRY(observe(ctx, probe, first, err));
    }
    return QUERN_OK;
}

static QuernStatus run_pass(QuernContext *ctx, const Batch *batch, const Probe *probe,
                            const int32_t *outputs, int first_row, QuernError *err) {
    const Graph *g = ctx->graph;
    const EntryPoint *entry = ctx->entry;
    const int first_op = probe->input ? g->layers[probe->first_layer].first_op : entry->first_op;
    if (probe->input) {
        const ValueId in = g->layers[probe->first_layer].in;
        TRY(run_ops(ctx, batch, first_row, &(Probe){0}, (OpRange){0, g->layers[0].first_op}, err));
        qn_pass_write(ctx, in, probe->input + (size_t)first_row * g->values[in].width);
    }
    TRY(run_ops(ctx, batch, first_row, probe, (OpRange){first_op, entry->end_op}, err));

    if (probe->end_op || !ctx->step->n_wanted) return QUERN_OK;
    const size_t first_output = outputs[first_row + step_wanted(ctx->step)[0]];
    for (int i = 0; i < entry->n_outputs; i++) {
        const ValueId out = entry->outputs[i];
        float *rows = (float *)ctx->outputs[i].data + first_output * g->values[out].width;
        TRY(read_rows(ctx, out, true, rows, err));
    }
    return QUERN_OK;
}

static QuernStatus run_passes(QuernContext *ctx, const Batch *batch, const int32_t *outputs,
                              const Probe *probe, QuernError *err) {
    for (int row = 0; row < batch->n_rows; row += ctx->step->n_rows) {
        qn_switch_rope(ctx, sequence_of(batch, row));
        qn_start_pass(ctx, batch, outputs, row);
        TRY(probe->run ? probe->run(probe->arg, row, err)
                       : run_pass(ctx, batch, probe, outputs, row, err));
        if (ctx->head && !probe->end_op) TRY(qn_head_follow(ctx->head, err));
    }
    return QUERN_OK;
}

static QuernStatus run_batch(QuernContext *ctx, const Batch *batch, const Probe *probe,
                             QuernError *err) {
    TRY(qn_check_batch(ctx, batch, err));
    TRY(reserve_outputs(ctx, batch, !probe->end_op, err));
    qn_expect_batch(ctx, batch);
    if (!ctx->cache.has_encoder) return run_passes(ctx, batch, output_rows(ctx), probe, err);

    const EntryPoint *encoder = &ctx->graph->entries[ENTRY_ENCODER];
    Answers answers;
    TRY(qn_take_inputs(ctx, batch, &answers, err));
    while (qn_start_encoding(ctx, &answers))
        TRY(run_ops(ctx, &(Batch){0}, 0, probe, (OpRange){encoder->first_op, encoder->end_op},
                    err));
    return run_passes(ctx, &answers.batch, answers.outputs, probe, err);
}

QuernStatus qn_eval_probe(QuernContext *ctx, const Batch *batch, const Probe *probe,
                          QuernError *err) {
    const Graph *g = ctx->graph;
    const int first = probe->first_layer,
              end_op = probe->end_op ? probe->end_op : ctx->entry->end_op;
    if (ctx->cache.has_encoder && (probe->input || probe->run))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "an encoder-decoder cannot run a layer at a time");
    if (probe->run && batch->supplied)
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "a probe that runs its own passes takes only tokens");
    const int source = probe->input ? qn_first_source(g, first, end_op) : first;
    if (source < first)
        return FAIL(err, QUERN_ERR_ARGUMENT, "starting at layer %d: layer %d has to run too", first,
                    source);
    for (int row = 0; row < batch->n_rows; row++)
        qn_sequence_expect(ctx, sequence_of(batch, row), ctx->plan.capacity.positions);
    return run_batch(ctx, batch, probe, err);
}

QuernStatus qn_eval(QuernContext *ctx, const Batch *batch, QuernError *err) {
    return run_batch(ctx, batch, &(Probe){0}, err);
}

QuernStatus quern_eval(QuernContext *ctx, const QuernBatch *batch, QuernError *err) {
    /* Callers read a vocabulary's worth of logits, and an encoder's rows are narrower. */
    if (ctx->graph->kind != MODEL_DECODER)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "the model is an encoder, which has no logits");
    const Batch whole = {batch->n_rows, batch->tokens, batch->sequences, batch->positions,
                         .wanted = batch->wanted};
    return qn_eval(ctx, &whole, err);
}

const float *qn_output(const QuernContext *ctx, int index, int32_t row) {
    const Graph *g = ctx->graph;
    assert(index >= 0 && index < ctx->entry->n_outputs);
    if (row < 0) row += ctx->n_rows;
    if (row < 0 || row >= ctx->n_rows || output_rows(ctx)[row] < 0) return NULL;
    const size_t width = g->values[ctx->entry->outputs[index]].width;
    return (const float *)ctx->outputs[index].data + output_rows(ctx)[row] * width;
}

const float *quern_logits(const QuernContext *ctx, int32_t row) {
    return qn_output(ctx, 0, row);
}
