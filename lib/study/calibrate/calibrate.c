/* Two tapes go through the model side by side: the original's, and that of the model as it is
 * quantized so far. Each matrix is fitted to turn the second's inputs into the first's outputs. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "model/source/maker.h"
#include "study/calibrate/balance.h"
#include "study/calibrate/blas.h"
#include "study/calibrate/internal.h"
#include "study/calibrate/sample.h"
#include "study/inputs.h"

enum { SCOUTED_ONE_IN = 4, SCOUTED_PER_COLUMN = 4 };

/* A table as fine as Q6_K is a small part of a model's error, and gets half the text. */
#define FINE_TABLE_ERROR 1e-3

/* With fewer, a wide matrix would have hardly more inputs than columns. */
enum { USUAL_TOKENS = 1 << 14 };

enum { FEWEST_FORMER_TOKENS = 1 << 14, MOST_FORMER_TOKENS = 1 << 15 };

/* For the widest matrix and its activations, which leaves the rest of 8 GB to everything else. */
#define FORMER_MEMORY 6.6e9

int32_t qn_former_tokens(const Graph *g) {
    double tokens = MOST_FORMER_TOKENS;
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++) {
        if (!has_matrices(op) || op->kind == OP_EXPERTS || op->out == main_output(g)) continue;
        const Weight *w = &g->weights[op->linear.parts[0].weight];
        const double wide = MAX(w->cols, w->rows), narrow = MIN(w->cols, w->rows);
        const double floats = FORMER_MEMORY / sizeof(float) - wide * (wide + narrow);
        tokens = MIN(tokens, floats / (2 * wide + 3 * narrow));
    }
    return (int32_t)MAX(tokens, FEWEST_FORMER_TOKENS);
}

QuernStatus qn_chunk_limits(const Source *source, ChunkLimits *limits, QuernError *err) {
    Graph g = {0};
    ModelInfo info = {0};
    TRY(qn_blas_open(1, err));
    const QuernStatus status = qn_source_graph(source, &g, &info, err);
    limits->longest = MIN(info.context_length, MAX_PASS_ROWS);
    if (g.max_positions) limits->longest = MIN(limits->longest, g.max_positions);
    limits->former_tokens = status ? 0 : qn_former_tokens(&g);
    limits->usual_tokens = USUAL_TOKENS;
    limits->can_write = !status && qn_can_write(source, &g);
    qn_graph_free(&g);
    return status;
}

static QuernStatus prepare(Calibration *c, QuernError *err) {
    c->n_chunks = c->params.n_chunks;
    c->length = c->params.length;
    TRY(qn_op_runner_open(&c->runner, c->source, c->length, c->params.threads,
                          c->params.bf16_inputs, err));
    TRY(qn_blas_open(qn_pool_threads(c->runner.pool), err));
    c->tokens = calloc((size_t)c->n_chunks * c->length, sizeof(int32_t));
    c->overrides = calloc(c->runner.graph->n_weights, sizeof(WeightOverride));
    c->supplies = calloc(c->model->n_tensors, sizeof(*c->supplies));
    if (!c->tokens || !c->overrides || !c->supplies) return FAIL_MEMORY(err);
    return QUERN_OK;
}

QuernStatus qn_calibration_open(Calibration **calibration, const Source *source,
                                const CalibrationParams *params, QuernError *err) {
    Calibration *c = calloc(1, sizeof(*c));
    if (!c) return FAIL_MEMORY(err);
    *c = (Calibration){.source = source, .model = qn_source_gguf(source), .params = *params};
    const QuernStatus status = prepare(c, err);
    if (status)
        qn_calibration_close(c, false);
    else
        *calibration = c;
    return status;
}

void qn_calibration_close(Calibration *c, bool remove_state) {
    if (!c) return;
    qn_op_runner_close(&c->runner);
    qn_journal_close(c->journal, remove_state);
    free(c->tokens);
    free(c->overrides);
    free(c->supplies);
    free(c);
}

/* On the chunks 0, `step` and so on. Free the tape even on failure. */
static QuernStatus start_tape(const Calibration *c, Tape *tape, int step, QuernError *err) {
    TRY(qn_tape_init(tape, &c->runner, DIV_UP(c->n_chunks, step), c->length, err));
    for (size_t i = 0; i < (size_t)tape->n_chunks; i++)
        memcpy(tape->tokens + i * c->length, c->tokens + i * step * c->length,
               c->length * sizeof(int32_t));
    return QUERN_OK;
}

double qn_ops_work(const Graph *g, int first, int end) {
    double work = 0;
    for (const Op *op = g->ops + first; op < g->ops + end; op++) {
        const double share =
            op->kind == OP_EXPERTS ? (double)op->experts.n_chosen / op->experts.n_experts : 1;
        for (int i = 0; has_matrices(op) && i < linear_parts(&op->linear); i++) {
            const Weight *w = &g->weights[op->linear.parts[i].weight];
            work += share * w->rows * w->cols;
        }
    }
    return work;
}

void qn_calibration_progress(const Calibration *c, const char *stage, double done, double total) {
    if (c->params.progress) c->params.progress(c->params.arg, stage, done, total);
}

typedef struct CalibrationRun {
    Calibration *c;
    const Graph *graph;
    const WeightType *const *types;
    uint32_t types_digest;
    Tape original, quantized;
} CalibrationRun;

static bool is_pending(const CalibrationRun *r, WeightId id) {
    return is_fitted(r->c, r->types, id) && !r->c->overrides[id].bytes;
}

static bool has_pending(const CalibrationRun *r, int op) {
    WeightId ids[MAX_PARTS];
    for (int i = qn_op_weights(&r->graph->ops[op], ids); i--;)
        if (is_pending(r, ids[i])) return true;
    return false;
}

static size_t new_size(const CalibrationRun *r, WeightId id) {
    const Weight *w = &r->graph->weights[id];
    return w->rows * type_bytes(r->types[tensor_of(r->c, id)], w->cols);
}

static uint64_t key_of(const CalibrationRun *r, WeightId id) {
    return record_key(RECORD_BYTES, tensor_of(r->c, id), r->types_digest);
}

static void adopt_weight(const CalibrationRun *r, WeightId id) {
    const size_t tensor = tensor_of(r->c, id);
    r->c->supplies[tensor] = qn_journal_find(r->c->journal, key_of(r, id), new_size(r, id));
    r->c->overrides[id] = (WeightOverride){r->types[tensor], r->c->supplies[tensor], true};
}

/* Takes what the journal has of an op. A norm counts only with the matrix that it was made for. */
static void adopt(const CalibrationRun *r, int index) {
    const Op *op = &r->graph->ops[index];
    WeightId ids[MAX_PARTS] = {0};
    for (int i = qn_op_weights(op, ids); i--;)
        if (is_pending(r, ids[i])) adopt_weight(r, ids[i]);
    if (!r->c->params.rescale_norms || !qn_can_balance(r->graph, op)) return;
    if (!r->c->overrides[ids[0]].bytes) return;
    adopt_weight(r, op->linear.norm.weight);
    if (op->linear.norm.bias) adopt_weight(r, op->linear.norm.bias);
}

static QuernStatus save(const CalibrationRun *r, WeightId id, const void *bytes, QuernError *err) {
    return qn_journal_add(r->c->journal, key_of(r, id), bytes, new_size(r, id), err);
}

static QuernStatus save_fitting(const CalibrationRun *r, const Fitting *f, QuernError *err) {
    const Op *op = &r->graph->ops[f->op];
    const CalibrationParams *params = &r->c->params;
    if (f->norm) {
        const Norm *norm = &op->linear.norm;
        TRY(save(r, norm->weight, f->norm, err));
        if (norm->bias)
            TRY(save(r, norm->bias, f->norm + r->graph->weights[norm->weight].cols, err));
    }
    WeightId ids[MAX_PARTS];
    for (int i = 0, n = qn_op_weights(op, ids); i < n; i++) {
        if (!f->parts[i].type) continue;
        TRY(save(r, ids[i], f->parts[i].bytes, err));
        if (params->report)
            params->report(params->arg, r->graph->weights[ids[i]].origin, &f->parts[i].outcome);
    }
    adopt(r, f->op);
    return QUERN_OK;
}

static double coarsest_error(const CalibrationRun *r) {
    double coarsest = 0;
    for (size_t i = 0; i < r->c->model->n_tensors; i++)
        coarsest = MAX(coarsest, r->types[i]->loss.error);
    return coarsest;
}

static QuernStatus fit_op(const CalibrationRun *r, int op, Tape *tape, Tape *original,
                          QuernError *err) {
    Fitting f = {.op = op,
                 .tape = tape,
                 .original = original,
                 .rescale_norms = r->c->params.rescale_norms,
                 .coarsest = coarsest_error(r)};
    WeightId ids[MAX_PARTS];
    const int n = qn_op_weights(&r->graph->ops[op], ids);
    for (int i = 0; i < n; i++) {
        /* Keys that also serve as values are fitted once, as values. */
        const bool comes_again = i + 1 < n && ids[i + 1] == ids[i];
        if (is_pending(r, ids[i]) && !comes_again)
            f.parts[i].type = r->types[tensor_of(r->c, ids[i])];
    }
    QuernStatus status = qn_fit(&f, err);
    if (!status) status = save_fitting(r, &f, err);
    qn_fitting_free(&f);
    return status;
}

/* A table of tokens that is also the output matrix is needed first, but its inputs come last. Part
 * of the text goes ahead to find them, so that the layers can then make up for its errors. */
static QuernStatus fit_tied(const CalibrationRun *r, QuernError *err) {
    const Calibration *c = r->c;
    const int last = r->graph->n_ops - 1;
    const Op *op = &r->graph->ops[last];
    if (op->kind != OP_LINEAR || op->out != main_output(r->graph) || !has_pending(r, last))
        return QUERN_OK;
    const Weight *table = &r->graph->weights[op->linear.parts[0].weight];
    if (!(table->uses & USE_LOOKUP)) return QUERN_OK;

    const WeightType *type = r->types[tensor_of(c, op->linear.parts[0].weight)];
    const int saving = type->loss.error <= FINE_TABLE_ERROR ? 2 : 1;
    const int enough = DIV_UP(SCOUTED_PER_COLUMN / saving * table->cols, c->length);
    const int step = MAX(MIN(c->n_chunks / enough, SCOUTED_ONE_IN * saving), 1);
    Tape tape;
    QuernStatus status = start_tape(c, &tape, step, err);
    for (int i = 0; !status && i < last; i++) {
        qn_calibration_progress(c, "reading ahead", qn_ops_work(r->graph, 0, i),
                                qn_ops_work(r->graph, 0, last + 1));
        status = qn_tape_play(&tape, i, i + 1, err);
    }
    if (!status) status = fit_op(r, last, &tape, NULL, err);
    qn_tape_free(&tape);
    return status;
}

static QuernStatus advance(CalibrationRun *r, int index, bool is_last, QuernError *err) {
    const Op *op = &r->graph->ops[index];
    if (op->out != main_output(r->graph)) TRY(qn_tape_run(&r->original, index, err));
    if (has_pending(r, index)) TRY(fit_op(r, index, &r->quantized, &r->original, err));
    if (is_last) return QUERN_OK;
    /* With the same experts on both tapes, each of their inputs has its original. */
    TRY(op->kind == OP_ROUTE ? qn_tape_copy(&r->quantized, &r->original, op->out, err)
                             : qn_tape_run(&r->quantized, index, err));
    qn_tape_forget(&r->original, index);
    qn_tape_forget(&r->quantized, index);
    return QUERN_OK;
}

static QuernStatus run(CalibrationRun *r, QuernError *err) {
    const Calibration *c = r->c;
    for (int op = 0; op < r->graph->n_ops; op++) adopt(r, op);
    TRY(fit_tied(r, err));
    int end = r->graph->n_ops;
    while (end && !has_pending(r, end - 1)) end--;

    TRY(start_tape(c, &r->original, 1, err));
    TRY(start_tape(c, &r->quantized, 1, err));
    r->quantized.overrides = c->overrides;
    int resumed = 0;
    while (resumed < end && !has_pending(r, resumed)) resumed++;
    for (int op = 0; op < end; op++) {
        qn_calibration_progress(c, op < resumed ? "catching up" : "calibrating",
                                qn_ops_work(r->graph, 0, op), qn_ops_work(r->graph, 0, end));
        TRY(advance(r, op, op == end - 1, err));
    }
    return QUERN_OK;
}

QuernStatus qn_calibration_run(Calibration *c, const WeightType *const *types, QuernError *err) {
    CalibrationRun r = {.c = c,
                        .graph = c->runner.graph,
                        .types = types,
                        .types_digest = qn_types_digest(c, types)};
    memset(c->overrides, 0, r.graph->n_weights * sizeof(WeightOverride));
    memset(c->supplies, 0, c->model->n_tensors * sizeof(*c->supplies));
    const QuernStatus status = run(&r, err);
    qn_tape_free(&r.original);
    qn_tape_free(&r.quantized);
    return status;
}

bool qn_calibration_rescales(const Calibration *c, const WeightType *const *types) {
    const Graph *g = c->runner.graph;
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++)
        if (qn_can_balance(g, op)) return is_fitted(c, types, op->linear.parts[0].weight);
    return false;
}

bool qn_calibration_supply(void *calibration, size_t tensor, size_t offset, size_t size,
                           void *out) {
    const uint8_t *bytes = ((const Calibration *)calibration)->supplies[tensor];
    if (!bytes) return false;
    memcpy(out, bytes + offset, size);
    qn_release_behind(bytes, offset, size);
    return true;
}
