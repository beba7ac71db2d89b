/* Binds a model's tensors to its family's table, and runs the forward pass. */
#include "model/builder.h"

#include <stdio.h>
#include <stdlib.h>

#include "model/head.h"
#include "model/source/checkpoint.h"
#include "model/source/derive.h"
#include "model/tower.h"

/* The tensors of one layer; the first Binding holds those outside the layers. */
typedef struct Binding {
    const GgufTensor *tensors[N_ROLES][2]; /* weight and bias */
} Binding;

static const GgufTensor *find(const Builder *b, Role role, bool is_bias) {
    const GgufTensor *tensor = b->bindings[b->layer + 1].tensors[role][is_bias];
    return tensor ? tensor : b->bindings[0].tensors[role][is_bias];
}

static WeightId use(Builder *b, const GgufTensor *t) {
    return t ? qn_graph_weight(b->g, t->name, t->type, (int)t->dims[0], (int)tensor_rows(t), t) : 0;
}

bool qn_has(const Builder *b, Role role) {
    return find(b, role, false);
}

WeightId qn_weight(Builder *b, Role role) {
    return use(b, find(b, role, false));
}

WeightId qn_bias(Builder *b, Role role) {
    return use(b, find(b, role, true));
}

LinearPart qn_part(Builder *b, Role role) {
    const WeightId weight = qn_weight(b, role);
    return (LinearPart){.weight = weight, .bias = qn_bias(b, role)};
}

Norm qn_norm(Builder *b, Role role) {
    const LinearPart part = qn_part(b, role);
    return (Norm){part.weight, part.bias, b->h->centered_norms, b->h->epsilon};
}

static float *new_floats(Builder *b, size_t n) {
    float *values = calloc(n, sizeof(float));
    if (!values && !b->g->failure.status) (void)FAIL_MEMORY(&b->g->failure);
    return values;
}

Norm qn_plain_norm(Builder *b, int width, float epsilon) {
    float *ones = new_floats(b, width);
    for (int i = 0; ones && i < width; i++) ones[i] = 1;
    const WeightId weight = ones ? qn_graph_constant(b->g, "ones", ones, width) : 0;
    free(ones);
    return (Norm){.weight = weight, .epsilon = epsilon};
}

/* A tensor's n values come second, after room for as many. */
static float *read_beside(Builder *b, const GgufTensor *t, size_t n) {
    float *values = new_floats(b, 2 * n + DIV_UP(t->size, sizeof(float)));
    if (!values) return NULL;
    qn_source_read(b->source, t, 0, tensor_rows(t), values + 2 * n);
    qn_decode(t->type, values + n, values + 2 * n, n);
    return values;
}

Linear qn_scaled_product(Builder *b, ValueId in, Role role, float scale) {
    const GgufTensor *bias = find(b, role, true);
    if (!bias || !scale || scale == 1)
        return (Linear){.in = in, .parts = {qn_part(b, role)}, .scale = scale};

    /* The op adds its bias after scaling. */
    Linear op = {.in = in, .parts = {{.weight = qn_weight(b, role)}}, .scale = scale};
    const int n = (int)bias->dims[0];
    float *values = read_beside(b, bias, n);
    if (!values) return op;
    for (int i = 0; i < n; i++) values[i] = values[n + i] * scale;
    op.parts[0].bias = qn_graph_constant(b->g, bias->name, values, n);
    free(values);
    return op;
}

WeightId qn_transposed(Builder *b, Role role) {
    const GgufTensor *t = find(b, role, false);
    const size_t cols = t->dims[0], rows = t->dims[1], n = cols * rows;
    float *values = read_beside(b, t, n);
    if (!values) return 0;
    for (size_t i = 0; i < n; i++) values[i % cols * rows + i / cols] = values[n + i];
    const WeightId id = qn_graph_constant(b->g, t->name, values, (int)n);
    free(values);
    return id;
}

static WeightId cut_into_rows(Graph *g, WeightId constant, int cols) {
    if (!constant) return 0;
    Weight *w = &g->weights[constant];
    w->rows = w->cols / cols;
    w->cols = cols;
    return constant;
}

static bool fits_constant(Builder *b, const GgufTensor *t) {
    if (t->dims[0] * tensor_rows(t) <= INT32_MAX) return true;
    BUILD_FAIL(b, "%s: the tensor is too large", t->name);
    return false;
}

WeightId qn_transposed_matrix(Builder *b, Role role) {
    const GgufTensor *t = find(b, role, false);
    return fits_constant(b, t) ? cut_into_rows(b->g, qn_transposed(b, role), (int)t->dims[1]) : 0;
}

WeightId qn_flattened(Builder *b, Role role, int cols) {
    const GgufTensor *t = find(b, role, false);
    const size_t n = t->dims[0] * tensor_rows(t);
    float *values = fits_constant(b, t) ? read_beside(b, t, n) : NULL;
    const WeightId id = values ? qn_graph_constant(b->g, t->name, values + n, (int)n) : 0;
    free(values);
    return cut_into_rows(b->g, id, cols);
}

WeightId qn_flattened_sum(Builder *b, Role role, Role other, int cols) {
    const GgufTensor *t = find(b, other, false);
    const size_t n = t->dims[0] * tensor_rows(t);
    const WeightId id = qn_flattened(b, role, cols);
    float *values = b->g->failure.status ? NULL : read_beside(b, t, n);
    for (size_t i = 0; values && i < n; i++) b->g->weights[id].constant[i] += values[n + i];
    free(values);
    return id;
}

bool qn_read_vector(Builder *b, Role role, float *values, int n) {
    const GgufTensor *tensor = find(b, role, false);
    double stored[MAX_HEAD_SIZE]; /* the widest type */
    if (!tensor) return false;
    qn_source_read(b->source, tensor, 0, 1, stored);
    qn_decode(tensor->type, values, stored, n);
    return true;
}

bool qn_next_layer(Builder *b, ValueId x) {
    if (b->layer >= 0) qn_graph_end_layer(b->g, x);
    if (b->layer >= 0 && b->layer < b->h->pictures.n_deepstack)
        b->g->supply.values[1 + b->layer] = x;
    if (++b->layer == b->h->n_layers) b->layer = -1;
    b->h = qn_layer_hyper(b->whole, b->layer, &b->varied);
    if (b->layer < 0) return false;
    qn_graph_begin_layer(b->g, x);
    return true;
}

static QuernStatus bind_slot(Builder *b, const Slot *slot, bool *claimed, QuernError *err) {
    const Gguf *gguf = qn_source_gguf(b->source);
    const GgufTensor *t = qn_gguf_tensor(gguf, slot->name);
    if (!t && slot->optional) return QUERN_OK;
    if (!t) return FAIL(err, QUERN_ERR_FORMAT, "%s: the tensor is missing", slot->name);
    const int n_dims = MAX(t->n_dims, slot->n_dims); /* trailing ones may be left out */
    TRY(qn_check_shape(t->name, n_dims, t->dims, n_dims, slot->dims, err));
    b->bindings[slot->layer + 1].tensors[slot->row->role][slot->is_bias] = t;
    claimed[t - gguf->tensors] = true;
    return QUERN_OK;
}

/* A head takes its embeddings and its output from the target, and has no use for the other layers.
 */
static QuernStatus bind_mtp_tensors(Builder *b, bool *claimed, QuernError *err) {
    for (Slot slot = {0}; qn_next_slot(b->h, &slot) && slot.layer < 0;) {
        slot.optional = true;
        TRY(bind_slot(b, &slot, claimed, err));
    }
    for (Slot slot = {0}; qn_next_mtp_slot(b->h, &slot);) TRY(bind_slot(b, &slot, claimed, err));
    return QUERN_OK;
}

static bool is_unused(const Hyper *h, const char *name) {
    if (h->family->tower) return qn_is_audio_tensor(name);
    return h->family->assists ? qn_checkpoint_ignores(h->family, name) : qn_is_mtp_tensor(h, name);
}

static QuernStatus bind_tensors(Builder *b, bool *claimed, QuernError *err) {
    const Gguf *gguf = qn_source_gguf(b->source);
    for (Slot slot = {0}; qn_next_slot(b->h, &slot);) TRY(bind_slot(b, &slot, claimed, err));
    for (size_t i = 0; i < gguf->n_tensors; i++)
        if (!claimed[i] && !is_unused(b->h, gguf->tensors[i].name))
            return qn_refuse_tensor(b->h, gguf->tensors[i].name, err);
    return QUERN_OK;
}

QuernStatus qn_build_graph_by(Forward *forward, const Source *source, const Hyper *h,
                              const Graph *target, Graph *graph, QuernError *err) {
    if (h->latent.rank) TRY(qn_refuse_joined_latents(qn_source_gguf(source), err));
    const bool is_mtp = target && !h->family->assists;
    Builder b = {.g = graph, .h = h, .layer = -1, .source = source, .whole = h, .target = target};
    if (!forward && h->family->encoder) graph->kind = MODEL_ENCODER;
    if (!forward) forward = is_mtp ? qn_mtp_forward : h->family->forward;
    b.bindings = calloc(1 + h->n_layers + is_mtp, sizeof(Binding));
    bool *claimed = calloc(qn_source_gguf(source)->n_tensors, sizeof(bool));
    QuernStatus status = b.bindings && claimed ? QUERN_OK : FAIL_MEMORY(err);
    if (!status) status = (is_mtp ? bind_mtp_tensors : bind_tensors)(&b, claimed, err);
    if (!status) status = qn_graph_finish(graph, forward(&b), err);
    free(claimed);
    free(b.bindings);
    return status;
}

QuernStatus qn_build_graph(const Source *source, const Hyper *h, const Graph *target, Graph *graph,
                           QuernError *err) {
    return qn_build_graph_by(NULL, source, h, target, graph, err);
}

static QuernStatus build(const Source *source, Graph *graph, ModelInfo *info, QuernError *err) {
    Hyper h;
    TRY(qn_hyper_from_gguf(&h, qn_source_gguf(source), err));
    if (qn_source_is_head(source)) {
        qn_error_set(err, QUERN_ERR_UNSUPPORTED, "is a prediction head, which cannot run alone");
        qn_error_hint(err, "give it to -md, beside the model that it drafts for");
        return QUERN_ERR_UNSUPPORTED;
    }
    snprintf(info->family, sizeof(info->family), "%s", h.family->name);
    info->context_length = h.context;
    TRY(qn_build_graph(source, &h, NULL, graph, err));
    if (has_entry(graph, ENTRY_ENCODER)) info->context_length *= 2; /* an input and an answer */
    return QUERN_OK;
}

QuernStatus qn_source_graph(const Source *source, Graph *graph, ModelInfo *info, QuernError *err) {
    const QuernStatus status = build(source, graph, info, err);
    if (status) qn_error_prefix(err, qn_source_name(source));
    return status;
}
