/* Sums the squares of each matrix's inputs as the chunks run. */
#include "study/importance.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "recipe/recipe.h"
#include "study/inputs.h"

typedef struct ImatrixRun {
    Imatrix *imatrix;
    QuernContext *ctx;
    const Chunks *chunks;
    const ImportanceParams *params;
    size_t *entries; /* for each weight, the number of its entry plus one, or zero */
    int32_t *tokens;
    bool *wanted;
} ImatrixRun;

QuernStatus qn_check_importance(const Imatrix *imatrix, const Source *source, QuernError *err) {
    for (size_t i = 0; i < imatrix->n_entries; i++) {
        const ImatrixEntry *e = &imatrix->entries[i];
        const GgufTensor *t = qn_gguf_tensor(qn_source_gguf(source), e->name);
        if (t && (size_t)(t->dims[0] * t->dims[2]) == e->n_sums) continue;
        qn_error_set(err, QUERN_ERR_FORMAT, "%s: has no tensor %s with %zu columns",
                     qn_source_name(source), e->name, e->n_sums);
        qn_error_hint(err, "only matrices from the same model can be merged");
        return QUERN_ERR_FORMAT;
    }
    return QUERN_OK;
}

/* NULL for a weight that is not a whole tensor of the model, such as an adapter's. */
static const GgufTensor *tensor_of(const Gguf *model, const Op *op, const Weight *w) {
    for (const GgufTensor *t = model->tensors; t != model->tensors + model->n_tensors; t++)
        if (t == w->origin) return t->dims[0] == w->cols && t->dims[2] == op_experts(op) ? t : NULL;
    return NULL;
}

QuernStatus qn_needed_importance(const Source *source, bool *needed, QuernError *err) {
    const Gguf *model = qn_source_gguf(source);
    Graph graph = {0};
    ModelInfo info = {0};
    const QuernStatus status = qn_source_graph(source, &graph, &info, err);

    /* Of a model that quern cannot run, only the names tell. An attn_kv_b runs as two others. */
    const int32_t end = status ? qn_first_prediction_layer(model) : 0;
    for (size_t i = 0; i < model->n_tensors; i++) {
        const int layer = qn_tensor_layer(model->tensors[i].name);
        needed[i] = layer >= 0 && layer < end && !strstr(model->tensors[i].name, ".attn_kv_b.");
    }
    for (int i = 0; !status && i < graph.n_ops; i++) {
        const Op *op = &graph.ops[i];
        if (!has_matrices(op) || op->layer < 0) continue;
        for (int part = 0; part < linear_parts(&op->linear); part++) {
            const GgufTensor *t =
                tensor_of(model, op, &graph.weights[op->linear.parts[part].weight]);
            if (t) needed[t - model->tensors] = strstr(t->name, "blk.");
        }
    }
    qn_graph_free(&graph);
    return status == QUERN_ERR_MEMORY ? status : QUERN_OK;
}

static QuernStatus add_entries(ImatrixRun *g, const Op *op, QuernError *err) {
    const Gguf *model = qn_source_gguf(qn_model_source(qn_context_model(g->ctx)));
    if (!has_matrices(op) || (op->layer < 0 && !g->params->with_output)) return QUERN_OK;
    for (int part = 0; part < linear_parts(&op->linear); part++) {
        const WeightId id = op->linear.parts[part].weight;
        const GgufTensor *t = tensor_of(model, op, &qn_context_graph(g->ctx)->weights[id]);
        ImatrixEntry *e;
        if (!t) continue;
        /* Heads all see every token, so as in llama.cpp's files they share one count. */
        const int64_t n_counts = op->linear.n_heads ? 1 : t->dims[2];
        TRY(qn_imatrix_entry(g->imatrix, t->name, t->dims[0] * t->dims[2], n_counts, &e, err));
        g->entries[id] = e - g->imatrix->entries + 1;
    }
    return QUERN_OK;
}

static void add_squares(void *arg, const Inputs *in) {
    const ImatrixRun *g = arg;
    for (int part = 0; part < linear_parts(&in->op->linear); part++) {
        const struct LinearPart *p = &in->op->linear.parts[part];
        const size_t number = g->entries[p->weight];
        /* Where keys double as values, one matrix is two parts. */
        if (!number || (part && p->weight == p[-1].weight)) continue;
        const ImatrixEntry *e = &g->imatrix->entries[number - 1];
        double *sums = e->sums + (size_t)in->expert * in->cols;
        for (int row = 0; row < in->n_rows; row++) {
            const float *x = in->rows + (size_t)row * in->cols;
            for (int i = 0; i < in->cols; i++) sums[i] += (double)x[i] * x[i];
        }
        if (!in->op->linear.n_heads || !in->expert) e->counts[in->expert] += in->n_rows;
    }
}

static QuernStatus check_finite(const ImatrixRun *g, int32_t chunk, QuernError *err) {
    for (size_t k = 0; k < g->imatrix->n_entries; k++) {
        const ImatrixEntry *e = &g->imatrix->entries[k];
        bool finite = true;
        for (size_t i = 0; i < e->n_sums; i++) finite &= e->sums[i] < INFINITY;
        if (!finite)
            return FAIL(err, QUERN_ERR_FORMAT, "%s: in chunk %d the input of %s is not finite",
                        qn_source_name(qn_model_source(qn_context_model(g->ctx))), chunk, e->name);
    }
    return QUERN_OK;
}

static QuernStatus run_chunk(ImatrixRun *g, int32_t chunk, QuernError *err) {
    const Graph *graph = qn_context_graph(g->ctx);
    InputWatch watch = {.ctx = g->ctx, .take = add_squares, .arg = g};
    const bool to_end = g->params->with_output || !graph->n_layers;
    const Probe probe = {.end_op =
                             to_end ? graph->n_ops : graph->layers[graph->n_layers - 1].end_op,
                         .observe = qn_watch_inputs,
                         .arg = &watch};
    const Batch batch = {.n_rows = g->chunks->length, .tokens = g->tokens, .wanted = g->wanted};
    qn_chunk_tokens(g->chunks, chunk, g->tokens);
    qn_split_text(graph, g->tokens, g->chunks->length);
    quern_sequence_drop(g->ctx, 0);
    TRY(qn_eval_probe(g->ctx, &batch, &probe, err));
    if (watch.failure.status && err) *err = watch.failure;
    TRY(watch.failure.status);
    g->imatrix->n_tokens += g->chunks->length;
    return check_finite(g, chunk, err);
}

static QuernStatus gather(ImatrixRun *g, QuernError *err) {
    const ImportanceParams *p = g->params;
    const Graph *graph = qn_context_graph(g->ctx);
    TRY(qn_check_importance(g->imatrix, qn_model_source(qn_context_model(g->ctx)), err));
    for (int i = 0; i < graph->n_ops; i++) TRY(add_entries(g, &graph->ops[i], err));
    for (int32_t i = 0; i < g->chunks->length; i++) g->wanted[i] = true;
    const int32_t total = g->chunks->count - p->first_chunk;
    for (int32_t done = 0; done <= total; done++) {
        if (done) TRY(run_chunk(g, p->first_chunk + done - 1, err));
        if (p->progress) p->progress(p->progress_arg, done, total);
    }
    return QUERN_OK;
}

QuernStatus qn_gather_importance(Imatrix *imatrix, QuernContext *ctx, const Chunks *chunks,
                                 const ImportanceParams *params, QuernError *err) {
    ImatrixRun g = {.imatrix = imatrix,
                    .ctx = ctx,
                    .chunks = chunks,
                    .params = params,
                    .entries = calloc(qn_context_graph(ctx)->n_weights + 1, sizeof(size_t)),
                    .tokens = calloc(chunks->length, sizeof(int32_t)),
                    .wanted = calloc(chunks->length, sizeof(bool))};
    const QuernStatus status =
        g.entries && g.tokens && g.wanted ? gather(&g, err) : FAIL_MEMORY(err);
    free(g.entries);
    free(g.tokens);
    free(g.wanted);
    return status;
}
