/* Runs the checkpoint, the file and a fresh rounding a layer at a time, so that only one layer of
 * each is ever in memory. The layers of the last two run twice: on the right input, to show the
 * error that each alone makes, and on what the earlier ones gave, to reach the logits that a user
 * would get. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "run/context.h"
#include "study/check/fresh.h"
#include "study/check/outputs.h"
#include "study/check/verdict.h"

enum { STEP = MAX_ENCODER_PROMPT, MAX_STALE_BYTES = 16 << 20 };

enum { CHECKPOINT, GGUF_FILE, FRESH, N_MODELS };
enum { BASELINE, ISOLATED, CHAINED, FRESH_ISOLATED, FRESH_CHAINED, N_RUNS };

static const struct {
    int model;
    bool isolated; /* it gets the right input, not its own */
} run_kinds[N_RUNS] = {
    [BASELINE] = {CHECKPOINT, false}, [ISOLATED] = {GGUF_FILE, true},
    [CHAINED] = {GGUF_FILE, false},   [FRESH_ISOLATED] = {FRESH, true},
    [FRESH_CHAINED] = {FRESH, false},
};

typedef struct ModelRun {
    QuernModel *model;
    QuernContext *ctx;
    float *stream; /* the input of the group for every position; NULL if it runs alone */
    float *outs;   /* of each layer of the group, for the positions of a step */
    size_t cached; /* bytes that layers have stored in this context */
    int first_layer, width;
} ModelRun;

/* The norm between the last layer and the logits. */
typedef struct FinalNorm {
    Norm norm;
    float *gains, *biases; /* NULL if there is none */
} FinalNorm;

typedef struct Runner {
    Check *check;
    const Reference *reference;
    QuernModel *models[N_MODELS];
    FinalNorm norm; /* the checkpoint's */
    ModelRun runs[N_RUNS];
    Outputs outputs;
    float *row;
    int n_layers, width;
    int first, end; /* the group of layers being run; -1 stands for the embeddings */
    bool same_outputs;
} Runner;

static void keep_output(void *arg, const Op *op, const float *rows, int n_rows) {
    const ModelRun *run = arg;
    const Graph *g = qn_model_graph(run->model);
    if (op->layer < run->first_layer) return;
    if (op->out != (op->layer < 0 ? g->layers[0].in : g->layers[op->layer].out)) return;
    memcpy(run->outs + (size_t)(op->layer - run->first_layer) * STEP * run->width, rows,
           (size_t)n_rows * run->width * sizeof(float));
}

static float *output_row(const ModelRun *run, int layer, int row) {
    return run->outs + ((size_t)(layer - run->first_layer) * STEP + row) * run->width;
}

static QuernStatus run_step(Runner *r, int which, int32_t start, int32_t count, QuernError *err) {
    ModelRun *run = &r->runs[which];
    const Graph *g = qn_model_graph(run->model);
    const bool to_the_end = r->end == r->n_layers && !run_kinds[which].isolated;
    bool wanted[STEP];
    memset(wanted, true, sizeof(wanted));
    const Batch batch = {count, r->reference->tokens + start, .wanted = wanted};
    const float *stream = r->runs[run_kinds[which].isolated ? BASELINE : which].stream;
    int end_op = 0; /* all of them */
    if (!to_the_end) end_op = r->end ? g->layers[r->end - 1].end_op : g->layers[0].first_op;
    const Probe probe = {
        .first_layer = MAX(r->first, 0),
        .input = r->first < 0 ? NULL : stream + (size_t)start * r->width,
        .end_op = end_op,
        .observe = keep_output,
        .arg = run,
    };
    return qn_eval_probe(run->ctx, &batch, &probe, err);
}

static void normalize(const FinalNorm *f, float *row, int width) {
    if (!f->gains) return;
    const Spread s = qn_spread(row, width);
    const double mean = f->norm.centered ? s.mean : 0;
    const double size = sqrt(s.variance + (s.mean - mean) * (s.mean - mean) + f->norm.epsilon);
    for (int i = 0; i < width; i++)
        row[i] = (float)((row[i] - mean) / size * f->gains[i] + f->biases[i]);
}

/* Each position counts alike, or the few with huge activations would hide the rest. The right
 * output becomes the next layer's right input. */
static void compare_row(Runner *r, int layer, int32_t position, int row) {
    float *rows[N_RUNS];
    for (int i = 0; i < N_RUNS; i++) rows[i] = output_row(&r->runs[i], layer, row);
    Agreement *a = &r->check->result->layers[layer + 1].agreement;
    a->with_reference = qn_reference_state(r->reference, layer + 1, r->n_layers, position, r->row);
    if (a->with_reference && layer == r->n_layers - 1)
        for (int i = 0; i < N_RUNS; i++) normalize(&r->norm, rows[i], r->width);

    const float *wanted = a->with_reference ? r->row : rows[BASELINE];
    const double whole = qn_row_variance(wanted, r->width) * r->reference->n_tokens;
    a->own_nmse += qn_mean_square_error(wanted, rows[BASELINE], 1, r->width) / whole;
    a->nmse += qn_mean_square_error(wanted, rows[ISOLATED], 1, r->width) / whole;
    a->fresh_nmse += qn_mean_square_error(wanted, rows[FRESH_ISOLATED], 1, r->width) / whole;
    if (layer < r->end - 1) return;

    for (int i = 0; i < N_RUNS; i++)
        if (!run_kinds[i].isolated)
            memcpy(r->runs[i].stream + (size_t)position * r->width,
                   i == BASELINE ? wanted : rows[i], r->width * sizeof(float));
}

/* Only a new context gives back the cache of earlier layers, but making one visits every layer. */
static QuernStatus refresh_context(const Runner *r, ModelRun *run, QuernError *err) {
    if (run->ctx && run->cached < MAX_STALE_BYTES) {
        quern_sequence_drop(run->ctx, 0);
        return QUERN_OK;
    }
    const QuernContextParams params = {.length = r->reference->n_tokens,
                                       .pass_rows = STEP,
                                       .threads = r->check->params->model.threads,
                                       .cpus = r->check->params->model.cpus,
                                       .key_type = "f32",
                                       .value_type = "f32"};
    quern_context_free(run->ctx);
    run->cached = 0;
    return quern_context_new(&run->ctx, run->model, &params, err);
}

static QuernStatus start_run(const Runner *r, ModelRun *run, QuernError *err) {
    TRY(refresh_context(r, run, err));
    for (int layer = MAX(r->first, 0); layer < r->end; layer++)
        run->cached += qn_context_cache_bytes(run->ctx, layer);
    free(run->outs);
    run->first_layer = r->first;
    run->outs = calloc((size_t)(r->end - r->first) * STEP, r->width * sizeof(float));
    return run->outs ? QUERN_OK : FAIL_MEMORY(err);
}

/* Loads the matrices of the group, and those outside the layers, and drops the rest. */
static QuernStatus hold_layers(const Runner *r, int which, QuernError *err) {
    QuernModel *model = r->models[which];
    const Graph *g = qn_model_graph(model);
    const bool is_last = r->end == r->n_layers;
    for (WeightId id = 1; id < g->n_weights; id++) {
        const Weight *w = &g->weights[id];
        const int layer = qn_tensor_layer(w->name);
        if (!(w->uses & (USE_LOOKUP | USE_MATRIX))) continue;
        if (layer >= 0 && (layer < r->first || layer >= r->end)) {
            qn_model_drop_weight(model, id);
            continue;
        }
        const WeightType *type =
            which == FRESH ? qn_type_in_file(r->check->result, w->origin, is_last) : NULL;
        if (!qn_model_holds_weight(model, id) || (is_last && type && type != w->type))
            TRY(qn_load_afresh(model, id, type, r->check->pool, err));
    }
    return QUERN_OK;
}

static QuernStatus run_group(Runner *r, QuernError *err) {
    const int32_t n = r->reference->n_tokens;
    for (int i = 0; i < N_MODELS; i++) TRY(hold_layers(r, i, err));
    for (int i = 0; i < N_RUNS; i++) TRY(start_run(r, &r->runs[i], err));
    for (int32_t start = 0; start < n; start += STEP) {
        const int32_t count = MIN(n - start, STEP);
        for (int i = 0; i < N_RUNS; i++) TRY(run_step(r, i, start, count, err));
        for (int layer = r->first; layer < r->end; layer++)
            for (int row = 0; row < count; row++) compare_row(r, layer, start + row, row);
        if (r->end == r->n_layers && r->same_outputs)
            qn_outputs_add(&r->outputs, r->runs[BASELINE].ctx, r->runs[CHAINED].ctx,
                           r->runs[FRESH_CHAINED].ctx, start, count);
        qn_check_progress(r->check,
                          r->first + 1 + (r->end - r->first) * (double)(start + count) / n,
                          r->n_layers + 1);
    }
    return QUERN_OK;
}

/* A layer that reads another's cache or values has to run with it, and with all between. */
static int end_of_group(const Runner *r, int first) {
    if (r->reference->n_input) return r->n_layers; /* an encoder-decoder runs only whole */
    int end = first + 1;
    for (int layer = end; layer < r->n_layers; layer++)
        for (int i = 0; i < N_MODELS; i++) {
            const Graph *g = qn_model_graph(r->models[i]);
            if (qn_first_source(g, layer, g->layers[layer].end_op) < end) end = layer + 1;
        }
    return end;
}

static void read_vector(const QuernModel *model, WeightId id, float *values, void *stored) {
    const Weight *w = &qn_model_graph(model)->weights[id];
    qn_source_read(qn_model_source(model), w->origin, 0, 1, stored);
    qn_decode(w->type, values, stored, w->cols);
}

static QuernStatus read_final_norm(FinalNorm *f, const QuernModel *model, int width,
                                   QuernError *err) {
    const Graph *g = qn_model_graph(model);
    const int next = g->layers[g->n_layers - 1].end_op;
    if (next < g->n_ops && g->ops[next].kind == OP_LINEAR) f->norm = g->ops[next].linear.norm;
    if (next < g->n_ops && g->ops[next].kind == OP_NORM) f->norm = g->ops[next].norm.norm;
    const Weight *gains = &g->weights[f->norm.weight];
    if (!gains->origin || gains->cols != width) return QUERN_OK;
    f->gains = calloc(4 * (size_t)width, sizeof(float));
    if (!f->gains) return FAIL_MEMORY(err);
    f->biases = f->gains + width;
    read_vector(model, f->norm.weight, f->gains, f->biases + width);
    if (f->norm.bias) read_vector(model, f->norm.bias, f->biases, f->biases + width);
    return QUERN_OK;
}

static QuernStatus prepare(Runner *r, QuernError *err) {
    const Graph *own = qn_model_graph(r->models[CHECKPOINT]),
                *file = qn_model_graph(r->models[GGUF_FILE]);
    CheckResult *result = r->check->result;
    for (int i = 0; i < N_RUNS; i++) {
        r->runs[i] = (ModelRun){r->models[run_kinds[i].model], .width = r->width};
        if (run_kinds[i].isolated) continue;
        r->runs[i].stream = calloc(r->reference->n_tokens, r->width * sizeof(float));
        if (!r->runs[i].stream) return FAIL_MEMORY(err);
    }
    r->row = calloc(r->width, sizeof(float));
    result->layers = calloc(r->n_layers + 1, sizeof(LayerResult));
    if (!r->row || !result->layers) return FAIL_MEMORY(err);
    result->n_layers = r->n_layers + 1;
    TRY(read_final_norm(&r->norm, r->models[CHECKPOINT], r->width, err));

    /* Vocabularies may differ in their padding. */
    r->same_outputs = own->kind == MODEL_DECODER || output_width(own) == output_width(file);
    r->outputs = (Outputs){.reference = r->reference,
                           .pool = r->check->pool,
                           .width = MIN(output_width(own), output_width(file)),
                           .are_distributions = own->kind == MODEL_DECODER};
    return qn_outputs_start(&r->outputs, err);
}

static bool can_run_beside(const Runner *r) {
    const Graph *g = qn_model_graph(r->models[GGUF_FILE]);
    for (int32_t i = 0; i < r->reference->n_tokens; i++)
        if (r->reference->tokens[i] >= g->vocab_size) return false;
    return g->n_layers == r->n_layers && g->values[g->layers[0].in].width == r->width &&
           g->kind == qn_model_graph(r->models[CHECKPOINT])->kind &&
           (!g->max_positions || g->max_positions >= r->reference->n_tokens);
}

static QuernStatus run_all(Runner *r, QuernError *err) {
    Check *c = r->check;
    QuernError cause;
    TRY(qn_model_bare(&r->models[CHECKPOINT], c->checkpoint, &c->params->model, err));
    const Graph *g = qn_model_graph(r->models[CHECKPOINT]);
    r->n_layers = g->n_layers;
    r->width = g->values[g->layers[0].in].width;
    if (qn_model_bare(&r->models[GGUF_FILE], c->file, &c->params->model, &cause))
        return qn_give_up(c, &cause, err);
    if (!can_run_beside(r)) {
        qn_error_set(&cause, QUERN_ERR_FORMAT, "the file cannot run the checkpoint's prompt");
        return qn_give_up(c, &cause, err);
    }

    qn_check_begin(c, STAGE_ACTIVATIONS);
    TRY(qn_model_bare(&r->models[FRESH], c->checkpoint, &c->params->model, err));
    TRY(prepare(r, err));
    for (r->first = -1; r->first < r->n_layers; r->first = r->end) {
        r->end = end_of_group(r, r->first);
        TRY(run_group(r, err));
    }
    bool routed = false;
    for (int i = 0; i < g->n_ops; i++) routed |= g->ops[i].kind == OP_ROUTE;
    qn_judge_layers(c, r->reference, routed);
    if (!r->same_outputs) {
        qn_doubt(c, "output", "the file's is of another width, so the two cannot be compared");
        return QUERN_OK;
    }
    c->result->stages[STAGE_LOGITS].n_checked = qn_outputs_sum_up(&r->outputs, &c->result->logits);
    qn_judge_logits(c, r->reference, routed);
    return QUERN_OK;
}

QuernStatus qn_check_activations(Check *c, const Reference *reference, QuernError *err) {
    Runner r = {.check = c, .reference = reference};
    const QuernStatus status = run_all(&r, err);
    for (int i = 0; i < N_RUNS; i++) {
        quern_context_free(r.runs[i].ctx);
        free(r.runs[i].outs);
        free(r.runs[i].stream);
    }
    for (int i = 0; i < N_MODELS; i++) quern_model_close(r.models[i]);
    free(r.norm.gains);
    qn_outputs_close(&r.outputs);
    free(r.row);
    return status;
}
