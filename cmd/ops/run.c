/* Runs a case's op by itself, with the history and the step that it needs. */
#include <stdlib.h>

#include "ops/case.h"

enum { CUT_OFF = 7 }; /* tokens, where the history is rewound */

static QuernStatus open_context(CaseRun *run, const Case *c, const QuernModelParams *params,
                                QuernError *err) {
    QuernModel *model;
    TRY(case_model(&model, c, params, err));
    const char *cache_type = c->heads.size ? c->type->name : NULL;
    const QuernContextParams context = {
        .length = c->sequences * (c->history + CUT_OFF) + c->rows,
        .sequences = c->sequences,
        .pass_rows = MAX(c->rows, 512),
        .threads = params->threads,
        .key_type = cache_type,
        .value_type = cache_type,
        .rollback = c->rewound,
    };
    const bool placed = !*qn_model_placement(model)->notice;
    const QuernStatus status =
        !placed ? QUERN_OK : quern_context_new(&run->ctx, model, &context, err);
    quern_model_close(model);
    return status;
}

/* Runs the ops before `end_op` on rows that go round the sequences, unless those must be whole. */
static QuernStatus feed(CaseRun *run, const Case *c, int n_rows, int end_op, QuernError *err) {
    int32_t *tokens = calloc(n_rows, 2 * sizeof(int32_t));
    if (!tokens) return FAIL_MEMORY(err);
    int32_t *sequences = tokens + n_rows;
    for (int i = 0; i < n_rows; i++) {
        tokens[i] = (i + i / CASE_VOCAB) % CASE_VOCAB;
        sequences[i] = c->bidirectional ? i * c->sequences / n_rows : i % c->sequences;
    }
    const QuernBatch batch = {.n_rows = n_rows, .tokens = tokens, .sequences = sequences};
    const QuernStatus status = qn_eval_probe(run->ctx, &batch, &(Probe){.end_op = end_op}, err);
    free(tokens);
    return status;
}

QuernStatus case_run(CaseRun *run, const Case *c, const QuernModelParams *params, QuernError *err) {
    TRY(open_context(run, c, params, err));
    const QuernContext *ctx = run->ctx;
    if (!ctx) return QUERN_OK;
    while (ctx->graph->ops[run->op].kind != c->kind) run->op++;
    /* Stopping short of the op spares a long history the attention over itself. */
    const int fed = c->history + c->rewound * CUT_OFF;
    if (fed) TRY(feed(run, c, fed * c->sequences, run->op + ctx->graph->recurrent, err));
    for (int seq = 0; seq < c->sequences; seq++) quern_sequence_cut(run->ctx, seq, c->history);
    TRY(feed(run, c, c->rows, run->op + 1, err));

    const ValueId out = ctx->graph->ops[run->op].out;
    const int n_rows = c->kind == OP_POOL ? c->sequences : c->rows;
    run->n_outputs = (size_t)n_rows * ctx->graph->values[out].width;
    run->output = malloc(run->n_outputs * sizeof(float));
    if (!run->output) return FAIL_MEMORY(err);
    return qn_executor_read(&run->ctx->executor, out, 0, run->output,
                            run->n_outputs * sizeof(float), err);
}

void case_run_free(CaseRun *run) {
    quern_context_free(run->ctx);
    free(run->output);
}
