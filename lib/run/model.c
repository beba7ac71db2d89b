#include "run/model.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "model/adapter.h"
#include "model/head.h"
#include "model/source/derive.h"
#include "model/source/peft.h"
#include "run/context.h"

struct QuernModel {
    atomic_int references;
    Source *source; /* NULL for a model made of a graph */
    Lora *adapters;
    size_t n_adapters;
    bool bare, borrows_source;
    int32_t least_wanted;
    ModelInfo info;
    Graph graph;
    Placement placement;
    Device *devices[MAX_DEVICES];
    DeviceWeight **weights[MAX_DEVICES];
    Pool *pool;
    atomic_bool pool_is_taken;

    /* A prediction head has its target's source and threads, and such devices and weights as that
     * has already. */
    QuernModel *head, *target;
};

typedef struct Reader {
    const Weight *weight;
    const Source *source;
    const uint8_t *rows; /* if not from the source */
    const QuernModel *model;
    WeightId id;
} Reader;

static void read_rows(const void *arg, int first_row, int n_rows, void *out) {
    const Reader *reader = arg;
    const size_t row_bytes = type_bytes(reader->weight->type, reader->weight->cols);
    if (reader->rows)
        memcpy(out, reader->rows + first_row * row_bytes, n_rows * row_bytes);
    else
        qn_source_read(reader->source, reader->weight->origin, first_row, n_rows, out);
}

static QuernStatus upload(Device *device, DeviceWeight **out, Reader reader, QuernError *err) {
    const WeightData data = {
        .mapped = reader.rows ? NULL : qn_source_mapped(reader.source, reader.weight->origin),
        .read = read_rows,
        .arg = &reader,
        .pool = reader.model->pool,
        .graph = &reader.model->graph,
        .id = reader.id,
    };
    return device->backend->weight_new(device, out, reader.weight, &data, err);
}

static QuernStatus upload_vector(Device *device, DeviceWeight **out, Reader reader,
                                 QuernError *err) {
    Weight widened = *reader.weight;
    widened.type = qn_type(TYPE_F32);
    const size_t n = (size_t)widened.cols * widened.rows;
    float *values = malloc(n * sizeof(float) + type_bytes(reader.weight->type, n));
    if (!values) return FAIL_MEMORY(err);
    read_rows(&reader, 0, widened.rows, values + n);
    qn_decode(reader.weight->type, values, values + n, n);
    reader.weight = &widened;
    reader.rows = (uint8_t *)values;
    const QuernStatus status = upload(device, out, reader, err);
    free(values);
    return status;
}

static QuernStatus upload_weight(Device *device, DeviceWeight **out, Reader reader,
                                 QuernError *err) {
    return (reader.weight->uses == USE_VECTOR ? upload_vector : upload)(device, out, reader, err);
}

static Device *lent_device(const QuernModel *model, int device) {
    return model->target ? model->target->devices[device] : NULL;
}

static DeviceWeight *lent_weight(const QuernModel *model, int device, WeightId id) {
    if (!lent_device(model, device)) return NULL;
    const WeightId same = qn_same_weight(&model->target->graph, &model->graph.weights[id]);
    return model->target->weights[device][same];
}

/* Gives a weight to each device that reads it. On failure they all keep what they had. */
static QuernStatus share_weight(QuernModel *model, WeightId id, Reader reader, QuernError *err) {
    DeviceWeight *fresh[MAX_DEVICES] = {0};
    QuernStatus status = QUERN_OK;
    reader.model = model;
    reader.id = id;
    for (int i = 0; i < model->placement.n_devices && !status; i++) {
        if (!has_device(model->placement.users[id], i)) continue;
        if (lent_weight(model, i, id))
            model->weights[i][id] = lent_weight(model, i, id);
        else
            status = upload_weight(model->devices[i], &fresh[i], reader, err);
    }
    for (int i = 0; i < model->placement.n_devices; i++) {
        if (!fresh[i]) continue;
        DeviceWeight **held = &model->weights[i][id];
        model->devices[i]->backend->weight_free(model->devices[i], status ? fresh[i] : *held);
        if (!status) *held = fresh[i];
    }
    return status;
}

static QuernStatus open_device(QuernModel *model, int device, QuernModelParams params,
                               QuernError *err) {
    const Graph *g = &model->graph;
    size_t bytes = 0;
    for (WeightId id = 1; !model->bare && id < g->n_weights; id++)
        if (has_device(model->placement.users[id], device)) bytes += weight_bytes(&g->weights[id]);
    model->weights[device] = calloc(g->n_weights + 1, sizeof(**model->weights));
    if (!model->weights[device]) return FAIL_MEMORY(err);
    if ((model->devices[device] = lent_device(model, device))) return QUERN_OK;
    params.device = model->placement.devices[device].info.name;
    return qn_device_open(&model->devices[device], &params, bytes, err);
}

static QuernStatus place_ops(QuernModel *model, const QuernModelParams *params, QuernError *err) {
    TRY(qn_placement_init(&model->placement, &model->graph, params, err));
    Capacity capacity;
    const QuernContextParams least = {.length = 1}; /* a bare graph has no length of its own */
    const bool has_length = params->context || model->source;
    TRY(qn_capacity_for(&capacity, model, has_length ? params->context : &least, err));
    if (model->head)
        qn_reserve_for_head(&model->placement, &model->graph, &model->head->graph, &capacity);
    return qn_offload(&model->placement, &model->graph, params->gpu_layers, &capacity, err);
}

static const Source *source_of(const QuernModel *model, const Weight *w) {
    if (!model->target || model->borrows_source) return model->source;
    const Source *head = qn_source_head(model->source);
    return qn_gguf_tensor(qn_source_gguf(head), w->name) == w->origin ? head : model->source;
}

static QuernStatus load_weights(QuernModel *model, QuernModelParams params, QuernError *err) {
    const Graph *g = &model->graph;
    for (int i = 0; i < model->placement.n_devices; i++)
        if (has_device(model->placement.in_use, i)) TRY(open_device(model, i, params, err));

    for (WeightId id = 1; id < g->n_weights; id++) {
        const Weight *w = &g->weights[id];
        Reader reader = {
            .weight = w, .source = source_of(model, w), .rows = (uint8_t *)w->constant};
        if (!model->source && !w->constant) reader.rows = w->origin;
        if (!model->bare || w->uses == USE_VECTOR) TRY(share_weight(model, id, reader, err));
    }
    return QUERN_OK;
}

static QuernStatus place_on_devices(QuernModel *model, const QuernModelParams *given,
                                    QuernError *err) {
    const QuernModelParams params = given ? *given : (QuernModelParams){0};
    if (!model->placement.is_placed) TRY(place_ops(model, &params, err));
    Affinity affinity;
    TRY(qn_affinity_init(&affinity, params.threads, ALL_CORES, params.cpus, err));
    if (!model->pool) TRY(qn_pool_placed(&model->pool, &affinity, err));
    TRY(load_weights(model, params, err));

    QuernModel *head = model->head;
    if (!head) return QUERN_OK;
    head->pool = model->pool;
    TRY(qn_place_head(&head->placement, &head->graph, &model->placement, &model->graph, err));
    return load_weights(head, params, err);
}

static QuernStatus build_head(QuernModel *model, QuernError *err) {
    QuernModel *head = model->head = calloc(1, sizeof(*head));
    if (!head) return FAIL_MEMORY(err);
    head->references = 1;
    head->target = model;
    head->source = model->source;
    TRY(qn_head_graph(model->source, &model->graph, &head->graph, err));
    model->graph.repeats_tail = !borrows_caches(&head->graph);
    return QUERN_OK;
}

static QuernStatus build_graph(QuernModel *model, const QuernModelParams *params, QuernError *err) {
    const size_t n = params ? params->n_adapters : 0;
    model->adapters = calloc(MAX(n, 1), sizeof(*model->adapters));
    if (!model->adapters) return FAIL_MEMORY(err);
    model->n_adapters = n;
    for (size_t i = 0; i < n; i++) {
        TRY(qn_adapter_open(&model->adapters[i], params->adapters[i], model->source, err));
        qn_adapter_attach(&model->adapters[i], &model->graph);
    }
    TRY(qn_source_graph(model->source, &model->graph, &model->info, err));
    for (size_t i = 0; i < n; i++)
        TRY(qn_adapter_check_used(&model->adapters[i], &model->graph, err));
    return qn_source_head(model->source) ? build_head(model, err) : QUERN_OK;
}

static QuernStatus finish_loading(QuernModel **out, QuernModel *model,
                                  const QuernModelParams *params, QuernError *err) {
    QuernStatus status = QUERN_OK;
    model->references = 1;
    if (model->source && !model->borrows_source)
        status = qn_source_split_latents(&model->source, err);
    if (!model->graph.n_ops && model->source && !status) status = build_graph(model, params, err);
    if (!status) status = place_on_devices(model, params, err);
    if (status)
        quern_model_close(model);
    else
        *out = model;
    return status;
}

QuernStatus qn_model_load(QuernModel **out, Source *source, const QuernModelParams *params,
                          QuernError *err) {
    QuernModel *model = calloc(1, sizeof(*model));
    if (!model) {
        qn_source_close(source);
        return FAIL_MEMORY(err);
    }
    model->source = source;
    return finish_loading(out, model, params, err);
}

QuernStatus qn_model_bare(QuernModel **out, const Source *source, const QuernModelParams *params,
                          QuernError *err) {
    QuernModel *model = calloc(1, sizeof(*model));
    if (!model) return FAIL_MEMORY(err);
    model->source = (Source *)source;
    model->bare = model->borrows_source = true;
    return finish_loading(out, model, params, err);
}

QuernStatus qn_model_of_source(QuernModel **out, Graph *graph, const Source *source,
                               QuernModel *lender, const QuernModelParams *params,
                               QuernError *err) {
    QuernModel *model = calloc(1, sizeof(*model));
    if (!model) {
        qn_graph_free(graph);
        return FAIL_MEMORY(err);
    }
    model->source = (Source *)source;
    model->borrows_source = true;
    model->target = lender;
    model->pool = lender ? lender->pool : NULL;
    model->graph = *graph;
    *graph = (Graph){0};
    return finish_loading(out, model, params, err);
}

QuernStatus qn_model_placed(QuernModel **out, Graph *graph, Placement *placement,
                            const QuernModelParams *params, QuernError *err) {
    assert(placement->is_placed || !placement->op_devices);
    QuernModel *model = calloc(1, sizeof(*model));
    if (!model) {
        qn_graph_free(graph);
        qn_placement_free(placement);
        return FAIL_MEMORY(err);
    }
    model->graph = *graph;
    model->placement = *placement;
    *graph = (Graph){0};
    *placement = (Placement){0};
    return finish_loading(out, model, params, err);
}

QuernStatus qn_model_from_graph(QuernModel **out, Graph *graph, const QuernModelParams *params,
                                QuernError *err) {
    return qn_model_placed(out, graph, &(Placement){0}, params, err);
}

QuernStatus quern_model_open(QuernModel **model, const char *path, const QuernModelParams *params,
                             QuernError *err) {
    Source *source;
    *model = NULL;
    TRY(qn_source_open(&source, path, 0, err));
    return qn_model_load(model, source, params, err);
}

QuernStatus qn_model_lock(const QuernModel *model, QuernError *err) {
    for (int i = 0; i < model->placement.n_devices; i++) {
        const Backend *backend = model->devices[i] ? model->devices[i]->backend : NULL;
        for (WeightId id = 1; backend && backend->weight_lock && id < model->graph.n_weights; id++)
            if (model->weights[i][id] && !backend->weight_lock(model->weights[i][id]))
                return FAIL_ERRNO(err, "%s", model->graph.weights[id].name);
    }
    return model->head ? qn_model_lock(model->head, err) : QUERN_OK;
}

QuernStatus qn_model_replace_weight(QuernModel *model, WeightId id, const WeightType *type,
                                    const void *rows, QuernError *err) {
    Weight weight = model->graph.weights[id];
    weight.type = type;
    if (weight.cols % type->block_values || (weight.uses & USE_MATRIX && !multiplies(type)))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: it cannot have type %s", weight.name, type->name);
    TRY(share_weight(model, id, (Reader){.weight = &weight, .rows = rows}, err));
    model->graph.weights[id] = weight;
    return QUERN_OK;
}

void qn_model_drop_weight(QuernModel *model, WeightId id) {
    for (int i = 0; i < model->placement.n_devices; i++) {
        if (!model->devices[i]) continue;
        if (!lent_weight(model, i, id))
            model->devices[i]->backend->weight_free(model->devices[i], model->weights[i][id]);
        model->weights[i][id] = NULL;
    }
}

bool qn_model_holds_weight(const QuernModel *model, WeightId id) {
    for (int i = 0; i < model->placement.n_devices; i++)
        if (model->devices[i] && model->weights[i][id]) return true;
    return false;
}

QuernStatus qn_model_load_weight(QuernModel *model, WeightId id, QuernError *err) {
    Weight *w = &model->graph.weights[id];
    if (!w->constant) w->type = ((const GgufTensor *)w->origin)->type;
    qn_model_drop_weight(model, id);
    return share_weight(model, id, (Reader){w, model->source, .rows = (uint8_t *)w->constant}, err);
}

QuernStatus qn_model_take_pool(QuernModel *model, Pool **pool, const Affinity *affinity,
                               QuernError *err) {
    if (!qn_same_affinity(qn_pool_affinity(model->pool), affinity) ||
        atomic_exchange(&model->pool_is_taken, true))
        return qn_pool_placed(pool, affinity, err);
    *pool = model->pool;
    return QUERN_OK;
}

void qn_model_return_pool(QuernModel *model, Pool *pool) {
    if (pool == model->pool)
        atomic_store(&model->pool_is_taken, false);
    else
        qn_pool_free(pool);
}

QuernModel *qn_model_retain(QuernModel *model) {
    atomic_fetch_add(&model->references, 1);
    return model;
}

void quern_model_close(QuernModel *model) {
    if (!model || atomic_fetch_sub(&model->references, 1) > 1) return;
    quern_model_close(model->head);
    for (WeightId id = 1; id < model->graph.n_weights; id++) qn_model_drop_weight(model, id);
    for (int i = 0; i < model->placement.n_devices; i++) {
        if (model->devices[i] != lent_device(model, i) && model->devices[i])
            model->devices[i]->backend->close(model->devices[i]);
        free(model->weights[i]);
    }
    if (!model->target) qn_pool_free(model->pool);
    qn_placement_free(&model->placement);
    qn_graph_free(&model->graph);
    for (size_t i = 0; i < model->n_adapters; i++) qn_adapter_close(&model->adapters[i]);
    free(model->adapters);
    if (!model->borrows_source && !model->target) qn_source_close(model->source);
    free(model);
}

int32_t quern_model_vocab_size(const QuernModel *model) {
    return model->graph.vocab_size;
}

int32_t quern_model_context_length(const QuernModel *model) {
    return model->info.context_length;
}

const char *quern_model_device(const QuernModel *model) {
    const Placement *placement = &model->placement;
    for (int i = HOST + 1; i < placement->n_devices; i++)
        if (model->devices[i]) return placement->devices[i].info.name;
    return "cpu";
}

const char *quern_model_notice(const QuernModel *model) {
    return model->placement.notice;
}

const Source *qn_model_source(const QuernModel *model) {
    return model->source;
}

const QuernModel *qn_model_head(const QuernModel *model) {
    return model->head;
}

const Graph *qn_model_graph(const QuernModel *model) {
    return &model->graph;
}

const Placement *qn_model_placement(const QuernModel *model) {
    return &model->placement;
}

const char *qn_model_tower_adapter(const QuernModel *model) {
    for (size_t i = 0; i < model->n_adapters; i++) {
        const Lora *lora = &model->adapters[i];
        if (lora->pairs->scale != 0 && lacks_tower_pairs(lora->source))
            return qn_source_name(lora->source);
    }
    return NULL;
}

void qn_model_set_aside(QuernModel *model, size_t bytes) {
    model->placement.set_aside = bytes;
}

void qn_model_allow_fixed_point(QuernModel *model, bool allowed) {
    model->graph.fixed_point = allowed;
}

void qn_model_allow_wanted(QuernModel *model, int32_t n_rows) {
    model->least_wanted = n_rows;
}

int32_t qn_model_least_wanted(const QuernModel *model) {
    return model->least_wanted;
}

Device *qn_model_device(const QuernModel *model, int device) {
    return model->devices[device];
}

DeviceWeight *const *qn_model_weights(const QuernModel *model, int device) {
    return model->weights[device];
}
