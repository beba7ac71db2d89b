/* Reading an op's inputs from a context, routing them to experts and normalizing them. */
#include "study/inputs.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

QuernStatus qn_weight_rows(const QuernModel *model, WeightId id, int first_row, int n_rows,
                           float *out, QuernError *err) {
    const Weight *w = &qn_model_graph(model)->weights[id];
    const size_t n = (size_t)n_rows * w->cols;
    if (w->constant) {
        memcpy(out, w->constant + (size_t)first_row * w->cols, n * sizeof(float));
        return QUERN_OK;
    }
    /* The graph may see the tensor in another shape, or hold a replacement of another type. */
    const GgufTensor *tensor = w->origin;
    const size_t length = tensor->dims[0], first = (size_t)first_row * w->cols;
    const size_t skipped = first % length, n_stored = DIV_UP(skipped + n, length);
    uint8_t *stored = malloc(type_bytes(tensor->type, n_stored * length));
    if (!stored) return FAIL_MEMORY(err);
    qn_source_read(qn_model_source(model), tensor, (int64_t)(first / length), (int64_t)n_stored,
                   stored);
    qn_decode(tensor->type, out, stored + type_bytes(tensor->type, skipped), n);
    free(stored);
    return QUERN_OK;
}

static void normalize(float *x, int n, const Norm *norm, const float *weight, const float *bias) {
    double mean = 0, squares = 0;
    for (int i = 0; norm->centered && i < n; i++) mean += x[i];
    const float center = (float)(mean / n);
    for (int i = 0; i < n; i++) squares += (x[i] - center) * (x[i] - center);
    const float scale = (float)(1 / sqrt(squares / n + norm->epsilon));
    for (int i = 0; i < n; i++) x[i] = (x[i] - center) * scale * weight[i] + bias[i];
}

static QuernStatus normalize_rows(const QuernModel *model, const Norm *norm, float *rows,
                                  int n_rows, int cols, QuernError *err) {
    if (!norm->weight || !n_rows) return QUERN_OK;
    float *weight = calloc(cols, 2 * sizeof(float));
    if (!weight) return FAIL_MEMORY(err);
    QuernStatus status = qn_weight_rows(model, norm->weight, 0, 1, weight, err);
    if (!status && norm->bias) status = qn_weight_rows(model, norm->bias, 0, 1, weight + cols, err);
    for (int row = 0; !status && row < n_rows; row++)
        normalize(rows + (size_t)row * cols, cols, norm, weight, weight + cols);
    free(weight);
    return status;
}

QuernStatus qn_pick_inputs(const QuernModel *model, const Op *op, int expert, const float *in,
                           const float *routes, int n_tokens, float *rows, Pick *picks,
                           int *n_picked, QuernError *err) {
    const Graph *g = qn_model_graph(model);
    const size_t cols = g->weights[op->linear.parts[0].weight].cols;
    const size_t width = g->values[op->linear.in].width;
    const int n_chosen = op->kind == OP_EXPERTS ? op->experts.n_chosen : 0;
    int n = 0;
    for (int token = 0; token < n_tokens; token++) {
        const float *route = n_chosen ? routes + (size_t)token * 2 * n_chosen : NULL;
        int slot = route ? 0 : expert;
        while (route && slot < n_chosen && route[n_chosen + slot] != (float)expert) slot++;
        if (route && slot == n_chosen) continue;
        /* After the first experts op, a row has an input for each chosen expert. */
        const size_t offset = width > cols ? slot * cols : 0;
        memcpy(rows + n * cols, in + token * width + offset, cols * sizeof(float));
        picks[n++] = (Pick){token, route ? route[slot] : 1};
    }
    *n_picked = n;
    return normalize_rows(model, &op->linear.norm, rows, n, (int)cols, err);
}

static QuernStatus hand_over(InputWatch *watch, const Op *op, int n_tokens, float *in, Pick *picks,
                             QuernError *err) {
    const Graph *g = qn_context_graph(watch->ctx);
    float *rows = in + (size_t)n_tokens * g->values[op->linear.in].width;
    Inputs inputs = {op, 0, rows, 0, g->weights[op->linear.parts[0].weight].cols};
    float *routes = rows + (size_t)n_tokens * inputs.cols;
    TRY(qn_read_operand(watch->ctx, op, op->linear.in, in, err));
    if (op->kind == OP_EXPERTS)
        TRY(qn_read_operand(watch->ctx, op, op->experts.routes, routes, err));
    for (; inputs.expert < op_experts(op); inputs.expert++) {
        TRY(qn_pick_inputs(qn_context_model(watch->ctx), op, inputs.expert, in, routes, n_tokens,
                           rows, picks, &inputs.n_rows, err));
        if (inputs.n_rows) watch->take(watch->arg, &inputs);
    }
    return QUERN_OK;
}

void qn_watch_inputs(void *arg, const Op *op, const float *rows, int n_rows) {
    InputWatch *watch = arg;
    (void)rows;
    if (!has_matrices(op) || watch->failure.status) return;
    const size_t width = qn_context_graph(watch->ctx)->values[op->linear.in].width;
    const size_t n_chosen = op->kind == OP_EXPERTS ? op->experts.n_chosen : 0;
    float *space = reallocarray(NULL, n_rows, 2 * (width + n_chosen) * sizeof(float));
    Pick *picks = reallocarray(NULL, n_rows, sizeof(Pick));
    if (space && picks)
        hand_over(watch, op, n_rows, space, picks, &watch->failure);
    else
        (void)FAIL_MEMORY(&watch->failure);
    free(space);
    free(picks);
}
