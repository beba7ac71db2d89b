/* Opening a tower beside its text model. */
#include <stdlib.h>
#include <zlib.h>

#include "base/math.h"
#include "vision/internal.h"

enum { CHUNK_BYTES = 1 << 20 };

static bool is_listed(const char *list, Text name) {
    Text entry;
    for (int i = 0; (entry = qn_spelling(list, i)).data; i++)
        if (text_equal(entry, name)) return true;
    return false;
}

static int row_parts(const Hyper *h) {
    int count = 1;
    for (int i = 0; i < h->n_layers; i++) count += h->tower.deepstack[i];
    return count;
}

static QuernStatus check_fit(const Vision *v, const QuernContext *text, QuernError *err) {
    const Tower *tower = v->hyper.family->tower;
    const Source *source = qn_model_source(qn_context_model(text));
    const Graph *g = qn_context_graph(text);
    const int width = g->values[g->layers[0].in].width;
    const int n_parts = row_parts(&v->hyper);
    Text family;
    if (source &&
        qn_gguf_text(qn_gguf_key(qn_source_gguf(source), "general.architecture"), 0, &family) &&
        !is_listed(tower->text_families, family))
        qn_error_set(err, QUERN_ERR_ARGUMENT, "is a tower for %s models, and %s is %.*s",
                     tower->text_families, qn_source_name(source), (int)family.size, family.data);
    else if (width != v->hyper.tower.out_width)
        qn_error_set(err, QUERN_ERR_ARGUMENT,
                     "its rows have %d values, and the text model's embeddings %d",
                     v->hyper.tower.out_width, width);
    else if (n_parts != g->supply.n_parts)
        qn_error_set(err, QUERN_ERR_ARGUMENT,
                     "has %d deepstack layers, and the text model takes %d", n_parts - 1,
                     g->supply.n_parts - 1);
    else
        return QUERN_OK;
    qn_error_hint(err, "a vision file fits only the model that it was converted with");
    return QUERN_ERR_ARGUMENT;
}

static QuernStatus check_adapters(const QuernContext *text, QuernError *err) {
    const char *adapter = qn_model_tower_adapter(qn_context_model(text));
    if (!adapter) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_UNSUPPORTED,
                 "%s also changes the vision tower, which takes no adapter", adapter);
    qn_error_hint(err, "for pictures, merge it in peft with merge_and_unload()");
    return QUERN_ERR_UNSUPPORTED;
}

/* Also finds the most patches that a tile can have. */
static QuernStatus settle_tiling(Vision *v, const VisionParams *params, QuernError *err) {
    Tiling *t = &v->info.tiling;
    *t = qn_tower_tiling(&v->hyper);
    const int64_t block = (int64_t)v->hyper.tower.merge * v->hyper.tower.merge;
    int64_t n_patches = v->hyper.tower.n_positions;
    if (tiles_vary(t->rule)) {
        const int64_t area = (int64_t)t->unit * t->unit;
        if (params->min_rows) t->min_pixels = params->min_rows * area;
        if (params->max_rows) t->max_pixels = params->max_rows * area;
        if (!params->min_rows) t->min_pixels = MIN(t->min_pixels, t->max_pixels);
        if (!params->max_rows) t->max_pixels = MAX(t->min_pixels, t->max_pixels);
        if (t->min_pixels < 0 || t->min_pixels > t->max_pixels || t->max_pixels < area)
            return FAIL(err, QUERN_ERR_ARGUMENT, "a picture cannot have %lld to %lld tokens",
                        (long long)(t->min_pixels / area), (long long)(t->max_pixels / area));
        n_patches = t->max_pixels / area * block;
    }
    if (n_patches > MAX_PASS_ROWS) {
        qn_error_set(err, QUERN_ERR_UNSUPPORTED, "a tile of %lld patches: the most is %d",
                     (long long)n_patches, MAX_PASS_ROWS);
        if (tiles_vary(t->rule))
            qn_error_hint(err, "give --image-max-tokens %d or less", (int)(MAX_PASS_ROWS / block));
        return QUERN_ERR_UNSUPPORTED;
    }
    v->max_patches = (int)n_patches;
    return QUERN_OK;
}

static QuernStatus read_values(const Vision *v, Role role, float **values, QuernError *err) {
    const Gguf *gguf = qn_source_gguf(v->source);
    const GgufTensor *table = NULL;
    for (Slot slot = {0}; !table && qn_next_slot(&v->hyper, &slot);)
        if (slot.row->role == role) table = qn_gguf_tensor(gguf, slot.name);
    if (!table) return QUERN_OK;
    *values = qn_source_floats(v->source, table);
    return *values ? QUERN_OK : FAIL_MEMORY(err);
}

/* The layers share a cache, so a GPU gets all of them or none. */
static QuernStatus load_models(Vision *v, Graph *encoder, Graph *projector, QuernModelParams params,
                               QuernError *err) {
    const QuernContextParams largest = encoder_params(v->max_patches);
    const QuernContextParams blocks = {
        .length = MAX_PASS_ROWS, .threads = params.threads, .cpus = params.cpus};
    params.n_adapters = 0;
    params.gpu_layers = 0;
    params.context = &largest;
    TRY(qn_model_of_source(&v->encoder, encoder, v->source, NULL, &params, err));
    params.context = &blocks;
    TRY(qn_model_of_source(&v->projector, projector, v->source, v->encoder, &params, err));
    if (v->beside) return qn_context_within(&v->projecting, v->projector, &blocks, v->beside, err);
    return quern_context_new(&v->projecting, v->projector, &blocks, err);
}

/* Beside a feed-forward's hidden values, a patch has its position, the residual, a layer's queries,
 * keys and values, their cache and its output. Outputs are held by a pass and copied from it. */
static size_t estimate_bytes(const Vision *v, const Gguf *gguf) {
    enum { WIDTHS = 8, COPIES = 2 };
    const Hyper *h = &v->hyper;
    const size_t parts = row_parts(h), n_rows = v->max_patches / (h->tower.merge * h->tower.merge);
    const size_t per_patch = COPIES * ((size_t)h->tower.patch_width + parts * h->width) +
                             (size_t)WIDTHS * h->width + h->ffn_width;
    size_t bytes =
        (v->max_patches * per_patch + COPIES * n_rows * parts * h->tower.out_width) * sizeof(float);
    for (size_t i = 0; i < gguf->n_tensors; i++)
        if (!qn_is_audio_tensor(gguf->tensors[i].name)) bytes += gguf->tensors[i].size;
    return bytes;
}

static QuernStatus read_settings(Vision *v, const Gguf *gguf, const VisionParams *params,
                                 QuernError *err) {
    TRY(qn_tower_hyper(&v->hyper, gguf, err));
    const Tower *tower = v->hyper.family->tower;
    v->info = (VisionInfo){
        .projector = tower->projector, .two_way = tower->two_way, .has_axes = tower->has_axes};
    TRY(settle_tiling(v, params, err));
    v->info.bytes = estimate_bytes(v, gguf);
    return QUERN_OK;
}

QuernStatus qn_vision_describe(VisionInfo *info, const Source *tower, const VisionParams *params,
                               QuernError *err) {
    Vision v = {0};
    const QuernStatus status = read_settings(&v, qn_source_gguf(tower), params, err);
    if (status) qn_error_prefix(err, qn_source_name(tower));
    *info = v.info;
    return status;
}

/* Fixed point loses about what a KV cache of 16 bits does, and far less than quantizing. Weights or
 * a cache of F32 ask for exact results. */
static bool may_round(const Vision *v, const Graph *g) {
    const Capacity *c = v->beside ? qn_context_capacity(v->beside) : NULL;
    const bool is_exact = c && c->key_type->id == TYPE_F32 && c->value_type->id == TYPE_F32;
    for (WeightId id = 1; id < g->n_weights; id++) {
        const Weight *w = &g->weights[id];
        if (!(w->uses & USE_MATRIX) || w->type->id == TYPE_F32) continue;
        if (w->type->unpack || !is_exact) return true;
    }
    return false;
}

static QuernStatus load(Vision *v, const VisionParams *params, QuernError *err) {
    const Gguf *gguf = qn_source_gguf(v->source);
    TRY(read_settings(v, gguf, params, err));
    if (v->beside) TRY(check_fit(v, v->beside, err));
    if (v->beside) TRY(check_adapters(v->beside, err));

    Graph encoder = {0}, projector = {0};
    QuernStatus status = qn_tower_graphs(v->source, &v->hyper, &encoder, &projector, err);
    encoder.fixed_point = !status && may_round(v, &encoder);
    if (!status) status = load_models(v, &encoder, &projector, params->model, err);
    qn_graph_free(&encoder);
    qn_graph_free(&projector);
    TRY(status);

    const Graph *g = qn_model_graph(v->projector);
    const EntryPoint *entry = &g->entries[ENTRY_MAIN];
    for (int i = 0; i < entry->n_outputs; i++)
        v->info.row_width += g->values[entry->outputs[i]].width;

    v->chunk_bytes = CHUNK_BYTES;
    for (const GgufTensor *t = gguf->tensors; t < gguf->tensors + gguf->n_tensors; t++)
        v->chunk_bytes = MAX(v->chunk_bytes, type_bytes(t->type, t->dims[0]));
    if (!(v->chunk = malloc(v->chunk_bytes))) return FAIL_MEMORY(err);
    TRY(read_values(v, MEAN_BIAS, &v->mean_biases, err));
    TRY(read_values(v, MEAN_SCALE, &v->mean_scales, err));
    return read_values(v, POSITION_EMBD, &v->positions, err);
}

QuernStatus qn_vision_open(Vision **vision, Source *tower, const VisionParams *params,
                           const QuernContext *beside, QuernError *err) {
    Vision *v = *vision = calloc(1, sizeof(*v));
    if (!v) {
        qn_source_close(tower);
        return FAIL_MEMORY(err);
    }
    v->source = tower;
    v->beside = beside;
    pthread_mutex_init(&v->lock, NULL);
    const QuernStatus status = load(v, params ? params : &(VisionParams){0}, err);
    if (!status) return QUERN_OK;
    qn_error_prefix(err, qn_source_name(tower));
    qn_vision_close(v);
    *vision = NULL;
    return status;
}

void qn_vision_close(Vision *v) {
    if (!v) return;
    quern_context_free(v->encoding);
    quern_context_free(v->projecting);
    quern_model_close(v->projector);
    quern_model_close(v->encoder);
    qn_source_close(v->source);
    pthread_mutex_destroy(&v->lock);
    free(v->positions);
    free(v->mean_biases);
    free(v->mean_scales);
    free(v->chunk);
    free(v);
}

const VisionInfo *qn_vision_info(const Vision *v) {
    return &v->info;
}

Pool *qn_vision_pool(const Vision *v) {
    return qn_context_pool(v->projecting);
}

const QuernModel *qn_vision_model(const Vision *v) {
    return v->encoder;
}

static uint32_t sum_tensor(const Vision *v, const GgufTensor *t) {
    const size_t row_bytes = type_bytes(t->type, t->dims[0]);
    const int64_t step = (int64_t)(v->chunk_bytes / row_bytes);
    uLong sum = crc32_z(t->type->id, (const Bytef *)t->name, strlen(t->name));
    for (int64_t first = 0; first < tensor_rows(t); first += step) {
        const int64_t n = MIN(step, tensor_rows(t) - first);
        qn_source_read(v->source, t, first, n, v->chunk);
        sum = crc32_z(sum, v->chunk, n * row_bytes);
    }
    return (uint32_t)hash64(sum);
}

/* Each tensor has a sum of its own, so their order in a file does not count. */
static uint32_t sum_all(const Vision *v) {
    const Gguf *gguf = qn_source_gguf(v->source);
    const int64_t bounds[] = {v->info.tiling.min_pixels, v->info.tiling.max_pixels};
    uint32_t total =
        (uint32_t)crc32_z(qn_source_keys_sum(v->source), (const Bytef *)bounds, sizeof(bounds));
    for (size_t i = 0; i < gguf->n_tensors; i++)
        if (gguf->tensors[i].size) total += sum_tensor(v, &gguf->tensors[i]);
    return total;
}

uint32_t qn_vision_identity(const Vision *vision) {
    Vision *v = (Vision *)vision; /* it is worked out once, on first use */
    pthread_mutex_lock(&v->lock);
    if (!v->identity) v->identity = sum_all(v);
    const uint32_t identity = v->identity;
    pthread_mutex_unlock(&v->lock);
    return identity;
}
